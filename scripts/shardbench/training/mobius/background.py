"""Updates the layers that live on the host, beside the passes.

The host updates most of each layer. The device takes the rest, whose state goes there and back in
chunks, through staging buffers, with the bandwidth that the weights leave unused.
"""

import heapq
import itertools
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch

from shardbench.training.checkpointing import threads
from shardbench.training.mobius.link import Event, Link, StepRecord, TimedSpan
from shardbench.training.mobius.slabs import ALIGNMENT
from shardbench.training.mobius.updates import SlabOperands, SlabOptimizer, UpdateStep

_LANES = 3  # one chunk is uploaded, one is updated and one is downloaded
_BYTES_PER_WEIGHT = 22  # of a chunk, at most: the operands, and the gradient and master in fp32


class _Work:
    """A call for another thread to run. Its result or its error goes to `done`."""

    def __init__(self, function: Callable[..., list[Event]], *arguments: object) -> None:
        self._function = partial(function, *arguments)
        self.done: Future[list[Event]] = Future()

    def run(self) -> None:
        try:
            self.done.set_result(self._function())
        except BaseException as error:
            self.done.set_exception(error)


class _Task(NamedTuple):
    """One slab's update, or its moments. Tasks sort in the order in which they are needed."""

    is_for_backward: bool
    place: int
    """The layer's, in the pass that needs it."""
    sequence: int
    downloaded: Event
    work: _Work


class Background:
    def __init__(
        self, link: Link, optimizer: SlabOptimizer, dtype: torch.dtype, share: float, staging: int
    ) -> None:
        """The device takes `share` of each update, in buffers of `staging` bytes in all."""
        self._link, self._optimizer, self._share = link, optimizer, share
        self._chunk_size = max(1, staging // _LANES // _BYTES_PER_WEIGHT // ALIGNMENT) * ALIGNMENT
        lanes = []
        if share:
            zeros = partial(torch.zeros, device=link.device)
            for number in range(1, _LANES + 1):
                buffers = optimizer.blank(self._chunk_size, dtype, zeros)
                lanes.append((f"device update {number}", buffers))
        self._lanes = itertools.cycle(lanes)
        link.host_waits(link.now())  # other streams use the buffers, so their zeros must be written

        self._submitted: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        # The device's share has a thread of its own: queueing a layer's chunks takes Python a
        # quarter of the time of the host's share.
        self._device_work: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._sequence = itertools.count()
        self._threads = [
            threads.start(serve, "mobius-updates", link.device)
            for serve in (self._serve_host, self._serve_device)
        ]

    def submit(
        self,
        layer: int,
        name: str,
        downloaded: Event,
        operands: SlabOperands,
        step: UpdateStep,
        late_moments: bool = False,
    ) -> list[Future[list[Event]]]:
        """Queues an update, whose gradient is on the host once `downloaded` has passed.

        The first future is done with the host's share. It gives the events that end the device's.
        With `late_moments`, the host stores its moments once it has no weights to make, and a
        second future is done with those. Until then the gradient must stay as it is.
        """
        cut = int(operands.size * self._share) // ALIGNMENT * ALIGNMENT
        for_device, for_host = operands.part(0, cut), operands.part(cut, operands.size)
        record = self._link.record
        record.bytes["upload"] += sum(tensor.nbytes for tensor in for_device.inputs)
        record.bytes["download"] += sum(tensor.nbytes for tensor in for_device.outputs)
        on_host = partial(self._optimizer.apply, for_host, step)
        if late_moments:
            on_host = partial(self._optimizer.apply_half, "weights", for_host, step)
        weights = _Work(self._update, name, for_device, on_host, step, record)
        self._submitted.put(_Task(False, layer, next(self._sequence), downloaded, weights))
        if not late_moments:
            return [weights.done]
        moments = _Work(self._store_moments, name, for_host, step, record)
        self._submitted.put(_Task(True, -layer, next(self._sequence), downloaded, moments))
        return [weights.done, moments.done]

    def _update(
        self,
        name: str,
        for_device: SlabOperands,
        on_host: Callable[[], None],
        step: UpdateStep,
        record: StepRecord,
    ) -> list[Event]:
        device_work = _Work(self._update_on_device, name, for_device, step, record)
        self._device_work.put(device_work)
        start = time.perf_counter()
        on_host()
        record.spans.append(TimedSpan("host update", name, start, time.perf_counter()))
        return device_work.done.result()

    def _store_moments(
        self, name: str, operands: SlabOperands, step: UpdateStep, record: StepRecord
    ) -> list[Event]:
        start = time.perf_counter()
        self._optimizer.apply_half("moments", operands, step)
        end = time.perf_counter()
        record.spans.append(TimedSpan("host update", f"moments of {name}", start, end))
        return []

    def _update_on_device(
        self, name: str, operands: SlabOperands, step: UpdateStep, record: StepRecord
    ) -> list[Event]:
        """Queues each chunk's upload, update and download. Returns each lane's last event."""
        link, ends = self._link, {}
        for chunk in operands.chunks(self._chunk_size):
            lane, buffers = next(self._lanes)
            staged = buffers.part(0, chunk.size)
            with link.on_stream(lane):
                start = link.now()
                for target, source in zip(staged.inputs, chunk.inputs, strict=True):
                    target.copy_(source, non_blocking=True)
                self._optimizer.apply(staged, step)
                for target, source in zip(chunk.outputs, staged.outputs, strict=True):
                    target.copy_(source, non_blocking=True)
                ends[lane] = link.now(awaited=True)
            record.spans.append(TimedSpan(lane, name, start, ends[lane]))
        return list(ends.values())

    def _serve_host(self) -> None:
        """Of the tasks whose gradients are downloaded, takes the one that is needed first.

        Tasks come long before their gradients, since Python runs ahead of the device.
        """
        downloading: deque[_Task] = deque()
        ready: list[_Task] = []  # a heap
        while True:
            # Take in all new tasks. Block for one only if there is nothing else to do.
            while not (downloading or ready) or not self._submitted.empty():
                task = self._submitted.get()
                if task is None:
                    return
                downloading.append(task)
            try:
                # Move on those whose download has ended. If none is ready, wait for the next.
                while downloading and (
                    not ready or self._link.has_passed(downloading[0].downloaded)
                ):
                    heapq.heappush(ready, downloading.popleft())
                    self._link.host_waits(ready[0].downloaded)
            except RuntimeError as error:  # the device has failed
                heapq.heappop(ready).work.done.set_exception(error)
            else:
                heapq.heappop(ready).work.run()

    def _serve_device(self) -> None:
        while work := self._device_work.get():
            work.run()

    def close(self) -> None:
        self._submitted.put(None)
        self._device_work.put(None)
        for thread in self._threads:
            thread.join()
