"""A folder of checkpoints. One exists from the moment that its folder gets its final name.

A load also looks at what else lies there. To answer "none" or an older step in silence would have
training do its work again.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from shardbench.system.errors import CheckpointError
from shardbench.system.files import fsync
from shardbench.training.checkpointing.direct import manifest

_NAME = re.compile(r"(?P<number>\d{8,})(?P<separator>[-+])(?P<tag>.*)\.direct")
_RANKS_FILE = re.compile(r"rank-[\d.]+(data|json|pt)")
_LONGEST_NAME = 250  # most file systems allow 255 bytes
_UNFINISHED = ".unfinished-direct-"
_OF_OTHER_WRITERS = (
    "*/*.direct",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*/*_states.pt",
    "*/.metadata",
    "*/trainer_state.json",
)


class StoredCheckpoint(NamedTuple):
    number: int
    """A later save has a higher number."""
    tag: str
    in_rotation: bool
    """If not, it is never deleted for a newer one, and loads only by its tag."""
    path: Path


def saved_at(folder: Path) -> int:
    """By the file system's clock, in nanoseconds."""
    return max(path.lstat().st_mtime_ns for path in list(folder.glob("rank-*")) or [folder])


class Store:
    """Which checkpoints a load may use, and which a folder keeps."""

    is_shared = False
    """Whether another loader tries the folder if we find nothing in it."""

    def __init__(self, keep: int | None) -> None:
        self._keep = keep

    def candidates(self, root: Path, tag: str | None) -> list[StoredCheckpoint]:
        """The one to try first comes first."""
        if tag is None:
            return [entry for entry in entries(root) if entry.in_rotation]
        return [entry for entry in entries(root) if entry.tag == tag]

    def folders_to_try(self, root: Path, tag: str | None) -> list[str]:
        """For a load, in order. `root` is what a person has named, and may be anything."""
        place = next(path for path in (root, *root.absolute().parents) if os.path.lexists(path))
        if not place.exists():
            raise CheckpointError(f"{place} is a link to {os.readlink(place)}, which is not there")
        if not place.is_dir():
            raise CheckpointError(f"{place} is a file. Name a folder of checkpoints")
        if parse(root) and is_checkpoint(root):
            advice = "Name the folder above it, and its step"
            raise CheckpointError(f"{root} is one checkpoint. {advice}")
        if any(root.glob("checkpoint-*/*.direct")) and not entries(root):
            raise CheckpointError(f"{root} is a Trainer's output_dir. Name one of its checkpoints")

        named = root if tag is None else root / tag
        if is_checkpoint(named) and not parse(named):  # a copy, or a link
            return [str(named.absolute())]
        if is_checkpoint(root):
            is_asked_for = manifest.body_of(root)["tag"] == tag
            return [str(root.absolute())] if is_asked_for else []
        found = self.candidates(root, tag)
        if tag is None:
            report_passed_over(root, found, self.is_shared)
        return [str(entry.path.absolute()) for entry in found]

    def commit(self, staged: Path, tag: str, is_latest: bool) -> Path:
        """Gives the folder its final name. The files in it must be durable already."""
        root = staged.parent
        number = 1 + max((entry.number for entry in entries(root)), default=0)
        fsync(staged)
        path = staged.rename(root / _name(number, tag, in_rotation=is_latest))
        fsync(root)
        return path

    def rotate(self, root: Path) -> None:
        """Retires a tag's earlier saves, and all but the last `keep`. `staging` deletes them."""
        newest: dict[str, Path] = {}
        in_rotation = 0
        for entry in entries(root):
            if entry.path.is_symlink():  # someone has put it here
                continue
            try:
                is_whole = True
                if manifest.body_of(entry.path)["tag"] != entry.tag:
                    continue  # someone has copied or moved it to a name of their own
            except CheckpointError as error:
                if isinstance(error.__cause__, PermissionError):
                    continue
                is_whole = False  # it goes in its turn, but takes no whole one's place
            is_retired = entry.tag in newest
            if is_retired and newest[entry.tag].exists():
                # What someone has put into a checkpoint stays with its tag.
                for name in os.listdir(entry.path):
                    is_ours = name == manifest.MANIFEST or _RANKS_FILE.fullmatch(name)
                    if not is_ours and not os.path.lexists(newest[entry.tag] / name):
                        (entry.path / name).rename(newest[entry.tag] / name)
                        fsync(newest[entry.tag])
            if entry.in_rotation and not is_retired:
                is_retired = self._keep is not None and in_rotation >= self._keep
                in_rotation += is_whole
            if is_whole:
                newest.setdefault(entry.tag, entry.path)
            if is_retired:
                # A rename is atomic, so a kill cannot leave half of it under a checkpoint's name.
                entry.path.rename(_unfinished(root))


def parse(path: Path) -> StoredCheckpoint | None:
    """By its name alone."""
    match = _NAME.fullmatch(path.name)
    if not match:
        return None
    return StoredCheckpoint(
        int(match["number"]), unquote(match["tag"]), match["separator"] == "-", path
    )


def holds_our_files(folder: Path) -> bool:
    names = os.listdir(folder)
    if any(map(_RANKS_FILE.fullmatch, names)):
        return True
    if manifest.MANIFEST not in names:
        return False
    return (folder / manifest.MANIFEST).read_bytes().startswith(b'{"format_version"')


def entries(root: Path) -> list[StoredCheckpoint]:
    """The checkpoints in `root`, the newest first. Another's folder with such a name is none."""
    if not root.is_dir():
        return []
    found = []
    for entry in filter(None, map(parse, root.iterdir())):
        try:  # one that is emptied or out of reach counts, so that a load reports it
            counts = holds_our_files(entry.path) or not os.listdir(entry.path)
        except OSError as error:
            counts = not isinstance(error, NotADirectoryError) and os.path.lexists(entry.path)
        if counts:
            found.append(entry)
    return sorted(found, reverse=True)


def _name(number: int, tag: str, in_rotation: bool) -> str:
    separator = "-" if in_rotation else "+"
    return f"{number:08}{separator}{quote(tag, safe='')}.direct"


def check_tag(tag: str) -> None:
    if len(_name(0, tag, in_rotation=True)) > _LONGEST_NAME:
        raise CheckpointError(f"the tag {tag[:30]!r}... is too long for a folder's name")


@contextlib.contextmanager
def staging(root: Path) -> Iterator[Path]:
    """Locks `root`, and yields an empty folder for a save.

    On entering and on leaving it deletes all unfinished folders: this save's unless it was
    committed, those that killed saves left, and those that `rotate` retired.
    """
    root.mkdir(parents=True, exist_ok=True)
    with (root / ".direct.lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a forked child does not inherit it
        except OSError as error:  # any other means that the file system has no locks
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise CheckpointError(f"another process is saving in {root}") from None
        _remove_unfinished(root)
        path = _unfinished(root)
        path.mkdir()
        try:
            yield path
        finally:
            _remove_unfinished(root)


def _unfinished(root: Path) -> Path:
    return root / f"{_UNFINISHED}{uuid.uuid4().hex}"


def _remove_unfinished(root: Path) -> None:
    for path in root.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(path, ignore_errors=True)


def renumber(entry: StoredCheckpoint, after: Path) -> None:
    """For a checkpoint that is to join those in the folder `after`, as a newer one."""
    number = entry.number + max((other.number for other in entries(after)), default=0)
    entry.path.rename(entry.path.with_name(_name(number, entry.tag, entry.in_rotation)))


def say(text: str) -> None:
    print(f"shardbench: {text}", file=sys.stderr, flush=True)


def is_checkpoint(folder: Path) -> bool:
    """Under whatever name, as a copy or a link has. A `rank-0.json` alone may be anyone's."""
    try:
        has_more = (folder / manifest.MANIFEST).exists() or any(folder.glob("rank-*.data"))
        return has_more and holds_our_files(folder)
    except OSError:
        return False


def report_passed_over(root: Path, candidates: list[StoredCheckpoint], is_shared: bool) -> None:
    """For a load of the latest: names a checkpoint that it does not try, and that may be newer.

    With `is_shared`, another loader tries if we find nothing.
    """

    def manifest_of(folder: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            return (folder / manifest.MANIFEST).read_bytes()
        return None

    ours = entries(root)
    known = {manifest_of(entry.path) for entry in ours} - {None}  # a copy of these is no news
    others = [] if candidates else [entry.path for entry in ours if not entry.in_rotation]
    for folder in sorted(root.iterdir()) if root.is_dir() else ():
        is_stray = not folder.name.startswith(".") and not parse(folder)
        if not is_stray or not is_checkpoint(folder) or manifest_of(folder) in known:
            continue
        if not candidates or saved_at(folder) > saved_at(candidates[0].path):
            others.append(folder)

    finds_nothing = not candidates and not is_shared
    if others and finds_nothing:
        raise CheckpointError(
            f"{root} holds only checkpoints that load by their own name or tag, such as {others[0]}"
        )
    if others:
        say(f"{others[0]} is passed over: it may be newer, but loads only by its own name or tag")
    elif finds_nothing:
        for pattern in _OF_OTHER_WRITERS:
            if other := next(root.glob(pattern), None):
                say(f"{root} holds no checkpoint that this load can use. It passes over {other}")
                return
