"""Lets a train job go on in new processes after an interruption."""

import time
from functools import cached_property

import torch

from shardbench.engines.protocol import Engine
from shardbench.jobs.rank import Rank
from shardbench.jobs.steplog import StepLog
from shardbench.records import provenance
from shardbench.system.errors import CheckpointError, RunError
from shardbench.system.files import digest_value
from shardbench.system.host import cpu_info
from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer

_WRITER_MEMORY = 1 << 28
_POLL_SECONDS = 1.0


class Restarts:
    """Saves and resumes. The clock stops until a save is durable, so no step's time changes."""

    def __init__(self, rank: Rank, engine: Engine, log: StepLog) -> None:
        self._rank, self._engine, self._log = rank, engine, log
        self._last_look = 0.0
        device = cpu_info("model name")
        if rank.device.type == "cuda":
            device = torch.cuda.get_device_name()
        # Steps that other hardware or code timed must not join these.
        platforms = sorted(set(rank.gather(f"{device} {torch.__version__}")))
        name = digest_value([platforms, provenance.code_fingerprint()])
        self._root = rank.folder.restart_folder(rank.settings) / name
        log.wants_to_stop = self._asked_to_stop

    def _asked_to_stop(self) -> bool:
        """Only rank 0 looks for the launcher's request. The log passes it on to the others."""
        if self._rank.index != 0 or time.monotonic() - self._last_look < _POLL_SECONDS:
            return False
        self._last_look = time.monotonic()
        return bool(self._rank.folder.read_notes("stop"))

    @cached_property
    def _writer(self) -> Checkpointer:
        return Checkpointer(self._engine.source(), _WRITER_MEMORY, keep=2)

    def resume(self) -> int:
        """Loads the last save, if there is one, and returns how many steps are done."""
        sees_a_save = self._rank.gather(bool(store.entries(self._root)))
        if not sees_a_save[0]:  # all ranks must act alike, so rank 0 decides
            return 0
        loaded = self._writer.load(self._root)
        assert loaded is not None
        done: int = loaded.extra["step"]
        self._log.rows = loaded.extra["rows"]
        self._log.last_warmup_step += done  # new processes must warm up again
        self._rank.say(f"going on after step {done}")
        return done

    def should_save(self, done: int) -> bool:
        settings = self._rank.settings
        if done >= settings.steps:
            return False
        every = settings.checkpoint_every
        return self._log.stopping or (every > 0 and done % every == 0)

    def save(self, done: int) -> None:
        """Saves, and ends the run if it was asked to stop. A failed save is only logged."""
        rank, writer = self._rank, self._writer
        try:
            writer.save(self._root, f"step-{done}", {"step": done, "rows": self._log.rows})
            writer.wait()
        except CheckpointError:
            # With no save to go on from, stopping early would gain nothing.
            self._log.stopping = False
            self._log.wants_to_stop = lambda: False
            return
        if rank.index == 0:
            rank.folder.write_note("saved", "step", {"step": done})
        rank.say(f"saved step {done}")
        if self._log.stopping:
            rank.barrier()  # the first rank to end ends the others
            raise RunError("timeout", f"stopped after step {done}, as the job had to end")
