"""Measures how much the timing and logging of steps slows them down."""

import statistics
from collections.abc import Callable

from shardbench.jobs.rank import Rank
from shardbench.jobs.steplog import StepLog
from shardbench.training.step import Mark

_ROUNDS = 4


def report_overhead(
    rank: Rank, step: Callable[[Mark], object], measured_step: Callable[[StepLog], None]
) -> None:
    """Times blocks of further steps by the wall clock, with and without our instruments.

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
    for block in (bare, measured, measured, bare) * (_ROUNDS // 2):
        log.start()
        seconds[block].append(rank.time(block) / count)
    bare_seconds = statistics.median(seconds[bare])
    measured_seconds = statistics.median(seconds[measured])
    columns = {
        "bare_step_seconds": bare_seconds,
        "measuring_overhead": measured_seconds / bare_seconds - 1,
    }
    rank.report("overhead", columns)
