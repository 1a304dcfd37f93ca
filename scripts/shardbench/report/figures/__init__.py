"""What a report shows. Each module turns cells into a chart, or None if it does not apply."""

from collections.abc import Callable, Iterator

from shardbench.analysis.cells import Cell, cells
from shardbench.analysis.tables import Tables
from shardbench.report.charts.drawing import Chart
from shardbench.report.figures import (
    breakdown,
    checkpoints,
    declared,
    links,
    losses,
    node_pairs,
    predictions,
    profiles,
    scaling,
    step_by_bandwidth,
    throughput,
    traffic,
)

MakeChart = Callable[[list[Cell], Tables], Chart | dict[str, Chart] | None]
"""A function that makes several charts returns them by the suffixes of their names."""

# The job of the studies that get the figure (None for the whole experiment), its name, its maker.
FIGURES: list[tuple[str | None, str, MakeChart]] = [
    ("train", "throughput", throughput.training),
    ("train", "throughput", declared.swept),
    ("train", "strong-scaling", scaling.strong),
    ("train", "weak-scaling", scaling.weak),
    ("train", "network", step_by_bandwidth.step_time),
    ("train", "step-time", throughput.step_time),
    ("train", "phases", breakdown.phases),
    ("train", "ceiling-to-speed", profiles.waterfalls),
    ("train", "memory", breakdown.memory),
    ("train", "loss", losses.curves),
    ("train", "traffic", traffic.by_model_size),
    ("train", "evaluation", throughput.evaluation),
    ("checkpoint", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("resume", "resume-matrix", checkpoints.resumes),
    ("resume", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("storage", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("probe", "link-bandwidth", links.bandwidth),
    ("probe", "node-pairs", node_pairs.matrices),
    (None, "traffic", traffic.by_model_size),
    (None, "predicted_memory", predictions.memory),
    (None, "predicted_step", predictions.step_time),
]


def charts(tables: Tables) -> Iterator[tuple[str | None, str, Chart]]:
    """Yields each chart after its study, if it has one, and the stem of its files."""
    for name, figure in tables.figures.items():
        chart = declared.declared(figure, tables)
        if chart:
            yield None, name, chart
    for study, runs in tables.studies().items():
        for name, chart in _built_in_charts(runs[0]["job"], cells(runs), tables):
            yield study, f"{study}-{name}", chart
    for name, chart in _built_in_charts(None, cells(tables.runs), tables):
        yield None, name, chart


def _built_in_charts(
    job: str | None, job_cells: list[Cell], tables: Tables
) -> Iterator[tuple[str, Chart]]:
    for figure_job, name, make_chart in FIGURES:
        if figure_job != job:
            continue
        made = make_chart(job_cells, tables)
        if isinstance(made, dict):
            for suffix, chart in made.items():
                yield name + suffix, chart
        elif made is not None:
            yield name, made
