"""A cheaper norm and update for DeepSpeed's ZeRO-3 optimizer.

DeepSpeed keeps the loss scale, which its configuration and its checkpoints describe, and so it
also turns the norm into the divisor of the gradients.
"""

from typing import Any

import torch
from torch import Tensor

from shardbench.training.internals import private_deepspeed, private_zero
from shardbench.training.optim import adam
from shardbench.training.optim.clipping import global_norm, squared_norms
from shardbench.training.tuning.fallbacks import Fallbacks


def use_lean_norm(zero: Any) -> None:
    """DeepSpeed copies each gradient to fp64 to take its norm, whether or not it clips."""

    def norm(_original: object, gradients: list[Tensor], _parameters: object) -> Tensor:
        total = global_norm(squared_norms(gradients).sum(), zero.dp_process_group)
        return total.nan_to_num(nan=-1.0, posinf=-1.0)  # -1 is DeepSpeed's mark for overflow

    private_deepspeed.replace(zero, "get_grad_norm_direct", norm)


def fuse(zero: Any, fallbacks: Fallbacks) -> None:
    """Replaces DeepSpeed's update by the fused one, or notes why it cannot."""
    reason = adam.why_not_fused(zero.optimizer)
    if zero.master_weights_and_grads_dtype != torch.float32:
        reason = "the master weights are not in fp32"
    if reason:
        fallbacks.add("update", reason)
        return
    fused = adam.FusedAdam(zero.optimizer, fallbacks)

    def update(index: int, divisor: Tensor | float) -> None:
        master = zero.fp32_partitioned_groups_flat[index]
        # A sub-group's gradient partitions lie end to end, so a view from the first spans them all.
        parameters, partitions = zero.fp16_groups[index], private_zero.gradient_partitions(zero)
        first_partition = partitions[parameters[0].ds_id]
        for parameter in parameters:
            if not parameter.requires_grad:  # frozen since, which DeepSpeed counts as zero
                partitions[parameter.ds_id].zero_()
        operands = adam.Operands(
            group=zero.optimizer.param_groups[zero.sub_group_to_group_id[index]],
            master=master,
            gradient=first_partition.as_strided(master.shape, (1,)),
            weights=zero.fp16_partitioned_groups_flat[index],
        )
        fused.step([operands], 1 / torch.as_tensor(divisor, dtype=torch.float64))

    def applies() -> bool:
        """The program may add a hook, or change a group's options, at any time."""
        if reason := adam.why_not_fused(zero.optimizer):
            fallbacks.add("update", reason)
        return not reason

    private_zero.replace_update(zero, applies, update)
