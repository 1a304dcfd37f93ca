"""The columns of the tables. docs/results.md describes each.

A release may add a column: older files read as null there. Anything else needs a new
FORMAT_VERSION and a step in records/migration.py.
"""

import pyarrow as pa

from shardbench.runs import columns

FORMAT_VERSION = 1
VERSION_KEY = b"shardbench.format_version"

_TYPES = {
    "text": pa.string(),
    "int": pa.int64(),
    "real": pa.float64(),
    "bool": pa.bool_(),
    "texts": pa.list_(pa.string()),
    "reals": pa.list_(pa.float64()),
}


def _schema(kinds: dict[str, str]) -> pa.Schema:
    fields = [pa.field(name, _TYPES[kind]) for name, kind in kinds.items()]
    return pa.schema(fields, metadata={VERSION_KEY: str(FORMAT_VERSION)})


SCHEMAS = {
    "runs": _schema(columns.RUN),
    "steps": _schema(
        columns.parse("""
            text: run_id
            int: step rank
            text: phase
            bool: warmup skipped
            real: loss lr seconds data_seconds forward_seconds backward_seconds optimizer_seconds
            real: loss_scale
            int: samples
            bool: saving
            text: source
            int: tokens
        """)
    ),
    "checkpoints": _schema(
        columns.parse("""
            text: run_id
            int: step bytes
            real: stall_seconds durable_seconds load_seconds
            bool: verified
            real: convert_seconds cost_seconds
            text: source
        """)
    ),
    "probes": _schema(
        columns.parse("""
            text: run_id link
            int: size_bytes sample
            real: seconds bytes_per_second flops_per_second
            text: method source
            int: rank peer_rank
        """)
    ),
}
"""The tables that every report has."""
TABLES = SCHEMAS | {  # a report from before there were rehearsals lacks this one
    "collectives": _schema(
        columns.parse("""
            text: run_id
            int: rank
            text: kind
            int: size_bytes ranks stride
            real: issued_seconds needed_seconds
            text: source
        """)
    ),
}
