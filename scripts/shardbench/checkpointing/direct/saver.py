"""The direct writer for a model and a torch optimizer. `shardbench.direct` exports it."""

import operator
import uuid
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from shardbench.checkpointing.direct import buffer_memory, manifest, store
from shardbench.checkpointing.direct.checkpointer import Checkpointer
from shardbench.checkpointing.peers import Peers
from shardbench.checkpointing.plain_source import PlainSource
from shardbench.system.errors import CheckpointError
from shardbench.system.files import digest_value


def checkpointer_for(
    model: nn.Module, optimizer: Any, scheduler: Any, keep: int | None, memory: int | None
) -> Checkpointer:
    """One whose saves hold up the optimizer's next step until they have copied the state."""
    source = PlainSource(model, optimizer, scheduler)
    if len(set(Peers().gather(digest_value(source.shapes())))) > 1:
        raise CheckpointError("this writer cannot save ranks that hold different models")
    checkpointer = Checkpointer(source, memory, keep)
    checkpointer.reserve()
    source.optimizer.register_step_pre_hook(lambda *_: checkpointer.before_update())
    return checkpointer


def _refuse_other_folders(folder: Path) -> None:
    """To say that these hold no checkpoint would start training again from its first step."""
    if folder.is_file():
        raise CheckpointError(f"{folder} is a file. Name a folder of checkpoints")
    if (folder / manifest.MANIFEST).exists() and store.parse(folder):
        raise CheckpointError(f"{folder} is one checkpoint. Name the folder above it, and its step")
    if any(folder.glob("checkpoint-*/*.direct")) and not store.entries(folder):
        raise CheckpointError(f"{folder} is a Trainer's output_dir. Name one of its checkpoints")


class Saver:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        scheduler: Any = None,
        keep: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        """Make it on every rank, once the model is wrapped or sharded. Every rank makes every call.

        `keep` and `memory` are as for `attach`.
        """
        memory_bytes = buffer_memory.in_bytes(memory)
        self._checkpointer = checkpointer_for(model, optimizer, scheduler, keep, memory_bytes)
        self.client_states: list[dict[str, Any]] = []
        """After a load: what each of the saving ranks gave to `save`."""

    def save(self, folder: str | PathLike[str], step: int | None = None, **extra: Any) -> None:
        """Returns at once. A save with the same `step` replaces the earlier one."""
        tag = f"save-{uuid.uuid4().hex[:8]}"
        if step is not None:
            extra = {"step": operator.index(step), **extra}
            tag = f"step-{extra['step']}"
        self._checkpointer.save(Path(folder), tag, extra)

    def load(self, folder: str | PathLike[str], step: int | None = None) -> dict[str, Any] | None:
        """Loads the newest save, or that of `step`, and returns its `step` and `extra`.

        None means that the folder holds no checkpoint. A `step` that is missing is an error.
        """
        _refuse_other_folders(Path(folder))
        loaded = self._checkpointer.load(Path(folder), None if step is None else f"step-{step}")
        if loaded is None and step is not None:
            raise CheckpointError(f"{folder} holds no checkpoint of step {step}")
        self.client_states = loaded.extras if loaded else []
        return loaded.extra if loaded else None

    def wait(self) -> None:
        """Returns once the last save is durable, or raises `CheckpointError` on every rank."""
        self._checkpointer.wait()
