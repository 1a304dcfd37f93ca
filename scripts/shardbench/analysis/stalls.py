"""Speeds are medians, which hide slow steps. This finds where the sustained speed is another."""

import dataclasses
import statistics
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from shardbench.analysis import samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Tables, run_key

FAR = 0.1
"""The relative distance between the two speeds from which both are shown."""
_MOST_NAMED = 3


class Speeds(NamedTuple):
    median: float
    sustained: float
    """All tokens of the timed steps over all their time."""
    counts_tokens: bool
    """Or else steps, as where a script's tokens are unknown. Both speeds are per second."""

    @property
    def are_far_apart(self) -> bool:
        return not 1 / (1 + FAR) <= self.sustained / self.median <= 1 + FAR


def speeds(cell: Cell, tables: Tables) -> Speeds | None:
    if not cell.values("step_seconds"):
        return None
    seconds = list(chain.from_iterable(samples.step_seconds(cell, tables)))
    if not seconds:
        return None
    rates = samples.tokens_per_second(cell, tables) if cell.values("tokens_per_second") else []
    median = samples.median(rates)
    if not median:
        return Speeds(1 / statistics.median(seconds), len(seconds) / sum(seconds), False)
    tokens = sum(rate * own for rate, own in zip(chain.from_iterable(rates), seconds, strict=True))
    return Speeds(median, tokens / sum(seconds), True)


def caveat(cell: Cell, tables: Tables) -> str:
    """What must follow the cell's speed wherever that is shown. Mostly it is empty."""
    both = speeds(cell, tables)
    if both is None or not both.are_far_apart:
        return ""
    if not both.counts_tokens:
        return f" in the median, but {number(1 / both.sustained)} s on average"
    return f" in the median step, but {number(both.sustained)} sustained"


def by_run(cells: Iterable[Cell], tables: Tables) -> dict[str, float]:
    """The sustained speed of each `run_key`. Empty unless some run's is far from its median."""
    found = {}
    for cell in cells:
        for run in cell.timed:
            both = speeds(dataclasses.replace(cell, runs=[run]), tables)
            if both and both.counts_tokens:
                found[run_key(run)] = both
    if not any(both.are_far_apart for both in found.values()):
        return {}
    return {key: both.sustained for key, both in found.items()}


def remark(cells: Iterable[Cell], tables: Tables) -> str:
    """The same for a figure of these cells' speeds or step times."""
    uneven = []
    for cell in cells:
        both = speeds(cell, tables)
        if both and both.are_far_apart:
            uneven.append((both.sustained / both.median, cell.label))
    if not uneven:
        return ""
    named = [f"{share:.0%} for {label}" for share, label in sorted(uneven)[:_MOST_NAMED]]
    if len(uneven) > _MOST_NAMED:
        named.append(f"and {len(uneven) - _MOST_NAMED:,} more differ")
    return f"Uneven steps: of the median speed, the sustained one is {'; '.join(named)}"
