"""What a watched rank and its launcher tell each other, as files in the run's folder of notes."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

# The kinds of note. Each rank writes its own.
TIMING, TIMED, RESULT, ERROR = "timing", "timed", "result", "error"
BOUNDARY = "shardbench: between steps"
"""The name of a mark in a trace."""
OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory|alloc_failed", re.IGNORECASE)


class Orders(NamedTuple):
    notes: str
    rank: int
    ranks: int
    steps: int
    warmup_steps: int
    profile_steps: int

    @classmethod
    def of_settings(cls) -> tuple[str, ...]:
        """The fields that a run's settings have too."""
        return cls._fields[2:]

    def write(self, kind: str, note: dict[str, object]) -> None:
        """As `RunFolder.write_note` would."""
        partial = Path(self.notes, f".{kind}-{self.rank}.part")
        partial.write_text(json.dumps({"rank": self.rank, **note}), encoding="utf-8")
        partial.replace(Path(self.notes, f"{kind}-{self.rank}.json"))

    def all_have_written(self, kind: str) -> bool:
        return len(list(Path(self.notes).glob(f"{kind}-*.json"))) == self.ranks


def trace_file(notes: Path, rank: int) -> Path:
    return notes / f"trace{rank}.json"


def host_peak() -> int | None:
    """The most resident memory since the process began, or since that count was reset."""
    # psutil has no peak of resident memory on Linux, and getrusage would include the peak of the
    # process that started this one.
    resident = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(resident[1]) * 1024 if resident else None
