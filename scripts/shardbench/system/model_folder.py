"""Replaces the model in a folder, so that a kill at any moment leaves the old model or the new.

The folder itself cannot be swapped: it may be a mount point, or hold checkpoints and open logs.
And a model is several files, which no rename replaces together. So each of their names first
becomes a link through `.saving/current`, which points at the old files. One rename points it at
the new ones, and then the files take the places of the links.
"""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from shardbench.system.files import fsync, local_path

_WORK = ".saving"
_WEIGHTS = re.compile(r"(?P<stem>.*?)(-\d{5}-of-\d{5})?\.safetensors(\.index(\..+)?\.json)?")
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV)


def check(folder: str | PathLike[str]) -> Path:
    """Refuses what cannot be a model's folder. transformers would log that, and save nothing."""
    path = local_path(folder)
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is a file, and a model needs a folder")
    return path


@contextmanager
def replacing(folder: str | PathLike[str]) -> Iterator[Path]:
    """Yields a folder to save in. If the block succeeds, its files are durable in `folder`.

    The weight files that they supersede go, such as the shards of a model that is now one file.
    Everything else in `folder` stays.
    """
    path = check(folder).resolve()
    created = [place for place in (path, *path.parents) if not place.exists()]
    work = path / _WORK
    try:
        with _locked(work):
            _settle(path)  # after a save that was killed
            try:
                (work / "new").mkdir()
                if (path / "README.md").is_file():  # PEFT adds to the model card that it finds
                    shutil.copyfile(path / "README.md", work / "new" / "README.md")
                yield work / "new"
                _switch(path)
            finally:
                _settle(path)
        for place in created:
            fsync(place.parent)
    finally:
        with suppress(OSError):  # only empty ones go
            for place in (work, *created):
                place.rmdir()


@contextmanager
def _locked(work: Path) -> Iterator[None]:
    """With `save_on_each_node`, several nodes may save in one folder at once."""
    lock = work / "lock"
    while True:
        work.mkdir(parents=True, exist_ok=True)
        try:
            file = lock.open("a")
        except FileNotFoundError:  # the last holder has just removed the folder
            continue
        with file:
            with suppress(OSError):  # the file system has no locks
                fcntl.lockf(file, fcntl.LOCK_EX)
            try:
                is_ours = os.path.samestat(os.fstat(file.fileno()), lock.stat())
            except OSError:
                is_ours = False
            if is_ours:
                try:
                    yield
                finally:
                    lock.unlink()
                return


def _switch(folder: Path) -> None:
    work = folder / _WORK
    new = _files(work / "new")
    # `from_pretrained` would prefer an old `model.safetensors` to new shards, so such files go.
    kinds = {_kind_of_weights(name) for name in new} - {None}
    beside = set()
    for parent in {name.parent for name in new}:
        beside |= {file.relative_to(folder) for file in (folder / parent).glob("*.safetensors*")}
    superseded = sorted(name for name in beside - set(new) if _kind_of_weights(name) in kinds)
    for name in new:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder, and the model has such a file")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for path in (*(work / "new").rglob("*"), work / "new"):
        fsync(path)

    names, old = [*new, *superseded], work / "old"
    try:  # to give the old files second names
        old.mkdir()
        for name in names:
            (old / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_symlink():  # as in the hub's cache
                (old / name).symlink_to((folder / name).resolve())
            elif (folder / name).exists():
                os.link(folder / name, old / name)
        _flush_parents(old, names)
        _link(work / "current", old, work)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # Each file is still replaced whole, and an index only after the shards that it names.
        for name in sorted(new, key=lambda name: name.suffix != ".safetensors"):
            (work / "new" / name).replace(folder / name)
        for name in superseded:
            (folder / name).unlink()
        _flush_parents(folder, names)
        return
    _flush_parents(folder, [Path(_WORK, "current")])
    for name in names:
        _link(folder / name, work / "current" / name, work)
    _flush_parents(folder, names)
    _link(work / "current", work / "new", work)
    fsync(work)


def _settle(folder: Path) -> None:
    """Puts the current files in the places of their links, and removes the rest of a save."""
    work = folder / _WORK
    # A name may have left `new` or `old`, but only once its link was replaced.
    names = list({*_files(work / "new"), *_files(work / "old")})
    for name in names:
        place, current = folder / name, work / "current" / name
        if place.is_symlink() and os.readlink(place) == _way(place, current):
            if os.path.lexists(current):
                current.replace(place)
            else:
                place.unlink()
    _flush_parents(folder, names)
    for link in ("current", "link"):
        (work / link).unlink(missing_ok=True)
    for files in ("new", "old"):
        shutil.rmtree(work / files, ignore_errors=True)


def _kind_of_weights(name: Path) -> str | None:
    """The same for one file, its shards and their index. An adapter or a variant has another."""
    match = _WEIGHTS.fullmatch(str(name))
    return match["stem"] + (match[4] or "") if match else None


def _link(place: Path, target: Path, work: Path) -> None:
    (work / "link").symlink_to(_way(place, target))
    (work / "link").replace(place)


def _way(place: Path, target: Path) -> str:
    """Relative, so that the folder can be moved after a kill."""
    return os.path.relpath(target, place.parent.resolve())


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())


def _flush_parents(folder: Path, names: list[Path]) -> None:
    for parent in {folder / parent for name in names for parent in name.parents}:
        if parent.exists():
            fsync(parent)
