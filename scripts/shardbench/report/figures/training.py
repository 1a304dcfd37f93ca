"""How fast a train job goes, by configuration, by ranks and by network, and what it learns."""

import dataclasses
from functools import partial

from shardbench.analysis import ceilings, samples
from shardbench.analysis.cells import Cell, along
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Tables
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.lines import Lines, Series

_PLACEMENT = ("threads_per_rank", "nodes", "ranks_per_node")  # on one machine, ranks share cores


def step_time(cells: list[Cell], tables: Tables) -> Bars | None:
    if all(cell.key["steps"] == 0 for cell in cells):  # they only evaluate
        return None
    seconds = [samples.step_seconds(cell, tables) for cell in cells]
    panel = Panel("step_seconds", "step time, s", seconds)
    return Bars(title="step time", cells=cells, panels=[panel], lowest_first=True)


def throughput(cells: list[Cell], tables: Tables) -> Bars | None:
    if all(cell.key["steps"] == 0 for cell in cells):
        return None
    rates = [samples.tokens_per_second(cell, tables) for cell in cells]
    return _throughput_bars("training throughput", cells, tables, rates, prefix="")


def evaluation(cells: list[Cell], tables: Tables) -> Bars | None:
    cells = [cell for cell in cells if cell.key["eval_data"]]
    if not cells:
        return None
    rates = [samples.eval_rates(cell, tables) for cell in cells]
    return _throughput_bars("evaluation throughput", cells, tables, rates, prefix="eval_")


def _throughput_bars(
    title: str, cells: list[Cell], tables: Tables, rates: list[Samples], prefix: str
) -> Bars:
    """Tokens/s, TFLOP/s beside the device's ceilings, and MFU. `prefix` is that of the columns."""
    tflops, mfu, datasheet, probed = [], [], [], []
    for cell, token_rates in zip(cells, rates, strict=True):
        # A token's FLOPs follow from a row. Under LoRA, evaluation's are no third of training's.
        cell_tflops: Samples = []
        for run in cell.timed:
            if known := run[f"{prefix}tflops_per_device"]:
                cell_tflops = samples.scaled(token_rates, known / run[f"{prefix}tokens_per_second"])
                break
        tflops.append(cell_tflops)
        peak = cell.example["peak_tflops"]
        datasheet.append(peak)
        mfu.append(samples.scaled(cell_tflops, 100 / peak) if peak else [])
        matmul = ceilings.matmul(tables, cell.example)
        probed.append(None if matmul is None else matmul / 1e12)

    limits = {"probed matrix product": probed, "datasheet": datasheet}
    panels = [
        Panel("tokens_per_second", "tokens/s, all ranks", rates),
        Panel("tflops_per_device", "model TFLOP/s per device", tflops, ceilings=limits),
    ]
    if any(mfu):
        panels.append(Panel("mfu_percent", "MFU, %", mfu))
    note = "" if any(probed) else "No matching probe"
    return Bars(title=title, cells=cells, panels=panels, note=note)


def scaling(cells: list[Cell], tables: Tables, strong: bool) -> Lines | None:
    """Throughput against the number of ranks, beside linear scaling from the fewest ranks."""
    title, note, free = "weak scaling", "One batch for each rank", ["global_batch"]
    if strong:
        title, note, free = "strong scaling", "One global batch", ["accumulation", "micro_batch"]
    measure = partial(samples.tokens_per_second, tables=tables)
    all_series: list[Series] = []
    shown: list[Cell] = []
    for label, curve in along(cells, lambda cell: cell.ranks, [*free, *_PLACEMENT]).items():
        if len(curve) == 1:
            continue
        series = Series.of(label, curve, measure)
        if spreads := series.spreads():
            fewest = min(spreads)
            ideal = {ranks: spreads[fewest].median * ranks / fewest for ranks in series.points}
            series = dataclasses.replace(series, ideal=ideal)
        all_series.append(series)
        shown += curve.values()
    x, y = "ranks", "tokens/s, all ranks"
    return Lines(title, shown, all_series, x, y, log=("x", "y"), note=note).if_any()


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
