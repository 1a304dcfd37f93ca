"""Waits for a node's ranks, tells when they are stuck, and gets each one's stack into the log."""

import contextlib
import resource
import signal
import subprocess
import time
from collections.abc import Mapping

import psutil

from shardbench.launch.processes import Process
from shardbench.records.layout import RunFolder
from shardbench.system.files import size_or_none

_POLL_SECONDS = 1.0
_SECONDS_FOR_OTHER_NODES = 3.0


class Watchdog:
    """A run is alive while its log grows, or its ranks and their children read or write a disk.

    One stuck rank soon stops all, at their next collective.
    """

    def __init__(self, folder: RunFolder, ranks: Mapping[int, Process], limit: float) -> None:
        self._folder, self._ranks, self._limit = folder, ranks, limit
        self._last_log_size = -1
        self._last_disk_bytes: int | None = None
        self._last_look = self._last_progress = time.monotonic()

    def wait(self) -> list[int | None] | None:
        """Until all ranks have ended or one has failed. Returns their exit codes so far, or None
        for a hang."""
        while True:
            codes = [process.poll() for process in self._ranks.values()]
            if any(codes) or None not in codes:
                return codes
            if self._is_stuck():
                return None
            time.sleep(0.1)

    def _is_stuck(self) -> bool:
        """Whether this node's watchdog, or another node's, has found a hang."""
        now = time.monotonic()
        if now - self._last_look < _POLL_SECONDS:
            return False
        if now - self._last_look > 30 * _POLL_SECONDS:  # the whole job was suspended
            self._last_progress = now
        self._last_look = now

        # Disk counters cost more to read than the log's size, so they wait for a quiet spell.
        quiet = now - self._last_progress > self._limit / 4
        log_size = size_or_none(self._folder.log) or 0
        disk_bytes = self._disk_bytes() if quiet else None
        used_disk = quiet and self._last_disk_bytes not in (None, disk_bytes)
        if log_size != self._last_log_size or used_disk:
            self._last_progress = now
        self._last_log_size, self._last_disk_bytes = log_size, disk_bytes

        if now - self._last_progress > self._limit:
            reason = f"no rank made progress for {self._limit:g} s. The log has their stacks"
            self._folder.write_fault(min(self._ranks), "hang", reason)
        # All nodes write their faults to the run's folder.
        faults = self._folder.read_notes("fault") if quiet else []
        return any(fault["status"] == "hang" for fault in faults)

    def _disk_bytes(self) -> int:
        total = 0
        for rank in self._ranks.values():
            with contextlib.suppress(psutil.Error, OSError, AttributeError):
                parent = psutil.Process(rank.pid)
                for process in (parent, *parent.children(recursive=True)):
                    counters = process.io_counters()
                    total += counters.read_bytes + counters.write_bytes
        return total

    def dump_stacks(self, nodes: int) -> None:
        """Aborts the ranks. All are stopped first, or one's end would wake the others."""
        for process in self._ranks.values():
            process.send_signal(signal.SIGSTOP)
        if nodes > 1:
            time.sleep(_SECONDS_FOR_OTHER_NODES)  # for them to stop their ranks too
        for rank, process in self._ranks.items():
            print(f"The stacks of rank {rank}:", flush=True)
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))  # no core file
                process.send_signal(signal.SIGABRT)  # Python's fault handler prints them
                process.send_signal(signal.SIGCONT)
                process.wait(5)
        if nodes > 1:
            time.sleep(_SECONDS_FOR_OTHER_NODES)  # for them to print, before srun ends them
