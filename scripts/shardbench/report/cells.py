"""Groups a study's repeats into cells, and finds the ceilings that apply to each."""

from collections import Counter
from dataclasses import dataclass
from typing import cast

import pandas as pd

from shardbench.experiment.labels import distinguishing
from shardbench.experiment.settings import ENGINE_OF, FOR_RESTARTS, WRITERS_OF
from shardbench.records.schemas import SETTINGS
from shardbench.report.tables import Row, Tables

INEXACT = " (changes the mathematics)"
_SETTINGS = [field.name for field in SETTINGS if field.name not in ("hang_seconds", "max_restarts")]
_HARDWARE = ("device_name", "cpu_name", "threads_per_rank", "filesystem")
# Settings that a row holds as they were in force, and as asked if its run died before it knew.
_RESOLVED = ("device", "compile", "device_memory_limit")


@dataclass(frozen=True)
class Cell:
    """Runs that differ in nothing but their repeat."""

    label: str
    runs: list[Row]

    @property
    def ok(self) -> list[Row]:
        return [run for run in self.runs if run["status"] == "ok"]

    @property
    def example(self) -> Row:
        """A run that knows the cell's hardware, if any does."""
        return (self.ok or self.runs)[0]

    @property
    def faults(self) -> str:
        counts = Counter(run["status"] for run in self.runs if run["status"] != "ok")
        if len(self.runs) == 1:
            return "".join(counts)
        return ", ".join(f"{n} of {len(self.runs)} {status}" for status, n in counts.items())

    def steps(self, table: pd.DataFrame) -> list[list[Row]]:
        """The steps of each run that is `ok`."""
        by_run = self.rows(table).groupby("run_id")
        return [cast(list[Row], rows.to_dict("records")) for _, rows in by_run]

    def rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of the runs that are `ok`."""
        return table[table["run_id"].isin([run["run_id"] for run in self.ok])]


def cells(runs: list[Row]) -> list[Cell]:
    keys = [{name: run[name] for name in (*_SETTINGS, *_HARDWARE)} for run in runs]
    for key in keys:  # a run stored before these settings existed
        key["offload_method"] = key["offload_method"] or ("plain" if key["deepspeed"] else None)
        if key["writer"] is None and key["model"]:  # a train job's saves change no measurement
            key.update(dict.fromkeys(FOR_RESTARTS))
        if key["writer"] == "torch":
            key.update({n: True for n in ("checkpoint_zip", "repair_resume") if key[n] is None})
    _borrow_unknowns(runs, keys)
    axes = distinguishing(keys)
    groups: dict[tuple[object, ...], list[Row]] = {}
    for run, key in zip(runs, keys, strict=True):
        groups.setdefault(tuple(key[axis] for axis in axes), []).append(run)
    return [Cell(_label(axes, values, members[0]), members) for values, members in groups.items()]


def _label(axes: list[str], values: tuple[object, ...], run: Row) -> str:
    label = ", ".join(filter(None, map(_name, axes, values))) or str(run["model"] or "")
    label += " (serialises only)" if run["writer"] == "mock" else ""
    return label + (INEXACT if run["exact"] is False else "")


def _borrow_unknowns(runs: list[Row], keys: list[Row]) -> None:
    """A run that died is shown with its repeats, although it may not know its hardware."""
    soft = (*_HARDWARE, *_RESOLVED)

    def asked(key: Row) -> tuple[object, ...]:
        return tuple(value for name, value in key.items() if name not in soft)

    finished = {asked(k): k for run, k in zip(runs, keys, strict=True) if run["status"] == "ok"}
    for run, key in zip(runs, keys, strict=True):
        donor = finished.get(asked(key))
        if run["status"] != "ok" and donor:
            unknown = ["compile"] if key["compile"] is None else []
            unknown += ["device", "device_memory_limit"] if key["device"] == "auto" else []
            key.update({name: donor[name] for name in (*_HARDWARE, *unknown)})


def _name(axis: str, value: object) -> str:
    if value is None and axis in (*ENGINE_OF, *WRITERS_OF):
        return ""  # another engine's or writer's setting
    if axis == "offload_method":
        return "" if value == "plain" else str(value)
    if axis in ("model", "engine", "precision", "device_name", "writer", "label"):
        return str(value)
    if axis in (
        "device_memory_limit",
        "probe_bytes",
        "writer_buffer",
        "checkpoint_memory",
    ) and isinstance(value, int):
        value = f"{value / 2**30:.3g} GiB"
    return f"{axis}={str(value).lower() if isinstance(value, bool | None) else value}"


def hardware(runs: list[Row]) -> str:
    names = (run["device_name"] or f"CPU: {run['cpu_name']}" for run in runs if run["backend"])
    return "; ".join(dict.fromkeys(names))


def _probed(tables: Tables, run: Row, link: str, same: tuple[str, ...]) -> pd.DataFrame:
    matching = [
        probe["run_id"]
        for probe in tables.runs
        if probe["job"] == "probe" and probe["status"] == "ok"
        if all(probe[name] == run[name] for name in same)
    ]
    probes = tables.probes
    return probes[probes["run_id"].isin(matching) & (probes["link"] == link)]


def matmul_ceiling(tables: Tables, run: Row) -> float | None:
    """FLOP/s of one device, from probes of the same hardware and precision."""
    cpu = ("cpu_name", "threads_per_rank") if run["device"] == "cpu" else ()
    rows = _probed(tables, run, "matmul", ("device", "device_name", "precision", *cpu))
    return None if rows.empty else rows.groupby("size_bytes")["flops_per_second"].median().max()


def collective_bandwidth(tables: Tables, run: Row) -> float | None:
    """Bytes/s of the largest all-gather, from probes with the same ranks and label."""
    same = ("label", "nodes", "ranks_per_node", "device", "device_name")
    rows = _probed(tables, run, "all_gather", same)
    return None if rows.empty else rows.groupby("size_bytes")["bytes_per_second"].median().iloc[-1]


def disk_ceiling(tables: Tables, run: Row, link: str) -> float | None:
    """Bytes/s from probes of the same folder, with as many nodes: the best over rank counts."""
    rows = _probed(tables, run, link, ("checkpoint_dir", "filesystem", "nodes", "cpu_name"))
    return None if rows.empty else rows.groupby("run_id")["bytes_per_second"].median().max()
