"""Finds the few columns that tell a study's runs apart, and puts their values into words."""

import re
from collections.abc import Mapping, Sequence

import humanfriendly

from shardbench.records.staleness import LIBRARIES
from shardbench.runs.catalog import SETTINGS

_SWITCHES = ("tuned", "recompute")
_BATCH_FACTORS = ("micro_batch", "accumulation", "nodes", "ranks_per_node")
_OFFLOADS = ("offload_param", "offload_optimizer")
# A dotted name, such as `model.layers`, is a part of another setting.
_DERIVED = {name for name, entry in SETTINGS.items() if entry.setting.follows_others or "." in name}
_DERIVED |= {"driver_version", *LIBRARIES}  # named only where no setting tells the runs apart
_ALWAYS_NAMED = {name for name, entry in SETTINGS.items() if entry.setting.always_labelled}
_ALWAYS_NAMED |= {"device_name", "source"}
INEXACT, SERIALISES_ONLY = "(changes the mathematics)", "(serialises only)"
"""Marks at the end of a label, without which its number would mislead."""


def count_distinct(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> int:
    """The number of different combinations of values in these columns."""
    return len({tuple(row[name] for name in columns) for row in rows})


def distinguishing(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """A minimal list of columns such that rows which are equal in these are equal in all.

    Where two columns vary together, the one that follows from others is dropped.
    """
    kept = [name for name in rows[0] if count_distinct(rows, [name]) > 1]
    distinct_rows = count_distinct(rows, kept)
    # Derived columns are tried first, and among equals the later ones.
    derived = [name for name in reversed(kept) if name in _DERIVED]
    primary = [name for name in reversed(kept) if name not in _DERIVED]
    # A script's row goes by the label that its user gave it, where that says as much.
    labelled = ["arguments"] if {"arguments", "label"} <= set(kept) else []
    for name in labelled + derived + primary:
        # A default needs no words if the other rows, such as another engine's, have no value.
        usual = (None, SETTINGS[name].default) if name in SETTINGS else (None,)
        if name in _ALWAYS_NAMED and any(row[name] not in usual for row in rows):
            continue
        fewer = [other for other in kept if other != name]
        if count_distinct(rows, fewer) == distinct_rows:
            kept = fewer
    return kept


def worth_naming(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """The columns that distinguish the rows, and the switches and sizes of a step that vary."""
    # `recompute` often varies with the micro-batch. Hiding it here gets both of them named.
    named = distinguishing([{**row, "recompute": None} for row in rows])
    for name in (*_SWITCHES, "seq_len"):
        if len({row.get(name) for row in rows}) > 1:
            named.append(name)
    # The global batch needs no words if it follows from those of its factors that are named.
    factors = [name for name in _BATCH_FACTORS if name in named]
    with_the_batch = [*factors, "global_batch"] if "global_batch" in rows[0] else factors
    if count_distinct(rows, with_the_batch) > count_distinct(rows, factors):
        named.append("global_batch")
    return [name for name in rows[0] if name in named]


def label(values: Mapping[str, object]) -> str:
    """Puts the values of some columns into words. A usual value may have no words."""
    phrases = [_phrase(name, value) for name, value in values.items()]
    text = ", ".join(phrase for phrase in phrases if phrase)
    text = re.sub(r"weights on (\w+), optimizer on \1", r"weights and optimizer on \1", text)
    if not text and any(values.get(name) for name in _OFFLOADS):
        return "no offload"
    return text


def phrases(text: str) -> tuple[list[str], str]:
    """What a label says of each setting, and its marks."""
    marks = ""
    for mark in (INEXACT, SERIALISES_ONLY):
        if text.endswith(f" {mark}"):
            text, marks = text.removesuffix(f" {mark}"), f" {mark}{marks}"
    return text.split(", "), marks


def _phrase(name: str, value: object) -> str:
    if value is None:
        return ""  # such as another engine's or writer's setting
    if name in ("device_name", "source"):
        return str(value)
    setting = SETTINGS[name].setting if name in SETTINGS else None
    if setting and setting.label:
        return setting.label(value)
    if isinstance(value, bool):
        value = str(value).lower()
    elif setting and setting.is_size and isinstance(value, int):
        value = size(value)
    return f"{name}={value}"


def size(count: float) -> str:
    """A number of bytes in binary units, such as "1.5 GiB"."""
    return str(humanfriendly.format_size(round(count), binary=True))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def number(value: float) -> str:
    """Three significant digits, or all digits of a whole or large number."""
    if abs(value) >= 99.95 or float(value).is_integer():  # 99.95 would print as "100."
        return f"{value:,.0f}"
    return f"{value:#.3g}"
