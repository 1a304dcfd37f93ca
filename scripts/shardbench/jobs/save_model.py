"""Keeps a run's trained weights. They go through a checkpoint, so no rank holds them all."""

import shutil
from collections.abc import Iterator
from typing import Any, cast

from shardbench.engines.protocol import Engine
from shardbench.jobs.rank import Rank
from shardbench.models.network import PREFIX
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from shardbench.training.checkpointing.state import Source, Unit
from shardbench.training.export import TOKENIZER, copy_files, export

_WRITER_MEMORY = 1 << 28


class _WeightsOnly:
    """A source without its optimizer's state."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def header(self) -> dict[str, Any]:
        header = self._source.header()
        # A person's own model gets its own names back.
        return header | {"pretrained": header["pretrained"] or {"prefix": PREFIX, "files": {}}}

    def units(self) -> Iterator[Unit]:
        for unit in self._source.units():
            yield unit._replace(optimizer=None)


def save_model(rank: Rank, engine: Engine) -> None:
    scratch = rank.folder.scratch(rank.settings.checkpoint_dir, "disk")
    checkpointer = Checkpointer(cast(Source, _WeightsOnly(engine.source())), _WRITER_MEMORY)
    checkpointer.save(scratch, "model", {})
    checkpointer.close()
    if rank.index == 0:
        # An attempt that was interrupted after this point has left one.
        shutil.rmtree(rank.folder.model, ignore_errors=True)
        export("safetensors", scratch, rank.folder.model)
        model = rank.settings.model.hf
        if model and rank.settings.tokenizer == f"hf:{model.source}":  # it was trained with its own
            copy_files(model.config.parent, TOKENIZER, rank.folder.model)
    rank.barrier()
