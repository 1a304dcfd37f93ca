"""Has DeepSpeed's own hooks gather one block at a time, for what the units do not cover."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import deepspeed
import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardbench.training.contract import structure
from shardbench.training.internals import private_torch, private_zero
from shardbench.training.tuning import patches
from shardbench.training.tuning.zero.configuration import Limits


class _Place(NamedTuple):
    """Where a view lies within a parameter."""

    parameter: Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def install(engine: Any, blocks: Sequence[nn.Module]) -> None:
    # DeepSpeed's leaf modules would do the same, but lose the first block's gradients if its
    # input needs none, as behind a frozen embedding.
    zero = engine.optimizer
    private_zero.remove_module_hooks(zero, [m for b in blocks for m in structure.descendants(b)])
    for block in blocks:
        own = set(block.parameters(recurse=False))
        for parameter in block.parameters():
            if parameter not in own:
                deepspeed.zero.register_external_parameter(block, parameter)
        gather = partial(zero.parameter_offload.pre_sub_module_backward_function, block)
        wrapper = partial(_forward, list(block.parameters()), gather)
        patches.of(engine.module).wrap_forward(block, wrapper)
    # With fewer hooks the prefetcher never gets far ahead, and so would keep less for the backward
    # pass. Parameters on NVMe must go at once, since each holds one of a few buffers.
    if not zero.params_in_nvme_and_cpu:
        private_zero.set_reuse_distance(zero, int(2 * Limits(engine).kept_parameters))


def _forward(
    parameters: Sequence[Any],
    gather: Callable[[], None],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Autograd would keep views of the gathered weights, and so defeat their release.

    It is given their places instead, and finds them in the copy gathered for the backward pass.
    """
    # Only the innermost hooks are called, so all else goes on to those around the block.
    outer_hooks = private_torch.saved_tensors_hooks_in_force()
    pack_other, unpack_other = outer_hooks or (Tensor.detach, lambda tensor: tensor)
    extents = [(parameter, parameter.data_ptr(), parameter.nbytes) for parameter in parameters]

    def pack(tensor: Tensor) -> Any:
        address = tensor.data_ptr()
        for parameter, start, nbytes in extents:
            if start <= address < start + nbytes:
                offset = (address - start) // tensor.itemsize
                return _Place(parameter, tensor.shape, tensor.stride(), offset)
        return pack_other(tensor)

    def unpack(packed: Any) -> Tensor:
        # DeepSpeed's hook on the output misses a dataclass, and a loss on a value from within.
        if any(p.ds_status is not ZeroParamStatus.AVAILABLE for p in parameters):
            gather()
        if not isinstance(packed, _Place):
            return unpack_other(packed)
        weights = packed.parameter.data
        offset = int(weights.storage_offset()) + packed.offset
        return weights.as_strided(packed.shape, packed.stride, offset)

    with saved_tensors_hooks(pack, unpack):
        return forward(*args, **kwargs)
