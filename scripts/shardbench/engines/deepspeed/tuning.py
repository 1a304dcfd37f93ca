"""What `tuned: true` changes inside ZeRO-3. What is sharded, gathered and sent stays the same."""

from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_modules
from torch import Tensor

from shardbench.engines.protocol import Setup
from shardbench.models.base import Model


def before_initialize(model: Model, setup: Setup) -> None:
    # One gather and one set of hooks for each block, instead of one for each of its layers.
    set_z3_leaf_modules(model, list({type(block) for block in model.blocks}))
    if setup.settings.offload_param != "nvme":
        partition_parameters.NoGatherHandle = _Local
        partition_parameters.NoGatherCoalescedHandle = _Local


def after_initialize(engine: Any) -> None:
    engine.optimizer.get_grad_norm_direct = _gradient_norm


class _Local:
    """The "gather" of a single rank. DeepSpeed's makes the host wait for the stream each time.

    The caller already orders the compute stream after this one. With parameters on NVMe the wait
    also protects a buffer from reuse, so there it stays.
    """

    def __init__(self, parameters: Any) -> None:
        self._parameters = parameters if isinstance(parameters, list) else [parameters]
        for p in self._parameters:
            p.data = p.ds_tensor.data.to(p.device, non_blocking=True).view(p.ds_shape)

    def wait(self, **_: object) -> None:
        for parameter in self._parameters:
            parameter.ds_status = ZeroParamStatus.AVAILABLE
        self._parameters = []


def _gradient_norm(gradients: list[Tensor], _parameters: object) -> Tensor:
    """DeepSpeed copies each gradient to fp64 to take its norm, whether or not it clips."""
    squares = torch.stack(torch._foreach_norm(gradients, 2, dtype=torch.float32)).double().square()
    total = squares.sum()
    torch.distributed.all_reduce(total)
    return total.sqrt().nan_to_num(nan=-1.0, posinf=-1.0)  # -1 is DeepSpeed's mark for overflow
