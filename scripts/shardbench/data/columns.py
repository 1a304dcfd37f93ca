"""The columns that each kind of record needs, and how they are found among a table's headings."""

import json
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from shardbench.system.errors import InputError

Kind = Literal["text", "pairs", "messages", "prompt", "alpaca", "preference"]


@dataclass(frozen=True)
class Columns:
    kind: Kind
    names: tuple[tuple[str, ...], ...]
    """For each column, the headings that it may have."""
    optional: tuple[tuple[str, ...], ...] = ()
    is_named: bool = False
    """Whether the names are those of the setting `data_column`."""


TEXT = Columns("text", (("text", "content", "sentence", "document"),))
PAIRS = Columns(
    "pairs",
    (
        ("question1", "sentence1", "text1"),
        ("question2", "sentence2", "text2"),
        ("is_duplicate", "label"),
    ),
)
_SYSTEM = ("system", "system_prompt")
_AROUND_A_PROMPT = (_SYSTEM, ("input", "context"), ("history",))
_AROUND_MESSAGES = (_SYSTEM, ("tools",))
_PREFERENCE = (("chosen",), ("label", "kto_tag"))
"""The better of two answers, and whether the record's own answer is a good one."""
MESSAGES = Columns(
    "messages", (("messages", "conversations", "conversation"),), _AROUND_MESSAGES + _PREFERENCE
)
PROMPT = Columns(
    "prompt", (("prompt",), ("completion", "response")), _AROUND_A_PROMPT + _PREFERENCE
)
ALPACA = Columns(
    "alpaca", (("instruction",), ("output", "response")), _AROUND_A_PROMPT + _PREFERENCE
)
CHATS = (
    MESSAGES,
    PROMPT,
    ALPACA,
    *(
        Columns("preference", ((prompt,), ("chosen",)), _AROUND_A_PROMPT)
        for prompt in ("prompt", "instruction", "question")
    ),
    Columns("messages", (("chosen",),), (*_AROUND_MESSAGES, (), ())),
)

_LABELS = {
    **dict.fromkeys(("false", "no", "not_duplicate", "not duplicate"), 0),
    **dict.fromkeys(("true", "yes", "duplicate"), 1),
}

Wanted = tuple[Columns, ...]
"""Alternatives, in order of preference."""


class MissingError(InputError):
    """A table lacks the wanted columns."""


class Row(NamedTuple):
    where: str
    kind: Kind
    values: list[Any]
    """One for each of the kind's columns. An optional one that the table lacks gives None."""


class Match(NamedTuple):
    columns: Columns
    positions: list[int | None]
    headings: list[str]
    """Those that were found."""

    def row(self, where: str, cells: Sequence[Any]) -> Row:
        values = []
        for position in self.positions:
            values.append(None if position is None else cells[position])
        return Row(where, self.columns.kind, values)


def listed(setting: str) -> list[str]:
    """A setting's items. A list is kept as JSON, since a setting is one cell of a table."""
    try:
        items = json.loads(setting)
    except ValueError:
        return [setting]
    if isinstance(items, list) and items and all(isinstance(item, str) for item in items):
        return items
    return [setting]


def named(usual: Columns, names: Sequence[str]) -> Columns:
    """The same kind of record, under the headings that the user gave."""
    # Beside a named prompt, a column `context` may mean anything.
    optional = tuple(own if own == _SYSTEM else () for own in usual.optional)
    return Columns(usual.kind, tuple((name,) for name in names), optional, is_named=True)


def find(wanted: Wanted, headings: Sequence[str], where: str) -> Match | None:
    """The first alternative of which the table has all columns."""
    for columns in wanted:
        candidates = [_positions(names, headings, columns.is_named) for names in columns.names]
        if not all(candidates):
            continue
        taken = [positions[0] for positions in candidates]
        for names in columns.optional:
            candidates.append([at for at in _positions(names, headings, False) if at not in taken])

        match = Match(columns, [], [])
        for names, positions in zip(columns.names + columns.optional, candidates, strict=True):
            if len(positions) > 1:
                both = " and ".join(repr(headings[position]) for position in positions)
                raise InputError(
                    f"{where}: {both} could each be the column {names[0]}. Keep one, or name "
                    "the column(s) with `data_column`"
                )
            match.positions.append(positions[0] if positions else None)
            match.headings.extend(headings[position].strip() for position in positions)
        return match
    return None


def _positions(names: Sequence[str], headings: Sequence[str], exact_first: bool) -> list[int]:
    exact = [at for at, heading in enumerate(headings) if heading in names]
    if exact and exact_first:
        return exact
    accepted = set(map(_normalise, names)) - {""}
    return [at for at, heading in enumerate(headings) if _normalise(heading) in accepted]


def _normalise(heading: str) -> str:
    """Only the letters and digits, in lower case. A long cell is text, and matches no heading."""
    if len(heading) >= 100:
        return ""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", heading).lower())


def missing(wanted: Wanted, path: Path, headings: Sequence[str]) -> MissingError:
    has = ", ".join(repr(heading[:30]) for heading in headings[:12]) or "nothing"
    if all(columns.is_named for columns in wanted):
        names = ", ".join(repr(name) for (name,) in wanted[0].names)
        return MissingError(f"{path}: `data_column` names {names}, and the file has {has}")
    needs = []
    for columns in wanted:
        if columns.kind != "preference":  # `chosen` alone stands for those
            needs.append(", ".join(" or ".join(names) for names in columns.names))
    return MissingError(
        f"{path}: this task needs the column(s) {'; or '.join(needs)}, and the file has {has}. "
        "`data_column` names others, and `data_as_text: true` reads a file as plain text"
    )


def number(value: object) -> float | None:
    """The number that a label or a weight stands for, or None."""
    word = str(value).strip().lower()
    if word in _LABELS:
        return _LABELS[word]
    try:
        found = float(word.replace(",", "."))  # a spreadsheet may write a decimal comma
    except ValueError:
        return None
    return None if math.isnan(found) else found  # NaN is pandas' empty cell
