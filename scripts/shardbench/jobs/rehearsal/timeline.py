"""Records a step's collectives: when each could start, and when the computation first needed it.

A collective on a side stream blocks only that stream. It is needed once the compute stream, or the
host, waits for anything that follows it. So this traces what each stream and event depends on.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Set
from typing import Any

import torch

from shardbench.jobs.steplog import Clock, Stamp
from shardbench.system.patching import replaced


class Timeline:
    """It begins as it is made, on the compute stream."""

    def __init__(self, device: torch.device) -> None:
        self._clock, self._on_gpu = Clock(device), device.type == "cuda"
        self._compute = self._current_stream()
        self._rows: list[dict[str, Any]] = []
        self._issued: list[Stamp] = []
        self._needed: dict[int, Stamp] = {}
        # The indices of the collectives that each side stream, and each event, comes after.
        self._of_stream: defaultdict[Any, set[int]] = defaultdict(set)
        self._of_event: dict[Any, set[int]] = {}
        self._start = self._end = self._clock.now()

    def _current_stream(self) -> Any:
        return torch.cuda.current_stream() if self._on_gpu else None

    def issue(self, kind: str, size: int, ranks: int, stride: int, overlaps: bool) -> int:
        """Returns its index. It could start when the current stream reaches this point."""
        index, stream = len(self._rows), self._current_stream()
        self._rows.append({"kind": kind, "size_bytes": size, "ranks": ranks, "stride": stride})
        self._issued.append(self._clock.now())
        if not overlaps and stream == self._compute:
            self._needed[index] = self._issued[index]
        elif not overlaps:
            self._of_stream[stream].add(index)
        return index

    def follow(self, indices: Set[int], stream: Any = None) -> None:
        """The stream, by default the current one, is about to wait for these collectives."""
        stream = self._current_stream() if stream is None else stream
        fresh = {index for index in indices if index not in self._needed}
        if fresh and stream == self._compute:
            with torch.cuda.stream(stream) if self._on_gpu else contextlib.nullcontext():
                self._needed |= dict.fromkeys(fresh, self._clock.now())
        else:
            self._of_stream[stream] |= fresh

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Put it around the step. A stream waits for another through an event, so those are all
        that it watches, beside the host's waits."""
        cuda = torch.cuda
        record, wait = cuda.Event.record, cuda.Event.wait
        for_event, for_stream = cuda.Event.synchronize, cuda.Stream.synchronize
        for_device = cuda.synchronize

        def traced_record(event: Any, stream: Any = None) -> None:
            own = self._of_stream[self._current_stream() if stream is None else stream]
            own.difference_update([index for index in own if index in self._needed])
            self._of_event[event] = set(own)
            record(event, stream)

        def traced_wait(event: Any, stream: Any = None) -> None:
            self.follow(self._of_event.get(event, set()), stream)
            wait(event, stream)

        # While the host waits, the device goes on until it has done all that was queued.
        def host_waits_for_event(event: Any) -> None:
            self.follow(self._of_event.get(event, set()), self._compute)
            for_event(event)

        def host_waits_for_stream(stream: Any) -> None:
            self.follow(self._of_stream[stream], self._compute)
            for_stream(stream)

        def host_waits_for_device(device: Any = None) -> None:
            self.follow(set(range(len(self._rows))), self._compute)
            for_device(device)

        with (
            replaced(cuda.Event, "record", traced_record),
            replaced(cuda.Event, "wait", traced_wait),
            replaced(cuda.Event, "synchronize", host_waits_for_event),
            replaced(cuda.Stream, "synchronize", host_waits_for_stream),
            replaced(cuda, "synchronize", host_waits_for_device),
        ):
            yield
        self._end = self._clock.now()

    def rows(self) -> list[dict[str, Any]]:
        """For the table of collectives. The device must have finished the step."""
        rows = []
        for index, row in enumerate(self._rows):
            issued = max(0.0, self._clock.between(self._start, self._issued[index]))
            needed = self._clock.between(self._start, self._needed.get(index, self._end))
            rows.append(row | {"issued_seconds": issued, "needed_seconds": max(issued, needed)})
        return rows
