"""What `compare` judges of a cell, and what a history follows."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from shardbench.analysis import rehearsals, samples, stalls
from shardbench.analysis.cells import HARDWARE, Cell
from shardbench.analysis.labels import size
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Row, Tables

STEP, MEAN_STEP, SLOW_STEP = "step, s", "mean step, s", "90th percentile step, s"
EVALUATION, COMPUTE = "evaluation, tokens/s", "rehearsed compute, s"
CIRCUMSTANCES = (*HARDWARE, "device_peak_tflops")  # the peak changes only MFU
"""The columns of a cell's key that may change while it remains the same configuration."""
_TAIL_ALLOWANCE = 0.25
_KINDS_OF_MEMORY = ("model_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes")


class Measure(NamedTuple):
    samples: Samples
    value: float
    higher_is_better: bool = False
    exact: bool = False
    """Whether a repeat would give the same value."""
    allowance: float = 0
    """For a measure that single slow steps move: the share by which a healthy run's may."""


def of_cell(cell: Cell, tables: Tables) -> dict[str, Measure]:
    measures = {}

    def add_median(name: str, own: Samples, rate: bool = False, exact: bool = False) -> None:
        if value := samples.median(own):
            measures[name] = Measure(own, value, rate, exact)

    steps = [run for run in samples.step_seconds(cell, tables) if run]
    add_median(STEP, steps)
    if STEP in measures:
        mean = statistics.fmean(map(statistics.fmean, steps))
        tail = statistics.median(map(_tail, steps))
        measures[MEAN_STEP] = Measure(_centred(steps, statistics.fmean), mean, allowance=stalls.FAR)
        measures[SLOW_STEP] = Measure(_centred(steps, _tail), tail, allowance=_TAIL_ALLOWANCE)
    if cell.key["job"] == "script":  # an edit can change the work in its steps
        add_median("tokens/s", samples.tokens_per_second(cell, tables), rate=True)
    if cell.key["job"] == "rehearsal":
        add_median(COMPUTE, rehearsals.compute_seconds(cell, tables))
        add_median(
            "sent by a rank, GB", samples.column(cell, "sent_bytes_per_step", 1e9), exact=True
        )
        held = [[sum(run[name] or 0 for name in _KINDS_OF_MEMORY) / 2**30] for run in cell.ok]
        add_median("tensors of a rank, GiB", held, exact=True)  # which a CPU has too
    add_median(EVALUATION, samples.eval_rates(cell, tables), rate=True)
    add_median("GPU memory, GiB", samples.column(cell, "peak_device_bytes", 2**30), exact=True)
    for kind in ("stall", "cost", "durable", "load"):
        add_median(f"{kind}, s", samples.saves(cell, tables, f"{kind}_seconds"))
    for link, by_size in samples.links(cell, tables).items():
        unit, factor = samples.unit_of(link)
        largest = max(by_size)
        rates = samples.scaled(by_size[largest], factor)
        add_median(f"{link} of {size(largest)}, {unit}", rates, rate=True)
    return measures


def _tail(seconds: list[float]) -> float:
    """The 90th percentile. The slowest step is a single event, and is left to the mean."""
    rank = min(math.ceil(0.9 * len(seconds)), len(seconds) - 1)
    return sorted(seconds)[max(0, rank - 1)]


def _centred(runs: Samples, statistic: Callable[[list[float]], float]) -> Samples:
    """Each run scaled so that its median is its statistic, whose noise `noise` can then judge."""
    centred = []
    for run in runs:
        factor = statistic(run) / statistics.median(run)
        centred.append([value * factor for value in run])
    return centred


def losses(run: Row, tables: Tables) -> dict[int, float]:
    """By the step of training."""
    rows = [row for row in tables.of(run, "steps") if row["phase"] == "train" and not row["rank"]]
    return {row["step"]: row["loss"] for row in rows if row["loss"] is not None}
