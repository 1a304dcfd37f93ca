"""A rehearsal's row, from the steps and the notes of the ranks that it ran one after another."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardbench.records import parquet, summary, traces
from shardbench.records.layout import RunFolder
from shardbench.runs.columns import MEASURED, SPEEDS
from shardbench.runs.rehearsal import rehearsed_ranks
from shardbench.settings.common import Settings
from shardbench.specs.communication import Collective, Kind

# Those of the table that cost as another kind does.
_COSTS_AS: dict[str, Kind] = {"reduce": "broadcast", "receive": "send"}
_OF_THE_COMPUTATION = [name for name in traces.PARTS if name != "exposed_communication_seconds"]


def collectives(rows: Iterable[Mapping[str, Any]]) -> list[Collective]:
    """From one rank's rows of that table.

    A stage receives as much as it sends, on a link that carries both at once, and it is a receive
    that it waits for. So the receives stand for both.
    """
    found = []
    for row in rows:
        if row["kind"] != "send":
            kind = _COSTS_AS.get(row["kind"], row["kind"])
            times = {"issued": row["issued_seconds"], "needed": row["needed_seconds"]}
            found.append(Collective(kind, row["size_bytes"], row["ranks"], row["stride"], **times))
    return found


def columns(folder: RunFolder, settings: Settings) -> dict[str, Any]:
    """Sizes are the highest of any rank. All else is the slowest rank's."""
    steps = parquet.read(folder.table("steps"), "steps").to_pylist()
    recorded = parquet.read(folder.table("collectives"), "collectives").to_pylist()
    by_rank = []
    for rank in rehearsed_ranks(settings):
        own = folder.reported_columns(rank)
        own |= summary.timing([row for row in steps if row["rank"] == rank], 1, None, 0)
        sent = collectives(row for row in recorded if row["rank"] == rank)
        own["sent_bytes_per_step"] = round(sum(collective.sent for collective in sent))
        by_rank.append(own)
    slowest = max(by_rank, key=lambda own: own.get("step_seconds", 0))

    row = slowest | dict.fromkeys([*SPEEDS, "throttled_rank"])
    for name in ("seconds", "seconds_p25", "seconds_p75"):
        row[f"compute_{name}"] = slowest.get(f"step_{name}")
    if row["compute_seconds"] and slowest.get("python_seconds") is not None:
        parts = traces.fitted(slowest, row["compute_seconds"], slowest["device"] == "cuda")
        row |= {name: parts.get(name) for name in _OF_THE_COMPUTATION}
    for name in MEASURED:
        if "bytes" in name or name in ("graph_breaks", "recompilations", "skipped_steps"):
            known = [own[name] for own in by_rank if own.get(name) is not None]
            row[name] = max(known, default=None)
    fallbacks = dict.fromkeys(filter(None, (own.get("not_tuned") for own in by_rank)))
    row["not_tuned"] = "; ".join(fallbacks) or None
    row["fused_head"] = by_rank[-1].get("fused_head")
    row["measured_steps"] = min(own["measured_steps"] for own in by_rank)
    return row
