"""What a report shows. Each function turns cells into a chart, or None if it does not apply."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

from shardbench.analysis import stalls
from shardbench.analysis.cells import Cell, cells
from shardbench.analysis.tables import Tables
from shardbench.report.charts.drawing import Chart, join_sentences
from shardbench.report.figures import (
    breakdown,
    checkpoints,
    declared,
    predictions,
    probes,
    rehearsals,
    training,
)
from shardbench.settings.declaration import SPEED_JOBS

MakeChart = Callable[[list[Cell], Tables], Chart | dict[str, Chart] | None]
"""A function that makes several charts returns them by the suffixes of their names."""

# The job of the studies that get the figure (None for the whole experiment), its name, its maker.
FIGURES: list[tuple[str | None, str, MakeChart]] = [
    ("train", "throughput", training.throughput),
    ("train", "throughput", declared.swept),
    ("train", "strong-scaling", partial(training.speed_by_ranks, kind="strong")),
    ("train", "strong-scaling-efficiency", partial(training.efficiency_by_ranks, kind="strong")),
    ("train", "weak-scaling", partial(training.speed_by_ranks, kind="weak")),
    ("train", "weak-scaling-efficiency", partial(training.efficiency_by_ranks, kind="weak")),
    ("train", "network", training.step_by_bandwidth),
    ("train", "step-time", training.step_time),
    ("train", "phases", breakdown.phases),
    ("train", "ceiling-to-speed", breakdown.waterfalls),
    ("train", "memory", breakdown.memory),
    ("train", "loss", training.losses),
    ("train", "traffic", breakdown.traffic),
    ("train", "evaluation", training.evaluation),
    ("rehearsal", "rehearsal", rehearsals.steps),
    ("rehearsal", "memory", breakdown.memory),
    ("script", "throughput", training.throughput),
    ("script", "step-time", training.step_time),
    ("script", "ceiling-to-speed", breakdown.waterfalls),
    ("script", "memory", breakdown.memory),
    ("script", "loss", training.losses),
    ("checkpoint", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("resume", "resume-matrix", checkpoints.resumes),
    ("resume", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("storage", "checkpoint-bandwidth", checkpoints.bandwidth),
    ("probe", "link-bandwidth", probes.links),
    ("probe", "node-pairs", probes.node_pairs),
    (None, "scripts", training.scripts_beside_engines),
    (None, "traffic", breakdown.traffic),
    (None, "predicted_memory", partial(predictions.scatter, column="peak_device_bytes")),
    (None, "predicted_step", partial(predictions.scatter, column="step_seconds")),
]
_WITHOUT_A_SPEED = ("memory", "loss", "traffic", "evaluation")


def charts(tables: Tables) -> Iterator[tuple[str | None, str, Chart]]:
    """Yields each chart after its study, if it has one, and the stem of its files."""
    for name, figure in tables.figures.items():
        chart = declared.declared(figure, tables)
        if chart:
            yield None, name, _with_stalls(chart, tables)
    groups = [(study, runs[0]["job"], runs) for study, runs in tables.studies().items()]
    for study, job, runs in [*groups, (None, None, tables.runs)]:
        own_cells = cells(runs)
        for figure_job, name, make_chart in FIGURES:
            made = make_chart(own_cells, tables) if figure_job == job else None
            if isinstance(made, Chart):
                made = {"": made}
            stem = f"{study}-{name}" if study else name
            for suffix, chart in (made or {}).items():
                shows_speed = name == "scripts" or (
                    figure_job in SPEED_JOBS and name not in _WITHOUT_A_SPEED
                )
                yield study, stem + suffix, _with_stalls(chart, tables) if shows_speed else chart


def _with_stalls(chart: Chart, tables: Tables) -> Chart:
    note = join_sentences([stalls.remark(chart.cells, tables), chart.note])
    return dataclasses.replace(chart, note=note)
