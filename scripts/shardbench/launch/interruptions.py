"""Decides when a run stops for its job's sake, and whether it then goes back into the queue."""

import contextlib
import math
import signal
import subprocess
import time
from types import FrameType

from shardbench.launch import allocation, processes
from shardbench.records.layout import RunFolder
from shardbench.runs import footprint
from shardbench.runs.run import Run
from shardbench.system.errors import RunError

_SECONDS_TO_WIND_UP = 20
_SLOW_DISK_BYTES_PER_SECOND = 2e8
# How long to wait for the ranks after a fault of each status. A hang's stacks take a while.
_SECONDS_AFTER_FAULT = {"failed": 10, "hang": 90}


def ask_to_stop(folder: RunFolder) -> None:
    folder.write_note("stop", "request", {})


def stop_on_warnings(folder: RunFolder) -> None:
    for number in processes.WARNINGS:
        signal.signal(number, lambda *_: ask_to_stop(folder))


def stop_in_grace_time(folder: RunFolder) -> None:
    """Slurm begins a preemption's `GraceTime` with a SIGTERM to the job's steps, which leaves time
    for a save. Any other SIGTERM goes to the handler that is there."""
    end = signal.getsignal(signal.SIGTERM)
    assert callable(end)

    def on_sigterm(number: int, frame: FrameType | None) -> None:
        if allocation.is_preempted() and not allocation.is_ending():
            ask_to_stop(folder)
        else:
            end(number, frame)

    signal.signal(signal.SIGTERM, on_sigterm)


def wait(process: processes.Process, folder: RunFolder, run: Run) -> int:
    """Returns the exit code. Ranks that can save are asked to do so before the time limit."""
    left = allocation.seconds_left()
    if left is None:
        return _wait_until(process, folder, math.inf)
    end = time.monotonic() + left - _SECONDS_TO_WIND_UP
    settings = run.settings
    if run.can_restart and allocation.restarts() < settings.max_restarts:
        seconds_to_save = 10 + footprint.checkpoint_bytes(settings) / _SLOW_DISK_BYTES_PER_SECOND
        try:
            return _wait_until(process, folder, end - min(seconds_to_save, left / 3))
        except subprocess.TimeoutExpired:
            ask_to_stop(folder)
    try:
        return _wait_until(process, folder, end)
    except subprocess.TimeoutExpired:
        raise RunError("timeout", f"the job's time limit came after {left} s") from None


def _wait_until(process: processes.Process, folder: RunFolder, end: float) -> int:
    """srun would wait for a dead node until Slurm gives it up, so a fault ends the wait too."""
    give_up = math.inf
    while (now := time.monotonic()) < give_up:
        if now >= end:
            raise subprocess.TimeoutExpired(process.args, 0)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(min(2, end - now))
        if allocation.allocated_nodes() > 1:
            for fault in folder.read_notes("fault"):
                give_up = min(give_up, now + _SECONDS_AFTER_FAULT.get(fault["status"], math.inf))
    return 1


def leave_if_interrupted(folder: RunFolder, run: Run, error: RunError) -> None:
    """Exits without a record if the error is not the run's own, so that the run goes on later."""
    if allocation.is_ending():  # Slurm's signals can reach the ranks before the launcher
        raise SystemExit(f"Slurm is ending the job: {error}")
    if allocation.is_preempted():
        if allocation.is_own_job() and not allocation.requeue():
            signal.pause()  # Slurm must end it, so that the executor sees PREEMPTED and not FAILED
        raise SystemExit(f"The job is preempted: {error}")
    saved = error.status == "timeout" and bool(folder.read_notes("saved"))
    if saved and not allocation.is_own_job():
        raise SystemExit(f"{error}. The same command goes on from there")
    if allocation.restarts() >= run.settings.max_restarts:
        return
    lost_node = error.status in ("failed", "hang") and allocation.lost_a_node()
    if saved or lost_node:
        cause = "A node does not answer" if lost_node else str(error)
        # Said first, since Slurm may end this process before its answer is read.
        print(f"{cause}. Asking Slurm to requeue the job", flush=True)
        if allocation.requeue():
            raise SystemExit("The job is requeued")
