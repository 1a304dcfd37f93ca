"""Finds the few columns that tell a study's runs apart."""

from collections.abc import Mapping, Sequence

_DERIVED = ("compile", "overhead_steps", "accumulation", "global_batch", "warmup_steps", "nvme_dir")


def distinguishing(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Columns such that rows equal in these are equal in all, with none to spare.

    Where two columns vary together, the one that follows from others is dropped.
    """

    def groups(columns: list[str]) -> int:
        return len({tuple(row[name] for name in columns) for row in rows})

    kept = [name for name in rows[0] if groups([name]) > 1]
    wanted = groups(kept)
    always = {"engine", "writer"}  # their own settings would tell them apart, but not name them
    for name in sorted(kept, key=lambda name: "." in name or name in _DERIVED)[::-1]:
        fewer = [other for other in kept if other != name]
        if name not in always and groups(fewer) == wanted:
            kept = fewer
    return kept
