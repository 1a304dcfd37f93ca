"""The errors that end in a message instead of a traceback."""

import difflib
import errno
import importlib.util
from collections.abc import Iterable
from typing import Literal

Status = Literal[
    "ok", "out_of_memory", "unsupported", "timeout", "hang", "diverged", "resume_mismatch", "failed"
]

ANSWERS: tuple[Status, ...] = ("ok", "out_of_memory", "unsupported")
"""Statuses that answer the user's question. Any other makes the workflow exit non-zero."""

_REMEDIES = {
    errno.ENOSPC: "Free some space there, and repeat the command",
    errno.EDQUOT: "Free some of your quota there, and repeat the command",
    errno.EROFS: "Work on a copy in a folder that you can write to",
    errno.EACCES: "Check its permissions and those of its folder, or work on a copy",
}


class InputError(ValueError):
    """Something the user wrote or supplied cannot be used. The message says what and where."""


class RunError(Exception):
    """Ends a run with a status other than `ok`."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class TuningError(ValueError):
    """A model or an optimizer cannot be tuned safely. It has not been changed."""


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files differ from those that were written."""


class UrlError(InputError, CheckpointError):
    """A URL stands where a folder on a file system is needed."""


def in_words(error: OSError | InputError) -> str:
    """A sentence for bad input, a full disk, a read-only folder and the like."""
    if isinstance(error, InputError):
        return str(error)
    message = error.strerror or str(error)
    if error.filename:
        message = f"{error.filename}: {message}"
    if error.errno in _REMEDIES:
        message += f". {_REMEDIES[error.errno]}"
    return message


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """A message for a mistyped name, with the nearest valid one and all the others."""
    names = list(valid)
    close = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.7)
    # A plural, or a name that is cut short, starts alike but may differ in many letters.
    close = close or [other for other in names if len(name) >= 4 and other[:4] == name[:4].lower()]
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"unknown {kind} {name!r}.{hint} Valid: {', '.join(names)}"


def why_not_installed(package: str, extra: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed: pip install 'shardbench[{extra}]'"
    return None
