"""The small files that describe a checkpoint, each guarded by a checksum.

A change to their meaning needs a new FORMAT_VERSION, and the old ones must still load.
"""

import json
import os
from pathlib import Path
from typing import Any

from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.training.checkpointing import json_values
from shardbench.training.checkpointing.direct import stripes
from shardbench.training.checkpointing.direct.transfers import checksum

FORMAT_VERSION = 3
VERSION_WITHOUT_TORCH_SAVE = 2  # so that earlier releases read all that they can
MANIFEST = "manifest.json"
Records = list[dict[str, Any]]


def _record_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.json"


def _write_durably(path: Path, content: bytes) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_record(folder: Path, rank: int, record: dict[str, Any]) -> dict[str, Any]:
    """Writes a rank's small state and index, and returns the rank's entry in the manifest."""
    content = json_values.dumps(record)
    _write_durably(_record_file(folder, rank), content)
    return {"checksum": checksum(content), "bytes": record["bytes"], "files": record["files"]}


def _with_checksum(body: dict[str, Any]) -> bytes:
    """The manifest's content: the body as JSON, with the body's checksum as its last key."""
    body_checksum = checksum(json.dumps(body).encode())
    return json.dumps(body | {"checksum": body_checksum}).encode()


def write(folder: Path, tag: str, ranks: list[dict[str, Any]], with_torch_save: bool) -> None:
    """Writes the manifest, once every rank's data files are seen here at their full size."""
    for rank, entry in enumerate(ranks):
        _require_data(folder, rank, file_sizes(entry))
    version = FORMAT_VERSION if with_torch_save else VERSION_WITHOUT_TORCH_SAVE
    body = {"format_version": version, "tag": tag, "ranks": ranks}
    _write_durably(folder / MANIFEST, _with_checksum(body))


def file_sizes(record: dict[str, Any]) -> list[int]:
    """From a rank's record, or its entry in the manifest. Format 1 has one file for each rank."""
    sizes: list[int] = record.get("files", [record["bytes"]])
    return sizes


def _require_data(folder: Path, rank: int, sizes: list[int]) -> None:
    for index, size in enumerate(sizes):
        path = stripes.path(folder, rank, index)
        if not path.exists():
            raise DamagedCheckpointError(f"{path.name} is missing")
        actual = path.stat().st_size
        if actual != size:
            raise DamagedCheckpointError(f"{path.name} has {actual:,} bytes instead of {size:,}")


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path.name} is missing") from None
    except PermissionError as error:
        raise DamagedCheckpointError(f"{path.name} cannot be read: {error.strerror}") from error


def body_of(folder: Path) -> dict[str, Any]:
    content = _content(folder / MANIFEST)
    try:
        body = {key: value for key, value in json.loads(content).items() if key != "checksum"}
    except (ValueError, AttributeError):  # it is not JSON, or not an object
        body = {}
    if _with_checksum(body) != content:
        raise DamagedCheckpointError(f"{MANIFEST} fails its checksum")
    return body


def read(folder: Path) -> Records:
    """Each rank's record, once all files are known to be there in full."""
    body = body_of(folder)
    if body["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {body['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade shardbench"
        )
    records = []
    for rank, entry in enumerate(body["ranks"]):
        _require_data(folder, rank, file_sizes(entry))
        content = _content(_record_file(folder, rank))
        if checksum(content) != entry["checksum"]:
            raise DamagedCheckpointError(f"{_record_file(folder, rank).name} fails its checksum")
        records.append(json_values.loads(content))
    return records
