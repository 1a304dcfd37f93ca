"""A Trainer's folders `checkpoint-<step>`: which are whole, and how they come and go.

Trainer fills a new folder in place. From before its first file until its last is durable, a mark
`.checkpoint-<step>.unfinished` stands beside it. A step that has a folder already is written
inside `.checkpoint-<step>.replacement`, and the two change places once it is durable.
"""

import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors

from shardbench.system.files import exchange, fsync
from shardbench.training.checkpointing.direct import placeholder, store

STATE = "trainer_state.json"  # Trainer writes it last
_NAME = re.compile(r"checkpoint-(\d+)")
_READERS: dict[str, Callable[[Path], object]] = {
    STATE: lambda file: json.loads(file.read_bytes()),
    "*.safetensors": lambda file: safetensors.safe_open(file, "pt"),
    "*.pt*": lambda file: zipfile.ZipFile(file).close(),  # torch.save's, also as .pth
}
_TRAINERS_OWN = re.compile(
    r"(adapter_)?(model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|config\.json)"
    r"|pytorch_model.*|optimizer(\.pt|\.bin|_\d+)|(scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|(trainer_state|base_model_samples)\.json|global_step\d+|latest|.*\.direct|\.unfinished-direct-.*"
)


def _beside(folder: Path, ending: str) -> Path:
    return folder.absolute().with_name(f".{folder.absolute().name}.{ending}")


def _with_ending(output_dir: Path, ending: str) -> list[Path]:
    """The folders that have such a hidden file beside them."""
    hidden = output_dir.glob(f".checkpoint-*.{ending}")
    return [path.with_name(path.stem.removeprefix(".")) for path in hidden]


def _mark(folder: Path) -> Path:
    return _beside(folder, "unfinished")


def is_whole(folder: Path) -> bool:
    return (folder / STATE).exists() and not _mark(folder).exists()


def step_of(folder: Path) -> int | None:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else None


def _newest_first(output_dir: Path, before: int | None = None) -> list[Path]:
    by_step = {}
    for folder in output_dir.iterdir() if output_dir.is_dir() else ():
        step = step_of(folder)
        if step is not None and (before is None or step < before):
            by_step[step] = folder
    return [by_step[step] for step in sorted(by_step, reverse=True)]


def name_the_one_before(damaged: Path | None, error: Exception) -> None:
    older = _newest_first(damaged.parent, step_of(damaged)) if damaged else []
    if whole := next(filter(is_whole, older), None):
        error.add_note(f"To go on from an earlier step, resume from {whole}")


def to_resume_from(asked: Path | None, output_dir: Path) -> tuple[Path | None, list[str]]:
    """The folder that was asked for, or else the last one, and why any newer is passed over.

    None means to start from step 0. Scripts find the last folder with `get_last_checkpoint`, which
    takes an unfinished one too.
    """
    if asked is not None and not _mark(asked).exists():
        return asked, []
    if asked is None:
        candidates = _newest_first(output_dir)
    else:
        candidates = [asked, *_newest_first(asked.parent, step_of(asked))]
    reasons: list[str] = []
    for folder in candidates:
        if is_whole(folder):
            return folder, reasons
        if not _mark(folder).exists():
            reasons.append(f"{folder} has no {STATE}")
        elif _has_a_stale_mark(folder):
            reasons.append(f"{folder} looks complete, but has the mark {_mark(folder).name}")
        else:
            reasons.append(f"{folder} was not finished")
    if complete := next(filter(_has_a_stale_mark, candidates), None):
        return complete, [*reasons, "there is no other"]
    # Only a run that was killed in its first save has nothing to lose.
    is_damaged = any(not _mark(folder).exists() for folder in candidates)
    if is_damaged or not (candidates or _with_ending(output_dir, "unfinished")):
        message = f"No valid checkpoint found in output directory ({output_dir})"
        raise ValueError("; ".join([message, *reasons]))
    return None, [*reasons, "no save was finished"]


def _has_a_stale_mark(folder: Path) -> bool:
    """Whether it was completed after the kill that left the mark, as from a backup."""
    if not _mark(folder).exists() or not _looks_complete(folder):
        return False
    return _mark(folder).read_text() != _stamp(folder)


def _stamp(folder: Path) -> str:
    return str((folder / STATE).stat().st_mtime_ns)


def _looks_complete(folder: Path) -> bool:
    if not (folder / STATE).exists() or unreadable_file(folder):
        return False
    is_only_the_model = not any(folder.glob("rng_state*"))
    return is_only_the_model or has_optimizer_state(folder)


def has_optimizer_state(folder: Path) -> bool:
    has_stock_files = any(folder.glob("optimizer*")) or any(folder.glob("global_step*/*_states.pt"))
    return bool(store.entries(folder)) or (has_stock_files and not placeholder.is_in(folder))


def unreadable_file(folder: Path) -> Path | None:
    """One of the files that Trainer wrote itself. They have no checksums, but a cut one shows."""
    for pattern, read in _READERS.items():
        for file in sorted(folder.glob(pattern)):
            try:
                read(file)
            except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError):
                return file
    return None


def is_taken(folder: Path) -> bool:
    """Whether an earlier save is there. A callback may have made the folder for this one."""
    return folder.is_dir() and any(_TRAINERS_OWN.fullmatch(name) for name in os.listdir(folder))


def mark(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    _mark(folder).write_text("")
    fsync(folder.parent)


def stamp_the_mark(folder: Path) -> None:
    """Ties the mark to the files just written, which look complete before they are durable."""
    if (folder / STATE).exists():
        _mark(folder).write_text(_stamp(folder))
        fsync(_mark(folder))


def unmark(folder: Path) -> None:
    _mark(folder).unlink(missing_ok=True)
    folder.touch()  # the rotation takes the folder that was changed last for the newest
    fsync(folder.parent)


def flush(folder: Path, pattern: str) -> None:
    """Makes what this node wrote there durable. The direct writer has flushed its own files."""
    for path in (*folder.glob(pattern), folder, folder.parent):
        if path.parent.suffix != ".direct":
            with suppress(FileNotFoundError):  # a callback's temporary file
                fsync(path)


def replacement_of(folder: Path) -> Path:
    return _beside(folder, "replacement") / folder.name


def begin_replacement(folder: Path) -> None:
    shutil.rmtree(replacement_of(folder).parent, ignore_errors=True)
    replacement_of(folder).mkdir(parents=True)


def replace(folder: Path) -> None:
    """Call it once the replacement is durable. What others have put in the old folder stays."""
    new = replacement_of(folder)
    for path in folder.iterdir():
        if not _TRAINERS_OWN.fullmatch(path.name) and not os.path.lexists(new / path.name):
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new / path.name, symlinks=True)
            else:
                shutil.copy2(path, new / path.name, follow_symlinks=False)
    flush(new, "**/*")
    if not exchange(new, folder):
        folder.rename(new.with_name("old"))  # `recover` undoes this, should the next line not come
        new.rename(folder)
    fsync(folder.parent)


def recover(output_dir: Path) -> None:
    """Brings back a folder that a kill left on its way out."""
    for folder in _with_ending(output_dir, "replacement"):
        if not folder.exists():
            with suppress(FileNotFoundError):  # or another node has been faster
                replacement_of(folder).with_name("old").rename(folder)
                store.say(f"{folder} is back, after a kill while it was being replaced")


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Call it once `newest` is whole on every node. It also removes what killed saves left."""
    output_dir = newest.parent
    limit = max(0, limit or 0)  # 0 is no limit
    for folder in _with_ending(output_dir, "unfinished"):
        if _has_a_stale_mark(folder):
            _mark(folder).unlink()
        elif limit or not _looks_complete(folder):
            _retire(folder)
            _mark(folder).unlink()
    if limit:
        # Trainer's own rotation goes by the step where the times are close, and so could delete
        # the newest for an earlier run's.
        folders = [folder for folder in _newest_first(output_dir) if not _mark(folder).exists()]
        protected = {newest.resolve(), Path(best or newest).resolve()}
        others = [folder for folder in folders if folder.resolve() not in protected]
        others.sort(key=lambda folder: (is_whole(folder), folder.stat().st_mtime_ns), reverse=True)
        room = max(0, limit - (len(folders) - len(others)))
        for folder in others[room:]:
            _retire(folder)
    recover(output_dir)
    for ending in ("replacement", "retired"):
        for path in output_dir.glob(f".checkpoint-*.{ending}"):
            shutil.rmtree(path, ignore_errors=True)


def _retire(folder: Path) -> None:
    """A rename is atomic, so a kill cannot leave half of it under a checkpoint's name."""
    if folder.is_dir():
        holder = _beside(folder, "retired")
        holder.mkdir(exist_ok=True)
        folder.rename(holder / uuid.uuid4().hex)
