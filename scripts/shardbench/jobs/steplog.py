"""Times steps without making the host wait for the device.

On a GPU each mark is an event on the compute stream. A step starts at the mark that ended the one
before, so no time falls between steps, and its phases add up to it. A step's times and loss are
read one step later, when they are long complete.
"""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args

import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardbench.jobs.rank import Rank
from shardbench.system.errors import RunError
from shardbench.training.step import Mark, Phase, Update

Stamp = Any  # a CUDA event, or the host's clock


@dataclass
class _Step:
    number: int
    marks: list[tuple[Phase, Stamp]]
    update: Update
    sums: Callable[[], list[float]]
    """Waits for two sums over ranks: of the loss, and of the requests to stop."""
    saving: bool
    tokens: int | None


def _sum_later(value: torch.Tensor) -> Callable[[], list[float]]:
    """Starts a sum over ranks. Reading it waits for that alone, not for work queued since."""
    wait = dist.all_reduce(value, async_op=True).wait
    if value.is_cuda:
        wait()  # orders the streams; the host goes on
        value = value.to("cpu", non_blocking=True)
        wait = torch.cuda.current_stream().record_event().synchronize

    def read() -> list[float]:
        wait()
        return value.tolist()

    return read


@dataclass(frozen=True)
class Clock:
    device: torch.device

    def now(self) -> Stamp:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, before: Stamp, after: Stamp) -> float:
        """The seconds between two stamps. The device must have passed both."""
        if self.device.type == "cuda":
            return float(before.elapsed_time(after) / 1e3)
        return float(after - before)


class StepLog:
    """The clock of the training loop, and this rank's rows for the table of steps."""

    def __init__(self, rank: Rank) -> None:
        self.rows: list[dict[str, Any]] = []
        self.earlier: list[dict[str, Any]] = []
        """All ranks' rows from processes before these."""
        self.phase = "train"
        self.overlaps_a_save: Callable[[], bool] = lambda: False
        self.last_warmup_step = rank.settings.warmup_steps
        self.wants_to_stop: Callable[[], bool] = lambda: False
        self.stopping = False
        """Turns true on all ranks in the same step, once one has wanted to stop."""
        self._rank = rank
        assert rank.run.corpus is not None
        lengths = rank.folder.samples(rank.settings, rank.run.corpus).lengths
        self._usual_tokens = rank.settings.model_copy(update={"lengths": lengths}).tokens_per_step
        self._clock = Clock(rank.device)
        self._marks: list[tuple[Phase, Stamp]] = []
        self._pending: _Step | None = None

    def start(self) -> None:
        """Starts the clock on all ranks together: at first, and after each `pause`."""
        self._rank.barrier(own_stream=True)  # a save may be copying beside it
        self._marks = []
        self.mark("data")  # of a step's first mark, only the time is used

    def mark(self, phase: Phase) -> None:
        self._marks.append((phase, self._clock.now()))

    def end_step(self, number: int, update: Update, saving: bool, tokens: int | None) -> None:
        """Leaves this step pending, and logs the one before it."""
        # The request to stop travels with the loss, so that it needs no collective of its own.
        loss_and_stop = F.pad(update.loss.view(1), (0, 1), value=self.wants_to_stop())
        step = _Step(number, self._marks, update, _sum_later(loss_and_stop), saving, tokens)
        self._marks = self._marks[-1:]  # the next step starts where this one ended
        self._log_pending_step()
        self._pending = step

    def pause(self) -> None:
        """Logs the last step. The time from its end until the next `start` counts for no step."""
        self._log_pending_step()

    def _log_pending_step(self) -> None:
        step, self._pending = self._pending, None
        if step is None:
            return
        loss_sum, stop_requests = step.sums()
        loss = loss_sum / self._rank.settings.ranks
        self.stopping |= stop_requests > 0
        row = self._row(step, loss)
        self.rows.append(row)
        self._print(step, loss, row["seconds"])
        if not math.isfinite(loss):
            self.write()
            self._rank.barrier()  # the first rank to fail ends the others
            raise RunError("diverged", f"the loss is {loss} at step {step.number}")

    def _row(self, step: _Step, loss: float) -> dict[str, Any]:
        settings = self._rank.settings
        phase_seconds = dict.fromkeys(get_args(Phase), 0.0)
        for (_, before), (phase, after) in pairwise(step.marks):
            phase_seconds[phase] += self._clock.between(before, after)
        row = {
            "step": step.number,
            "rank": self._rank.index,
            "phase": self.phase,
            "warmup": step.number <= self.last_warmup_step,
            "skipped": step.update.skipped,
            "saving": step.saving,
            "loss": None if self._rank.is_rehearsed else loss,  # from stand-ins, it means nothing
            "lr": step.update.lr,
            "loss_scale": step.update.loss_scale if settings.precision == "fp16" else None,
            "samples": settings.global_batch,
            "tokens": step.tokens,
            "seconds": sum(phase_seconds.values()),
        }
        for phase, seconds in phase_seconds.items():
            row[f"{phase}_seconds"] = seconds
        return row

    def _print(self, step: _Step, loss: float, seconds: float) -> None:
        """records/progress.py and report/live.py parse these lines."""
        settings = self._rank.settings
        total = f"/{settings.steps}" if step.number <= settings.steps else " (extra)"
        speed = (step.tokens or self._usual_tokens) / seconds
        line = f"step {step.number}{total}  loss {loss:.4f}  {speed:,.0f} tokens/s"
        if self._rank.is_rehearsed:
            line = f"step {step.number}{total}  rank {self._rank.index} computed {seconds:.4g} s"
        if step.update.skipped:
            line += "  skipped: overflow"
        self._rank.say(line)

    def write(self) -> None:
        """Writes the table of steps, with all ranks' rows. Every rank must call it."""
        self.pause()
        rows = list(self.earlier)
        for rows_of_rank in self._rank.gather(self.rows):
            rows += rows_of_rank
        rows.sort(key=lambda row: (row["phase"] != "train", row["step"], row["rank"]))
        self._rank.write_table("steps", rows)


def report_overhead(
    rank: Rank, step: Callable[[Mark], object], measured_step: Callable[[StepLog], None]
) -> None:
    """How much the timing and logging of steps slows them down.

    It times blocks of further steps by the wall clock, with and without our instruments.
    The order is bare, measured, measured, bare and so on, so that drift favours neither.
    """
    count = rank.settings.overhead_steps
    log = StepLog(rank)  # a log of its own keeps these steps out of the run's table

    def bare() -> None:
        for _ in range(count):
            step(lambda _: None)

    def measured() -> None:
        for _ in range(count):
            measured_step(log)
        log.pause()

    seconds: dict[Callable[[], None], list[float]] = {bare: [], measured: []}
    for block in (bare, measured, measured, bare) * 2:
        log.start()
        seconds[block].append(rank.time(block) / count)
    bare_seconds = statistics.median(seconds[bare])
    measured_seconds = statistics.median(seconds[measured])
    columns = {
        "bare_step_seconds": bare_seconds,
        "measuring_overhead": measured_seconds / bare_seconds - 1,
    }
    rank.report("overhead", columns)
