"""Paths, atomic writes and digests."""

import ctypes
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from shardbench.system.errors import UrlError

PACKAGE = Path(__file__).parent.parent
# One slash is enough, since `Path` has made "s3:/bucket" of "s3://bucket". fsspec chains with "::".
_URL = re.compile(r"(?:\w+::)*(?P<scheme>[A-Za-z][\w+.-]+):/")


def local_path(folder: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would take for a folder in the working one."""
    text = os.fspath(folder)
    if url := _URL.match(text):
        raise UrlError(
            f"{url['scheme']}://{text[url.end() :].removeprefix('/')} is a URL. Name a folder on a "
            "file system, such as one where that storage is mounted"
        )
    return Path(text)


def user_cache(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardbench", name)


def expanded(path: str) -> Path:
    """With `~` and `$VARIABLE` as this node has them."""
    return Path(os.path.expanduser(os.path.expandvars(path)))


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def text_or_empty(path: Path) -> str:
    """For a log, or a file of the kernel's, that may be missing."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def size_or_none(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def link_package(folder: Path) -> None:
    """Lets another environment import our code from `folder`. The folder around the package would
    not do, since it may hold this host's libraries too."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / PACKAGE.name).unlink(missing_ok=True)
    (folder / PACKAGE.name).symlink_to(PACKAGE.resolve())


def fsync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two names in one step. False where that cannot be done, as on NFS and Lustre."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, swap = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    return rename is not None and rename(here, bytes(one), here, bytes(other), swap) == 0


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` if the block succeeds, and vanishes if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield temporary
        fsync(temporary)
        temporary.replace(path)
    except OSError as error:
        # A failed write names no file, and the temporary name would tell the user nothing.
        if error.errno and str(error.filename or temporary) == str(temporary):
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):  # on a read-only file system this fails even for a missing file
            temporary.unlink()


def write_text(path: Path, text: str) -> None:
    """Write the file atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def cached_json(kind: str, key: object, compute: Callable[[], object]) -> Any:
    """A JSON value that is slow to compute, from the user's cache if it is there.

    If several processes compute it at once, all get the value of the first to finish.
    """
    path = user_cache(kind) / f"{digest_value(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(OSError), atomic(path) as temporary:  # the cache may be read-only
        temporary.write_text(json.dumps(value), encoding="utf-8")
        # Unlike a rename, a link never replaces another process's file.
        with suppress(OSError):
            os.link(temporary, path)
        # Adopt the value that won. If its file is missing or damaged, `atomic` puts ours there.
        with suppress(OSError, ValueError):
            value = json.loads(path.read_bytes())
            temporary.write_text(json.dumps(value), encoding="utf-8")
    return value


def digest_value(value: object) -> str:
    """Sixteen hex digits for a JSON value, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def digest_files(paths: Iterable[Path]) -> str:
    """Sixteen hex digits for the files' contents."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
