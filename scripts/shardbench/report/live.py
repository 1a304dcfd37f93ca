"""Shows runs in the trackers while they go: python -m shardbench.report.live <report> <tracker>...

It reads their logs on the submitting host, so the ranks do the same work whether or not anyone
watches. A log has rounded values, and rank 0's speed. report/trackers.py sends the exact ones.
"""

import os
import re
import shutil
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from shardbench.experiment.plan import studies_by_run
from shardbench.records.layout import RunFolder, read_plan
from shardbench.records.progress import MOST_LOOKS_A_SECOND
from shardbench.report import trackers
from shardbench.system import secrets

_STEP = re.compile(rb"^step (\d+)/\d+  loss (\S+)  ([\d,]+) tokens/s.*\n", re.MULTILINE)
_POLL_SECONDS = 5.0


class _LiveCurve(NamedTuple):
    add: Callable[[int, dict[str, float]], None]
    flush: Callable[[], None]
    close: Callable[[], None]


def _tensorboard_folder(report: Path, study: str, run_id: str) -> Path:
    """Beside the exact curve's folder, which another process may be writing at the same time."""
    return report / "tensorboard" / study / f"{run_id}-live"


def _tensorboard(report: Path, study: str, run_id: str) -> _LiveCurve:
    from tensorboard.summary import Writer

    folder = _tensorboard_folder(report, study, run_id)
    shutil.rmtree(folder, ignore_errors=True)  # the log is read from its start again
    writer = Writer(str(folder))

    def add(step: int, scalars: dict[str, float]) -> None:
        for name, value in scalars.items():
            writer.add_scalar(name, value, step)

    return _LiveCurve(add, writer.flush, writer.close)


def _wandb(report: Path, study: str, run_id: str) -> _LiveCurve:
    """As a run of its own, since W&B cannot replace the values of a step."""
    folder = report / "wandb-live"
    folder.mkdir(exist_ok=True)
    session = trackers.wandb_session(folder, group=study, job_type="live", name=f"{run_id} (live)")
    return _LiveCurve(
        lambda step, scalars: session.log(scalars, step=step), lambda: None, session.finish
    )


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb}


class _Watched:
    def __init__(self, report: Path, study: str, run_id: str, names: Sequence[str]) -> None:
        self.folder = RunFolder.of(report.parent.parent, run_id)
        self._place, self._names = (report, study, run_id), names
        self._curves: list[_LiveCurve] = []
        self._offset = 0

    def send_new_steps(self) -> None:
        try:
            with self.folder.log.open("rb") as log:
                log.seek(self._offset)
                text = log.read()
        except FileNotFoundError:  # it has not started
            return
        self._offset += text.rfind(b"\n") + 1  # a line that is half written is read again
        steps = _STEP.findall(text)
        if steps and not self._curves:
            self._curves = [_OPENERS[name](*self._place) for name in self._names]
        for curve in self._curves:
            for step, loss, speed in steps:
                rate = float(speed.replace(b",", b""))
                curve.add(int(step), {"train/loss": float(loss), "train/tokens_per_second": rate})
            curve.flush()

    def close(self) -> None:
        for curve in self._curves:
            curve.close()
        if self.folder.record.exists():  # the exact curve takes its place
            shutil.rmtree(_tensorboard_folder(*self._place), ignore_errors=True)


def follow(report: Path, names: Sequence[str], pause: Callable[[float], bool]) -> None:
    """Until every run has ended, or `pause`, which waits for so many seconds, returns False."""
    studies = studies_by_run(read_plan(report)["studies"])
    running = {_Watched(report, own[0], run_id, names) for run_id, own in studies.items()}
    while running:
        for run in list(running):
            if run.folder.record.exists():
                running.remove(run)
                run.close()
            else:
                run.send_new_steps()
        if running and not pause(max(_POLL_SECONDS, len(running) / MOST_LOOKS_A_SECOND)):
            break
    for run in running:
        run.close()


if __name__ == "__main__":
    os.nice(19)  # without Slurm, runs are being timed on this host
    snakemake = os.getppid()

    def pause_while_snakemake_lives(seconds: float) -> bool:
        time.sleep(seconds)
        return os.getppid() == snakemake

    try:
        follow(Path(sys.argv[1]), sys.argv[2:], pause_while_snakemake_lives)
    except Exception:  # its log lies in the report's folder, and a tracker's error may name its key
        sys.exit(secrets.hide(traceback.format_exc(), secrets.inherited()))
