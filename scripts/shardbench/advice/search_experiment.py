"""The experiment that a search starts from, and the one that it writes."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from shardbench.advice import search_space
from shardbench.analysis import recipe
from shardbench.data.sources import Sources
from shardbench.experiment import naming, sections
from shardbench.experiment.document import Node, optional_mapping
from shardbench.experiment.grid import merge, read_study
from shardbench.experiment.overlays import LARGEST, Overlay, read_overlay, with_ds_config
from shardbench.experiment.plan import SECTIONS, run_of
from shardbench.experiment.sections import Predictions
from shardbench.runs.catalog import DEFAULTS, SETTINGS
from shardbench.settings.common import Settings
from shardbench.settings.declaration import TRAINING_JOBS, Job
from shardbench.specs.cluster import Cluster
from shardbench.system.errors import InputError
from shardbench.system.files import expanded, write_text

# The others name the experiment or its studies.
_KEPT_SECTIONS = ("cluster", "predictions", "container", "trackers")
_BATCH = ("global_batch", "micro_batch", "accumulation")


@dataclass(frozen=True, kw_only=True)
class Question:
    root: Node
    shared: dict[str, Node]
    """The `defaults`, and what all studies that train `set` alike."""
    given: Overlay
    """Their values, without those that are unset."""
    sources: Sources
    predictions: Predictions
    cluster: Cluster

    def workload(self) -> Settings:
        """The given settings at any batch. A mistake that no layout mends is raised here."""
        cell = {name: value for name, value in self.given.items() if name not in _BATCH}
        try:
            return run_of(cell, "train", self.sources).settings
        except InputError as error:
            raise self.root.error(str(error)) from None


def read(root: Node) -> Question:
    entries = root.mapping(SECTIONS)
    defaults = read_overlay(entries.get("defaults"))
    nodes = naming.entries(entries.get("studies"))
    studies = [read_study(name, node, defaults) for name, node in nodes.items()]
    studies = [study for study in studies if study.job in TRAINING_JOBS]

    sets = [optional_mapping(study.node.mapping().get("set")) for study in studies]
    alike = {
        name: node
        for name, node in (sets[0] if sets else {}).items()
        if all(name in other and other[name].plain() == node.plain() for other in sets)
    }
    shared = optional_mapping(entries.get("defaults")) | alike
    cell = merge(defaults, read_overlay(replace(root, value=alike)))
    for name in ("steps", "epochs"):  # a study's one replaces the defaults' other
        if name not in cell:
            shared.pop(name, None)
    given = {name: value for name, value in with_ds_config(cell).items() if value is not None}
    if given.get("micro_batch") == LARGEST:
        del given["micro_batch"]
    if "source" in given.get("model", {}) and "pretrained" not in given:
        # No prediction needs the weights, and they could take hours to fetch.
        given["pretrained"], shared["pretrained"] = False, replace(root, value="false")

    if not any(name.partition(".")[0] == "model" for name in given):
        raise root.error("a search needs one `model`, under `defaults`")
    if "global_batch" not in given:
        raise root.error(
            "a search needs `global_batch` under `defaults`, so that all layouts make the same step"
        )
    varied: set[str] = set()
    for study in studies:
        varied.update(study.axes, *study.include)
        varied.update(name for name, value in study.base.items() if value != cell.get(name))
    if ignored := sorted(varied - (set(search_space.CHOSEN) - given.keys())):
        root.note(f"the search follows `defaults`, and not the studies' {', '.join(ignored)}")
    return Question(
        root=root,
        shared=shared,
        given=given,
        sources=Sources(Path(root.file).parent),
        predictions=sections.predictions(entries.get("predictions")),
        cluster=sections.cluster(entries.get("cluster")),
    )


def as_line(choices: Overlay) -> str:
    """As an entry of a study's `include`, without the axes and offloads that are not used."""
    said = {}
    for name, value in choices.items():
        is_always_said = name in ("engine", "micro_batch") or SETTINGS[name].setting.searched
        if is_always_said or value != getattr(DEFAULTS, name):
            said[name] = value
    return yaml.safe_dump(said, default_flow_style=True, sort_keys=False, width=10**6).strip()


def write(question: Question, path: Path, job: Job, best: Iterable[Overlay]) -> None:
    """Writes the experiment that runs these choices. It replaces no file that differs."""
    root, folder = question.root, Path(question.root.file).parent
    entries = root.mapping()
    kept = {"defaults": replace(root, value=question.shared)}
    kept |= {name: entries[name] for name in _KEPT_SECTIONS if name in entries}

    def found_from_there(value: recipe.Value) -> str:
        name = value.text if value.name in ("ds_config", "container") else recipe.file_of(value)
        if not name or expanded(name).is_absolute() or path.parent.resolve() == folder.resolve():
            return value.text
        for start in (Path(), folder):
            if recipe.is_there(name, start):
                prefix = value.text[:3] if name != value.text else ""  # hf: or py:
                rest = value.text.removeprefix(prefix)
                return prefix + rest.replace(name, str(start.resolve() / name), 1)
        return value.text

    texts: dict[str, Any] = recipe.rewritten(replace(root, value=kept), found_from_there)
    lines = [
        f"# The best layouts that `shardbench search` found for {Path(root.file).name!r}.",
        recipe.as_yaml(texts).rstrip(),
        "studies:",
        "  layouts:",
        f"    job: {job}",
        "    include:",
        *(f"      - {as_line(choices)}" for choices in best),
    ]
    text = "\n".join(lines) + "\n"
    if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == text.encode()):
        raise InputError(f"{path} exists already, and differs. Name another file with -o")
    write_text(path, text)
