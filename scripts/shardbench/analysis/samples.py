"""A cell's measurements: for each of its runs that is `ok`, a list of samples."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables
from shardbench.records import summary

Samples = list[list[float]]
"""One list of samples for each run."""


class Reciprocal(list[list[float]]):
    """Samples of a rate. Their median is the rate at the median time, as in runs.parquet."""


class Spread(NamedTuple):
    """The three quartiles."""

    low: float
    median: float
    high: float


def quartiles(values: Iterable[float]) -> Spread | None:
    """Equals numpy's percentiles, which take far longer for the few values of a curve's point."""
    ordered = sorted(values)
    if not ordered:
        return None

    def quantile(share: float) -> float:
        index, fraction = divmod(share * (len(ordered) - 1), 1)
        below = ordered[int(index)]
        if not fraction:
            return below
        above = ordered[int(index) + 1]
        return below + fraction * (above - below)

    return Spread(quantile(0.25), quantile(0.5), quantile(0.75))


def spread(samples: Samples) -> Spread | None:
    """The quartiles of all runs' samples together."""
    pooled = chain.from_iterable(samples)
    if not isinstance(samples, Reciprocal):
        return quartiles(pooled)
    times = quartiles(1 / rate for rate in pooled)
    if times is None:
        return None
    return Spread(low=1 / times.high, median=1 / times.median, high=1 / times.low)


def median(samples: Samples) -> float | None:
    pooled = spread(samples)
    return pooled.median if pooled else None


def scaled(samples: Samples, factor: float) -> Samples:
    result = type(samples)()  # a Reciprocal must stay one
    for run in samples:
        result.append([value * factor for value in run])
    return result


def column(cell: Cell, name: str, unit: float = 1) -> Samples:
    """One sample for each run, from a column of runs.parquet."""
    return [[value / unit] for value in cell.values(name)]


def step_seconds(cell: Cell, tables: Tables) -> Samples:
    return [summary.step_samples(tables.of(run, "steps"), cell.cycle) for run in cell.timed]


def tokens_per_second(cell: Cell, tables: Tables) -> Samples:
    tokens = cell.example["tokens_per_step"]
    rates = Reciprocal()
    for run in cell.timed:
        rates.append(summary.step_rates(tables.of(run, "steps"), cell.cycle, tokens))
    return rates


def eval_rates(cell: Cell, tables: Tables) -> Samples:
    rates = []
    for run in cell.timed:
        if run["seq_len"] and (steps := tables.of(run, "steps")):  # a probe or script has none
            rates.append(summary.eval_rates(steps, run["seq_len"], run["eval_padding_share"]))
    return rates


def saves(cell: Cell, tables: Tables, name: str) -> Samples:
    """One sample for each save, from a column of checkpoints.parquet."""
    values = []
    for run in cell.timed:
        rows = tables.of(run, "checkpoints")
        values.append([row[name] for row in rows if row[name] is not None])
    return values


def save_rates(cell: Cell, tables: Tables, name: str) -> Samples:
    """The GB/s of each save, over the seconds in the column `name`."""
    rates = []
    for run in cell.timed:
        rows = tables.of(run, "checkpoints")
        rates.append([row["bytes"] / row[name] / 1e9 for row in rows if row[name]])
    return rates


def links(cell: Cell, tables: Tables) -> dict[str, dict[float, Samples]]:
    """A probe's bytes/s, or for `matmul` its FLOP/s, by link and size."""
    by_link: dict[str, dict[float, Samples]] = {}
    for run_index, run in enumerate(cell.ok):
        for row in tables.of(run, "probes"):
            if row["rank"] is not None:  # analysis/health.py compares those
                continue
            by_size = by_link.setdefault(row["link"], {})
            rates = by_size.setdefault(row["size_bytes"], [[] for _ in cell.ok])
            rates[run_index].append(row["bytes_per_second"] or row["flops_per_second"])
    return by_link


def unit_of(link: str) -> tuple[str, float]:
    """The unit to show a link in, and the factor that converts a sample of `links` to it."""
    if link == "matmul":
        return "TFLOP/s", 1e-12
    return "GB/s", 1e-9
