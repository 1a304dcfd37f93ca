"""The direct writer for a model and a torch optimizer. `shardbench.direct` exports it."""

import operator
import uuid
import warnings
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from shardbench.system.errors import CheckpointError
from shardbench.system.files import local_path
from shardbench.training.checkpointing import pretrained, state
from shardbench.training.checkpointing.direct import buffer_memory, manifest, store
from shardbench.training.checkpointing.direct.torch_checkpointer import TorchCheckpointer
from shardbench.training.checkpointing.fitting import Fit
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.plain_source import PlainSource


def check_model(model: nn.Module, folder: Path) -> None:
    """Refuses a folder whose newest checkpoint is of another model, adapter or base.

    It is for a caller that has no optimizer yet, and is about to load files of its own, which hold
    the frozen weights of a whole model and an adapter's resized embeddings. Every rank calls it.
    """
    peers = Peers()

    def read() -> list[dict[str, Any]]:
        entries = store.entries(local_path(folder))
        return manifest.read(entries[0].path) if entries else []

    try:
        if records := peers.run_on_first(read):
            for record in records:  # without the optimizer, nothing says what else it has
                entries = record["catalogue"].items()
                record["catalogue"] = {k: v for k, v in entries if not k.startswith(state.OUTSIDE)}
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            source = PlainSource(model, torch.optim.SGD([{"params": trained}]))
            source.omits_optimizer_state = True
            ignored = state.Names(model, state.unwrapped_name).all()
            if pretrained.is_adapter(records[0]["header"]):
                ignored = pretrained.embedding_names(model)
            Fit(records, weights_only=False, strict=False).require_the_tensors(
                source, peers, ignored
            )
    except CheckpointError as error:
        raise type(error)(f"cannot load {folder}: {error}") from error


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
        self._checkpointer = own = TorchCheckpointer(
            model, optimizer, scheduler, keep, memory_bytes
        )
        own.warn_of_stock(own.why_stock(with_frozen=True))
        if names := own.trained_elsewhere():
            warnings.warn(
                f"{len(names)} parameter(s) such as {names[0]} need gradients, and are not in this "
                "optimizer. Their weights are saved. Give another optimizer's state_dict to `save`",
                stacklevel=2,
            )
        self.client_states: list[dict[str, Any]] = []
        """After a load: what each of the saving ranks gave to `save`."""

    def save(self, folder: str | PathLike[str], step: int | None = None, **extra: Any) -> None:
        """Saves the state as it is now. A save with the same `step` replaces the earlier one."""
        tag = f"save-{uuid.uuid4().hex[:8]}"
        if step is not None:
            extra = {"step": operator.index(step), **extra}
            tag = f"step-{extra['step']}"
        self._checkpointer.save(local_path(folder), tag, extra)

    def load(self, folder: str | PathLike[str], step: int | None = None) -> dict[str, Any] | None:
        """Loads the newest save, or that of `step`, and returns its `step` and `extra`.

        None means that the folder holds no checkpoint. A `step` that is missing is an error.
        """
        root = local_path(folder)
        loaded = self._checkpointer.load(root, None if step is None else f"step-{step}")
        if loaded is None and step is not None:
            raise CheckpointError(f"{folder} holds no checkpoint of step {step}")
        self.client_states = loaded.extras if loaded else []
        return loaded.extra if loaded else None

    def wait(self) -> None:
        """Returns once the last save is durable, or raises `CheckpointError` on every rank."""
        self._checkpointer.wait()

    def close(self) -> None:
        """Waits as `wait` does, and frees the threads and buffers. So does dropping the saver."""
        self._checkpointer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
