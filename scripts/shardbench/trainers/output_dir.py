"""A Trainer's folders `checkpoint-<step>`, and which of them are whole.

Trainer fills such a folder in place. From before its first file until its last is durable, an
empty file `.checkpoint-<step>.unfinished` stands beside it.
"""

import json
import re
import shutil
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import safetensors
from transformers.trainer_utils import rotate_checkpoints

from shardbench.checkpointing.direct import placeholder, store
from shardbench.checkpointing.disk import make_durable
from shardbench.system.files import fsync

_NAME = re.compile(r"checkpoint-(\d+)")
_STATE = "trainer_state.json"  # Trainer writes it last
_READERS: dict[str, Callable[[Path], object]] = {
    _STATE: lambda file: json.loads(file.read_bytes()),
    "*.safetensors": lambda file: safetensors.safe_open(file, "pt"),
    "*.pt*": lambda file: zipfile.ZipFile(file).close(),  # torch.save's, also as .pth
}


def _mark(folder: Path) -> Path:
    return folder.absolute().with_name(f".{folder.absolute().name}.unfinished")


def _is_whole(folder: Path) -> bool:
    return (folder / _STATE).exists() and not _mark(folder).exists()


def _step(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def newest_whole(output_dir: Path, before: int | None = None) -> Path | None:
    by_step = {}
    for folder in output_dir.glob("checkpoint-*"):
        step = _step(folder)
        if step is not None and (before is None or step < before) and _is_whole(folder):
            by_step[step] = folder
    return by_step[max(by_step)] if by_step else None


def whole_before(folder: Path) -> Path | None:
    return newest_whole(folder.parent, before=_step(folder))


def to_resume_from(asked: Path | None, output_dir: Path) -> Path | None:
    """The folder that was asked for, or else the last one. None means to start from step 0.

    Scripts find the last folder with `get_last_checkpoint`, which takes an unfinished one too.
    """
    if asked is None:
        whole = newest_whole(output_dir)
        if whole is None and not any(output_dir.glob(".checkpoint-*.unfinished")):
            raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
    elif _mark(asked).exists():
        whole = whole_before(asked)
        _say(f"{asked} was not finished")
    else:
        return asked
    _say(f"resuming from {whole}" if whole else "no save was finished, so training starts again")
    return whole


def unreadable_file(folder: Path) -> Path | None:
    """One of the files that Trainer wrote itself. They have no checksums, but a cut one shows."""
    for pattern, read in _READERS.items():
        for file in sorted(folder.glob(pattern)):
            try:
                read(file)
            except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError):
                return file
    return None


def begin(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    _mark(folder).touch()
    fsync(folder.parent)
    # An earlier run's save would be resumed from, should this one write only the model.
    placeholder.remove(folder)
    for entry in store.entries(folder):
        shutil.rmtree(entry.path)


def finish(folder: Path, limit: int | None, best: str | None) -> None:
    """Call it once all files are written. Only then do older folders go."""
    make_durable(folder)
    _mark(folder).unlink(missing_ok=True)
    fsync(folder.parent)
    for mark in folder.parent.glob(".checkpoint-*.unfinished"):  # of runs that were killed
        shutil.rmtree(mark.with_name(mark.stem.removeprefix(".")), ignore_errors=True)
        mark.unlink()
    folder.touch()  # Trainer takes the folder that was changed last for the newest
    rotate_checkpoints(str(folder.parent), limit, best, use_mtime=True)


def _say(text: str) -> None:
    print(f"shardbench: {text}", file=sys.stderr, flush=True)
