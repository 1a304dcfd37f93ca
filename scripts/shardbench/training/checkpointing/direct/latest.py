"""A folder of checkpoints as DeepSpeed and the trainers built on it expect to find it.

They look for a folder named by the tag, and for the file `latest`, which holds a tag. Ours may
share the folder with DeepSpeed's own saves, and a load then takes what was saved last.
"""

import contextlib
import re
from pathlib import Path

from shardbench.system.errors import DamagedCheckpointError
from shardbench.system.files import fsync, write_text
from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.store import Store, StoredCheckpoint, say

_LATEST = "latest"
_LIGHTNINGS_TAG = "checkpoint"
_TRANSFORMERS_FOLDER = re.compile(r"checkpoint-\d+")
_SIGNPOST = "saved-by-shardbench.txt"
_SIGNPOST_TEXT = (
    "This checkpoint is in the .direct folder beside this one. Load it with an engine that\n"
    "shardbench.direct.attach has been called on, or convert it with `shardbench export`.\n"
)


class DeepSpeedStore(Store):
    is_shared = True

    def candidates(self, root: Path, tag: str | None) -> list[StoredCheckpoint]:
        """Empty if the checkpoint to load is one of DeepSpeed's own."""
        entries = store.entries(root)
        wanted = _tag_of(tag) if tag is not None else _latest_tag(root, entries)
        if wanted is None:
            return []
        ours = [entry for entry in entries if entry.tag == wanted]
        if stock_files := _stock_files(root, wanted):
            stock_saved_at = max(file.stat().st_mtime_ns for file in stock_files)
            is_ours = bool(ours) and store.saved_at(ours[0].path) >= stock_saved_at
            if entries:
                taken = ours[0].path if is_ours else root / wanted
                say(f"{root} also holds checkpoints of DeepSpeed's writer. Loading {taken}")
            if not is_ours:
                return []
        if tag is not None:
            return ours
        earlier = super().candidates(root, None)
        if ours:
            earlier = [entry for entry in earlier if entry.number < ours[-1].number]
        elif earlier:
            say(f"{root / _LATEST} names {wanted!r}, which is gone. Loading {earlier[0].path}")
        return ours + earlier

    def commit(self, staged: Path, tag: str, is_latest: bool) -> Path:
        root = staged.parent
        entries = store.entries(root)
        was_kept = any(entry.tag == tag and not entry.in_rotation for entry in entries)
        was_latest = _latest_tag(root, entries) == tag
        path = super().commit(staged, tag, is_latest and not was_kept)
        folder = root / tag
        # Not every tag can be the name of a folder in `root`.
        has_signpost = folder.name == tag and tag not in ("..", _LATEST) and not folder.is_file()
        if has_signpost:
            folder.mkdir(exist_ok=True)
            (folder / _SIGNPOST).write_text(_SIGNPOST_TEXT)
        if is_latest or was_latest:
            # By the tag, DeepSpeed's own loader would find its older save, and not ours.
            is_clear = has_signpost and not _stock_files(root, tag)
            write_text(root / _LATEST, tag if is_clear else path.name)
            fsync(root)
        return path

    def rotate(self, root: Path) -> None:
        super().rotate(root)
        tags = {entry.tag for entry in store.entries(root)}
        for signpost in root.glob(f"*/{_SIGNPOST}"):
            if signpost.parent.name not in tags:
                signpost.unlink()
                with contextlib.suppress(OSError):  # it holds something that is not ours
                    signpost.parent.rmdir()


def is_a_trainers(root: Path, tag: str) -> bool:
    """Whether a save looks like that of a trainer with a folder for each checkpoint.

    Such a trainer deletes the folder before it as soon as the save returns.
    """
    if tag == _LIGHTNINGS_TAG or _TRANSFORMERS_FOLDER.fullmatch(root.name):
        return True
    if (root / _LATEST).exists():
        return False
    parent = root.absolute().parent
    return any(parent.glob(f"*/{_LATEST}")) or any(parent.glob("*/*.direct"))


def flush_stock_save(root: Path, tag: str) -> None:
    """So that `wait` means durable whichever writer saved. DeepSpeed flushes nothing."""
    for path in (*(root / tag).glob("*"), root / tag, root / _LATEST, root):
        with contextlib.suppress(FileNotFoundError):  # a writer of its own may still be at work
            fsync(path)


def for_the_stock_loader(root: Path, tag: str | None) -> str | None:
    """It cannot follow a `latest` that names one of our folders, whose tag it has saved since."""
    if tag is None and (root / _LATEST).is_file():
        named = (root / _LATEST).read_text().strip()
        if (root / named / _SIGNPOST).exists() and not _stock_files(root, named):
            raise DamagedCheckpointError(f"{root} has lost the .direct folder of {named!r}")
        entry = store.parse(Path(named))
        return entry.tag if entry else None
    return tag


def _tag_of(name: str) -> str:
    """A tag as it is, or the tag in the name of a checkpoint's folder."""
    entry = store.parse(Path(name))
    return entry.tag if entry else name


def _latest_tag(root: Path, entries: list[StoredCheckpoint]) -> str | None:
    file = root / _LATEST
    newest = next((entry for entry in entries if entry.in_rotation), None)
    if not file.is_file():
        return newest.tag if newest else None
    # A save without a signpost did not write `latest`: it was killed, or is of format 1.
    is_unmarked = newest is not None and not (root / newest.tag / _SIGNPOST).exists()
    if newest and is_unmarked and store.saved_at(newest.path) > file.stat().st_mtime_ns:
        return newest.tag
    return _tag_of(file.read_text().strip())


def _stock_files(root: Path, tag: str) -> list[Path]:
    return list((root / tag).glob("*_states.pt"))
