"""Orders the configurations of each workload by their speed."""

import dataclasses
from operator import attrgetter
from typing import NamedTuple

from shardbench.analysis import noise, samples
from shardbench.analysis.cells import TRAINED, Cell, FrozenKey, names
from shardbench.analysis.labels import number
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Tables
from shardbench.records.staleness import PLATFORM

# Speeds say which configuration is better only for the same work on the same kind of device.
_WORKLOAD = ("job", "source", *TRAINED, "task", "seq_len", "device", "device_name", "label")


class RankedCell(NamedTuple):
    """A cell with its samples of tokens/s and their median."""

    cell: Cell
    rates: Samples
    rate: float


def by_workload(cells: list[Cell], tables: Tables) -> dict[str, list[RankedCell]]:
    """For each workload's label, the cells that have a speed, with the fastest first."""
    groups: dict[FrozenKey, list[RankedCell]] = {}
    for cell in cells:
        rates = samples.tokens_per_second(cell, tables)
        rate = samples.median(rates)
        if rate:
            workload = tuple((name, cell.key[name]) for name in _WORKLOAD)
            groups.setdefault(workload, []).append(RankedCell(cell, rates, rate))

    workload_labels = names([dict(workload) for workload in groups])
    ranked = {}
    for label, entries in zip(workload_labels, groups.values(), strict=True):
        # An entry's label says only what differs within its workload.
        labels = names([entry.cell.key for entry in entries])
        relabelled = [
            entry._replace(cell=dataclasses.replace(entry.cell, label=own))
            for entry, own in zip(entries, labels, strict=True)
        ]
        ranked[label] = sorted(relabelled, key=attrgetter("rate"), reverse=True)
    return ranked


def lead(winner: RankedCell, runner_up: RankedCell) -> str:
    """Says how far the winner is ahead, and whether that could be noise."""
    ratio = noise.ratio(winner.rates, runner_up.rates)
    assert ratio is not None
    text = (
        f"{ratio.value:.2f} times the runner-up ({runner_up.cell.label}: {number(runner_up.rate)})"
    )
    differing = [name for name in PLATFORM if winner.cell.key[name] != runner_up.cell.key[name]]
    if differing:
        return f"{text}, but the two were measured with another {' and '.join(differing)}"
    if not ratio.known:
        return f"{text}. One timed step cannot tell that from noise"
    verdict = "beyond" if ratio.beyond() else "within"
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}"
    if min(len(winner.rates), len(runner_up.rates)) == 1:
        interval += "; without repeats"
    return f"{text}, which is {verdict} noise ({interval})"
