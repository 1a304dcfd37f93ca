"""Converts a checkpoint. As a program it takes <format> <from> <to>.

It needs no engine and no GPU, and holds one output file in memory at a time.
"""

import json
import math
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import local_path
from shardbench.training.checkpointing import disk, model_files
from shardbench.training.checkpointing.direct import manifest, placeholder, surroundings
from shardbench.training.checkpointing.direct.latest import DeepSpeedStore
from shardbench.training.checkpointing.direct.whole import Checkpoint
from shardbench.training.checkpointing.state import OUTSIDE, WEIGHT, unwrapped_name

_LARGEST_FILE = 5 * 10**9
_TAG = "exported"
_ADAPTER = "adapter_model.safetensors"
_SOURCE = "shardbench_checkpoint"
"""The key under which a file of weights has the checksum of its checkpoint's manifest."""


def find(path: Path) -> Path:
    """A checkpoint's folder: `path`, the newest in it, or the newest in a Trainer's output_dir."""
    if surroundings.is_checkpoint(path):
        return path
    steps = {}
    for folder in path.glob("checkpoint-*"):
        is_unfinished = (path / f".{folder.name}.unfinished").exists()
        if (number := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and not is_unfinished:
            steps[folder] = int(number[1])
    for folder in (path, *sorted(steps, key=steps.__getitem__, reverse=True)):
        candidates = DeepSpeedStore(keep=None).candidates(folder, None)
        if candidates and not placeholder.is_replaced(folder):
            surroundings.report_passed_over(folder, candidates, is_shared=True)
            return candidates[0].path
        if any(folder.glob("*/*_states.pt")):
            raise CheckpointError(f"the latest checkpoint in {folder} is of DeepSpeed's own writer")
        if (folder / "trainer_state.json").exists():
            raise CheckpointError(f"Trainer wrote {folder} itself. Give that to from_pretrained")
    raise CheckpointError(f"{path} holds no checkpoint of the direct writer")


def _safetensors(checkpoint: Checkpoint, folder: Path) -> None:
    """The weights, in the files and with the index that transformers reads."""
    model = checkpoint.header.get("pretrained") or {"prefix": "", "files": {}}
    beside = checkpoint.path.parent
    if placeholder.is_in(beside) or (beside / "trainer_state.json").exists():
        for pattern in (model_files.TOKENIZER, model_files.CONFIGURATION):
            model_files.copy(beside, pattern, folder)
    # Without DeepSpeed, Trainer has written the whole model, and we only what is trained.
    if placeholder.is_in(beside) and model_files.copy(beside, model_files.WEIGHTS, folder):
        return
    if checkpoint.header.get("stock", {}).get("tensors"):
        raise CheckpointError(
            "torch.save wrote some of its weights. Load it into the model, and save that"
        )
    if "note" in model:
        print(f"note: {model['note']}", file=sys.stderr)
    for name, text in model["files"].items():
        (folder / name).write_text(text)
    if "keys" in model:
        _adapter(checkpoint, model["keys"], model.get("tied", {}), folder)
        return
    if not checkpoint.has_frozen:
        print("note: it was saved without its frozen weights", file=sys.stderr)

    exported = [name for name in checkpoint.catalogue if not name.startswith(OUTSIDE)]
    if len(exported) < len(checkpoint.catalogue):
        print("note: the optimizer's parameters outside the model are left out", file=sys.stderr)
    shards = _split_into_shards(checkpoint, exported)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = "model.safetensors"
        if len(shards) > 1:
            file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        own_keys = {name: unwrapped_name(name).removeprefix(model["prefix"]) for name in names}
        _write(checkpoint, _renamed(checkpoint, own_keys), folder / file_name)
        weight_map |= dict.fromkeys(own_keys.values(), file_name)
    if len(shards) > 1:
        total_size = sum(map(checkpoint.weight_bytes, exported))
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _adapter(
    checkpoint: Checkpoint, keys: dict[str, str], tied: dict[str, str], folder: Path
) -> None:
    """An adapter may need frozen weights, such as resized embeddings, that the checkpoint omits."""
    saved = {name: keys.get(unwrapped_name(name)) for name in checkpoint.catalogue}
    tensors = _renamed(checkpoint, {name: key for name, key in saved.items() if key})
    missing = set(keys.values()) - tensors.keys()
    beside = checkpoint.path.parent
    if missing and (beside / "trainer_state.json").exists() and (beside / _ADAPTER).exists():
        # Under ZeRO-3 Trainer may have written it without gathering the weights.
        theirs = load_file(beside / _ADAPTER)
        tensors |= {key: theirs[key] for key in missing & theirs.keys() if theirs[key].numel()}
    if missing := missing - tensors.keys():
        print(
            f"note: the adapter lacks {len(missing)} frozen tensor(s) that were not saved, such as "
            f"{min(missing)}. Give the base model the values that they had in training",
            file=sys.stderr,
        )
    tensors |= {key: tensors[same].clone() for key, same in tied.items() if same in tensors}
    _write(checkpoint, tensors, folder / _ADAPTER)


def _write(checkpoint: Checkpoint, tensors: dict[str, torch.Tensor], file: Path) -> None:
    """With a new file's usual permissions. safetensors would let only its owner read it."""
    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt", _SOURCE: _identity(checkpoint.path)})
    file.chmod(mode)


def _identity(checkpoint: Path) -> str:
    return str(json.loads((checkpoint / manifest.MANIFEST).read_bytes())["checksum"])


def _renamed(checkpoint: Checkpoint, keys: dict[str, str]) -> dict[str, torch.Tensor]:
    return {keys[name]: tensor for name, tensor in checkpoint.tensors(list(keys)).items()}


def _split_into_shards(checkpoint: Checkpoint, names: list[str]) -> list[list[str]]:
    """The names of the tensors in each file. Only a single tensor may exceed the largest size."""
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for name in names:
        size = checkpoint.weight_bytes(name)
        if shard_bytes and shard_bytes + size > _LARGEST_FILE:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += size
    return shards


def _deepspeed(checkpoint: Checkpoint, folder: Path) -> None:
    """DeepSpeed's universal format, which ZeRO stages 1 to 3 load on any number of ranks."""
    if manifest.uses_torch_save(checkpoint.path):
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
    optimizer = {
        "optimizer_state_dict": {"state": {0: {"step": step}}, "param_groups": groups},
        "param_groups": groups,
        "ds_version": version,
    }
    torch.save(optimizer | _loss_scaler(header), tagged / "zero" / "optimizer_state.pt")
    model = checkpoint.extra | {
        "module": checkpoint.tensors(header.get("buffers", [])),
        "lr_scheduler": header.get("lr_scheduler"),
        "dp_world_size": 1,
        "mp_world_size": 1,
        "ds_version": version,
    }
    model |= {"global_steps": 0, "skipped_steps": 0} | header.get("counters", {})
    for prefix in ("", "zero_pp_rank_0_"):  # below stage 3, and at it
        torch.save(model, tagged / f"{prefix}mp_rank_00_model_states.pt")
    (folder / "latest_universal").write_text(_TAG)


def _loss_scaler(header: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed pickles the scaler itself. Only a dynamic one has a state."""
    saved = header.get("loss_scaler", {})
    if not saved.get("dynamic"):
        return {}
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    scaler = DynamicLossScaler.__new__(DynamicLossScaler)
    vars(scaler).update(saved, dtype=torch.float16)
    return {"loss_scaler": scaler, "dynamic_loss_scale": True}


FORMATS: dict[str, Callable[[Checkpoint, Path], None]] = {
    "safetensors": _safetensors,
    "deepspeed": _deepspeed,
}


def export(kind: str, source: Path, target: Path) -> None:
    """Writes `source` in the format `kind`. `target` appears whole or not at all."""
    source, target = local_path(source), local_path(target)
    if kind == "safetensors" and _holds_its_export(target, source):
        print(f"{target} holds this export already")
        return
    # A killed export may have left its work in a folder that was empty.
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - {".saving"}):
        raise CheckpointError(f"{target} exists already. Name a new folder")
    partial = Path(os.path.realpath(target)).with_name(f".{uuid.uuid4().hex}.part")
    path = find(source)
    try:
        with disk.filling(target, partial) as folder, Checkpoint(path) as checkpoint:
            _require_room(checkpoint, kind, folder)
            FORMATS[kind](checkpoint, folder)
        print(f"Exported {path}")
    except DamagedCheckpointError as error:
        advice = "To export an older one, name its folder"
        raise DamagedCheckpointError(f"{path} is damaged: {error}. {advice}") from None


def _holds_its_export(target: Path, source: Path) -> bool:
    """So that a script may run again. The weights are compared only if they claim to be these."""
    try:
        file = next(target.glob("*.safetensors"))
        with safe_open(file, "pt") as weights:
            if (weights.metadata() or {}).get(_SOURCE) != _identity(find(source)):
                return False
    except (StopIteration, SafetensorError):
        return False
    with tempfile.TemporaryDirectory(prefix=".", dir=target) as folder:
        with Checkpoint(find(source)) as checkpoint:
            _safetensors(checkpoint, Path(folder))
        return all(_is_same(file, target / file.name) for file in Path(folder).iterdir())


def _is_same(new: Path, old: Path) -> bool:
    if not old.exists() or new.suffix != ".safetensors":
        return old.exists() and new.read_bytes() == old.read_bytes()
    ours, theirs = load_file(new), load_file(old)  # their headers' keys come in any order
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def _require_room(checkpoint: Checkpoint, kind: str, folder: Path) -> None:
    """It counts only what is sure to be written."""
    only_weights = kind == "safetensors"
    adapter = (checkpoint.header.get("pretrained") or {}).get("keys")
    needed = 0
    for name, entry in checkpoint.catalogue.items():
        if only_weights and adapter and unwrapped_name(name) not in adapter:
            continue
        for part in [WEIGHT] if only_weights else entry["dtypes"]:
            needed += math.prod(entry["shape"]) * checkpoint.dtype(name, part).itemsize
    disk.require_room(needed, disk.free_bytes(folder))


if __name__ == "__main__":
    try:
        export(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    except (CheckpointError, OSError) as error:
        print(f"error: cannot export {sys.argv[2]}: {error}", file=sys.stderr)
        sys.exit(2)
