"""An experiment's optional sections: `figures`, `predictions` and `cluster`."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel

from shardbench.experiment import naming
from shardbench.experiment.document import Node, optional_mapping
from shardbench.experiment.overlays import read_setting, typed
from shardbench.runs import columns
from shardbench.settings.values import Size, Switch, Text, spelled, unset
from shardbench.specs.cluster import Cluster
from shardbench.system import datasheets
from shardbench.system.errors import unknown

WHOLE_EXPERIMENT = ("traffic", "scripts", "predicted_memory", "predicted_step")
"""The names of the figures that belong to no study."""
FIGURE_KEYS = ("y", "x", "study", "where", "log", "title")
_Section = TypeVar("_Section", bound=BaseModel)
_Axis = Annotated[Literal["x", "y"], spelled()]


class DeclaredFigure(BaseModel):
    y: str
    x: str | None = None
    studies: list[str] = []
    where: dict[str, list[bool | int | float | str | None]] = {}
    log: list[str] = []
    title: str | None = None


class Predictions(BaseModel):
    skip: Annotated[Switch | None, unset("auto")] = None
    """None skips only on the word of the machine that a run would go to."""
    size_requests: Switch = False
    device_memory: Size | None = None
    host_memory: Size | None = None


def _section(kind: type[_Section], node: Node | None) -> _Section:
    values = {}
    for name, child in optional_mapping(node, kind.model_fields).items():
        values[name] = typed(kind.model_fields[name].rebuild_annotation(), child)
    return kind(**values)


def predictions(node: Node | None) -> Predictions:
    return _section(Predictions, node)


def cluster(node: Node | None) -> Cluster:
    """Without the section it is empty, and describes nothing."""
    for name in ("nodes", "ranks_per_node"):
        if given := optional_mapping(node).get(name):
            raise given.error(f"`{name}` is a setting of the runs. Put it under `defaults`")
    described = _section(Cluster, node)
    has_own_gpu = described.gpu or described.peak_tflops or described.memory_gb_per_second
    if node and has_own_gpu and (missing := described.missing_numbers):
        problem = "name a `gpu`"
        if described.gpu:
            variants = [n for n in datasheets.names() if n.startswith(f"{described.gpu.upper()} ")]
            problem = unknown("GPU", described.gpu, datasheets.names())
            if variants:
                problem = f"which {described.gpu}? Valid: {', '.join(variants)}"
        raise node.error(f"{problem}. Or describe it by its numbers: add {', '.join(missing)}")
    return described


def figures(node: Node | None, studies: list[str]) -> dict[str, DeclaredFigure]:
    # A study's own figures are named `<study>-...`, and one-column versions `...-1col`.
    prefixes = tuple(f"{study}-" for study in studies)
    declared = {}
    for name, child in naming.entries(node).items():
        if name in WHOLE_EXPERIMENT or name.endswith("-1col") or name.startswith(prefixes):
            raise child.error(f"a built-in figure may have the name {name!r}. Choose another")
        given = child.mapping(FIGURE_KEYS)
        if "y" not in given:
            raise child.error("a figure needs `y`, a column of runs.parquet")
        figure = DeclaredFigure(y=_one_of("numeric column", given["y"], columns.NUMBERS))
        if x := given.get("x"):
            figure.x = _one_of("column", x, [*columns.SETTINGS, *columns.NUMBERS, "source"])
        if study := given.get("study"):
            figure.studies = [_one_of("study", item, studies) for item in study.items()]
        if conditions := given.get("where"):
            figure.where = where(conditions)
        if log := given.get("log"):
            figure.log = [typed(_Axis, item) for item in log.items()]
        if title := given.get("title"):
            figure.title = typed(Text, title)
        declared[name] = figure
    return declared


def _one_of(kind: str, node: Node, valid: list[str]) -> str:
    name = naming.normalised(typed(Text, node))
    if name not in valid:
        raise node.error(unknown(kind, name, dict.fromkeys(valid)))
    return name


def where(node: Node) -> dict[str, list[bool | int | float | str | None]]:
    """For each setting, the values of which a run's column must have one."""
    valid = [name for name in columns.SETTINGS if name not in ("deepspeed", "env")]
    conditions = {}
    for name, child in node.mapping([*valid, "source"]).items():
        if name in ("model", "source"):  # a model's column holds a label, and its setting sizes
            conditions[name] = [typed(Text, item) for item in child.items()]
        else:
            conditions[name] = [read_setting(name, item)[name] for item in child.items()]
    return conditions
