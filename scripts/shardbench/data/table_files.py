"""Reads the wanted columns of JSON, Parquet and Arrow files, a row at a time.

JSON is read with Python's json. pyarrow's reader gives all records one type, so it refuses chats
with text parts, and changes a tool call's `1` to `1.0` and its dates to timestamps.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

from shardbench.data import columns, text
from shardbench.data.columns import Match, Row, Wanted
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_ROWS_AT_ONCE = 256
_ROWS_SEARCHED = 1000  # for the first JSON record that has the wanted keys
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class _Object(dict[str, Any]):
    """A JSON object. `headings` keeps a repeated key, which `columns.find` must see to refuse."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.headings = tuple(self)
        if len(self) != len(pairs):
            self.headings = tuple(key for key, _ in pairs)


_DECODER = json.JSONDecoder(object_pairs_hook=_Object)


def json_rows(file: InputFile, wanted: Wanted, reading: DataSummary) -> Iterator[Row]:
    # If it is not JSON Lines, the file is one array, or indented objects as jq prints them.
    first_line, _, rest = (part.strip() for part in file.head.strip().partition("\n"))
    if first_line.startswith("["):
        is_lines = first_line.endswith("]") and rest.startswith("[")
    else:
        is_indented = first_line.startswith("{") and rest.startswith(('"', "}"))
        is_lines = first_line.endswith("}") or not is_indented
    reading.met_file(file, "JSON Lines" if is_lines else "JSON")

    @lru_cache(maxsize=1000)  # most records have the same keys
    def match_of(keys: tuple[str, ...]) -> Match | None:
        match = columns.find(wanted, keys, f"{file}, {where}")
        reading.met_columns(match.headings if match else [])
        return match

    # Whether a record may be a text or a list of messages by itself, without a key.
    may_be_bare = not wanted[0].is_named and not wanted[0].are_pairs
    first: Any = None
    any_found = False
    for number, (where, record) in enumerate(_json_lines(file) if is_lines else _json_values(file)):
        first = record if first is None else first
        if isinstance(record, _Object):
            if match := match_of(record.headings):
                any_found = True
                yield where, match.pick([record[key] for key in record.headings])
            else:
                reading.leave_out(where, "a key is missing")
        elif isinstance(record, str | list) and type(first) is type(record) and may_be_bare:
            any_found = True
            reading.met_columns(["(the whole record)"])
            yield where, {"text": record}
        else:
            reading.leave_out(where, "not a JSON object")
        if number > _ROWS_SEARCHED and not any_found:
            break
    if any_found:
        return
    if reading.left_out and not isinstance(first, _Object):
        raise InputError(
            f"{file} holds no JSON object that can be read. Save it as JSON Lines, with one whole "
            "object on each line, or as one array"
        )
    raise columns.missing(wanted, file.path, list(first or ()))


def _json_lines(file: InputFile) -> Iterator[tuple[str, Any]]:
    """Each record's place and value. The value of a damaged line is None."""
    for number, line in enumerate(file.lines(), 1):
        source = line.removeprefix("\ufeff").strip()  # the BOM of files that were joined
        if source in ("", "null"):
            continue
        try:
            record = _checked(_DECODER.decode(source), source)
        except (ValueError, RecursionError):
            record = None
        yield f"line {number}", record


def _json_values(file: InputFile) -> Iterator[tuple[str, Any]]:
    """The same for an array or indented objects, which may be larger than the memory."""
    pieces = file.pieces()
    is_array = file.head.lstrip().startswith("[")
    buffer = ""
    at = file.head.index("[") + 1 if is_array else 0
    number = 1
    while True:
        # Doubling what is left has a long record parsed only a few times.
        length = len(buffer)
        for piece in pieces:
            buffer += piece
            if len(buffer) > max(at, 2 * length):
                break
        is_last = len(buffer) == length
        try:
            while True:
                at = _BETWEEN_RECORDS.match(buffer, at).end()  # type: ignore[union-attr]
                record, end = _DECODER.raw_decode(buffer, at)
                if end == len(buffer) and not is_last:  # a number may go on in the next piece
                    break
                if record is not None:
                    yield f"record {number}", _checked(record, buffer[at:end])
                number, at = number + 1, end
        except (ValueError, RecursionError) as error:
            if is_last and buffer[at:].strip() == ("]" if is_array else ""):
                return
            cause = f"record {number}: {getattr(error, 'msg', error)}"
            if is_last:
                raise InputError(f"{file} is not valid JSON, or is cut short: {cause}") from None
            if len(buffer) - at > text.LONGEST_LINE:
                raise file.too_long(f"invalid JSON ({cause}), or a record") from None
        buffer, at = buffer[at:], 0


def _checked(record: Any, source: str) -> Any:
    """None for a record with half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    if isinstance(record, str) and record.startswith('{"'):  # it was encoded twice
        with suppress(ValueError, RecursionError):
            record = _DECODER.decode(record)
    if _SURROGATE.search(source) and not text.is_unicode(json.dumps(record, ensure_ascii=False)):
        return None
    return record


def arrow_rows(file: InputFile, name: str, wanted: Wanted, reading: DataSummary) -> Iterator[Row]:
    """`name` is the format's: Parquet or Arrow. One batch is held at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    reading.met_file(file, name)
    try:
        with ExitStack() as stack:
            source = stack.enter_context(file.opened())
            if file.compression:  # both formats are read from their end
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(source, copy)
                copy.seek(0)
                source = copy
            if name == "Parquet":
                table = pq.ParquetFile(
                    source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                headings = table.schema_arrow.names
            elif file.start.startswith(b"ARROW1"):  # Feather, with an index at its end
                table = pa.ipc.open_file(source)
                headings = table.schema.names
                batches = map(table.get_batch, range(table.num_record_batches))
            else:  # a stream, as `datasets` writes
                batches = pa.ipc.open_stream(source)
                headings = batches.schema.names

            match = columns.find(wanted, headings, str(file))
            if not match:
                raise columns.missing(wanted, file.path, headings)
            reading.met_columns(match.headings)
            needed = [headings[position] for position in match.positions.values()]
            if name == "Parquet":
                batches = table.iter_batches(_ROWS_AT_ONCE, columns=needed, use_threads=False)

            number = 0
            for batch in batches:
                renamed = batch.select(needed).rename_columns(list(match.positions))
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for cells in renamed.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield f"row {number}", cells
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {file} as {name}: {error}") from None
