"""The checkpoint job: `save` trains and saves, then `load` reads each save in new processes."""

import dataclasses
from collections.abc import Callable
from itertools import chain
from typing import Any

from shardbench.engines.construction import create_writer
from shardbench.engines.protocol import Engine
from shardbench.jobs import saver
from shardbench.jobs.rank import Rank
from shardbench.jobs.train import TrainingLoop, start_engine
from shardbench.system import disk
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.peers import Peers
from shardbench.writers import verify
from shardbench.writers.writer import Writer


def save(rank: Rank) -> None:
    saver.prepare_disk(rank, len(rank.settings.save_steps))
    train_and_save(TrainingLoop(rank, saves=True), rank.settings.save_steps, until_durable=True)


def train_and_save(
    trainer: TrainingLoop,
    steps: list[int],
    until_durable: bool,
    before_save: Callable[[], None] = lambda: None,
) -> None:
    """With `until_durable`, training goes on past its last step while a save is being written."""
    saves = saver.RunSaver(trainer.rank, trainer.engine)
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
    engine = start_engine(dataclasses.replace(rank, continues=True))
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
    folder = saver.folder_of(rank, step)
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
