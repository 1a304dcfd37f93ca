"""Writes and reads the tables. A file appears whole or not at all, and damage to it is noticed.

Parquet's checksums, which other programs can verify too, cover only the pages' contents. So a
digest of the whole file stands between the pages and the footer, where readers do not look.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardbench.records.schemas import FORMAT_VERSION, SCHEMAS, VERSION_KEY
from shardbench.system.errors import InputError
from shardbench.system.files import atomic

Row = Mapping[str, object]
_DIGEST_MARK = b"shardbench.xxh3="
_DIGEST_BYTES = 8


def from_rows(name: str, rows: Sequence[Row]) -> pa.Table:
    # Arrow would drop an unknown key in silence.
    stray = set().union(*rows) - set(SCHEMAS[name].names)
    if stray:
        raise KeyError(f"the table {name} has no column {', '.join(sorted(stray))}")
    return pa.Table.from_pylist(list(rows), schema=SCHEMAS[name])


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


def _has_changed(content: bytes) -> bool:
    """Whether it differs from its digest. A file of the first release has none."""
    before, footer = _split(content)
    length = len(_DIGEST_MARK) + _DIGEST_BYTES
    if before[-length:-_DIGEST_BYTES] != _DIGEST_MARK:
        return False
    return before[-_DIGEST_BYTES:] != _digest(before[:-length], footer)


def all_metadata(path: Path) -> dict[str, str]:
    """The schema's metadata, for a file that `read` has accepted."""
    with path.open("rb") as file:
        found: dict[bytes, bytes] = pq.read_schema(file).metadata
    return {key.decode(): value.decode() for key, value in found.items()}


def metadata(path: Path, key: str) -> str | None:
    return all_metadata(path).get(key)


def read(path: Path, name: str) -> pa.Table:
    """The table with today's columns, whichever release wrote it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if _has_changed(content):
        raise InputError(f"cannot read {path}, which is damaged: its checksum does not match")
    try:
        file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
        table = file.read(use_threads=False)
        table.validate(full=True)
        _check_version(path, table)
        return _with_schema(table, SCHEMAS[name])
    except (OSError, UnicodeError, KeyError, pa.ArrowException) as error:
        cause = " ".join(str(error).split()).removesuffix(".")
        raise InputError(f"cannot read {path}, which is damaged: {cause}") from None


def _check_version(path: Path, table: pa.Table) -> None:
    version = (table.schema.metadata or {}).get(VERSION_KEY, b"")
    if not version.isdigit():
        raise InputError(f"{path} has no format version, so shardbench did not write it")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(version)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade shardbench"
        )


def _with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema.equals(schema):
        return table.replace_schema_metadata(schema.metadata)
    present = set(table.column_names)
    columns = []
    for field in schema:
        if field.name in present:
            columns.append(table[field.name])
        else:  # the column is newer than the file
            columns.append(pa.nulls(len(table), field.type))
    return pa.Table.from_arrays(columns, schema=schema)
