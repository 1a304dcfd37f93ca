"""Keeps a run's trained weights. They go through a checkpoint, so no rank holds them all."""

import shutil
from contextlib import closing

from shardbench.engines.protocol import Engine
from shardbench.jobs.rank import Rank
from shardbench.models.network import PREFIX
from shardbench.system.patching import replaced
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from shardbench.training.export import TOKENIZER, copy_files, export

_WRITER_MEMORY = 1 << 28


def save_model(rank: Rank, engine: Engine) -> None:
    scratch = rank.folder.scratch(rank.settings.checkpoint_dir, "disk")
    source = engine.source()
    units, header = source.units, source.header()
    # A person's own model gets its own names back.
    header["pretrained"] = header["pretrained"] or {"prefix": PREFIX, "files": {}}
    with (
        replaced(source, "header", lambda: header),
        replaced(source, "units", lambda: (unit._replace(optimizer=None) for unit in units())),
        closing(Checkpointer(source, _WRITER_MEMORY)) as checkpointer,
    ):
        checkpointer.save(scratch, "model", {})
    if rank.index == 0:
        # An attempt that was interrupted after this point has left one.
        shutil.rmtree(rank.folder.model, ignore_errors=True)
        export("safetensors", scratch, rank.folder.model)
        model = rank.settings.model.hf
        if model and rank.settings.tokenizer == f"hf:{model.source}":  # it was trained with its own
            copy_files(model.config.parent, TOKENIZER, rank.folder.model)
    rank.barrier()
