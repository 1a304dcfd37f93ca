"""Tensor parallelism's collectives as steps of autograd. Each one's backward is its counterpart.

They take plain tensors, so that FSDP2 shards plain weights and the compiler can trace a block.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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


class Share(torch.autograd.Function):
    """Where a tensor that all ranks have goes into work that they divide."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _summed(gradients[0], ctx.group), None


class Sum(torch.autograd.Function):
    """Where the ranks' partial results become one."""

    @staticmethod
    def forward(_ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


class Gather(torch.autograd.Function):
    """Along the last dimension."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _gathered(tensor, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _own_part(gradients[0], ctx.group), None


class Scatter(torch.autograd.Function):
    """Along the last dimension."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _own_part(tensor, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _gathered(gradients[0], ctx.group), None
