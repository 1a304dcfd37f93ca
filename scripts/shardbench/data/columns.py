"""The columns that each kind of record needs, and how they are found among a table's headings."""

import math
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.system.errors import InputError

Row = tuple[str, dict[str, Any]]
"""Its place in the file, and its cells under the keys of `Columns`."""


class Columns(NamedTuple):
    """For each part of a record, the headings that its column may have."""

    needed: dict[str, tuple[str, ...]]
    optional: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    is_named: bool = False
    """Whether the needed headings are those of the setting `data_column`."""

    @property
    def are_pairs(self) -> bool:
        return "duplicate" in self.needed


TEXT = Columns({"text": ("text", "content", "sentence", "document")})
PAIRS = Columns(
    {
        "first": ("question1", "sentence1", "text1"),
        "second": ("question2", "sentence2", "text2"),
        "duplicate": ("is_duplicate", "label"),
    }
)
_SYSTEM: dict[str, tuple[str, ...]] = {"system": ("system", "system_prompt")}
_AROUND_A_PROMPT = _SYSTEM | {"context": ("input", "context"), "history": ("history",)}
_AROUND_MESSAGES = _SYSTEM | {"tools": ("tools",)}
# The better of two answers, and whether the record's own answer is a good one.
_PREFERENCE = {"chosen": ("chosen",), "is_good": ("label", "kto_tag")}
_AROUND_AN_ANSWER = _AROUND_A_PROMPT | _PREFERENCE
CHATS = (
    Columns(
        {"messages": ("messages", "conversations", "conversation")}, _AROUND_MESSAGES | _PREFERENCE
    ),
    Columns({"prompt": ("prompt",), "completion": ("completion", "response")}, _AROUND_AN_ANSWER),
    Columns({"prompt": ("instruction",), "completion": ("output", "response")}, _AROUND_AN_ANSWER),
    Columns({"prompt": ("prompt",), "chosen": ("chosen",)}, _AROUND_A_PROMPT),
    Columns({"prompt": ("instruction",), "chosen": ("chosen",)}, _AROUND_A_PROMPT),
    Columns({"prompt": ("question",), "chosen": ("chosen",)}, _AROUND_A_PROMPT),
    Columns({"messages": ("chosen",)}, _AROUND_MESSAGES),
)

_LABELS = {
    **dict.fromkeys(("false", "no", "not_duplicate", "not duplicate"), 0),
    **dict.fromkeys(("true", "yes", "duplicate"), 1),
}

Wanted = tuple[Columns, ...]
"""Alternatives, in order of preference."""


class MissingError(InputError):
    """A table lacks the wanted columns."""


class Match(NamedTuple):
    columns: Columns
    positions: dict[str, int]
    headings: list[str]
    """Those that were found."""

    def pick(self, cells: Sequence[Any]) -> dict[str, Any]:
        return {part: cells[position] for part, position in self.positions.items()}


def named(names: Sequence[str]) -> Columns:
    """Those of `data_column`, whose number tells the kind of record."""
    parts = {1: ["text"], 2: ["prompt", "completion"], 3: list(PAIRS.needed)}[len(names)]
    needed: dict[str, tuple[str, ...]] = dict(zip(parts, zip(names), strict=True))
    # Beside a named prompt, a column `context` may mean anything.
    return Columns(needed, _SYSTEM if "prompt" in parts else {}, is_named=True)


def find(wanted: Wanted, headings: Sequence[str], where: str) -> Match | None:
    """The first alternative of which the table has all columns."""
    normalised = list(map(_normalise, headings))
    for columns in wanted:
        found: dict[str, list[int]] = {}
        for part, names in (columns.needed | columns.optional).items():
            accepted = set(map(_normalise, names)) - {""}
            alike = [at for at, heading in enumerate(normalised) if heading in accepted]
            if part in columns.optional:  # it must not be a column that has another purpose
                alike = [at for at in alike if [at] not in found.values()]
            elif columns.is_named:  # the user's own spelling wins
                alike = [at for at, heading in enumerate(headings) if heading in names] or alike
            if alike:
                found[part] = alike
        if not found.keys() >= columns.needed.keys():
            continue

        for part, alike in found.items():
            if len(alike) > 1:
                both = " and ".join(repr(headings[at]) for at in alike)
                name = (columns.needed | columns.optional)[part][0]
                raise InputError(
                    f"{where}: {both} could each be the column {name}. Keep one, or name the "
                    "column(s) with `data_column`"
                )
        positions = {part: at for part, (at,) in found.items()}
        return Match(columns, positions, [headings[at].strip() for at in positions.values()])
    return None


@lru_cache(maxsize=256)  # a header is looked for in many lines of each file
def _normalise(heading: str) -> str:
    """Only the letters and digits, in lower case. A long cell is text, and matches no heading."""
    if len(heading) >= 100:
        return ""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", heading).lower())


def missing(wanted: Wanted, path: Path, headings: Sequence[str]) -> MissingError:
    has = ", ".join(repr(heading[:30]) for heading in headings[:12]) or "nothing"
    if wanted[0].is_named:
        names = ", ".join(repr(name) for (name,) in wanted[0].needed.values())
        return MissingError(f"{path}: `data_column` names {names}, and the file has {has}")
    needs = []
    for columns in wanted:
        if "chosen" not in columns.needed:  # the last of `CHATS` stands for those
            needs.append(", ".join(" or ".join(names) for names in columns.needed.values()))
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
