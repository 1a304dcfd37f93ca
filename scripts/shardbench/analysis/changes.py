"""What differs between two sets of runs beside their settings, and so may explain a change."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from shardbench.analysis.tables import Row

_COLUMNS = """
    driver_version cuda_version nccl_version torch_version deepspeed_version transformers_version
    python_version shardbench_version commit code_fingerprint model_digest data_digest container
    device_name cpu_name threads_per_rank filesystem nccl_transport label
"""


class Change(NamedTuple):
    name: str
    """A column, or an inherited variable."""
    before: str
    after: str


def between(before: Sequence[Row], after: Sequence[Row]) -> list[Change]:
    changes = []
    for column in _COLUMNS.split():
        old, new = ({str(run[column]) for run in side if run[column]} for side in (before, after))
        if old != new:
            changes.append(Change(column, _listed(old) or "none", _listed(new) or "none"))

    old_sets, new_sets = (
        [json.loads(run["inherited_env"]) for run in side if run["inherited_env"]]
        for side in (before, after)
    )
    if old_sets and new_sets:  # older tables have not recorded them
        for name in sorted(set().union(*old_sets, *new_sets)):
            old, new = ({own.get(name, "unset") for own in side} for side in (old_sets, new_sets))
            if old != new:
                changes.append(Change(name, _listed(old), _listed(new)))
    return changes


def _listed(values: set[str]) -> str:
    return ", ".join(sorted(values))
