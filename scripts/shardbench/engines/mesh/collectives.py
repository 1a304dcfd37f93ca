"""Tensor parallelism's collectives as steps of autograd. Each one's backward is its counterpart.

They take plain tensors, so that FSDP2 shards plain weights and the compiler can trace a block.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

_Collective = Callable[[Tensor, Any], Tensor]


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _gathered(tensor: Tensor, group: Any) -> Tensor:
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, tensor, group=group)
    return torch.cat(parts, -1)


def _own_part(tensor: Tensor, group: Any) -> Tensor:
    return tensor.chunk(dist.get_world_size(group), -1)[dist.get_rank(group)].contiguous()


def _unchanged(tensor: Tensor, _group: Any) -> Tensor:
    return tensor.view_as(tensor)


def _step(forward: _Collective, backward: _Collective) -> _Collective:
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
            ctx.group = group
            return forward(tensor, group)

        @staticmethod
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
            return backward(gradients[0], ctx.group), None

    def apply(tensor: Tensor, group: Any) -> Tensor:
        return cast(Tensor, Pair.apply(tensor, group))

    return apply


share = _step(_unchanged, _summed)
"""Where a tensor that all ranks have goes into work that they divide."""
add_up = _step(_summed, _unchanged)
"""Where the ranks' partial results become one."""
# These two go along the last dimension.
gather = _step(_gathered, _own_part)
scatter = _step(_own_part, _gathered)
