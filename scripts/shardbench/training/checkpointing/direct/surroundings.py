"""What lies in and around a folder that a load is given, besides the checkpoints that it can try.

To answer "none" or an older step in silence would have training do its work again.
"""

import contextlib
import os
import sys
from pathlib import Path

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.direct import manifest, store
from shardbench.training.checkpointing.direct.store import Entry

_OF_OTHER_WRITERS = (
    "*/*.direct",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*/*_states.pt",
    "*/.metadata",
    "*/trainer_state.json",
)


def say(text: str) -> None:
    print(f"shardbench: {text}", file=sys.stderr, flush=True)


def is_checkpoint(folder: Path) -> bool:
    """Under whatever name, as a copy or a link has. A `rank-0.json` alone may be anyone's."""
    try:
        has_more = (folder / manifest.MANIFEST).exists() or any(folder.glob("rank-*.data"))
        return has_more and store.holds_our_files(folder)
    except OSError:
        return False


def refuse_other_places(root: Path) -> None:
    nearest = next(place for place in (root, *root.absolute().parents) if os.path.lexists(place))
    if not nearest.exists():
        raise CheckpointError(f"{nearest} is a link to {os.readlink(nearest)}, which is not there")
    if not nearest.is_dir():
        raise CheckpointError(f"{nearest} is a file. Name a folder of checkpoints")
    if store.parse(root) and is_checkpoint(root):
        raise CheckpointError(f"{root} is one checkpoint. Name the folder above it, and its step")
    if any(root.glob("checkpoint-*/*.direct")) and not store.entries(root):
        raise CheckpointError(f"{root} is a Trainer's output_dir. Name one of its checkpoints")


def report_passed_over(root: Path, candidates: list[Entry], is_shared: bool) -> None:
    """For a load of the latest. With `is_shared`, another loader tries if we find nothing."""
    others = _passed_over(root, candidates[0] if candidates else None)
    if others and not candidates and not is_shared:
        raise CheckpointError(
            f"{root} holds only checkpoints that load by their own name or tag, such as {others[0]}"
        )
    if others:
        say(f"{others[0]} is passed over: it may be newer, but loads only by its own name or tag")
    elif not candidates and not is_shared:
        _mention_other_files(root)


def _passed_over(root: Path, chosen: Entry | None) -> list[Path]:
    """Checkpoints in `root` that a load of the latest does not try, and that may be newer."""
    if not root.is_dir():
        return []
    entries = store.entries(root)
    known = {_manifest(entry.path) for entry in entries} - {None}
    found = [] if chosen else [entry.path for entry in entries if not entry.in_rotation]
    for folder in sorted(root.iterdir()):
        is_stray = not folder.name.startswith(".") and not store.parse(folder)
        if not is_stray or not is_checkpoint(folder) or _manifest(folder) in known:
            continue
        if chosen is None or store.saved_at(folder) > chosen.saved_at:
            found.append(folder)
    return found


def _mention_other_files(root: Path) -> None:
    for pattern in _OF_OTHER_WRITERS:
        if other := next(root.glob(pattern), None):
            say(f"{root} holds no checkpoint that this load can use. It passes over {other}")
            return


def _manifest(folder: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        return (folder / manifest.MANIFEST).read_bytes()
    return None
