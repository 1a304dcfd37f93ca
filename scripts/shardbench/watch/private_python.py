"""The private name of Python that watching relies on."""

from __future__ import annotations

import threading


def join_threads() -> None:
    """As at the interpreter's exit. Only this also ends the idle workers of a thread pool."""
    threading._shutdown()  # type: ignore[attr-defined]
