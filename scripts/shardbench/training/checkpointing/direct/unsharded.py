"""A checkpoint's tensors in their full shapes, without an engine."""

import math
from contextlib import AbstractContextManager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.direct import manifest
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.state import WEIGHT, Cut, Piece, part_name

_TAG = "exported"


class Checkpoint(AbstractContextManager["Checkpoint"]):
    def __init__(self, path: Path) -> None:
        self.path = path
        records = manifest.read(path)
        self.reader = Reader(path, records)
        self.header: dict[str, Any] = records[0]["header"]
        self.extra: dict[str, Any] = records[0]["extra"]
        self.has_frozen: bool = records[0].get("has_frozen", True)
        self._cuts = {name: Cut(**cut) for name, cut in self.header.get("cuts", {}).items()}
        self.catalogue = dict(self.reader.catalogue)
        for name, cut in self._cuts.items():
            entries = [self.catalogue.pop(part) for part in self._parts(name)]
            shape = list(entries[0]["shape"])
            shape[cut.dim] = sum(entry["shape"][cut.dim] for entry in entries)
            self.catalogue[name] = entries[0] | {"shape": shape}

    def dtype(self, name: str, kind: str = WEIGHT) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.catalogue[name]["dtypes"][kind])
        return dtype

    def size(self, name: str, kind: str = WEIGHT) -> int:
        """In bytes."""
        elements: int = math.prod(self.catalogue[name]["shape"])
        return elements * self.dtype(name, kind).itemsize

    def tensors(self, names: list[str], kind: str = WEIGHT) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            for part in self._parts(name):
                shape = self.reader.catalogue[part]["shape"]
                tensors[part] = torch.empty(shape, dtype=self.dtype(name, kind))
        pieces = [Piece(kind, name, 0, tensor.view(-1)) for name, tensor in tensors.items()]
        self.reader.read(pieces)
        del pieces  # so that each part is freed once it is joined
        for name in names:
            if name in self._cuts:
                parts = [tensors.pop(part) for part in self._parts(name)]
                tensors[name] = self._cuts[name].join(parts)
        return tensors

    def _parts(self, name: str) -> list[str]:
        """The names under which a tensor is saved."""
        if name not in self._cuts:
            return [name]
        count = self._cuts[name].parts
        return [part_name(name, index, count) for index in range(count)]

    def __exit__(self, *_: object) -> None:
        self.reader.close()


def write_universal(checkpoint: Checkpoint, folder: Path) -> None:
    """DeepSpeed's universal format, which ZeRO stages 1 to 3 load on any number of ranks.

    It is for the installed DeepSpeed. Up to 0.20.3 stage 3 needs files of its own, and later
    versions refuse a folder that has those beside the lower stages'.
    """
    from packaging.version import Version

    if manifest.body_of(checkpoint.path)["format_version"] > manifest.VERSION_WITHOUT_TORCH_SAVE:
        raise CheckpointError("torch.save wrote a part of its state, so only its weights export")
    header, tagged = checkpoint.header, folder / _TAG
    groups = [group | {"params": [number]} for number, group in enumerate(header["groups"])]
    step = 0.0
    for name, entry in checkpoint.catalogue.items():
        parameter_folder = tagged / "zero" / name
        parameter_folder.mkdir(parents=True)
        for kind in entry["dtypes"]:
            tensor = checkpoint.tensors([name], kind)[name]
            stem = "fp32" if kind == WEIGHT else kind
            torch.save({"param": tensor}, parameter_folder / f"{stem}.pt")
        if "step" in entry["scalars"]:
            step = entry["scalars"]["step"]
            torch.save(step, parameter_folder / "step.pt")
    version = metadata.version("deepspeed")
    optimizer: dict[str, Any] = {"param_groups": groups, "ds_version": version}
    prefixes = [""]
    if Version(version).release <= (0, 20, 3):
        optimizer["optimizer_state_dict"] = {"state": {0: {"step": step}}, "param_groups": groups}
        prefixes.append("zero_pp_rank_0_")
    if header.get("loss_scaler", {}).get("dynamic"):  # DeepSpeed pickles the scaler itself
        from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

        scaler = DynamicLossScaler.__new__(DynamicLossScaler)
        vars(scaler).update(header["loss_scaler"], dtype=torch.float16)
        optimizer |= {"loss_scaler": scaler, "dynamic_loss_scale": True}
    torch.save(optimizer, tagged / "zero" / "optimizer_state.pt")
    model = checkpoint.extra | {
        "module": checkpoint.tensors(header.get("buffers", [])),
        "lr_scheduler": header.get("lr_scheduler"),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": version,
    }
    model |= {"global_steps": 0, "skipped_steps": 0} | header.get("counters", {})
    for prefix in prefixes:
        torch.save(model, tagged / f"{prefix}mp_rank_00_model_states.pt")
    (folder / "latest_universal").write_text(_TAG)
