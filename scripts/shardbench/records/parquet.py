"""Writes and reads the tables. A file appears whole or not at all, and damage to it is noticed.

Parquet's checksums, which other programs can verify too, cover only the pages' contents. So a
digest of the whole file stands between the pages and the footer, where readers do not look.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardbench.records import migration
from shardbench.records.schemas import SCHEMAS, TABLES
from shardbench.runs import columns
from shardbench.system.errors import InputError
from shardbench.system.files import atomic

Row = Mapping[str, object]
_DIGEST_MARK = b"shardbench.xxh3="
_DIGEST_BYTES = 8


def from_rows(name: str, rows: Sequence[Row]) -> pa.Table:
    # Arrow would drop an unknown key in silence.
    stray = set().union(*rows) - set(TABLES[name].names)
    if stray:
        raise KeyError(f"the table {name} has no column {', '.join(sorted(stray))}")
    return pa.Table.from_pylist(list(map(columns.stored, rows)), schema=TABLES[name])


def write(path: Path, table: pa.Table) -> None:
    with atomic(path) as temporary, temporary.open("w+b") as file:
        pq.write_table(table, file, compression="zstd", write_page_checksum=True)
        file.seek(0)
        pages, footer = _split(file.read())
        file.seek(len(pages))
        file.write(_DIGEST_MARK + _digest(pages, footer) + footer)


def _split(content: bytes) -> tuple[memoryview, memoryview]:
    """All before the footer, and the footer. That ends with its length and the letters PAR1."""
    footer_bytes = int.from_bytes(content[-8:-4], "little") + 8
    view = memoryview(content)
    return view[:-footer_bytes], view[-footer_bytes:]


def _digest(pages: memoryview, footer: memoryview) -> bytes:
    digest = xxhash.xxh3_64(pages)
    digest.update(footer)
    return digest.digest()


def metadata(path: Path) -> dict[str, str]:
    """The schema's metadata, for a file that `read` has accepted."""
    with path.open("rb") as file:
        found: dict[bytes, bytes] = pq.read_schema(file).metadata
    return {key.decode(): value.decode() for key, value in found.items()}


def of_report(report: Path, name: str) -> pa.Table:
    """A table that is newer than the report is empty."""
    path = report / f"{name}.parquet"
    if name not in SCHEMAS and not path.exists():
        return TABLES[name].empty_table()
    return read(path, name)


def read(path: Path, name: str) -> pa.Table:
    """The table with today's columns, whichever release wrote it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    before, footer = _split(content)
    length = len(_DIGEST_MARK) + _DIGEST_BYTES
    has_digest = before[-length:-_DIGEST_BYTES] == _DIGEST_MARK
    if has_digest and before[-_DIGEST_BYTES:] != _digest(before[:-length], footer):
        raise InputError(f"cannot read {path}, which is damaged: its checksum does not match")
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        table = file.read(use_threads=False)
        table.validate(full=True)
        return migration.table(table, TABLES[name], path)
    except (OSError, UnicodeError, KeyError, pa.ArrowException) as error:
        cause = " ".join(str(error).split()).removesuffix(".")
        raise InputError(f"cannot read {path}, which is damaged: {cause}") from None
