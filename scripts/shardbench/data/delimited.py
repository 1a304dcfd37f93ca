"""Reads the wanted columns of a CSV or TSV file, and leaves out rows that do not fit its header.

The header tells the delimiter, and may stand below a title. Python's csv splits the records, in its
strict mode. pyarrow's and pandas' parsers have none, and read `"No," he said` as `No, he said`.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple

from shardbench.data import columns, text
from shardbench.data.columns import Match, Row, Wanted
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 51
_ROWS_LOOKED_AT = 100
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_MARKDOWN_RULE = re.compile(r"\|? *:?-{3,}:? *\|[-:| ]*")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Header(NamedTuple):
    line: int
    """Counted from 1."""
    delimiter: str
    headings: list[str]
    match: Match
    below_title: bool = False
    """Whether a line above it has the wanted columns too."""


def find_header(file: InputFile, wanted: Wanted) -> Header | None:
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
            return other._replace(below_title="text" in first.match.positions)
    if first.match.columns.is_named:
        return first

    if filled(first.headings) == 1:  # it may be a title above other columns
        below = regular_rows(lines[first.line :])
        return None if below and _are_names(below[0]) else first
    # It may be a row of a table with other columns, as `text,Hello` under `type,body` is.
    above = [_split(line, first.delimiter) for line in lines[: first.line - 1]]
    is_as_wide = all(filled(row) == filled(first.headings) for row in above)
    return None if above and is_as_wide and _are_names(above[0]) else first


def _splits(file: InputFile, line: str) -> list[tuple[str, list[str]]]:
    """The line's cells under each delimiter, with the most first. In a tie the usual one leads."""
    usual = "," if ".csv" in file.path.name.lower() else "\t"
    delimiters = usual + _DELIMITERS.replace(usual, "")
    splits = [(delimiter, _split(line, delimiter)) for delimiter in delimiters]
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
    """The first rows that are not blank. A quote that is not closed is tolerated."""
    rows: list[list[str]] = []
    with suppress(csv.Error):  # a cell beyond the module's limit
        rows.extend(islice(filter(filled, csv.reader(lines, delimiter=delimiter)), _ROWS_LOOKED_AT))
    return rows


def _split(line: str, delimiter: str) -> list[str]:
    return next(iter(_rows([line], delimiter)), [])


def filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def read(file: InputFile, wanted: Wanted, reading: DataSummary) -> Iterator[Row]:
    lines = file.head.split("\n")
    found = find_header(file, wanted)
    if found is None:
        next(file.lines(), None)  # an over-long line is the likelier cause
        # The message quotes the first line with several cells, or else the first line.
        rows = [_splits(file, own)[0][1] for own in lines[:_LINES_ABOVE_HEADER] if own.strip()]
        likely = [cells for cells in rows[:3] if filled(cells) > 1] or rows or [[]]
        raise columns.missing(wanted, file.path, likely[0])

    below = lines[found.line :][:5]
    if below and _MARKDOWN_RULE.fullmatch(below[0]):
        raise InputError(f"{file} is a Markdown table. Save it as CSV")
    rows = [_split(own, found.delimiter) for own in below]
    numbered = [row[0] for row in rows if len(row) > len(found.headings) and row[-1]]
    if numbered[:3] == ["1", "2", "3"]:
        raise InputError(
            f"{file} numbers its rows in a column without a heading, as R's write.table does. "
            "Save it with row.names = FALSE"
        )
    reading.met_file(file, "TSV" if found.delimiter == "\t" else "CSV")
    reading.met_columns(found.match.headings)
    reading.below_title |= found.below_title

    delimiter, headings, match = found.delimiter, found.headings, found.match
    width = len(headings)
    least_width = 1 + max(match.positions.values())
    has_one_column = filled(headings) == 1
    names = list(map(_bare, headings))
    header_starts = set(headings)
    for name in names:
        header_starts |= {name, f"\ufeff{name}", f'\ufeff"{name}"'}
    for line, cells in _records(file, found):
        where = f"line {line}"
        if not any(map(str.strip, cells)):
            continue
        if cells[0] in header_starts and sorted(map(_bare, cells)) == sorted(names):
            if list(map(_bare, cells)) == names:  # the header again, where files were joined
                continue
            raise InputError(
                f"{file}, {where} is a second header, in another order. Keep the tables apart"
            )
        # In a file of one column, a delimiter outside quotes is part of the text.
        joins = has_one_column and len(cells) > width
        if joins and not any(cell.endswith('"') for cell in cells[:-1]):
            yield where, match.pick([delimiter.join(cells)] * width)
        elif len(cells) < least_width or "".join(cells[width:]).strip():
            reading.leave_out(where, f"{len(cells)} cell(s) under {width} headings")
        else:
            yield where, match.pick(cells)


def _bare(cell: str) -> str:
    """Where files were joined, a header may keep its BOM, and behind that its quotes."""
    return cell[1:].strip('"') if cell.startswith("\ufeff") else cell.lstrip()


def _records(file: InputFile, found: Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record below the header, after the number of its first line."""
    delimiter, width = found.delimiter, len(found.headings)
    # After a header such as `a, b, c`, the space belongs to the delimiter.
    is_spaced = width > 1 and all(name[:1] == " " for name in found.headings[1:])
    lines = islice(file.lines(), found.line, None)
    line = found.line + 1
    record: list[str] = []  # the lines that the reader has taken for its next record

    def remembered() -> Iterator[str]:
        for own in lines:
            record.append(own)
            yield own + "\n"

    csv.field_size_limit(text.LONGEST_LINE)
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # The only fault that is mended here is spaces after a closing quote.
            if delimiter == "\t" or not re.search(f'" +([{delimiter}]|$)', record[-1]):
                break
            padded = rf'(?<![^{delimiter}])("(?:[^"]|"")*+") *(?![^{delimiter}])'
            tidied = re.sub(padded, r"\1", "\n".join(record))
            try:
                cells = next(csv.reader([tidied], delimiter=delimiter, strict=True))
            except csv.Error:
                break
        if len(record) > 1 and _has_swallowed_rows(cells, found):
            if found.match.columns.are_pairs:  # the labels show where each row ends
                break
            raise _unclosed_quote(file, line)
        yield line, cells
        line += len(record)
        record.clear()

    # The record's quotes make no sense. With tabs that is common: the writer quoted nothing.
    if delimiter != "\t":
        if sum(map(len, record)) > text.LONGEST_LINE:
            raise file.too_long(f"from line {line} a quoted cell")
        raise _unclosed_quote(file, line)
    for number, own in enumerate(chain(record, lines), line):
        cells = re.split("\t *" if is_spaced else "\t", own)
        for position, cell in enumerate(cells):
            if quoted := _QUOTED.fullmatch(cell):
                cells[position] = quoted[1].replace('""', '"')
            elif len(cells) != width and cell.count('"') % 2 and '"' in (cell[0], cell[-1]):
                raise _unclosed_quote(file, number)  # part of a cell that was quoted after all
        yield number, cells


def _has_swallowed_rows(cells: list[str], found: Header) -> bool:
    """A stray quote in one row may be closed by another in a later row, which is valid CSV."""

    def is_pair(row: list[str]) -> bool:
        fits = len(row) == len(found.headings)
        return fits and columns.number(found.match.pick(row)["duplicate"]) is not None

    for position, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        # The rows that the cell's lines would be without the two quotes.
        first, *middle, last = (line.split(found.delimiter) for line in cell.split("\n"))
        first, last = cells[:position] + first, last + cells[position + 1 :]
        if found.match.columns.are_pairs:
            if any(map(is_pair, middle)) or (is_pair(first) and is_pair(last)):
                return True
        elif position and cells[0].isdecimal() and len(cells[0]) < 20:  # numbered rows
            second = [*middle, last][0]
            if len(second) > 1 and second[0] == str(int(cells[0]) + 1):
                return True
    return False


def _unclosed_quote(file: InputFile, line: int) -> InputError:
    return InputError(
        f"{file}, line {line}: a quote is not closed where its cell ends. Put the whole cell in "
        'quotes, and write each quote inside it as ""'
    )
