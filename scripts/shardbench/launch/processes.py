"""Child processes that end together, and never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

import psutil

Process = subprocess.Popen[bytes]
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
"""Signals that the job will soon end. A child ignores them until it has a handler of its own."""
_PR_SET_PDEATHSIG = 1


def exit_on_signals() -> None:
    """Turns a request to stop into SystemExit, so that clean-up runs, and runs undisturbed."""
    stops = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def stop(number: int, _frame: FrameType | None) -> None:
        for other in stops:
            signal.signal(other, signal.SIG_IGN)
        raise SystemExit(128 + number)

    def stop_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python discards an exception that is raised inside a finalizer or a hook of `fork`."""
        code = lost.exc_value.code if isinstance(lost.exc_value, SystemExit) else None
        if not isinstance(code, int) or code - 128 not in stops:
            sys.__unraisablehook__(lost)
            return
        signal.signal(code - 128, stop)
        threading.Timer(0.1, os.kill, (os.getpid(), code - 128)).start()

    sys.unraisablehook = stop_again
    for number in stops:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, stop)


def end_with_parent() -> None:
    """Has the kernel send this process SIGTERM when its parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM))


@contextlib.contextmanager
def child(
    command: Sequence[str], environment: Mapping[str, str], grace: float = 0
) -> Iterator[Process]:
    """A process with its own session. On leaving, the session has `grace` seconds to end."""
    prctl = ctypes.CDLL(None).prctl
    signal_if_orphaned = signal.SIGTERM if grace else signal.SIGKILL

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, int(signal_if_orphaned))
        for number in WARNINGS:
            signal.signal(number, signal.SIG_IGN)

    process = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=prepare,  # noqa: PLW1509
    )
    try:
        yield process
    finally:
        if grace and process.poll() is None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        _kill_session(process.pid)
        process.wait()


def _kill_session(leader: int) -> None:
    """ninja gives each compiler a process group of its own, within the rank's session."""
    for _ in range(2):  # one may have forked during the first round
        for pid in psutil.pids():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) == leader:
                    os.kill(pid, signal.SIGKILL)
