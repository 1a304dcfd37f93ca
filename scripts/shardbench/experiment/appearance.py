"""An experiment's `appearance`: how its figures look. It changes no run, and no CSV file."""

import json
import shlex
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from shardbench.data.sources import Sources
from shardbench.experiment import document
from shardbench.experiment.document import Node, optional_items, optional_mapping
from shardbench.experiment.overlays import typed, typed_items
from shardbench.settings.values import Switch, Text
from shardbench.system.errors import unknown

_INCHES = Annotated[float, Field(ge=1, le=30)]
_SINGLE = {"title": Text, "baseline": Text, "width": _INCHES, "height": _INCHES, "remarks": Switch}
_REFUSED_IN_A_STYLE = {
    "text.usetex": "LaTeX would run the labels as code. Name the paper's font under font.family",
    "backend": "it is no part of a style",
}
_KINDS_OF_UNIT: list[dict[str, float]] = [
    {"ms": 1e-3, "s": 1, "min": 60, "h": 3600},
    {"MB": 1e6, "GB": 1e9, "TB": 1e12, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40},
    {"MB/s": 1e6, "GB/s": 1e9, "MiB/s": 2**20, "GiB/s": 2**30, "Gbit/s": 1e9 / 8},
    {"tokens/s": 1, "ktokens/s": 1e3, "Mtokens/s": 1e6},
    {"GFLOP/s": 1e9, "TFLOP/s": 1e12, "PFLOP/s": 1e15},
]
UNITS = {unit: kind for kind in _KINDS_OF_UNIT for unit in kind}
"""For each unit, the sizes of all units of its kind."""


class Look(BaseModel):
    """The options of one figure. docs/reports.md describes them."""

    title: str | None = None
    names: dict[str, str] = {}
    order: list[str] = []
    units: dict[str, str] = {}
    baseline: str | None = None
    panels: list[str] = []
    width: float | None = None
    height: float | None = None
    remarks: bool = True
    style: dict[str, Any] = {}
    """matplotlib's rcParams. A style's file is read into them, so that the tables need no other."""


class Appearance(BaseModel):
    """Each entry has the options that were given, as a `Look` takes them."""

    for_all: dict[str, Any] = {}
    figures: dict[str, dict[str, Any]] = {}
    """By a figure's name, in which * stands for anything."""

    def of(self, figure: str) -> Look:
        """A later entry overrides an earlier one, and adds to its names, units and style."""
        options = dict(self.for_all)
        for pattern, own in self.figures.items():
            if matches(figure, pattern):
                for key, value in own.items():
                    adds = isinstance(value, dict)
                    options[key] = options.get(key, {}) | value if adds else value
        return Look(**options)


def matches(figure: str, pattern: str) -> bool:
    return figure == pattern or fnmatchcase(figure, pattern)


def read(node: Node | None, sources: Sources) -> Appearance:
    entries = dict(optional_mapping(node, [*Look.model_fields, "figures"]))
    figures = {}
    for pattern, child in optional_mapping(entries.pop("figures", None)).items():
        figures[pattern] = _options(child.mapping(Look.model_fields), sources)
    return Appearance(for_all=_options(entries, sources), figures=figures)


def _options(entries: dict[str, Node], sources: Sources) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, node in entries.items():
        if key in _SINGLE:
            options[key] = typed(_SINGLE[key], node)
        elif key in ("order", "panels"):
            options[key] = typed_items(Text, node)
        elif key == "names":  # one without a value leaves the words out
            pairs = node.mapping().items()
            options[key] = {old: typed(Text, new) if new.value else "" for old, new in pairs}
        elif key == "units":
            options[key] = {}
            for old, child in node.mapping(UNITS).items():
                options[key][old] = new = typed(Text, child)
                if new not in UNITS[old]:
                    raise child.error(unknown("unit", new, UNITS[old]))
        else:
            options[key] = {}
            for item in optional_items(node):
                options[key] |= _style(item, sources)
    return options


def _style(node: Node, sources: Sources) -> dict[str, Any]:
    """From one of matplotlib's styles, a file of rcParams, or the rcParams themselves."""
    import matplotlib.style  # most experiments have no style, and planning is quicker without it

    given: Any
    if isinstance(node.value, dict):
        given = node.plain()
    elif (name := typed(Text, node)) in matplotlib.style.library:
        given = matplotlib.style.library[name]
    elif path := sources.locate(name):
        given = _lines_of(path)
    else:
        raise node.error(
            f"no such file, and an {unknown('style', name, matplotlib.style.available)}"
        )

    checked: Any = matplotlib.RcParams()
    for key, value in given.items():
        if key not in checked.validate:
            raise node.error(f"matplotlib has no rcParam {key!r}")
        try:
            checked[key] = value
        except ValueError as error:
            raise node.error(str(error)) from None
        if key in _REFUSED_IN_A_STYLE and checked[key]:
            raise node.error(f"{key} cannot be set: {_REFUSED_IN_A_STYLE[key]}")
    as_json: dict[str, Any] = json.loads(json.dumps(dict(checked), default=str))
    return as_json


def _lines_of(path: Path) -> dict[str, str]:
    """matplotlib's own reader only logs a line that it cannot use, and goes on."""
    lines = {}
    for line in document.read_text(path, "the style").splitlines():
        key, _, value = line.partition(":")
        if key.strip() and not key.lstrip().startswith("#"):
            pieces = shlex.shlex(value, posix=True)  # a # starts a comment, except in quotes
            pieces.whitespace, pieces.quotes, pieces.whitespace_split = "", '"', True
            lines[key.strip()] = "".join(pieces).strip()
    return lines
