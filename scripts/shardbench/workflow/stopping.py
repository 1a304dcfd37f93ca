"""Makes SIGTERM and a deadline end a sweep as Ctrl-C does.

Snakemake's own answer to SIGTERM is to wait for its jobs, even for those that never start.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

import psutil

from shardbench.system.variables import DEADLINE

_SECONDS_BETWEEN_ROUNDS = 0.5


class Stopper:
    def __init__(self) -> None:
        self.met_deadline = False
        self._jobs_are_over = threading.Event()

    def arm(self, has_runs_left: Callable[[], bool]) -> None:
        """Call it once Snakemake's scheduler exists, whose handler it replaces."""
        signal.signal(signal.SIGTERM, self._interrupt)
        if DEADLINE not in os.environ:
            return

        def at_the_deadline() -> None:
            if not self._jobs_are_over.is_set() and has_runs_left():  # a report may be finished
                self.met_deadline = True
                _terminate()

        _after(float(os.environ.pop(DEADLINE)) - time.time(), at_the_deadline)

    def note_that_jobs_are_over(self) -> None:
        self._jobs_are_over.set()

    def _interrupt(self, _number: int, frame: FrameType | None) -> None:
        if all(own.f_code.co_name != "schedule" for own, _ in traceback.walk_stack(frame)):
            # Only Snakemake's scheduler answers Ctrl-C without a traceback, and it is yet to begin.
            _after(_SECONDS_BETWEEN_ROUNDS, _terminate)
            return
        # `timeout` signals twice, and the second must not cut the clean-up short. Children would
        # inherit SIG_IGN.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if not self._jobs_are_over.is_set():
            threading.Thread(target=self._end_local_jobs, daemon=True).start()
            raise KeyboardInterrupt

    def _end_local_jobs(self) -> None:
        """Snakemake only waits for them, since a terminal sends Ctrl-C to its whole process group.

        Other programs may share that group, so only our descendants in it get the signal. It is
        repeated for a job that was about to start.
        """
        while not self._jobs_are_over.is_set():
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(ProcessLookupError, psutil.Error):
                    if os.getpgid(process.pid) == os.getpgrp() and _is_a_job(process):
                        process.terminate()
            self._jobs_are_over.wait(_SECONDS_BETWEEN_ROUNDS)


def _after(seconds: float, function: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, function)
    timer.daemon = True
    timer.start()


def _terminate() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _is_a_job(process: psutil.Process) -> bool:
    """Unlike scancel, which the executor is calling meanwhile."""
    command = " ".join(process.cmdline())
    return "-m shardbench.launch" in command or "-m shardbench.workflow.tasks" in command
