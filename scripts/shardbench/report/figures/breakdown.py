"""Where a step's time, a rank's memory and the link to the host go."""

from itertools import chain
from statistics import fmean

from shardbench.analysis import ceilings, samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables
from shardbench.records import summary
from shardbench.records.traces import PARTS
from shardbench.report.charts.bars import Bars, Panel
from shardbench.report.charts.drawing import Chart
from shardbench.report.charts.lines import Lines, Series
from shardbench.report.charts.waterfall import Level, Waterfall

_PHASES = ("data", "forward", "backward", "optimizer")
_MOST_WATERFALLS = 12
_WATERFALL_NOTE = (
    "A label gives the part's time, and its share of the step. Compare those: "
    "the same time makes a shorter bar further down"
)
_MEMORY_KINDS = {  # each name in the legend, and its column
    "weights": "model_bytes",
    "gradients": "gradient_bytes",
    "optimizer": "optimizer_bytes",
    "activations": "activation_bytes",
}
_DIRECTIONS = {"bytes_to_device": "to the device", "bytes_to_host": "to the host"}


def phases(cells: list[Cell], tables: Tables) -> Bars | None:
    """Shows means, since the medians of the phases would not add up to a step."""
    parts: dict[str, list[float | None]] = {phase: [] for phase in _PHASES}
    totals = []
    for cell in cells:
        steps_by_run = [summary.timed_rows(tables.of(run, "steps")) for run in cell.timed]
        totals.append([[fmean(row["seconds"] for row in rows)] for rows in steps_by_run if rows])
        for phase in _PHASES:
            seconds = [row[f"{phase}_seconds"] for row in chain.from_iterable(steps_by_run)]
            parts[phase].append(fmean(seconds) if seconds and None not in seconds else None)
    if not any(totals):
        return None
    panel = Panel("mean_step_seconds", "mean step time, s", totals, parts=parts)
    return Bars(title="time by phase", cells=cells, panels=[panel], lowest_first=True)


def waterfalls(cells: list[Cell], tables: Tables) -> dict[str, Chart]:
    """From the ceiling down to the measured speed, for each cell with `profile_steps`."""
    charts: dict[str, Chart] = {}
    for number, cell in enumerate(cells, 1):
        is_profiled = cell.values("python_seconds") and cell.values("tokens_per_second")
        if is_profiled and len(charts) < _MOST_WATERFALLS:
            charts[f"-{number}"] = Waterfall(
                title=f"from the ceiling to the speed of {cell.label}",
                cells=[cell],
                levels=_levels(cell, tables),
                axis="tokens/s",
                note=f"{cell.label}. {_WATERFALL_NOTE}" if len(cells) > 1 else _WATERFALL_NOTE,
            )
    return charts


def _levels(cell: Cell, tables: Tables) -> list[Level]:
    # The mean shares of the repeats, of the median step that the other figures show.
    step_seconds = samples.median(samples.step_seconds(cell, tables))
    assert step_seconds is not None
    runs = [run for run in cell.timed if run["python_seconds"] is not None]
    seconds = {}
    for column in PARTS:
        seconds[column] = step_seconds * fmean(run[column] / run["step_seconds"] for run in runs)

    # Matmuls and attention are split into the model's FLOPs at the ceiling's rate, and the rest.
    matmuls = seconds.pop("matmul_seconds") + seconds.pop("attention_seconds")
    parts = {"products and attention alone": matmuls}
    run = cell.example
    ceiling, rate = "the probed ceiling", ceilings.matmul(tables, run)
    if not rate and run["peak_tflops"]:
        ceiling, rate = "the datasheet's peak", run["peak_tflops"] * 1e12
    if rate and run["flops_per_token"]:
        least = run["flops_per_token"] * run["tokens_per_step"] / cell.ranks / rate
        if least < matmuls:
            parts = {ceiling: least, "products and attention below it": matmuls - least}
    parts |= {PARTS[column]: own for column, own in seconds.items() if own}

    levels, so_far = [], 0.0
    for name, own in parts.items():
        so_far += own
        if so_far:
            levels.append(Level(name, own, run["tokens_per_step"] / so_far))
    return levels


def memory(cells: list[Cell], _tables: Tables) -> Bars | None:
    if any(cell.values("peak_device_bytes") for cell in cells):
        places = {"device": "GPU", "host": "host"}
    elif any(cell.values("peak_host_bytes") for cell in cells):
        places = {"host": "host"}
    else:
        return None
    panels, note = [], ""
    for place, words in places.items():
        parts = {}
        for name, column in _MEMORY_KINDS.items():
            parts[name] = [_gib_in(place, cell, column) for cell in cells]
        if any(chain.from_iterable(parts.values())):
            note = "Each part is shown at its own peak"
        else:
            parts = {}
        peaks = [samples.column(cell, f"peak_{place}_bytes", 2**30) for cell in cells]
        axis = f"{words} memory of a rank, GiB"
        panels.append(Panel(f"peak_{place}_gib", axis, peaks, parts=parts, mark="peak"))
    return Bars(title="memory by kind", cells=cells, panels=panels, lowest_first=True, note=note)


def _gib_in(place: str, cell: Cell, column: str) -> float | None:
    """The plain columns count what is on the rank's own device, which for a CPU is the host."""
    own_place = "device" if cell.key["device"] == "cuda" else "host"
    if place != own_place:
        column = f"{place}_{column}"
    if column not in cell.example:  # a CPU has nothing on a GPU, and no activations are offloaded
        return None
    return samples.median(samples.column(cell, column, 2**30))


def traffic(cells: list[Cell], _tables: Tables) -> Lines | None:
    """Bytes between host and device against the model's size, for the engines that count them."""
    engines = sorted({cell.key["engine"] for cell in cells if cell.values("bytes_to_device")})
    cells = [cell for cell in cells if cell.key["engine"] in engines]
    series = []
    for cell in cells:
        bytes_per_weight = 4 if cell.key["precision"] == "fp32" else 2
        weights_gb = cell.example["parameters"] * bytes_per_weight / 1e9
        for column, direction in _DIRECTIONS.items():
            point = {weights_gb: samples.column(cell, column, 1e9)}
            label = f"{cell.label}: {direction}"
            series.append(Series(label, cell.key["engine"], point, group=direction))
    return Lines(
        title=f"traffic of {' and '.join(engines)}",
        cells=cells,
        series=series,
        x="the model's weights, GB",
        y="traffic in a step, GB",
        slopes={"the weights once": 1, "twice": 2},
        note="The traffic includes any optimizer state that is updated on the device",
    ).if_any()
