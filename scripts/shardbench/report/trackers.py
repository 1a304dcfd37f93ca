"""Sends finished runs to TensorBoard or Weights & Biases, from the submitting host.

So it costs a run no time, and compute nodes need no network.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import pandas as pd

from shardbench.analysis import tables
from shardbench.analysis.tables import Row
from shardbench.records.layout import RunFolder
from shardbench.runs.columns import MEASURED, SETTINGS
from shardbench.system.files import write_text

Curve = dict[int, dict[str, float]]
"""The scalars of each step."""


def export(report: Path, tracker: str) -> int:
    """Sends each attempt at a run once, and returns how many were new."""
    results = tables.read(report)
    folder = report / tracker
    train_steps = results.steps[results.steps["phase"] == "train"]
    steps_by_run = dict(list(train_steps.groupby("run_id")))
    no_steps = train_steps[:0]
    sent = 0
    for run in results.runs:
        if not RunFolder.of(report.parent.parent, run["run_id"]).record.exists():
            continue
        # The marker holds the start time, so a run that is measured again is sent again.
        marker = folder / f".sent-{run['run_id']}"
        if marker.exists() and marker.read_text() == run["started_at"]:
            continue
        curve = _curve(run, steps_by_run.get(run["run_id"], no_steps))
        folder.mkdir(exist_ok=True)
        TRACKERS[tracker](folder, run, curve)
        write_text(marker, run["started_at"])
        sent += 1
    return sent


def _curve(run: Row, steps: pd.DataFrame) -> Curve:
    # Each rank has a row for a step, and the step takes as long as the slowest.
    by_step = steps.groupby("step")[["loss", "lr", "seconds", "tokens"]].max()
    tokens = by_step.pop("tokens").fillna(run["tokens_per_step"] or 0)
    by_step["tokens_per_second"] = tokens / by_step["seconds"]
    if run["job"] == "rehearsal":  # which has no loss, and no speed of all its ranks
        by_step = by_step[["lr", "seconds"]].rename(columns={"seconds": "compute_seconds"})
    return cast(Curve, by_step.add_prefix("train/").to_dict("index"))


def _known(run: Row, columns: Iterable[str]) -> Row:
    return {name: run[name] for name in columns if run[name] is not None}


def _tensorboard(folder: Path, run: Row, curve: Curve) -> None:
    from tensorboard.summary import Writer

    path = folder / run["study"] / run["run_id"]
    shutil.rmtree(path, ignore_errors=True)
    writer = Writer(str(path))
    for step, scalars in curve.items():
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)
    last_step = max(curve, default=0)
    for name, value in _known(run, MEASURED).items():
        writer.add_scalar(f"run/{name}", float(value), last_step)
    writer.close()


def wandb_session(folder: Path, **options: Any) -> Any:
    """The WANDB_ environment variables decide the account and the mode."""
    import wandb

    return wandb.init(
        dir=folder,
        project=os.environ.get("WANDB_PROJECT", folder.parent.name),
        reinit="create_new",
        # This host is not the one measured, so its statistics and metadata would mislead.
        settings=wandb.Settings(
            silent=True, console="off", x_disable_stats=True, x_disable_meta=True, disable_git=True
        ),
        **options,
    )


def _wandb(folder: Path, run: Row, curve: Curve) -> None:
    names = {"group": run["study"], "job_type": run["job"], "name": run["run_id"]}
    with wandb_session(folder, config=_known(run, SETTINGS), **names) as session:
        for step, scalars in curve.items():
            session.log(scalars, step=step)
        session.summary.update(_known(run, MEASURED) | {"status": run["status"]})


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
