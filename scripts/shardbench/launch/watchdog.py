"""Tells when a node's ranks are stuck, and gets each one's stack into the log."""

import contextlib
import resource
import signal
import subprocess
import time
from collections.abc import Mapping

import psutil

from shardbench.launch.processes import Process
from shardbench.records.layout import RunFolder

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_FOR_OTHER_NODES = 3.0


class Watchdog:
    """A run is alive while its log grows, or its ranks and their children read or write a disk.

    One stuck rank soon stops all, at their next collective.
    """

    def __init__(self, folder: RunFolder, ranks: Mapping[int, Process], limit: float) -> None:
        self._folder, self._ranks, self._limit = folder, ranks, limit
        self._log = -1
        self._disk: int | None = None
        self._looked = self._changed = time.monotonic()
        self.barked = False

    def stuck(self) -> bool:
        """Also if another node has found so."""
        now = time.monotonic()
        if now - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        if now - self._looked > 30 * _SECONDS_BETWEEN_LOOKS:  # the whole job was suspended
            self._changed = now
        self._looked = now
        # The dearer look only once the log has been still for a while.
        quiet = now - self._changed > self._limit / 4
        log, disk = self._log_size(), self._disk_bytes() if quiet else None
        if log != self._log or (quiet and self._disk not in (None, disk)):
            self._changed = now
        self._log, self._disk = log, disk
        if now - self._changed > self._limit:
            reason = f"no rank made progress for {self._limit:g} s. The log has their stacks"
            self._folder.write_fault(min(self._ranks), "hang", reason)
        self.barked = quiet and any(f["status"] == "hang" for f in self._folder.read_notes("fault"))
        return self.barked

    def _log_size(self) -> int:
        with contextlib.suppress(OSError):
            return self._folder.log.stat().st_size
        return 0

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
        """Ends the ranks. All are stopped first, or one's end would wake the others."""
        for process in self._ranks.values():
            process.send_signal(signal.SIGSTOP)
        time.sleep(_SECONDS_FOR_OTHER_NODES * (nodes > 1))
        for rank, process in self._ranks.items():
            print(f"The stacks of rank {rank}:", flush=True)
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)  # Python's fault handler prints them
                process.send_signal(signal.SIGCONT)
                process.wait(5)
        time.sleep(_SECONDS_FOR_OTHER_NODES * (nodes > 1))
