"""Builds a report's folder."""

import shutil
from collections.abc import Callable
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from shardbench.files import write_text
from shardbench.records.layout import STAMP_PREFIX
from shardbench.report import tables
from shardbench.report.cells import Cell, cells
from shardbench.report.figures import (
    checkpoints,
    drawing,
    links,
    losses,
    network,
    throughput,
    traffic,
)

Draw = Callable[[str, list[Cell], tables.Tables], Figure | None]

FIGURES: list[tuple[str, str, Draw]] = [  # job, name, function
    ("train", "throughput", throughput.draw),
    ("train", "step-time", throughput.draw_step_time),
    ("train", "loss", losses.draw),
    ("train", "network", network.draw),
    ("train", "traffic", traffic.draw),
    ("train", "evaluation", throughput.draw_evaluation),
    ("checkpoint", "checkpoint-bandwidth", checkpoints.draw),
    ("resume", "checkpoint-bandwidth", checkpoints.draw),
    ("probe", "link-bandwidth", links.draw),
]

_COLUMNS = [  # heading, column, unit
    ("step, s", "step_seconds", 1),
    ("tokens/s", "tokens_per_second", 1),
    ("MFU, %", "mfu", 0.01),
    ("device, GiB", "peak_device_bytes", 2**30),
    ("host, GiB", "peak_host_bytes", 2**30),
    ("final loss", "final_loss", 1),
    ("eval loss", "eval_loss", 1),
    ("perplexity", "eval_perplexity", 1),
    ("accuracy, %", "eval_accuracy", 0.01),
    ("F1, %", "eval_f1", 0.01),
    ("step beside a save, s", "saving_step_seconds", 1),
    ("loss error after resuming", "resume_loss_error", 1),
]


def from_runs(report: Path) -> None:
    for stamp in report.glob(f"{STAMP_PREFIX}*"):  # it vouches for what is about to be replaced
        stamp.unlink()
    tables.collect(report)
    from_tables(report)


def from_tables(report: Path) -> None:
    found = tables.read(report)
    folder = report / "figures"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    studies = []
    for study, runs in found.studies().items():
        groups, drawn = cells(runs), []
        for job, name, draw in FIGURES:
            with drawing.style():
                if job == runs[0]["job"] and (figure := draw(study, groups, found)):
                    drawn.append(f"{study}-{name}")
                    drawing.save(figure, folder / drawn[-1])
        columns = [c for c in _COLUMNS if any(run[c[1]] is not None for run in runs)]
        studies.append({"name": study, "cells": groups, "figures": drawn, "columns": columns})
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = template.render(name=report.name, studies=studies, number=drawing.number)
    write_text(report / "index.html", page)
