"""Brings what earlier releases stored to today's form, as it is read. No file is changed.

Only this module knows what they wrote. The rest of the package sees today's columns and settings.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardbench.data.corpus import has_table_suffix
from shardbench.records.schemas import FORMAT_VERSION, VERSION_KEY
from shardbench.runs import catalog
from shardbench.system.errors import InputError

PRIVATE_LOG = "verdict.log"
"""Reports before 0.2.0 have this file beside their page, with the failures' whole messages."""


def table(stored: pa.Table, schema: pa.Schema, path: Path) -> pa.Table:
    """The table with today's columns. One that is newer than the file is null."""
    version = (stored.schema.metadata or {}).get(VERSION_KEY, b"")
    if not version.isdigit():
        raise InputError(f"{path} has no format version, so shardbench did not write it")
    if int(version) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(version)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade shardbench"
        )
    if stored.schema.equals(schema):
        return stored.replace_schema_metadata(schema.metadata)
    present = set(stored.column_names)
    columns = [
        stored[f.name] if f.name in present else pa.nulls(len(stored), f.type) for f in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def row(run: dict[str, Any]) -> dict[str, Any]:
    """A run that was stored before a setting existed has null there, and ran at its default.

    `recompute` gets back the words that `columns.stored` has set apart.
    """
    run = run | {"recompute": run["recompute_policy"] or run["recompute"]}
    defaults = {}
    for name, entry in catalog.SETTINGS.items():
        if run[name] is not None or entry.default is None:
            continue
        applies = catalog.applies(name, run["job"], run["engine"], run["writer"])
        if applies and entry.setting.used_if(run):
            is_mapping = isinstance(entry.default, dict)
            defaults[name] = json.dumps(entry.default) if is_mapping else entry.default
    if run["epochs"]:  # its steps are unknown until it has seen its data
        defaults.pop("steps", None)
    return run | defaults


def timed_its_first_save(run: Mapping[str, Any]) -> bool:
    """The first release made no warm-up save, so its timed saves include a cold one."""
    return run["first_stall_seconds"] is None and run["first_durable_seconds"] is None


def settings_file(stored: dict[str, Any]) -> dict[str, Any]:
    """A run's settings.json. A field that is newer than the file takes its default."""
    corpora = [stored.get("corpus"), stored.get("eval_corpus")]
    corpora += [corpus.get("words_from") for corpus in corpora if corpus]
    for corpus in filter(None, corpora):
        if not corpus.get("layout"):  # the first release went by a file's suffix
            content = "texts" if has_table_suffix(Path(corpus["file"])) else "prose"
            corpus["layout"] = {"content": "pairs" if corpus["pair_length"] else content}
    return stored
