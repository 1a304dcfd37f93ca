"""Writes a folder for `from_pretrained`. Its files appear together or not at all.

There are two sources. A model in memory saves itself, with the weights that its engine hands over.
A checkpoint needs no model, engine or GPU, and one output file is in memory at a time. As a program
this takes <format> <checkpoint> <folder>.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardbench.system import disk, model_folder
from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.system.files import local_path
from shardbench.system.patching import replaced
from shardbench.training.checkpointing.direct import manifest, placeholder, store
from shardbench.training.checkpointing.direct.latest import DeepSpeedStore
from shardbench.training.checkpointing.direct.unsharded import Checkpoint, write_universal
from shardbench.training.checkpointing.state import OUTSIDE, unwrapped_name

# A model's own files, by their exact names. People publish an export, and other files in a run's
# folder may hold keys or data.
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(tokenizer|spiece|spm|sentencepiece|sentencepiece\.bpe)\.model|(vocab|merges)\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_CONFIGURATION = re.compile(
    r"((generation|adapter|quantization|processor|(video_)?preprocessor|audio_tokenizer)_)?"
    r"config\.json"
)
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ADAPTER = "adapter_model.safetensors"
_LARGEST_FILE = 5 * 10**9
_SOURCE = "shardbench_checkpoint"
"""The key under which a file of weights has the checksum of its checkpoint's manifest."""


def save_pretrained(
    model: Any,
    state: dict[str, Tensor],
    dtype: torch.dtype,
    folder: str | PathLike[str],
    **options: Any,
) -> None:
    """One rank calls this. The model saves `state` as its own, and replaces any model in `folder`.

    transformers writes the model's `dtype` into its configuration, and loads in that.
    """
    if options.get("push_to_hub"):  # transformers would name it after the folder that it is given
        options.setdefault("repo_id", Path(folder).name)
    has_dtype = hasattr(type(model), "dtype")  # PEFT's wrappers have none
    with (
        replaced(type(model), "dtype", dtype) if has_dtype else nullcontext(),
        model_folder.replacing(folder) as staged,
    ):
        model.save_pretrained(staged, state_dict=state, **options)


def export(kind: str, source: Path, target: Path) -> None:
    """Writes a checkpoint as `safetensors`, or in the universal format of `deepspeed`."""
    source, target = local_path(source), local_path(target)
    write = {"safetensors": _write_model, "deepspeed": write_universal}[kind]
    if write is _write_model and _holds_its_export(target, source):
        print(f"{target} holds this export already")
        return
    # A killed export may have left its work in a folder that was empty.
    if target.exists() and (not target.is_dir() or set(os.listdir(target)) - {".saving"}):
        raise CheckpointError(f"{target} exists already. Name a new folder")
    partial = Path(os.path.realpath(target)).with_name(f".{uuid.uuid4().hex}.part")
    path = find(source)
    try:
        with disk.filling(target, partial) as folder, Checkpoint(path) as checkpoint:
            # Count only what is sure to be written.
            adapter = (checkpoint.header.get("pretrained") or {}).get("keys")
            needed = 0
            for name, entry in checkpoint.catalogue.items():
                if write is write_universal:
                    needed += sum(checkpoint.size(name, part) for part in entry["dtypes"])
                elif not adapter or unwrapped_name(name) in adapter:
                    needed += checkpoint.size(name)
            disk.require_room(needed, disk.free_bytes(folder))
            write(checkpoint, folder)
        print(f"Exported {path}")
    except DamagedCheckpointError as error:
        advice = "To export an older one, name its folder"
        raise DamagedCheckpointError(f"{path} is damaged: {error}. {advice}") from None


def find(path: Path) -> Path:
    """A checkpoint's folder: `path`, the newest in it, or the newest in a Trainer's output_dir."""
    if store.is_checkpoint(path):
        return path
    steps = {}
    for folder in path.glob("checkpoint-*"):
        is_unfinished = (path / f".{folder.name}.unfinished").exists()
        if (number := re.fullmatch(r"checkpoint-(\d+)", folder.name)) and not is_unfinished:
            steps[folder] = int(number[1])
    for folder in (path, *sorted(steps, key=steps.__getitem__, reverse=True)):
        candidates = DeepSpeedStore(keep=None).candidates(folder, None)
        # If another Trainer has saved here since, what is left of ours is older.
        if candidates and (placeholder.is_in(folder) or not (folder / "optimizer.pt").exists()):
            store.report_passed_over(folder, candidates, is_shared=True)
            return candidates[0].path
        if any(folder.glob("*/*_states.pt")):
            raise CheckpointError(f"the latest checkpoint in {folder} is of DeepSpeed's own writer")
        if (folder / "trainer_state.json").exists():
            raise CheckpointError(f"Trainer wrote {folder} itself. Give that to from_pretrained")
    raise CheckpointError(f"{path} holds no checkpoint of the direct writer")


def copy_files(source: Path, names: re.Pattern[str], target: Path) -> int:
    """Returns how many files it has copied."""
    files = [*source.iterdir(), *source.glob("additional_chat_templates/*")]
    own = [file.relative_to(source) for file in files if file.is_file()]
    own = [name for name in own if names.fullmatch(name.as_posix())]
    for name in own:
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)
    return len(own)


def _write_model(checkpoint: Checkpoint, folder: Path) -> None:
    """`pretrained.describe` has told the checkpoint what `save_pretrained` would write."""
    from huggingface_hub import split_state_dict_into_shards_factory

    model = checkpoint.header.get("pretrained") or {"prefix": "", "files": {}}
    beside = checkpoint.path.parent
    if placeholder.is_in(beside) or (beside / "trainer_state.json").exists():
        for pattern in (TOKENIZER, _CONFIGURATION):
            copy_files(beside, pattern, folder)
    # Without DeepSpeed, Trainer has written the whole model, and we only what is trained.
    if placeholder.is_in(beside) and copy_files(beside, _WEIGHTS, folder):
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
        _write_file(checkpoint, _adapter(checkpoint, model), folder / _ADAPTER)
        return
    if not checkpoint.has_frozen:
        print("note: it was saved without its frozen weights", file=sys.stderr)

    names = {}  # in the checkpoint, by their keys in the files
    for name in checkpoint.catalogue:
        if not name.startswith(OUTSIDE):
            names[unwrapped_name(name).removeprefix(model["prefix"])] = name
    if len(names) < len(checkpoint.catalogue):
        print("note: the optimizer's parameters outside the model are left out", file=sys.stderr)
    shards = split_state_dict_into_shards_factory(
        {key: checkpoint.size(name) for key, name in names.items()},
        get_storage_size=int,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_LARGEST_FILE,
    )
    for file, keys in shards.filename_to_tensors.items():
        tensors = checkpoint.tensors([names[key] for key in keys])
        _write_file(checkpoint, {key: tensors.pop(names[key]) for key in keys}, folder / file)
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _adapter(checkpoint: Checkpoint, model: Mapping[str, Any]) -> dict[str, Tensor]:
    """An adapter may need frozen weights, such as resized embeddings, that the checkpoint omits."""
    from safetensors.torch import load_file

    keys = model["keys"]
    saved = checkpoint.tensors([n for n in checkpoint.catalogue if unwrapped_name(n) in keys])
    tensors = {keys[unwrapped_name(name)]: tensor for name, tensor in saved.items()}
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
    for key, same in model.get("tied", {}).items():
        if same in tensors:
            tensors[key] = tensors[same].clone()
    return tensors


def _write_file(checkpoint: Checkpoint, tensors: dict[str, Tensor], file: Path) -> None:
    """With a new file's usual permissions. safetensors would let only its owner read it."""
    from safetensors.torch import save_file

    file.touch()
    mode = file.stat().st_mode
    save_file(tensors, file, {"format": "pt", _SOURCE: _identity(checkpoint.path)})
    file.chmod(mode)


def _identity(checkpoint: Path) -> str:
    return str(json.loads((checkpoint / manifest.MANIFEST).read_bytes())["checksum"])


def _holds_its_export(target: Path, source: Path) -> bool:
    """So that a script may run again. The weights are compared only if they claim to be these."""
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

    try:
        with safe_open(next(target.glob("*.safetensors")), "pt") as weights:
            if (weights.metadata() or {}).get(_SOURCE) != _identity(find(source)):
                return False
    except (StopIteration, SafetensorError):
        return False

    def is_there(new: Path) -> bool:
        old = target / new.name
        if not old.exists() or new.suffix != ".safetensors":
            return old.exists() and new.read_bytes() == old.read_bytes()
        ours, theirs = load_file(new), load_file(old)  # their headers' keys come in any order
        return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)

    with tempfile.TemporaryDirectory(prefix=".", dir=target) as folder:
        with Checkpoint(find(source)) as checkpoint:
            _write_model(checkpoint, Path(folder))
        return all(map(is_there, Path(folder).iterdir()))


if __name__ == "__main__":
    try:
        export(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    except (CheckpointError, OSError) as error:
        print(f"error: cannot export {sys.argv[2]}: {error}", file=sys.stderr)
        sys.exit(2)
