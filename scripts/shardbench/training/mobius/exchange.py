"""Hands activations and their gradients from visit to visit.

NCCL lets a send block until it is received, and does not promise that two communicators progress
apart. So all ranks use one communicator, and post their transfers in one order: that of a clock on
which a visit takes one tick for each micro-batch. What a rank sends and receives at one tick is one
NCCL group, which needs only groups of the same tick on its neighbours.
"""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.training.contract.chain import MicroBatch
from shardbench.training.mobius.planning import StageLayout


class _Message(NamedTuple):
    tick: int
    """At which its sender computes it."""
    peer: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_gradient: bool


class Exchange:
    """One pass' transfers. Each `send` is the next visit's `receive`, in the same order."""

    def __init__(
        self,
        layout: StageLayout,
        rank: int,
        device: torch.device,
        stages: Sequence[int],
        batches: Sequence[MicroBatch],
    ) -> None:
        """`stages` are those of all ranks' visits, in their order."""
        self._device, self._is_alone = device, len(layout.order) == 1
        self._to_send: deque[_Message] = deque()
        self._to_receive: deque[_Message] = deque()
        self._posted: deque[tuple[int, list[Any], list[dist.P2POp]]] = deque()
        """Each group's tick and handles, and its tensors, which must live until it is done."""
        self._unposted: deque[_Message] = deque()
        """Those to receive, by tick. Where the passes turn, that is not the order of their use."""
        self._arriving: dict[_Message, list[Tensor]] = {}
        self._local: deque[Tensor | None] = deque()
        if self._is_alone:
            return

        start = -1
        idle_at = dict.fromkeys(layout.order, 0)
        for stage, next_stage in pairwise(stages):
            sender, receiver = layout.rank_of(stage), layout.rank_of(next_stage)
            start = max(start + 1, idle_at[sender])
            idle_at[sender] = start + len(batches)
            if rank not in (sender, receiver):
                continue
            queue = self._to_send if rank == sender else self._to_receive
            peer = receiver if rank == sender else sender
            usual_shape, dtype = layout.outputs[layout.stages[min(stage, next_stage)].stop - 1]
            for tick, batch in enumerate(batches, start):
                shape = tuple(batch.hidden_shape or usual_shape)
                queue.append(_Message(tick, peer, shape, getattr(torch, dtype), next_stage < stage))
        self._unposted.extend(sorted(self._to_receive, key=lambda message: message.tick))

    def send(self, tensor: Tensor | None) -> None:
        """None is the gradient of a value that the loss does not depend on."""
        if self._is_alone:
            self._local.append(tensor)
            return
        message = self._to_send.popleft()
        if tensor is None:
            tensors = [torch.zeros(message.shape, dtype=message.dtype, device=self._device)]
        else:
            tensors = [tensor.contiguous()]
        if message.is_gradient:
            tensors.append(torch.full((1,), float(tensor is not None), device=self._device))
        self._post_receives_before(message.tick)
        self._post(message.tick, [dist.P2POp(dist.isend, own, message.peer) for own in tensors])

    def receive(self) -> Tensor | None:
        if self._is_alone:
            return self._local.popleft()
        message = self._to_receive.popleft()
        self._post_receives_before(message.tick + 1)
        self._wait_until(message.tick)
        tensor, *exists = self._arriving.pop(message)
        return tensor if all(exists) else None

    def finish(self) -> None:
        """Waits until all that this rank has sent is received."""
        if self._posted:
            self._wait_until(self._posted[-1][0])

    def _post_receives_before(self, tick: int) -> None:
        while self._unposted and self._unposted[0].tick < tick:
            self._post(self._unposted[0].tick, [])

    def _post(self, tick: int, operations: list[dist.P2POp]) -> None:
        """Starts the sends in `operations`, together with the receives of the same tick."""
        while self._unposted and self._unposted[0].tick == tick:
            message = self._unposted.popleft()
            tensors = [torch.empty(message.shape, dtype=message.dtype, device=self._device)]
            if message.is_gradient:
                tensors.append(torch.empty(1, device=self._device))
            operations += [dist.P2POp(dist.irecv, own, message.peer) for own in tensors]
            self._arriving[message] = tensors
        self._posted.append((tick, dist.batch_isend_irecv(operations), operations))

    def _wait_until(self, tick: int) -> None:
        while self._posted and self._posted[0][0] <= tick:
            for handle in self._posted.popleft()[1]:
                handle.wait()
