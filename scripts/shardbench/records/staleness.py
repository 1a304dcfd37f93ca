"""Finds the records that other code, libraries or hardware made than a new run would meet.

This host knows its own code, libraries and hardware. Of a partition's nodes and a container's
libraries it knows only what the newest record says.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from shardbench.records import provenance
from shardbench.records.layout import some_ids

Row = Mapping[str, Any]

HARDWARE = ("device_name", "cpu_name", "driver_version")
_PACKAGES = {
    "torch_version": "torch",
    "deepspeed_version": "deepspeed",
    "transformers_version": "transformers",
}
LIBRARIES = (*_PACKAGES, "cuda_version", "nccl_version")
PLATFORM = (*HARDWARE, *LIBRARIES)
"""Runs that differ in one of these columns are never pooled."""
_WHERE = ("slurm_job_id", "slurm_partition", "label", "container", "python", "backend")
COLUMNS = (
    "run_id",
    "started_at",
    "code_fingerprint",
    "model_digest",
    "script_digest",
    *_WHERE,
    *PLATFORM,
)
"""All that this module reads of a row."""
_installed = cache(provenance.version)


def platform_of(row: Row) -> dict[str, str | None]:
    """The columns of `PLATFORM`, with null for those that do not bear on the run."""
    platform = {name: row[name] for name in PLATFORM}
    # Only an `hf:` model or a script runs transformers' code.
    if not row.get("model_digest") and not row.get("script_digest"):
        platform["transformers_version"] = None
    return platform


def reasons(rows: Iterable[Row]) -> dict[str, str]:
    """Why each stale run among an experiment's records is stale, by its id."""
    found: dict[str, list[str]] = {}
    current = []
    newest_first = _by_start(rows)[::-1]
    for row in newest_first:
        found[row["run_id"]] = list(_differences_from_this_host(row))
        # Ranks that never connected have not recorded their platform.
        if row["backend"] and not found[row["run_id"]]:
            current.append(row)

    on_slurm = [row for row in newest_first if row["backend"] and _is_from_slurm(row)]
    # Each of these is compared with the newest run of its place: its nodes, or its environment.
    compared: list[tuple[Row, Sequence[str], str]] = [
        (row, HARDWARE, _nodes_of(row)) for row in on_slurm
    ]
    compared += [
        (row, LIBRARIES, row["python"] or row["container"] or "this environment") for row in current
    ]
    newest: dict[tuple[str, str], str] = {}
    for row, columns, place in compared:
        platform = platform_of(row)
        for name in columns:
            value = platform[name]
            if value is not None and value != newest.setdefault((place, name), value):
                latest = f"the newest in {place} has {newest[place, name]}"
                found[row["run_id"]].append(f"other {name} ({value}; {latest})")

    for row in newest_first:
        if row["code_fingerprint"] not in (None, provenance.code_fingerprint()):
            found[row["run_id"]].insert(0, "other code")
    return {run_id: " and ".join(causes) for run_id, causes in found.items() if causes}


def remarks(stale: Mapping[str, str], history: Iterable[Row]) -> list[str]:
    """A line for each of the `reasons`, and the warnings about the runs' partitions."""
    ids_by_reason: dict[str, list[str]] = {}
    for run_id, reason in stale.items():
        ids_by_reason.setdefault(reason, []).append(run_id)
    lines = []
    for reason, ids in ids_by_reason.items():
        lines.append(f"{len(ids):,} made by {reason} ({some_ids(ids)}): see --retry stale")
    return lines + mixed_partitions(history) if lines else []


def _by_start(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["started_at"] or "")


def _is_from_slurm(row: Row) -> bool:
    return bool(row["slurm_job_id"] or row["slurm_partition"])


def _nodes_of(row: Row) -> str:
    """Words for the nodes that a run was sent to. A label may stand for one kind of them."""
    words = f"the partition {row['slurm_partition']}"
    if row["label"]:
        words += f" under the label {row['label']}"
    return words


def _differences_from_this_host(row: Row) -> Iterator[str]:
    platform = platform_of(row)
    if not row["container"] and not row["python"]:
        for name, package in _PACKAGES.items():
            recorded, installed = platform[name], _installed(package)
            if recorded and installed and not _is_same_version(recorded, installed):
                yield f"other {name} ({recorded}; {installed} is installed)"
    if _is_from_slurm(row) or not row["backend"]:
        return
    for name, values in _hardware_here().items():
        recorded = platform[name]
        if not recorded:
            continue
        kinds = [recorded]
        if name == "device_name":  # which joins several kinds, and names a slice after its MIG
            kinds = [kind.partition(" MIG ")[0] for kind in recorded.split(" + ")]
        if set(kinds).isdisjoint(values):
            yield f"other {name} ({recorded}; this machine has {', '.join(values) or 'none'})"


@cache
def _is_same_version(recorded: str, installed: str) -> bool:
    """torch calls itself 2.11.0+cu128, where the metadata of its package may say 2.11.0."""
    try:
        first, second = Version(recorded), Version(installed)
    except InvalidVersion:
        return recorded == installed
    if first.local and second.local:
        return first == second
    return first.public == second.public


@cache
def _hardware_here() -> dict[str, list[str]]:
    """The values that a run on this machine could record."""
    import pynvml

    hardware = {"cpu_name": [provenance.cpu_name()]}
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        hardware["device_name"] = sorted(set(map(pynvml.nvmlDeviceGetName, handles)))
        hardware["driver_version"] = [pynvml.nvmlSystemGetDriverVersion()]
    except pynvml.NVMLError:
        if not Path("/dev/kfd").exists():  # with AMD's driver there are GPUs that NVML cannot name
            hardware["device_name"] = []
    return hardware


def mixed_partitions(rows: Iterable[Row]) -> list[str]:
    """A warning for each partition whose hardware has changed and changed back.

    It has several kinds of node at once, so measuring again would only make other runs stale.
    """
    history: dict[tuple[str, str], list[str]] = {}
    for row in _by_start(rows):
        for name in HARDWARE:
            if row["backend"] and _is_from_slurm(row) and row[name]:
                history.setdefault((_nodes_of(row), name), []).append(row[name])
    warnings: dict[str, str] = {}
    for (nodes, _), values in history.items():
        changes = [value for value, _ in groupby(values)]
        kinds = sorted(set(values))
        if len(changes) > len(kinds) and nodes not in warnings:
            warnings[nodes] = (
                f"{nodes} has several kinds of node ({'; '.join(kinds)}), so a run that is "
                "measured again may land on any. Choose one with Slurm's `constraint`"
            )
    return list(warnings.values())
