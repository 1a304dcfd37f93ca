"""Finds the header of a CSV or TSV file. It tells the delimiter, and may stand below a title."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from shardbench.data import columns
from shardbench.data.columns import Match, Wanted
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 51
_ROWS_LOOKED_AT = 100
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class Header(NamedTuple):
    line: int
    """Counted from 1."""
    delimiter: str
    headings: list[str]
    match: Match
    below_title: bool = False
    """Whether a line above it has the wanted columns too."""


def find(file: InputFile, wanted: Wanted) -> Header | None:
    """The first line that has the wanted columns and is no title."""
    lines = file.head.split("\n")
    candidates: list[Header] = []
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER], 1):
        for delimiter, cells in _splits(file, line):
            try:
                match = columns.find(wanted, cells, f"{file}, line {number}")
            except InputError:
                if not candidates:
                    raise
                break  # a row that happens to name a column twice
            if match:
                candidates.append(Header(number, delimiter, cells, match))
                break
    if not candidates:
        return None
    first, *others = candidates
    for other in others:
        if _is_title(first, other, lines):
            # Only a title that names a text column could ever be mistaken for the header.
            return other._replace(below_title=first.match.columns.kind == "text")
    if first.match.columns.is_named or not _belongs_to_another_table(first, lines):
        return first
    return None


def _splits(file: InputFile, line: str) -> list[tuple[str, list[str]]]:
    """The line's cells under each delimiter, with the most first. In a tie the usual one leads."""
    usual = "," if ".csv" in file.path.name.lower() else "\t"
    delimiters = usual + _DELIMITERS.replace(usual, "")
    splits = [(delimiter, split(line, delimiter)) for delimiter in delimiters]
    return sorted(splits, key=lambda pair: len(pair[1]), reverse=True)


def _is_title(upper: Header, lower: Header, lines: list[str]) -> bool:
    """Whether `upper`, such as "Content", is only a title above the header `lower`."""
    between = "".join(lines[upper.line : lower.line - 1])
    is_next = not between.strip(f" {_DELIMITERS}")
    if filled(lower.headings) > filled(upper.headings):
        return has_rows(lower, lines) or (is_next and _are_names(lower.headings))
    if is_next and _are_names(lower.headings) and filled(lower.headings) > 1:
        return not _are_names([cell.strip() for cell in upper.headings])  # "# columns: id, text"
    is_alone = filled(upper.headings) == 1 and upper.match.headings != lower.match.headings
    return is_next and is_alone and upper.match.headings != ["text"]


def _belongs_to_another_table(header: Header, lines: list[str]) -> bool:
    """Whether it is a title above other columns, or a row: `text,Hello` under `type,body`."""
    count = filled(header.headings)
    if count == 1:
        below = regular_rows(lines[header.line :])
        return bool(below) and _are_names(below[0])
    above = [split(line, header.delimiter) for line in lines[: header.line - 1]]
    return bool(above) and _are_names(above[0]) and all(filled(row) == count for row in above)


def _are_names(cells: Sequence[str]) -> bool:
    return all(_IDENTIFIER.fullmatch(cell) for cell in cells if cell)


def has_rows(header: Header, lines: list[str]) -> bool:
    """Whether nearly all rows below the header have as many cells as it has."""
    return _is_regular(_rows(lines[header.line :], header.delimiter), len(header.headings))


def regular_rows(lines: list[str]) -> list[list[str]]:
    """The lines' cells if they form a table, under any delimiter and headings. Otherwise none."""
    for delimiter in _DELIMITERS:
        rows = []
        is_quoted = all(f'"{delimiter}"' in line for line in lines[:3])
        for cells in _rows(lines, delimiter):
            # Prose has a space after its commas, and may be indented with a tab.
            is_spaced = not is_quoted and all(cell.startswith(" ") for cell in cells[1:])
            is_prose = is_spaced or filled(cells) < 2
            rows.append([] if is_prose else cells)
        table = [cells for cells in rows if cells]
        if len(table) >= 3 and _is_regular(rows, len(table[len(table) // 2])):
            return table
    return []


def _is_regular(rows: list[list[str]], width: int) -> bool:
    fitting = sum(len(cells) == width for cells in rows)
    return fitting > 0 and fitting >= 0.8 * len(rows)


def _rows(lines: list[str], delimiter: str) -> list[list[str]]:
    """The first rows that are not blank."""
    rows: list[list[str]] = []
    records = csv.reader(lines, delimiter=delimiter)
    try:
        for cells in records:
            if filled(cells):
                rows.append(cells)
            if len(rows) == _ROWS_LOOKED_AT:
                break
    except csv.Error:  # a cell beyond the module's limit
        pass
    return rows


def likely_headings(file: InputFile) -> list[str]:
    """For a message: the first line with several cells, or else the first line."""
    lines = [line for line in file.head.split("\n")[:_LINES_ABOVE_HEADER] if line.strip()]
    rows = [_splits(file, line)[0][1] for line in lines[:3]]
    for cells in rows:
        if filled(cells) > 1:
            return cells
    return rows[0] if rows else []


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def split(line: str, delimiter: str) -> list[str]:
    """One line's cells. A quote that is not closed is tolerated."""
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:
        return []
