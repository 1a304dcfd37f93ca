"""Expands a study into cells."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardbench.experiment import ds_config
from shardbench.experiment.document import Node, optional_items, optional_mapping
from shardbench.experiment.overlays import Overlay, read_overlay, read_setting, typed, typed_items
from shardbench.runs.catalog import SETTINGS
from shardbench.settings.declaration import Job
from shardbench.settings.values import Count, Switch, Text

_LENGTHS = {"steps", "epochs"}
Pattern = dict[str, list[Overlay]]
"""For each name, the values of which a cell must have one."""
Resources = dict[str, Any]
"""What a study's Slurm jobs ask for, in place of the profile's values."""
# The profile's keys, without `submitit-`, and the two of its `default-resources`.
RESOURCE_TYPES: dict[str, Any] = {
    **dict.fromkeys(("partition", "account", "qos", "constraint", "gpu_type"), Text),
    **dict.fromkeys(("cpus_per_task", "mem_mb", "runtime"), Count),
    "exclusive": Switch,
    **dict.fromkeys(("sbatch", "omit", "srun", "setup"), list),
}
_UNITS = {"mem_mb": "MiB", "runtime": "minutes"}


@dataclass(frozen=True, kw_only=True)
class Study:
    name: str
    node: Node
    job: Job
    base: Overlay
    axes: dict[str, list[Overlay]]
    exclude: list[Pattern]
    include: list[Overlay]
    repeats: int
    resources: Resources

    @property
    def size(self) -> int:
        """The number of runs before any is excluded, known without expanding the grid."""
        grid_cells = math.prod(len(values) for values in self.axes.values())
        return (grid_cells + len(self.include)) * self.repeats

    def variations(self, complete: Callable[[Overlay], Overlay]) -> list[Overlay]:
        """What each cell changes of `base`.

        `complete` fills in a cell's defaults and derived values, so that `exclude` can match them.
        """
        cells = []
        if self.axes or not self.include:  # beside `include`, `base` alone is no cell
            for values in itertools.product(*self.axes.values()):
                cell = merge(*values)
                completed = complete(merge(self.base, cell)) if self.exclude else {}
                if not any(_matches(completed, pattern) for pattern in self.exclude):
                    cells.append(cell)
        cells += self.include
        for cell in cells:
            for note in ds_config.notes_on_auto(self.base | cell):
                self.node.note(f"{self.name}: {note}")
        return cells


def merge(*overlays: Overlay) -> Overlay:
    """Later values win. A later `steps` also replaces an earlier `epochs`, and the reverse."""
    merged: Overlay = {}
    for overlay in overlays:
        if any(overlay.get(name) is not None for name in _LENGTHS):
            for name in _LENGTHS:
                merged.pop(name, None)
        merged |= overlay
    return merged


def _matches(cell: Overlay, pattern: Pattern) -> bool:
    actual = _flatten_model(cell)

    def has(wanted: Overlay) -> bool:
        return all(actual.get(key) == value for key, value in _flatten_model(wanted).items())

    return all(any(map(has, alternatives)) for alternatives in pattern.values())


def _flatten_model(overlay: Overlay) -> Overlay:
    """The overlay with its model as dotted keys. A dotted key that it already has wins."""
    flat = dict(overlay)
    for key, value in flat.pop("model", {}).items():
        flat.setdefault(f"model.{key}", value)
    return flat


def read_study(name: str, node: Node, defaults: Overlay) -> Study:
    entries = node.mapping(("job", "set", "grid", "exclude", "include", "repeats", "resources"))
    job: Job = typed(Job, entries["job"]) if "job" in entries else "train"
    fixed = read_overlay(entries.get("set"))
    if fixed.get("script") and job != "script":
        raise entries["set"].error("`script` needs `job: script` in its study")
    axes = _read_choices(entries.get("grid"))
    for axis, child in optional_mapping(entries.get("grid")).items():
        if axis != "ds_config":  # which stands for several settings
            setting = SETTINGS[axis.partition(".")[0]].setting
            if setting.unmeasured_in == setting.jobs:
                raise child.error(f"{axis} changes no measurement. Put it under `set`")
            if job not in setting.jobs or job in setting.unmeasured_in:
                raise child.error(f"{axis} has no effect on a {job} job")
        if axis in fixed:
            raise child.error(f"{axis} is both under `set` and under `grid`. Remove one")
        if axis in _LENGTHS and _LENGTHS.issubset(axes):
            raise child.error("give either steps or epochs, not both")
    return Study(
        name=name,
        node=node,
        job=job,
        base=merge(defaults, fixed),
        axes=axes,
        exclude=[_read_choices(item) for item in optional_items(entries.get("exclude"))],
        include=[read_overlay(item) for item in optional_items(entries.get("include"))],
        repeats=typed(Count, entries["repeats"]) if "repeats" in entries else 1,
        resources=_read_resources(entries.get("resources")),
    )


def _read_choices(node: Node | None) -> dict[str, list[Overlay]]:
    """A grid, or one pattern of `exclude`: for each setting, a value or a list of values."""
    choices = {}
    for name, child in optional_mapping(node).items():
        if child.value == []:
            raise child.error("the list of values is empty")
        choices[name] = [read_setting(name, item) for item in child.items()]
    return choices


def _read_resources(node: Node | None) -> Resources:
    resources: Resources = {}
    for name, child in optional_mapping(node, RESOURCE_TYPES).items():
        if name in _UNITS and re.search(r"\d *[a-df-z:]", str(child.value), re.IGNORECASE):
            raise child.error(f"expected a plain number of {_UNITS[name]}")
        kind = RESOURCE_TYPES[name]
        resources[name] = typed_items(Text, child) if kind is list else typed(kind, child)
    return resources
