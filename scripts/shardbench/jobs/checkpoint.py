"""The checkpoint job: `save` trains and saves, then `load` reads each save in new processes.

The resume and storage jobs time their saves and loads in the same way.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any

from shardbench.engines.construction import create_writer
from shardbench.engines.protocol import Engine
from shardbench.jobs.feed import Feed
from shardbench.jobs.rank import Rank
from shardbench.jobs.train import TrainingLoop, start_engine
from shardbench.records import save_cost
from shardbench.records.provenance import filesystem
from shardbench.runs import footprint
from shardbench.settings.declaration import TRAINING_JOBS
from shardbench.specs.writers import WRITERS
from shardbench.system import disk
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.peers import Peers
from shardbench.writers import verify
from shardbench.writers.writer import Writer


def save(rank: Rank) -> None:
    prepare_disk(rank, len(rank.settings.save_steps))
    train_and_save(TrainingLoop(rank, saves=True), rank.settings.save_steps, until_durable=True)


def train_and_save(
    trainer: TrainingLoop,
    steps: list[int],
    until_durable: bool,
    before_save: Callable[[], None] = lambda: None,
) -> None:
    """With `until_durable`, training goes on past its last step while a save is being written."""
    saves = RunSaver(trainer.rank, trainer.engine)
    peers = Peers()

    def save_step(step: int) -> None:
        saves.training_stops()
        before_save()
        saves.save(step)

    trainer.log.overlaps_a_save = lambda: saves.writing
    trainer.train(lambda step: step in steps, save_step)
    if until_durable and saves.writer.background:
        # A writer may hold up the update that follows its save, so there must be one.
        if steps[-1] == trainer.done:
            trainer.measured_step(trainer.log)
        while any(peers.gather(saves.writing)):
            trainer.measured_step(trainer.log)
    saves.training_stops()
    trainer.finish()
    saves.close(trainer.log.rows)


def load(rank: Rank) -> None:
    assert rank.run.corpus is not None
    engine = start_engine(replace(rank, continues=True), Feed(rank, rank.run.corpus))
    writer = create_writer(engine, rank.settings)
    rows, faults = [], []
    for note in rank.folder.read_notes(f"save{rank.index}"):
        row = note["row"] | {"load_seconds": load_cold(rank, writer, note["row"]["step"])}
        wrong = differences(rank, engine, note["state"])
        rows.append(row | {"verified": not wrong})
        if wrong:
            faults.append(f"loading step {row['step']} did not restore {wrong}")
    writer.close()
    rank.write_table("checkpoints", rows)
    rank.barrier()
    if faults:
        raise RunError("resume_mismatch", faults[0])


def load_cold(rank: Rank, writer: Writer, step: int) -> float:
    """Loads a save with none of it in the page cache, and returns the seconds that took."""
    folder = folder_of(rank, step)
    extra: dict[str, Any] = {}
    if rank.first_on_node:
        disk.evict(folder)
    seconds = rank.time(lambda: extra.update(writer.load(folder)))
    rank.say(f"loaded step {step} in {seconds:.2f} s")
    if extra["step"] != step:
        raise RunError("resume_mismatch", f"the save of step {step} goes on from {extra['step']}")
    return seconds


def differences(rank: Rank, engine: Engine, expected: dict[str, Any]) -> str:
    """Names what differs on any rank from the fingerprint `expected`. Empty if nothing does."""
    found = verify.fingerprint(engine.state(), rank.device)
    wrong = [name for name in expected | found if expected.get(name) != found.get(name)]
    return names_on_any_rank(rank, wrong)


def names_on_any_rank(rank: Rank, own: list[str]) -> str:
    """The first few of all ranks' names, and how many more there are."""
    distinct = list(dict.fromkeys(chain.from_iterable(rank.gather(own))))
    text = ", ".join(distinct[:3])
    if len(distinct) > 3:
        text += f" and {len(distinct) - 3} more"
    return text


# What training loses to a save, and when its files are durable.


def root(rank: Rank) -> Path:
    return rank.folder.scratch(rank.settings.checkpoint_dir, "disk")


def folder_of(rank: Rank, step: int) -> Path:
    return root(rank) / f"step-{step}"


def prepare_disk(rank: Rank, checkpoints: int) -> None:
    disk.prepare(
        root(rank), checkpoints * footprint.checkpoint_bytes(rank.settings), "checkpoint_dir"
    )
    rank.report("disk", {"filesystem": filesystem(root(rank))})


def save_alone(rank: Rank, writer: Writer, folder: Path, step: int) -> tuple[float, float]:
    """A save with no training beside it. The seconds until an update could follow, and until it
    is durable."""
    rank.barrier()
    start = time.perf_counter()
    writer.save(folder, {"step": step})
    writer.wait_as_an_update_would()
    rank.synchronize(own_stream=True)
    stall = time.perf_counter() - start
    writer.wait()
    rank.barrier()  # every rank must have written before the files are flushed
    if rank.first_on_node:
        disk.make_durable(folder)
    durable = time.perf_counter() - start
    return max(rank.gather(stall)), max(rank.gather(durable))


def warm_up(rank: Rank, writer: Writer, step: int) -> None:
    """Makes the writer's first save, reports it apart, and deletes it.

    Some writers allocate their buffers ahead and others in that save, so both count towards it.
    """
    folder = root(rank) / "warm-up"
    setup = rank.time(writer.reserve)
    stall, durable = save_alone(rank, writer, folder, step)
    columns = {"writer_setup_seconds": setup}
    if rank.run.job in TRAINING_JOBS:
        columns["first_stall_seconds"] = setup + stall
    if WRITERS[rank.settings.writer].writes_files:
        columns["first_durable_seconds"] = setup + durable
        rank.say(f"the first save, which is warm-up, was durable after {setup + durable:.2f} s")
    rank.report("warm-up", columns)
    if rank.index == 0:
        disk.remove(folder)
    rank.barrier()


@dataclass
class _Save:
    """One save. Its times are this rank's while it is written, and then the slowest rank's."""

    step: int
    folder: Path
    state: dict[str, str]
    """Its fingerprint."""
    call_seconds: float = 0.0
    durable: Future[float] = field(default_factory=Future)
    """The seconds from its start until it was durable."""
    outlasted_training: bool = False
    row: dict[str, Any] = field(default_factory=dict)


class RunSaver:
    def __init__(self, rank: Rank, engine: Engine) -> None:
        self._rank, self._engine = rank, engine
        self.writer: Writer = create_writer(engine, rank.settings)
        rank.require_in_force(self.writer.in_force())
        self._finished: list[_Save] = []
        self._pending: _Save | None = None

    @property
    def writing(self) -> bool:
        return self._pending is not None and not self._pending.durable.done()

    def training_stops(self) -> None:
        """Call it after the last step that can run beside the pending save."""
        if self._pending:
            self._pending.outlasted_training |= self.writing

    def save(self, step: int) -> None:
        """Returns when training may go on. One save is over before the next begins."""
        rank, folder = self._rank, folder_of(self._rank, step)
        self._finish()
        if not self._finished:  # not earlier, since the optimizer has no state before a step
            warm_up(rank, self.writer, step)
        state = verify.fingerprint(self._engine.state(), rank.device)
        save = self._pending = _Save(step, folder, state)
        rank.barrier()
        self.writer.blocked_seconds = 0.0
        start = time.perf_counter()
        self.writer.save(folder, {"step": step})
        rank.synchronize(own_stream=True)
        save.call_seconds = time.perf_counter() - start
        if self.writer.background:
            threading.Thread(target=self._flush, args=(save, start), daemon=True).start()
        else:
            rank.barrier()  # every rank must have written before the files are flushed
            self._flush(save, start)

    def _flush(self, save: _Save, start: float) -> None:
        try:
            self.writer.wait()
            if self._rank.first_on_node:  # only the node that wrote a page can flush it
                disk.make_durable(save.folder)
            save.durable.set_result(time.perf_counter() - start)
        except Exception as error:
            save.durable.set_exception(error)

    def _finish(self) -> None:
        """Waits until the pending save is durable, and records it."""
        rank = self._rank
        save, self._pending = self._pending, None
        if save is None:
            return
        durable = max(rank.gather(save.durable.result()))
        # A background writer can also hold up training after `save` has returned.
        stall = max(rank.gather(save.call_seconds + self.writer.blocked_seconds))
        save.call_seconds = max(rank.gather(save.call_seconds))
        save.outlasted_training = any(rank.gather(save.outlasted_training))
        save.row = {"step": save.step, "stall_seconds": stall}
        if WRITERS[rank.settings.writer].writes_files:
            size = disk.size(save.folder)
            save.row |= {"durable_seconds": durable, "bytes": size}
            rank.say(
                f"saved {size / 1e9:.3f} GB: stall {stall:.3f} s, durable after {durable:.2f} s"
            )
        self._finished.append(save)
        rank.write_table("checkpoints", [save.row for save in self._finished])

    def close(self, own_steps: list[dict[str, Any]]) -> None:
        """Adds each save's whole cost, and notes the saves for the phase that loads them."""
        rank = self._rank
        self._finish()
        steps = list(chain.from_iterable(rank.gather(own_steps)))
        last_step = max(row["step"] for row in steps)
        for save in reversed(self._finished):  # each overlaps the steps up to the next
            overlap = save_cost.Overlap(
                steps=range(save.step + 1, last_step + 1),
                call_seconds=save.call_seconds,
                stall_seconds=save.row["stall_seconds"],
                outlasted_training=save.outlasted_training,
            )
            save.row["cost_seconds"] = save_cost.seconds(overlap, steps)
            last_step = save.step
        rank.write_table("checkpoints", [save.row for save in self._finished])
        for save in self._finished:
            note = {"row": save.row, "state": save.state}
            rank.folder.write_note(f"save{rank.index}", f"{save.step:010}", note)

        costs = [save.row["cost_seconds"] for save in self._finished]
        known = [cost for cost in costs if cost is not None]
        columns = {"save_cost_seconds": median(known) if known else None}
        rank.report("writer", self.writer.in_force() | columns)
        self.writer.close()
