"""How fast a train job goes, by configuration, by ranks and by network, and what it learns."""

import dataclasses
from functools import partial

from shardbench.analysis import ceilings, samples, scaling
from shardbench.analysis.cells import Cell, along
from shardbench.analysis.cells import cells as cells_of
from shardbench.analysis.labels import number
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Tables
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.lines import Lines, Series
from shardbench.settings.declaration import SPEED_JOBS

_BATCHES = {"strong": "One global batch", "weak": "One batch for each rank"}
_FARTHEST_CEILING = 4  # times the longest bar. One beyond that would leave the bars no room
_SAME_WORK = 1.02


def step_time(cells: list[Cell], tables: Tables) -> Bars | None:
    if all(cell.key["steps"] == 0 for cell in cells):  # they only evaluate
        return None
    seconds = [samples.step_seconds(cell, tables) for cell in cells]
    panel = Panel("step_seconds", "step time, s", seconds)
    return Bars(title="step time", cells=cells, panels=[panel], lowest_first=True)


def throughput(cells: list[Cell], tables: Tables) -> Bars | None:
    if all(cell.key["steps"] == 0 for cell in cells):
        return None
    if all(cell.example["why_no_tokens"] for cell in cells):
        return None
    rates = [samples.tokens_per_second(cell, tables) for cell in cells]
    return _throughput_bars("training throughput", cells, tables, rates, prefix="")


def scripts_beside_engines(cells: list[Cell], tables: Tables) -> Bars | None:
    """A study has one job, so only a figure of the whole experiment can hold both."""
    runs = [run for cell in cells for run in cell.runs if run["job"] in SPEED_JOBS]
    runs = [run for run in runs if run["steps"] != 0]
    if len({run["job"] for run in runs}) < len(SPEED_JOBS):
        return None
    return throughput(cells_of(runs), tables)


def evaluation(cells: list[Cell], tables: Tables) -> Bars | None:
    cells = [cell for cell in cells if cell.key["eval_data"]]
    if not cells:
        return None
    rates = [samples.eval_rates(cell, tables) for cell in cells]
    return _throughput_bars("evaluation throughput", cells, tables, rates, prefix="eval_")


def _throughput_bars(
    title: str, cells: list[Cell], tables: Tables, rates: list[Samples], prefix: str
) -> Bars:
    """Tokens/s, TFLOP/s and MFU beside the device's ceilings. `prefix` is that of the columns.

    They are one number in three units, unless the cells differ in a token's FLOPs or in their
    ranks. So TFLOP/s gets a panel only then, and MFU follows the bars' numbers.
    """
    tflops, mfu, factors, shares = [], [], [], []
    limits: dict[str, list[float | None]] = {"probed matrix product": [], "datasheet": []}
    for cell, token_rates in zip(cells, rates, strict=True):
        factor, peak = _tflops_of_a_token(cell, prefix), cell.example["peak_tflops"]
        factors.append(factor)
        tflops.append(samples.scaled(token_rates, factor) if factor else [])
        mfu.append(samples.scaled(tflops[-1], 100 / peak) if peak else [])
        share = samples.median(mfu[-1])
        shares.append(f"{number(share)}% MFU" if share else "")
        matmul = ceilings.matmul(tables, cell.example)
        limits["probed matrix product"].append(matmul and matmul / 1e12)
        limits["datasheet"].append(peak)

    tokens = Panel("tokens_per_second", "tokens/s, all ranks", rates)
    flops = Panel("tflops_per_device", "model TFLOP/s per device", tflops, limits, beside=shares)
    known = [factor for factor in factors if factor]
    if max(known, default=0) <= _SAME_WORK * min(known, default=0):
        farthest = _FARTHEST_CEILING * max(samples.median(own) or 0 for own in tflops)
        in_tokens = {
            name: [
                level / factor if level and factor and level <= farthest else None
                for level, factor in zip(levels, factors, strict=True)
            ]
            for name, levels in limits.items()
        }
        tokens = dataclasses.replace(tokens, ceilings=in_tokens, beside=shares)
        flops = dataclasses.replace(flops, is_drawn=False)
    panels = [tokens, flops]
    if any(mfu):
        panels.append(Panel("mfu_percent", "MFU, %", mfu, is_drawn=False))
    note = "" if any(limits["probed matrix product"]) else "No matching probe"
    return Bars(title=title, cells=cells, panels=panels, note=note)


def _tflops_of_a_token(cell: Cell, prefix: str) -> float | None:
    """For each device. Under LoRA, evaluation's are no third of training's, so a row tells."""
    for run in cell.timed:
        known, rate = run[f"{prefix}tflops_per_device"], run[f"{prefix}tokens_per_second"]
        if known and rate:
            return float(known / rate)
    return None


def speed_by_ranks(cells: list[Cell], tables: Tables, kind: scaling.Kind) -> Lines | None:
    """Throughput against the number of ranks, beside linear scaling from the fewest ranks."""
    measure = partial(samples.tokens_per_second, tables=tables)
    all_series = []
    shown = set()
    for label, curve in scaling.curves(cells, kind).items():
        ideal = scaling.ideal(curve, tables)
        all_series.append(dataclasses.replace(Series.of(label, curve, measure), ideal=ideal))
        shown |= {cell.label for cell in curve.values()}
    on_curves = [cell for cell in cells if cell.label in shown]
    x, y, note = "ranks", "tokens/s, all ranks", _BATCHES[kind]
    return Lines(f"{kind} scaling", on_curves, all_series, x, y, ("x", "y"), note=note).if_any()


def efficiency_by_ranks(cells: list[Cell], tables: Tables, kind: scaling.Kind) -> Lines | None:
    """The same curves, as shares of their ideal."""
    speeds = speed_by_ranks(cells, tables, kind)
    if speeds is None or all(len(series.spreads()) < 2 for series in speeds.series):
        return None
    all_series = []
    for series in speeds.series:
        shares = {x: samples.scaled(series.points[x], 100 / at) for x, at in series.ideal.items()}
        points = {x: shares.get(x, []) for x in series.points}
        all_series.append(dataclasses.replace(series, points=points, ideal={}))
    return dataclasses.replace(
        speeds,
        title=f"{kind} scaling efficiency",
        series=all_series,
        y="scaling efficiency, %",
        log=("x",),
        levels={"ideal": 100},
        note=f"{speeds.note}. 100% is linear scaling from a curve's fewest ranks",
    )


def step_by_bandwidth(cells: list[Cell], tables: Tables) -> Lines | None:
    """Step time against the bandwidth that a probe measured under the same label."""

    def gigabits_per_second(cell: Cell) -> float | None:
        if not cell.key["label"]:
            return None
        rate = ceilings.collective(tables, cell.key)
        return None if rate is None else rate * 8 / 1e9

    curves = along(cells, gigabits_per_second, free=["label"])
    measure = partial(samples.step_seconds, tables=tables)
    series = [Series.of(label, curve, measure) for label, curve in curves.items()]
    x, y = "measured all-gather, Gbit/s", "step time, s"
    return Lines("step time by network", cells, series, x, y, log=("x",)).if_any()


def losses(cells: list[Cell], tables: Tables) -> Lines | None:
    series = []
    for cell in cells:
        by_step: dict[float, Samples] = {}
        for run in cell.ok:
            for row in tables.of(run, "steps"):
                if row["phase"] == "train" and row["rank"] == 0 and row["loss"] is not None:
                    by_step.setdefault(row["step"], []).append([row["loss"]])
        if by_step:
            series.append(Series(cell.label, cell.key["engine"], by_step))
    x, y = "step", "loss, nats per target"
    return Lines("training loss", cells, series, x, y, from_zero=False).if_any()
