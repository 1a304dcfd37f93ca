"""The resume job: `first` trains, saves and trains on. In new processes, `second` loads, trains the
same steps, and compares."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from shardbench.engines.construction import create_writer
from shardbench.jobs import checkpoint
from shardbench.jobs.rank import Rank
from shardbench.jobs.train import TrainingLoop
from shardbench.records import parquet
from shardbench.runs.variants import resumed
from shardbench.system import disk
from shardbench.system.errors import RunError
from shardbench.writers import verify
from shardbench.writers.writer import DirectWriter

# On another number of ranks, sums are taken in another order. These bound the error of the loss,
# and that of each kind of tensor as a share of its norm.
_TOLERANCES = {"fp32": 1e-5, "bf16": 2e-2, "fp16": 2e-2, "fp8": 1e-1}


def _make_deterministic() -> None:
    """Some of a GPU's fastest kernels add in any order, so two runs would differ anyway."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def _reference(rank: Rank, step: int) -> Path:
    return checkpoint.root(rank) / f"reference-{step}"


def first(rank: Rank) -> None:
    _make_deterministic()
    settings = rank.settings
    reshards = settings.resume_ranks_per_node is not None
    checkpoint.prepare_disk(rank, 5 if reshards else 1)  # two references, and converting takes two
    trainer = TrainingLoop(rank, saves=True)

    def keep_reference() -> None:
        """Saves all the state in a form that other ranks can compare theirs with."""
        if reshards:
            writer = DirectWriter(trainer.engine.source(), memory=1 << 28)
            writer.save(_reference(rank, trainer.done), {"step": trainer.done})
            writer.close()

    checkpoint.train_and_save(
        trainer, [settings.resume_step], until_durable=False, before_save=keep_reference
    )
    keep_reference()
    state = verify.fingerprint(trainer.engine.state(), rank.device)
    rank.folder.write_note(f"end{rank.index}", "state", state)


def second(rank: Rank) -> None:
    _make_deterministic()
    reshards = rank.settings.resume_ranks_per_node is not None
    step = rank.settings.resume_step
    rank = dataclasses.replace(rank, settings=resumed(rank.settings), continues=True)
    trainer = TrainingLoop(rank)
    writer = create_writer(trainer.engine, rank.settings)

    # Load the save, and check that it restored the state.
    (note,) = rank.folder.read_notes("save0" if reshards else f"save{rank.index}")
    row = note["row"]
    if reshards:
        folder, is_converted = checkpoint.folder_of(rank, step), []
        seconds = rank.time(lambda: is_converted.append(writer.convert(folder)))
        row["convert_seconds"] = seconds if is_converted[0] else None
        if rank.first_on_node:
            disk.make_durable(folder)  # or it could not be evicted
    row["load_seconds"] = checkpoint.load_cold(rank, writer, step)
    if reshards:
        errors = verify.relative_errors(trainer.engine.source(), _reference(rank, step))
        unrestored = ", ".join(f"every {kind}" for kind, error in errors.items() if error)
    else:
        unrestored = checkpoint.differences(rank, trainer.engine, note["state"])
    rank.write_table("checkpoints", [row | {"verified": not unrestored}])

    # Train the steps that the first phase trained after its save.
    trainer.done = step
    trainer.log.phase = "resumed"
    trainer.log.earlier = parquet.read(rank.folder.table("steps"), "steps").to_pylist()
    trainer.train()
    trainer.log.write()
    writer.close()

    # Compare. On the same ranks, everything must be equal bit for bit.
    faults = []
    if unrestored:
        faults.append(f"loading step {step} did not restore {unrestored}")
    tolerance = _TOLERANCES[rank.settings.precision] if reshards else 0
    expected = {row["step"]: row["loss"] for row in trainer.log.earlier}
    gaps = {row["step"]: abs(row["loss"] - expected[row["step"]]) for row in trainer.log.rows}
    columns: dict[str, Any] = {"resume_loss_error": max(gaps.values())}
    for number, gap in gaps.items():
        if gap > tolerance:
            faults.append(f"the loss of step {number} is off by {gap:.3g}")
            break

    steps = rank.settings.steps
    if reshards:
        errors = verify.relative_errors(trainer.engine.source(), _reference(rank, steps))
        columns["resume_state_error"] = max(errors.values())
        # `not <=` also catches a NaN.
        wrong = ", ".join(
            f"{kind} (by {error:.3g})" for kind, error in errors.items() if not error <= tolerance
        )
    else:
        (state,) = rank.folder.read_notes(f"end{rank.index}")
        wrong = checkpoint.differences(rank, trainer.engine, state)
        columns["resume_state_error"] = None if wrong else 0.0
    if wrong:
        faults.append(f"after step {steps} these differ: {wrong}")
    rank.report("resume", columns)
    rank.barrier()
    if faults:
        raise RunError("resume_mismatch", "; ".join(faults))
