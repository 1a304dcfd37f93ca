"""What differs between two sets of runs beside their settings, and so may explain a change."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from shardbench.analysis.tables import Row

_COLUMNS = """
    driver_version cuda_version nccl_version torch_version deepspeed_version transformers_version
    python_version shardbench_version commit code_fingerprint model_revision model_digest
    data_digest container device_name cpu_name threads_per_rank filesystem nccl_transport label
    script_digest
"""


class Change(NamedTuple):
    name: str
    """A column, an inherited variable or a package."""
    before: str
    after: str


def between(before: Sequence[Row], after: Sequence[Row]) -> list[Change]:
    changes = []
    for column in _COLUMNS.split():
        old, new = ({str(run[column]) for run in side if run[column]} for side in (before, after))
        if old != new:
            changes.append(Change(column, _listed(old) or "none", _listed(new) or "none"))

    named = {change.name for change in changes}
    changes += _between_entries(before, after, "inherited_env", json.loads, absent="unset")
    for change in _between_entries(before, after, "packages", _versions, absent="none"):
        if f"{change.name}_version" not in named:
            changes.append(change)
    return changes


def _between_entries(
    before: Sequence[Row],
    after: Sequence[Row],
    column: str,
    parse: Callable[[str], dict[str, str]],
    absent: str,
) -> Iterator[Change]:
    """For a column that holds names with their values."""
    old_sets, new_sets = (
        [parse(text) for text in {run[column] for run in side} if text] for side in (before, after)
    )
    if not (old_sets and new_sets):  # older tables have not recorded it
        return
    for name in sorted(set().union(*old_sets, *new_sets)):
        old, new = ({own.get(name, absent) for own in side} for side in (old_sets, new_sets))
        if old != new:
            yield Change(name, _listed(old), _listed(new))


def _versions(packages: str) -> dict[str, str]:
    return dict(pin.split("==") for pin in packages.split())


def _listed(values: set[str]) -> str:
    return ", ".join(sorted(values))
