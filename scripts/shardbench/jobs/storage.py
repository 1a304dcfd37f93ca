"""The storage job: `write` saves random state in a model's shapes, then `read` loads each save in
new processes. Nothing is trained, and no weight of the model is ever allocated."""

from functools import partial
from typing import Any

import torch

from shardbench.jobs import checkpoint
from shardbench.jobs.rank import Rank
from shardbench.models import factory
from shardbench.specs import storage
from shardbench.specs.writers import WRITERS
from shardbench.system import disk, host
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.state import WEIGHT
from shardbench.watch.notes import host_peak
from shardbench.writers.synthetic import SyntheticSource, own_spans
from shardbench.writers.writer import Writer


def write(rank: Rank) -> None:
    settings = rank.settings
    checkpoint.prepare_disk(rank, settings.saves)
    if reason := storage.why_it_cannot_fit(settings, host.memory()):
        raise RunError("out_of_memory", reason)
    source, writer = _start(rank)

    _draw(rank, source, 0)
    checkpoint.warm_up(rank, writer, 0)
    rows: list[dict[str, Any]] = []
    for number in range(1, settings.saves + 1):
        _draw(rank, source, number)  # off the clock
        folder = checkpoint.folder_of(rank, number)
        _, durable = checkpoint.save_alone(rank, writer, folder, number)
        size = disk.size(folder)
        rank.say(f"saved {size / 1e9:.3f} GB: durable after {durable:.2f} s")
        rows.append({"step": number, "bytes": size, "durable_seconds": durable})
        rank.write_table("checkpoints", rows)

    rank.report("writer", writer.in_force())
    writer.close()
    note = {"rows": rows, "peak_host_bytes": host_peak()}
    rank.folder.write_note(f"saves{rank.index}", "all", note)


def read(rank: Rank) -> None:
    source, writer = _start(rank)
    (note,) = rank.folder.read_notes(f"saves{rank.index}")
    rows, faults = note["rows"], []
    _draw(rank, source, 0)  # so that the loads find their memory in place, as an engine's is
    for row in rows:
        row["load_seconds"] = checkpoint.load_cold(rank, writer, row["step"])
    # The state does not fit in memory, so comparing it in those loads would have been timed too.
    for row in rows:
        number = row["step"]
        _draw(rank, source, number)
        own = source.differences(partial(writer.load, checkpoint.folder_of(rank, number)))
        wrong = checkpoint.names_on_any_rank(rank, list(dict.fromkeys(own)))
        row["verified"] = not wrong
        if wrong:
            faults.append(f"loading save {number} did not restore {wrong}")
        else:
            rank.say(f"verified save {number}")
    writer.close()

    rank.write_table("checkpoints", rows)
    peaks = rank.gather(max(note["peak_host_bytes"] or 0, host_peak() or 0))
    rank.report("peaks", {"peak_host_bytes": max(peaks) or None})
    rank.barrier()
    if faults:
        raise RunError("resume_mismatch", faults[0])


def _start(rank: Rank) -> tuple[SyntheticSource, Writer]:
    settings = rank.settings
    with torch.device("meta"):  # where tensors have shapes and no memory
        model = factory.build(settings.model)
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
    rank.require_in_force({"parameters": sum(weight.numel() for weight in model.parameters())})

    spans = own_spans(shapes, rank.index, settings.total_ranks or settings.ranks)
    dtypes = dict.fromkeys((WEIGHT, *settings.optimizer_spec.moments), torch.float32)
    if settings.half_weights:
        dtypes["half_weight"] = torch.bfloat16
    source = SyntheticSource(list(spans), dtypes)
    writer: Writer = WRITERS[settings.writer].construct(source, settings)
    rank.require_in_force(writer.in_force())
    return source, writer


def _draw(rank: Rank, source: SyntheticSource, number: int) -> None:
    """No two ranks and no two saves have the same bytes."""
    source.draw([rank.settings.seed, rank.index, number])
