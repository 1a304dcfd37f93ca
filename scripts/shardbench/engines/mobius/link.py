"""The copies between host and device, and a record of what happened when.

Device memory is taken and freed on the compute stream alone, and events order the copies against
it. So the allocator reuses memory at once, however far the host runs ahead. On a CPU every copy
is done when its call returns.
"""

import contextlib
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Event = Any  # a CUDA event, or the host's clock
_STEPS_REMEMBERED = 8


@dataclass
class StepRecord:
    spans: list[tuple[str, str, Event, Event]] = field(default_factory=list)
    """Lane, name, start and end."""
    bytes: dict[str, int] = field(default_factory=lambda: {"upload": 0, "download": 0})


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: deque[StepRecord] = deque(maxlen=_STEPS_REMEMBERED)
        self.record = StepRecord()
        self._on_gpu = device.type == "cuda"
        self._streams: dict[str, torch.cuda.Stream] = {}
        self._origin = self.now()
        self.host_waits(self._origin)
        self._host_origin, self._wall_origin = time.perf_counter(), time.time()

    def begin(self, remember: bool) -> None:
        self.record = StepRecord()
        if remember:
            self.steps.append(self.record)

    def now(self, awaited: bool = False) -> Event:
        """The present end of this thread's stream. If `awaited`, a waiting thread sleeps."""
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True, blocking=awaited)
        return torch.cuda.current_stream(self.device).record_event(event)

    def stream_waits(self, event: Event) -> None:
        if self._on_gpu:
            torch.cuda.current_stream(self.device).wait_event(event)

    def host_waits(self, event: Event) -> None:
        if self._on_gpu:
            event.synchronize()

    def has_passed(self, event: Event) -> bool:
        return not self._on_gpu or bool(event.query())

    def beside(self, lane: str) -> contextlib.AbstractContextManager[object]:
        """Work in this block goes on the lane's own stream."""
        if not self._on_gpu:
            return contextlib.nullcontext()
        if lane not in self._streams:
            self._streams[lane] = torch.cuda.Stream(self.device, priority=-1)
        return torch.cuda.stream(self._streams[lane])

    def end_span(self, lane: str, name: str, start: Event, awaited: bool = False) -> Event:
        end = self.now(awaited)
        self.record.spans.append((lane, name, start, end))
        return end

    def copy(self, lane: str, name: str, target: Tensor, source: Tensor, *after: Event) -> Event:
        """Starts once the events `after` have passed, and returns the event of its end."""
        with self.beside(lane):
            for event in after:
                self.stream_waits(event)
            start = self.now()
            target.copy_(source, non_blocking=True)
            return self.end_span(lane, name, start, awaited=lane == "download")

    def seconds(self, event: Event) -> float:
        """Since the link was made. The device must have passed the event."""
        if isinstance(event, float):
            return event - self._host_origin
        return float(self._origin.elapsed_time(event)) / 1e3

    def total(self, record: StepRecord, lane: str) -> float:
        return sum(
            self.seconds(b) - self.seconds(a) for own, _, a, b in record.spans if own == lane
        )

    def trace(self, rank: int) -> list[dict[str, Any]]:
        """The remembered steps, as events of Chrome's trace format."""
        spans = [span for record in self.steps for span in record.spans]
        lanes = list(dict.fromkeys(lane for lane, *_ in spans))
        names = [
            {"ph": "M", "name": "thread_name", "pid": rank, "tid": number, "args": {"name": lane}}
            for number, lane in enumerate(lanes, 1)
        ]
        return names + [
            {"ph": "X", "name": name, "cat": lane, "pid": rank, "tid": lanes.index(lane) + 1}
            | {"ts": 1e6 * (self._wall_origin + self.seconds(start))}
            | {"dur": 1e6 * (self.seconds(end) - self.seconds(start))}
            for lane, name, start, end in spans
        ]
