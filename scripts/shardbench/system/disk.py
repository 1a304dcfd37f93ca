"""Flushing files to the disk, and dropping them from the page cache."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError, RunError
from shardbench.system.files import fsync

_THREADS = 8
_VARIABLE = re.compile(r"\$\{?([A-Z_][A-Z0-9_]*)\b")  # $NAME or ${NAME}


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def free_bytes(folder: Path) -> int | None:
    """None where the file system does not tell, as some that stand for an object store."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else None


def require_room(needed: int, free: int | None) -> None:
    if free is not None and needed > free:
        raise CheckpointError(
            f"No space left on device: it needs {needed:,} bytes, and {free:,} are free"
        )


def make_durable(folder: Path) -> None:
    """Flushes every file under `folder`, and the folder entries that lead to them."""
    paths = [*folder.rglob("*"), folder, folder.parent]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(fsync, paths))  # taking the results raises a thread's error


@contextlib.contextmanager
def filling(target: Path, partial: Path) -> Iterator[Path]:
    """Yields a folder whose files all appear in `target` at once, and are then durable.

    A new `target` is written as `partial`. One that exists is not swapped, since it may be the
    working folder or a mount point, or hold other files.
    """
    place = Path(os.path.realpath(target))
    if model_folder.check(place).exists():
        with model_folder.replacing(place) as folder:
            yield folder
        return
    shutil.rmtree(partial, ignore_errors=True)  # a kill may have left it
    place.parent.mkdir(parents=True, exist_ok=True)
    partial.mkdir()
    try:
        yield partial
        make_durable(partial)
        partial.replace(place)
        fsync(place.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    """Deletes a save of ours, and flushes the deletion, so that it is not timed with the next."""
    if folder.exists():
        shutil.rmtree(folder)
        fsync(folder.parent)


def evict(folder: Path) -> None:
    """Drops durable files from this node's page cache. It needs no privilege."""
    for path in _files(folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def prepare(folder: Path, needed: int, setting: str) -> None:
    """Makes the scratch folder that `setting` names, and checks that `needed` bytes fit there."""
    if variable := _VARIABLE.search(str(folder)):
        raise RunError("failed", f"{setting} uses ${variable[1]}, which is not set on this node")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RunError("failed", f"{setting}: cannot make {folder}: {error.strerror}") from None
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise RunError(
            "failed",
            f"{setting}: the run needs {needed / 1e9:.1f} GB in {folder.parent}, "
            f"and {free / 1e9:.1f} GB are free",
        )
