"""The link between host and device (PCIe): its copies, and a timeline of what happened when.

An upload goes to the device, and a download to the host. A lane is a row of the timeline, such as
"upload" or "compute". Lanes that work beside the passes each have a CUDA stream of their own.

Device memory is taken and freed on the compute stream alone, and events order the copies against
it. So the allocator reuses memory at once, however far the host runs ahead. On a CPU every copy
is done when its call returns.
"""

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Event = Any  # a CUDA event, or the host's clock
_STEPS_REMEMBERED = 8


class TimedSpan(NamedTuple):
    lane: str
    name: str
    start: Event
    end: Event


@dataclass
class StepRecord:
    spans: list[TimedSpan] = field(default_factory=list)
    bytes: dict[str, int] = field(default_factory=lambda: {"upload": 0, "download": 0})


class Link:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: deque[StepRecord] = deque(maxlen=_STEPS_REMEMBERED)
        self.record = StepRecord()
        self._on_gpu = device.type == "cuda"
        self._streams: dict[str, torch.cuda.Stream] = {}
        # One moment on all three clocks, so that the device's and the host's spans line up.
        self._origin = self.now()
        self.host_waits(self._origin)
        self._host_origin, self._wall_origin = time.perf_counter(), time.time()

    def begin_record(self, remember: bool) -> None:
        """Only a record that it should `remember` counts for the traffic and the timeline."""
        self.record = StepRecord()
        if remember:
            self.steps.append(self.record)

    def now(self, awaited: bool = False) -> Event:
        """An event after all that is queued on this thread's stream.

        If it will be `awaited` by the host, the waiting thread sleeps instead of spinning.
        """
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

    def on_stream(self, lane: str) -> contextlib.AbstractContextManager[object]:
        """Work in this block goes on the lane's own stream."""
        if not self._on_gpu:
            return contextlib.nullcontext()
        if lane not in self._streams:
            self._streams[lane] = torch.cuda.Stream(self.device, priority=-1)
        return torch.cuda.stream(self._streams[lane])

    def end_span(self, lane: str, name: str, start: Event, awaited: bool = False) -> Event:
        end = self.now(awaited)
        self.record.spans.append(TimedSpan(lane, name, start, end))
        return end

    def copy(
        self, lane: str, name: str, target: Tensor, source: Tensor, after: Sequence[Event]
    ) -> Event:
        """Starts once the events `after` have passed, and returns the event of its end."""
        with self.on_stream(lane):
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

    def trace(self, rank: int) -> list[dict[str, Any]]:
        """The remembered steps, as events of Chrome's trace format. Each lane shows as a thread."""
        spans = []
        for record in self.steps:
            spans += record.spans
        lanes = dict.fromkeys(span.lane for span in spans)
        thread_ids = {lane: number for number, lane in enumerate(lanes, 1)}
        events = [
            {"ph": "M", "name": "thread_name", "pid": rank, "tid": number, "args": {"name": lane}}
            for lane, number in thread_ids.items()
        ]
        for span in spans:
            start = self.seconds(span.start)
            events.append(
                {
                    "ph": "X",
                    "name": span.name,
                    "cat": span.lane,
                    "pid": rank,
                    "tid": thread_ids[span.lane],
                    "ts": 1e6 * (self._wall_origin + start),
                    "dur": 1e6 * (self.seconds(span.end) - start),
                }
            )
        return events
