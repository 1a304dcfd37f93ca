"""Reads the wanted columns of a CSV or TSV file, and leaves out rows that do not fit its header."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from shardbench.data import columns, header, text
from shardbench.data.columns import Row, Wanted
from shardbench.data.header import Header
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_MARKDOWN_RULE = re.compile(r"\|? *:?-{3,}:? *\|[-:| ]*")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_ROWS_LOOKED_AT = 5


def read(file: InputFile, wanted: Wanted, reading: DataSummary) -> Iterator[Row]:
    found = header.find(file, wanted)
    if found is None:
        next(file.lines(), None)  # an over-long line is the likelier cause
        raise columns.missing(wanted, file.path, header.likely_headings(file))
    _refuse_other_layouts(file, found)
    reading.met_format("TSV" if found.delimiter == "\t" else "CSV")
    reading.met_columns(found.match.headings)
    reading.below_title |= found.below_title

    delimiter, headings, match = found.delimiter, found.headings, found.match
    width = len(headings)
    least_width = 1 + max(position or 0 for position in match.positions)
    has_one_column = header.filled(headings) == 1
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
            yield match.row(where, [delimiter.join(cells)] * width)
        elif len(cells) < least_width or "".join(cells[width:]).strip():
            reading.leave_out(where, f"{len(cells)} cell(s) under {width} headings")
        else:
            yield match.row(where, cells)


def _bare(cell: str) -> str:
    """Where files were joined, a header may keep its BOM, and behind that its quotes."""
    return cell[1:].strip('"') if cell.startswith("\ufeff") else cell.lstrip()


def _refuse_other_layouts(file: InputFile, found: Header) -> None:
    lines = file.head.split("\n")[found.line :][:_ROWS_LOOKED_AT]
    if lines and _MARKDOWN_RULE.fullmatch(lines[0]):
        raise InputError(f"{file} is a Markdown table. Save it as CSV")
    rows = [header.split(line, found.delimiter) for line in lines if line]
    numbered = [row[0] for row in rows if len(row) > len(found.headings) and row[-1]]
    if numbered[:3] == ["1", "2", "3"]:
        raise InputError(
            f"{file} numbers its rows in a column without a heading, as R's write.table does. "
            "Save it with row.names = FALSE"
        )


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
            cells = _without_padding(record, delimiter)
            if not cells:
                break
        if len(record) > 1 and _has_swallowed_rows(cells, found):
            if found.match.columns.kind == "pairs":  # the labels show where each row ends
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


def _without_padding(record: list[str], delimiter: str) -> list[str]:
    """The cells of a record that has spaces after a closing quote. Empty for any other fault."""
    if delimiter == "\t" or not re.search(f'" +([{delimiter}]|$)', record[-1]):
        return []
    padded = rf'(?<![^{delimiter}])("(?:[^"]|"")*+") *(?![^{delimiter}])'
    tidied = re.sub(padded, r"\1", "\n".join(record))
    try:
        return next(csv.reader([tidied], delimiter=delimiter, strict=True))
    except csv.Error:
        return []


def _has_swallowed_rows(cells: list[str], found: Header) -> bool:
    """A stray quote in one row may be closed by another in a later row, which is valid CSV."""

    def is_pair(row: list[str]) -> bool:
        fits = len(row) == len(found.headings)
        return fits and columns.number(found.match.row("", row).values[2]) is not None

    for position, cell in enumerate(cells):
        if "\n" not in cell:
            continue
        # The rows that the cell's lines would be without the two quotes.
        first, *middle, last = (line.split(found.delimiter) for line in cell.split("\n"))
        first, last = cells[:position] + first, last + cells[position + 1 :]
        if found.match.columns.kind == "pairs":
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
