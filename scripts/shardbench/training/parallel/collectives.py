"""Collectives as steps of autograd, for tensor and context parallelism.

They take plain tensors, so that FSDP2 shards plain weights and the compiler can trace a block.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_Collective = Callable[[Tensor, Any, int], Tensor]


def _summed(tensor: Tensor, group: Any, _dim: int) -> Tensor:
    # Selective recomputation may have kept the tensor. The compiler leaves the copy out.
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gathered(tensor: Tensor, group: Any, dim: int) -> Tensor:
    size = dist.get_world_size(group)
    by_rank = tensor.new_empty(size * len(tensor), *tensor.shape[1:])
    dist.all_gather_into_tensor(by_rank, tensor.contiguous(), group=group)
    dim %= tensor.dim()
    # No copy if all dimensions before `dim` have the size 1, as for the tokens of one sample.
    whole: Tensor = by_rank.unflatten(0, (size, -1)).movedim(0, dim).flatten(dim, dim + 1)
    return whole.detach()  # autograd would refuse a later write to a view


def _own_part(tensor: Tensor, group: Any, dim: int) -> Tensor:
    parts: Tensor = tensor.unflatten(dim, (dist.get_world_size(group), -1))
    own = parts.select(dim % tensor.dim(), dist.get_rank(group))
    return own.clone(memory_format=torch.contiguous_format)  # a view would hold on to the whole


def _own_part_of_sum(tensor: Tensor, group: Any, dim: int) -> Tensor:
    dim %= tensor.dim()
    by_rank = tensor.unflatten(dim, (dist.get_world_size(group), -1)).movedim(dim, 0).contiguous()
    own = tensor.new_empty(by_rank.shape[1:])
    dist.reduce_scatter_tensor(own, by_rank.flatten(0, 1), group=group)
    return own


def _gathered_mean(tensor: Tensor, group: Any, dim: int) -> Tensor:
    return _gathered(tensor / dist.get_world_size(group), group, dim)


def _exchanged(tensor: Tensor, group: Any, _dim: int) -> Tensor:
    """From (row, all of a, own b, ...) to (row, own a, all of b, ...)."""
    sent = tensor.unflatten(1, (dist.get_world_size(group), -1)).movedim(1, 0).contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.movedim(0, 2).flatten(2, 3).detach()  # as in `_gathered`


def _exchanged_back(tensor: Tensor, group: Any, dim: int) -> Tensor:
    return _exchanged(tensor.transpose(1, 2), group, dim).transpose(1, 2)


def _unchanged(tensor: Tensor, _group: Any, _dim: int) -> Tensor:
    return tensor.view_as(tensor)


def _step(forward: _Collective, backward: _Collective) -> Callable[..., Tensor]:
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor, group: Any, dim: int) -> Tensor:
            ctx.group, ctx.dim = group, dim
            return forward(tensor, group, dim)

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
            return backward(gradients[0], ctx.group, ctx.dim), None, None

    def apply(tensor: Tensor, group: Any, dim: int = -1) -> Tensor:
        result: Tensor = Pair.apply(tensor, group, dim)
        return result

    return apply


share = _step(_unchanged, _summed)
"""Where a tensor that all ranks have goes into work that they divide."""
add_up = _step(_summed, _unchanged)
"""Where the ranks' partial results become one."""
# The others take equal parts along a dimension, by default the last.
gather = _step(_gathered, _own_part)
scatter = _step(_own_part, _gathered)
gather_to_share = _step(_gathered, _own_part_of_sum)
"""`gather` and then `share`, with half the traffic."""
add_up_and_scatter = _step(_own_part_of_sum, _gathered)
# For ranks whose gradients are averaged afterwards.
add_up_to_share = _step(_summed, _summed)
scatter_and_average = _step(_own_part, _gathered_mean)
exchange = _step(_exchanged, _exchanged_back)


def padded(tensor: Tensor, length: int, dim: int) -> Tensor:
    """With zeros at its end, since the parts of a collective must be equal."""
    missing = length - tensor.shape[dim]
    after = (0, 0) * (tensor.dim() - 1 - dim % tensor.dim())
    return torch.nn.functional.pad(tensor, (*after, 0, missing)) if missing else tensor


def sum_in_place(tensors: Sequence[Tensor], group: Any) -> None:
    """Over the group's ranks, with one collective. Small tensors add up in fp32."""
    if len(tensors) == 1:
        dist.all_reduce(tensors[0], group=group)
    elif tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors]).float()
        dist.all_reduce(flat, group=group)
        for tensor, total in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))
