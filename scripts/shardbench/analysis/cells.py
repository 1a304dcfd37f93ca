"""Groups runs that differ in nothing but their repeat, and lines such groups up along an axis."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, combinations
from operator import itemgetter
from typing import Any

from shardbench.analysis import labels
from shardbench.analysis.tables import Row, run_key
from shardbench.records import staleness
from shardbench.runs import catalog
from shardbench.runs.columns import SETTINGS
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS

_CONDITIONS = ("threads_per_rank", "filesystem")
HARDWARE = ("device_name", "cpu_name", *_CONDITIONS, "driver_version", *staleness.LIBRARIES)
"""What a run met, with the versions of its libraries."""
MODEL = tuple(name for name in SETTINGS if name.partition(".")[0] == "model")
TRAINED = (*MODEL, "lora_rank", "lora_targets")
"""The settings that say which weights are trained."""
_KEY_COLUMNS = ("job", "source", *SETTINGS, *HARDWARE)
_IN_A_CAPTION = (
    "source",
    "script",
    "model",
    "lora_rank",
    "precision",
    "seq_len",
    "global_batch",
    "nodes",
    "ranks_per_node",
    "engine",
    "zero_stage",
)
_IN_A_CAPTION_IF_SET = (
    "tuned",
    "recompute",
    "batching",
    "offload_param",
    "offload_optimizer",
    "offload_method",
    "tensor_parallel",
    "context_parallel",
    "expert_parallel",
    "pipeline_parallel",
    "replicas",
    "device_memory_limit",
    "total_ranks",
)
# A row holds the values in force for these settings, or the requested ones if its run died early.
_RESOLVED_AT_RUN_TIME = ("device", "compile", "device_memory_limit")

FrozenKey = tuple[tuple[str, object], ...]
"""The items of a key, in a form that can be hashed."""


@dataclass(frozen=True)
class Cell:
    """The repeats of one configuration on one kind of hardware, with the same libraries."""

    label: str
    key: Row
    """The job, settings and hardware that the runs share."""
    runs: list[Row]

    @property
    def ok(self) -> list[Row]:
        return [run for run in self.runs if run["status"] == "ok"]

    @property
    def timed(self) -> list[Row]:
        """The runs whose times count. Ranks that share a GPU show only that training is right,
        and a rehearsal's steps lack all communication."""
        return [run for run in self.ok if not run["shared_device"] and run["job"] != "rehearsal"]

    @property
    def example(self) -> Row:
        """One of the runs: a finished one if possible, since that has recorded its hardware."""
        return (self.ok or self.runs)[0]

    @property
    def ranks(self) -> int:
        return int(self.key["nodes"] * self.key["ranks_per_node"])

    @cached_property
    def cycle(self) -> int:
        """The number of steps after which the engine's work repeats."""
        settings = catalog.from_columns(self.key)
        return ENGINES[settings.engine].cycle(settings)

    @property
    def faults(self) -> str:
        """Describes the runs that are not `ok`, as in "1 of 3 failed". Empty if there are none."""
        counts: Counter[str] = Counter()
        for run in self.runs:
            if run["status"] != "ok":
                counts[f"{run['status']} (predicted)" if run["predicted"] else run["status"]] += 1
        if len(self.runs) == 1:
            return next(iter(counts), "")
        return ", ".join(f"{n} of {len(self.runs)} {status}" for status, n in counts.items())

    def values(self, column: str) -> list[float]:
        """The column's known values in the runs that are `ok`."""
        return [run[column] for run in self.ok if run[column] is not None]


def cells(runs: Sequence[Row]) -> list[Cell]:
    """Groups the runs into cells, in the order of their first runs."""
    run_keys = [_key_of(run) for run in runs]
    _fill_in_unfinished(runs, run_keys)
    groups: dict[FrozenKey, list[Row]] = {}
    for run, key in zip(runs, run_keys, strict=True):
        groups.setdefault(tuple(key.items()), []).append(run)
    keys = [dict(frozen) for frozen in groups]
    return [
        Cell(label, key, repeats)
        for label, key, repeats in zip(names(keys), keys, groups.values(), strict=True)
    ]


def _key_of(run: Row) -> Row:
    key = {name: run[name] for name in _KEY_COLUMNS}
    for name, entry in catalog.SETTINGS.items():
        if run["job"] in entry.setting.unmeasured_in:
            key[name] = None
    return key | staleness.platform_of(run)


def _fill_in_unfinished(runs: Sequence[Row], keys: list[Row]) -> None:
    """Completes, in place, the keys of runs that may have died before they saw their hardware.

    Such a run copies from a finished repeat, and so joins that repeat's cell. Without one, it
    copies the values that all finished runs share, so that its gaps do not show up in labels.
    """
    finished = [key for run, key in zip(runs, keys, strict=True) if run["status"] == "ok"]
    if not finished:
        return
    unknown_at_the_start = (*HARDWARE, *_RESOLVED_AT_RUN_TIME)
    finished_by_request: dict[FrozenKey, list[Row]] = {}
    for key in finished:
        finished_by_request.setdefault(without(key, unknown_at_the_start), []).append(key)
    differing, platform = varying(finished), itemgetter(*staleness.PLATFORM)
    for run, key in zip(runs, keys, strict=True):
        if run["status"] == "ok":
            continue
        repeats = finished_by_request.get(without(key, unknown_at_the_start), [])
        if run["backend"]:  # its ranks connected, so it has recorded its platform
            repeats = [other for other in repeats if platform(other) == platform(key)]
            unknown = [name for name in (*_CONDITIONS, "compile") if key[name] is None]
        else:  # what it recorded is its launcher's, which may have run on the submitting host
            key.update(dict.fromkeys(staleness.PLATFORM))
            unknown = [name for name in (*HARDWARE, "compile") if key[name] is None]
        if key["device"] == "auto":
            unknown.append("device")
            if repeats:
                unknown.append("device_memory_limit")
        if repeats:
            key.update({name: repeats[-1][name] for name in (*HARDWARE, *unknown)})
        else:
            key.update({name: finished[0][name] for name in unknown if name not in differing})


def without(key: Row, columns: Container[str]) -> FrozenKey:
    return tuple((name, value) for name, value in key.items() if name not in columns)


def varying(keys: Sequence[Row]) -> list[str]:
    """The columns in which the keys are not all equal."""
    return [name for name in _KEY_COLUMNS if labels.count_distinct(keys, [name]) > 1]


def names(keys: Sequence[Row]) -> list[str]:
    """For each key, a label that tells it from the others."""
    if not keys:
        return []
    axes = labels.worth_naming(keys)
    axes.sort(
        key=lambda axis: axis not in ("source", "script", "model", "engine")
    )  # these come first
    texts = [_name(key, axes) for key in keys]

    # Different values can read alike, as sizes do when they are rounded. Those are spelled out.
    positions_by_text: dict[str, list[int]] = {}
    for position, text in enumerate(texts):
        positions_by_text.setdefault(text, []).append(position)
    for positions in positions_by_text.values():
        if len(positions) == 1:
            continue
        differing = labels.distinguishing([keys[position] for position in positions])
        for position in positions:
            exact = ", ".join(f"{name}={keys[position][name]}" for name in differing)
            if exact:
                texts[position] += f" ({exact})"
    return texts


def _name(key: Row, axes: Sequence[str]) -> str:
    name = labels.label({axis: key[axis] for axis in axes})
    if not name:  # no setting tells this key from the others
        main_settings = ("engine", "zero_stage", "writer", "model", "script")
        name = labels.label({axis: key.get(axis) for axis in main_settings}) or str(key["job"])
    if key.get("writer") and not WRITERS[key["writer"]].writes_files:
        name += f" {labels.SERIALISES_ONLY}"
    if key.get("engine"):
        engine = ENGINES[key["engine"]]
        name = engine.reword(name)
        if not engine.is_exact(catalog.from_columns(key)):
            name += f" {labels.INEXACT}"
    return name


def along(
    all_cells: Iterable[Cell], x_of: Callable[[Cell], float | None], free: Sequence[str]
) -> dict[str, dict[float, Cell]]:
    """Arranges cells into curves: for each curve's label, its cells by ascending x.

    The cells of a curve differ only in the `free` columns, which may change together with x.
    If two cells would then share a point, as few of those columns as it takes are held fixed
    too, preferring the last.
    """
    points = []
    for cell in all_cells:
        x = x_of(cell)
        if x is not None:
            points.append((x, cell))
    differing = varying([cell.key for _, cell in points])
    candidates = [name for name in reversed(free) if name in differing]

    subsets = (combinations(candidates, size) for size in range(len(candidates) + 1))
    for fixed in chain.from_iterable(subsets):
        still_free = set(candidates) - set(fixed)
        curves: dict[FrozenKey, dict[float, Cell]] = {}
        for x, cell in points:
            curves.setdefault(without(cell.key, still_free), {})[x] = cell
        if sum(map(len, curves.values())) == len(points):  # no cell has replaced another
            break

    curve_labels = names([dict(frozen) for frozen in curves])
    return {
        label: dict(sorted(curve.items()))
        for label, curve in zip(curve_labels, curves.values(), strict=True)
    }


def matching(
    runs: Iterable[Row], studies: Sequence[str], where: Mapping[str, Sequence[Any]]
) -> list[Row]:
    """The runs of these studies, or of all if none is named, with the values in `where`."""
    selected = []
    for run in runs:
        if studies and set(studies).isdisjoint(run["studies"]):
            continue
        if all(run[name] in allowed for name, allowed in where.items()):
            selected.append(run)
    return selected


def label_by_run(studies: Mapping[str, list[Cell]]) -> dict[str, str]:
    """The label of each `run_key`. A run in several studies gets its label in the first."""
    label_of: dict[str, str] = {}
    for study_cells in studies.values():
        for cell in study_cells:
            for run in cell.runs:
                label_of.setdefault(run_key(run), cell.label)
    return label_of


def hardware(runs: Iterable[Row]) -> str:
    """Lists the kinds of GPU or CPU that the runs were measured on."""
    devices = [run["device_name"] or f"CPU: {run['cpu_name']}" for run in runs if run["backend"]]
    return "; ".join(dict.fromkeys(devices))


def shared_workload(all_cells: Sequence[Cell]) -> str:
    """What a caption must say, since all cells share it and so no label does."""
    shared = {}
    for name in (*_IN_A_CAPTION, *_IN_A_CAPTION_IF_SET):
        values = {cell.key[name] for cell in all_cells}
        is_unset = name in _IN_A_CAPTION_IF_SET and values == {catalog.SETTINGS[name].default}
        if len(values) == 1 and not is_unset:
            shared[name] = values.pop()
    return labels.label(shared)
