"""FSDP2 as torch documents it, and what any FSDP2 model has in force."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from shardbench.engines.protocol import Setup
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.settings.common import Settings
from shardbench.training.internals import private_fsdp


def shard(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    setup: Setup[Settings],
    weights: Weights,
    mesh: DeviceMesh,
    reshard_after_forward: bool = True,
) -> None:
    """fp32 shards, cast for each pass, and a unit for each block."""
    settings = setup.settings
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype=factory.DTYPES[settings.precision]),
    }
    if settings.offload_param == "cpu":
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=setup.device.type == "cuda")
    for block in blocks:  # no device ever holds the whole model
        weights.fill(block, torch.float32)
        fully_shard(block, reshard_after_forward=reshard_after_forward, **options)
    weights.fill(model, torch.float32)
    fully_shard(model, **options)


def in_force(unit: nn.Module) -> dict[str, object]:
    offload, mixed_precision = private_fsdp.ModuleSettings(unit).policies
    place = "cpu" if isinstance(offload, CPUOffloadPolicy) else "none"
    dtype = mixed_precision.param_dtype or next(unit.parameters()).dtype
    return {
        "precision": factory.PRECISIONS[dtype],
        "offload_param": place,
        "offload_optimizer": place,
    }
