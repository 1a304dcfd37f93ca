"""Loads one of DeepSpeed's own checkpoints into an engine that swaps to NVMe.

With the optimizer there, `load_checkpoint` only copies swap files that a new engine does not know
of, so Adam starts afresh without a word. With the parameters there, it fails. The files hold all
that is needed, so we let it restore its counters and fill the ZeRO state ourselves.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import restoring
from shardbench.training.checkpointing.deepspeed.source import DeepSpeedSource
from shardbench.training.checkpointing.state import WEIGHT, Unit, tensors_of
from shardbench.training.internals import private_deepspeed, private_zero_state


@torch.no_grad()
def load(engine: Any, folder: Path, tag: str) -> tuple[str | None, Any]:
    """Returns what `load_checkpoint` does: the checkpoint's path, and the client's state."""
    with private_deepspeed.zero_state_not_loaded(engine):
        loaded, client = engine.load_checkpoint(str(folder), tag)
    zero, rank = engine.optimizer, dist.get_rank()
    saved = private_deepspeed.saved_zero_states(engine, folder, tag)[rank]
    for name in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(zero, name, saved[name])
    optimizer = saved["optimizer_state_dict"]
    for group, settings in zip(zero.optimizer.param_groups, optimizer["param_groups"], strict=True):
        group.update(settings, params=group["params"])

    subgroups = {master: index for index, master in enumerate(zero.fp32_partitioned_groups_flat)}
    swap_folders = sorted((folder / tag / "offloaded_tensors").glob("rank*"))
    for units in DeepSpeedSource(engine).units_to_fill():
        for unit in units:
            index = subgroups[unit.master]
            state = {WEIGHT: saved["fp32_flat_groups"][index]} | optimizer["state"].get(index, {})
            tensors = {k: v for k, v in state.items() if isinstance(v, Tensor) and v.dim()}
            scalars = {key: value for key, value in state.items() if key not in tensors}
            restoring.set_state(unit, dict.fromkeys(tensors, "float32"), scalars)
            for kind, target in tensors_of(unit).items():
                if private_zero_state.is_on_nvme(zero, index):
                    _read(swap_folders[rank] / _swap_file_name(unit, kind), target)
                else:
                    target.copy_(tensors[kind])
    return loaded, client


def _swap_file_name(unit: Unit, kind: str) -> str:
    name = f"{unit.master.ds_id}.tensor.swp"  # type: ignore[attr-defined]
    return name if kind == WEIGHT else f"{kind}-{name}"


def _read(path: Path, target: Tensor) -> None:
    buffer = target.detach().view(torch.uint8).numpy().data
    with path.open("rb") as file:
        if file.readinto(buffer) != len(buffer):
            raise CheckpointError(f"{path} is too short")
