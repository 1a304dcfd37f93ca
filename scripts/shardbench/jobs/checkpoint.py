"""The checkpoint job: `save` trains and saves, then `load` reads each save in new processes."""

import time
from functools import partial
from pathlib import Path

from shardbench.checkpointing import disk, verify
from shardbench.engines.protocol import Checkpointable
from shardbench.errors import RunError
from shardbench.experiment import costs
from shardbench.jobs.rank import Rank
from shardbench.jobs.train import Trainer, start_engine
from shardbench.records.provenance import filesystem


def _root(rank: Rank) -> Path:
    return rank.folder.scratch(rank.settings.checkpoint_dir, "disk")


def save(rank: Rank) -> None:
    settings = rank.settings
    each = costs.checkpoint_bytes(costs.parameters(settings.model, settings.task), settings)
    disk.prepare(_root(rank), each * len(settings.save_steps), "checkpoint_dir")
    rank.report("disk", {"filesystem": filesystem(_root(rank))})
    trainer = Trainer(rank)
    assert isinstance(trainer.engine, Checkpointable)
    trainer.train(
        {step: partial(_save, rank, trainer.engine, step) for step in settings.save_steps}
    )


def _save(rank: Rank, engine: Checkpointable, step: int) -> None:
    folder = _root(rank) / f"step-{step}"
    rank.barrier()
    start = time.perf_counter()
    engine.save(folder)
    rank.synchronize()
    stall = time.perf_counter() - start
    rank.barrier()
    if rank.first_on_node:  # only the node that wrote a page can flush it
        disk.make_durable(folder)
    durable = time.perf_counter() - start
    row = {
        "step": step,
        "stall_seconds": max(rank.gather(stall)),
        "durable_seconds": max(rank.gather(durable)),
        "bytes": disk.size(folder),
    }
    rank.say(f"saved {row['bytes'] / 1e9:.3f} GB, durable after {row['durable_seconds']:.2f} s")
    note = {"row": row, "state": verify.fingerprint(engine.state())}
    rank.folder.write_note(f"save{rank.index}", f"{step:010}", note)


def load(rank: Rank) -> None:
    engine = start_engine(rank)
    assert isinstance(engine, Checkpointable)
    rows, faults = [], []
    for note in rank.folder.read_notes(f"save{rank.index}"):
        step = note["row"]["step"]
        folder = _root(rank) / f"step-{step}"
        if rank.first_on_node:
            disk.evict(folder)
        seconds = rank.time(partial(engine.load, folder))
        own = verify.differences(note["state"], verify.fingerprint(engine.state()))
        wrong = list(dict.fromkeys(name for names in rank.gather(own) for name in names))
        rows.append(note["row"] | {"load_seconds": seconds, "verified": not wrong})
        rank.say(f"loaded step {step} in {seconds:.2f} s")
        if wrong:
            more = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
            faults.append(f"loading step {step} did not restore {', '.join(wrong[:3])}{more}")
    rank.write_table("checkpoints", rows)
    rank.barrier()
    if faults:
        raise RunError("resume_mismatch", faults[0])
