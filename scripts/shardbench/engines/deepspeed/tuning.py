"""What `tuned: true` changes in DeepSpeed. Every weight is still sharded, gathered and released."""

from typing import Any

import deepspeed
import torch
from torch import Tensor

from shardbench.engines.updater import squared_norms
from shardbench.experiment import costs
from shardbench.experiment.settings import Settings
from shardbench.models import factory

_SMALLEST_BUCKET = 5_000_000


def applies(settings: Settings) -> bool:
    """Whether the run takes the tuned ZeRO-3 path."""
    return settings.tuned and settings.zero_stage == 3


def is_flat(settings: Settings) -> bool:
    """Blocks that cannot be flat are gathered whole instead, as leaf modules."""
    return applies(settings) and factory.is_flat(settings)


def unit_parameters(settings: Settings) -> int:
    return costs.blocks_per_unit(settings.model) * costs.block_parameters(settings.model)


def keys(settings: Settings) -> dict[str, Any]:
    tuned: dict[str, Any] = {"timers.throughput.enabled": False}  # it waits for the device
    if is_flat(settings):
        tuned |= {
            # It replaces F.linear to keep autograd from holding weights, as flat blocks do anyway.
            "zero_optimization.memory_efficient_linear": False,
            # A bucket of one flat gradient is reduced where it lies, which saves two copies.
            "zero_optimization.reduce_bucket_size": max(
                unit_parameters(settings), _SMALLEST_BUCKET
            ),
            "zero_optimization.contiguous_gradients": False,
        }
    return tuned


def adjust(engine: Any) -> None:
    deepspeed.utils.nvtx.enable_nvtx = False
    engine.optimizer.get_grad_norm_direct = _gradient_norm


def _gradient_norm(gradients: list[Tensor], _parameters: object) -> Tensor:
    """DeepSpeed copies each gradient to fp64 to take its norm, whether or not it clips."""
    total = squared_norms(gradients).sum()
    torch.distributed.all_reduce(total)
    return total.sqrt().nan_to_num(nan=-1.0, posinf=-1.0)  # -1 is DeepSpeed's mark for overflow
