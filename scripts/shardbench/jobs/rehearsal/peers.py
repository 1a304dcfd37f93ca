"""Stands in for the other ranks: it gives each collective a result like the real one.

Zeros or NaN would draw less power, and so raise a GPU's clock, and equal values would send every
token to the same experts. So the peers are taken to be like this rank: their shards are copies of
its own, and their gradients and activations are as large. Each result takes at most as many passes
over memory as the real collective, but for the shards of a mixture of experts.
"""

import math
import re
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.jobs.rehearsal.timeline import Timeline
from shardbench.training.optim.master import local

Finish = Callable[[], None] | None
"""What waiting for a collective does. None if it has blocked."""
_Rows = Tensor | Sequence[Tensor]
"""A part for each rank of a group, in one tensor or in a list."""

_MOST_STATISTICS = 16  # a tensor of so few numbers holds counts, norms or losses
_RECEIVED_GRADIENT = 1e-4  # small, and still a normal number in fp16
_ROUTES = re.compile("expert|router|moe", re.IGNORECASE)
_INTEGERS = {torch.bfloat16: torch.int16, torch.float16: torch.int16, torch.float32: torch.int32}


class Peers:
    def __init__(self, device: torch.device) -> None:
        self.timeline: Timeline | None = None
        """Set while a step is recorded."""
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._generator = torch.Generator(device).manual_seed(0)
        self._unsharded: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._has_experts = False

    def meet(self, network: nn.Module) -> None:
        """Call it once the engine is built."""
        self._has_experts = any(_ROUTES.search(name) for name, _ in network.named_parameters())
        with torch.no_grad():
            self._unsharded.update(local(own).untyped_storage() for own in network.parameters())

    def all_gather(
        self, group: Any, overlaps: bool, outputs: Sequence[_Rows], inputs: Sequence[Tensor]
    ) -> Finish:
        def fill() -> None:
            for output, own in zip(outputs, inputs, strict=True):
                self._gather(output, own.data, group.rank(), group.size())

        return self._start("all_gather", _bytes(outputs), group, overlaps, fill)

    def _gather(self, output: _Rows, own: Tensor, index: int, ranks: int) -> None:
        if not own.numel():
            return
        if not isinstance(output, Tensor):
            for part in output:
                if part.untyped_storage() not in self._unsharded or part is output[index]:
                    _repeat_into(part.data, own)
            return
        own, rows = own.reshape(-1), output.data.view(ranks, -1)
        if rows[index].data_ptr() != own.data_ptr():
            rows[index].copy_(own)
        # ZeRO-1 and 2 gather into the weights themselves, where the peers' shards are at hand.
        if output.untyped_storage() in self._unsharded:
            return
        varies = self._has_experts and own.dtype in _INTEGERS and len(own) > _MOST_STATISTICS
        for first, others in ((0, rows[:index]), (index + 1, rows[index + 1 :])):
            if not len(others):
                continue
            if not varies:
                _widened(others, own).copy_(_widened(own, others))
                continue
            # Copies of a router's shard would score several experts alike. So each peer's signs are
            # a hash of the values' bits, which is the same wherever in a buffer a weight lies.
            bits = _INTEGERS[own.dtype]
            factors = _odd_factors(ranks, bits, own.device)[first : first + len(others)]
            torch.mul(own.view(bits), factors, out=others.view(bits))
            torch.copysign(own, others, out=others)

    def reduce_scatter(
        self,
        group: Any,
        overlaps: bool,
        outputs: Sequence[Tensor],
        inputs: Sequence[_Rows],
        sums: bool,
    ) -> Finish:
        def fill() -> None:
            for output, whole in zip(outputs, inputs, strict=True):
                rows = whole.data.reshape(group.size(), -1) if isinstance(whole, Tensor) else whole
                own = rows[group.rank()].data.view_as(output)
                if sums and own.is_floating_point():  # the size of a sum of independent terms
                    torch.mul(own, math.sqrt(group.size()), out=output.data)
                else:
                    torch.mul(own, group.size() if sums else 1, out=output.data)

        return self._start("reduce_scatter", _bytes(inputs), group, overlaps, fill)

    def all_reduce(
        self,
        group: Any,
        overlaps: bool,
        tensors: Sequence[Tensor],
        sums: bool,
        kind: str = "all_reduce",
    ) -> Finish:
        """Activations and gradients stay as they are. Tensor parallelism sums them on the compute
        stream, where any pass over them would count as computation."""
        counts = [t for t in tensors if t.numel() <= _MOST_STATISTICS or not t.is_floating_point()]

        def fill() -> None:
            for tensor in counts if sums else ():
                if tensor.dtype != torch.bool:
                    tensor.data.mul_(group.size())

        return self._start(kind, _bytes(tensors), group, overlaps, fill)

    def all_to_all(
        self, group: Any, overlaps: bool, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Finish:
        """Each peer sends what it is sent, so that counts which went ahead hold for the data."""

        def fill() -> None:
            for output, own in zip(outputs, inputs, strict=True):
                _repeat_into(output.data, own.data)

        return self._start("all_to_all", _bytes(inputs), group, overlaps, fill)

    def receive(self, group: Any, overlaps: bool, tensors: Sequence[Tensor]) -> Finish:
        def fill() -> None:
            for tensor in tensors:
                if not tensor.is_floating_point():  # torch's stages vote on their shapes
                    tensor.data.fill_(1)
                    continue
                deviation = 1.0 if tensor.requires_grad else _RECEIVED_GRADIENT
                tensor.data.normal_(0, deviation, generator=self._generator)

        return self._start("receive", _bytes(tensors), group, overlaps, fill)

    def unchanged(self, group: Any, overlaps: bool, tensors: Sequence[Tensor], kind: str) -> Finish:
        """A send, or a broadcast: a rehearsed rank is the first of those that share its weights."""
        return self._start(kind, _bytes(tensors), group, overlaps, lambda: None)

    def _start(
        self, kind: str, size: int, group: Any, overlaps: bool, fill: Callable[[], None]
    ) -> Finish:
        """As NCCL does, it works on the caller's stream unless the collective is asynchronous."""
        timeline, issued = self.timeline, set()
        if timeline and group.size() > 1:
            first, second = dist.get_process_group_ranks(group)[:2]
            issued = {timeline.issue(kind, size, group.size(), abs(second - first), overlaps)}
        filled = None
        if overlaps and self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                fill()
            filled = self._stream.record_event()
        else:
            fill()

        def finish(_holds_the_tensors: object = fill) -> None:
            if timeline:
                timeline.follow(issued)
            if filled is not None:
                torch.cuda.current_stream().wait_event(filled)

        return finish if overlaps else None


def _bytes(tensors: Sequence[_Rows]) -> int:
    return sum(own.nbytes if isinstance(own, Tensor) else _bytes(own) for own in tensors)


def _widened(tensor: Tensor, other: Tensor) -> Tensor:
    """In words of 8 bytes if both allow it, since a broadcasting copy is not vectorised."""
    for own in (tensor, other):
        if own.storage_offset() * own.itemsize % 8 or own.shape[-1] * own.itemsize % 8:
            return tensor
    return tensor.view(torch.int64)


def _repeat_into(output: Tensor, values: Tensor) -> None:
    if output.numel() == values.numel():
        output.copy_(values.reshape(output.shape))
    elif values.numel():
        repeats = math.ceil(output.numel() / values.numel())
        output.copy_(values.reshape(-1).repeat(repeats)[: output.numel()].view(output.shape))
    else:  # it has sent nothing, so all that it has is something finite
        output.fill_(1)


@cache
def _odd_factors(ranks: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[ranks, 1]"""
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    drawn = torch.randint(limits.min, limits.max, (ranks, 1), dtype=dtype, generator=generator)
    return (drawn | 1).to(device)
