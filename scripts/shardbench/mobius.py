"""The Mobius engine, for your own training loop. See docs/mobius.md."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from shardbench.checkpointing.direct.checkpointer import Checkpointer
from shardbench.checkpointing.direct.manifest import MANIFEST
from shardbench.engines.mobius import arguments, planning, whole_model
from shardbench.engines.mobius.chain import Chain, Layers
from shardbench.engines.mobius.compact import OPTIMIZERS
from shardbench.engines.mobius.source import MobiusSource
from shardbench.engines.mobius.splitting import split
from shardbench.engines.mobius.trainer import Trainer
from shardbench.settings.values import Size, convert
from shardbench.system.errors import RunError
from shardbench.tuning.causal_lm import pretrained_models

__all__ = ["Mobius"]

Batches = Sequence[tuple[Tensor, Tensor]] | Sequence[Mapping[str, Any]]


class Mobius:
    """Trains a model with AdamW, streaming it from host memory through the device.

    `layers` is a transformers or PEFT model, and a micro-batch is a dictionary of its arguments.
    Or it is a list in which each layer takes the output of the one before. Then a micro-batch is
    (inputs, targets), and the last layer also takes the targets and returns the mean loss.

    `example` is one step's micro-batches. `dtype` is that of the passes, and the master weights are
    fp32. Under torch.distributed every rank makes every call, with the same model and batches.
    """

    def __init__(
        self,
        layers: nn.Module | Sequence[nn.Module],
        example: Batches,
        *,
        dtype: torch.dtype = torch.float32,
        memory_limit: int | str | None = None,
        clip: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        param_groups: Iterable[Mapping[str, Any]] | None = None,
        optimizer_state: str = "full",
    ) -> None:
        arguments.check_state(optimizer_state, dtype)
        arguments.check_numbers(clip=clip, eps=eps, weight_decay=weight_decay)
        arguments.check_betas(betas)
        model: Any = layers
        self._is_whole = isinstance(layers, nn.Module) and not isinstance(layers, Iterable)
        if not self._is_whole:
            model = nn.ModuleList(model)
        elif not pretrained_models(model):
            kind = type(model).__name__
            raise TypeError(
                f"{kind} is not a transformers or PEFT model. Give a list of its layers"
            )
        arguments.check_weights(model)
        self._dtype, self._device = dtype, torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
        if isinstance(memory_limit, str):
            memory_limit = convert(TypeAdapter(Size), memory_limit)
        overrides = None
        if param_groups is not None:
            overrides = arguments.overrides(model, param_groups)

        planning.avoid_fragmentation(self._device)
        batches = self._on_device(example)
        self._first_example = batches[0]
        optimizer = OPTIMIZERS[optimizer_state]("adamw", betas, eps, weight_decay)
        try:
            planning.require_room(model, optimizer, dtype, self._device, memory_limit)
            self._trainer = Trainer(
                self._chain(model),
                batches,
                values=lambda parameter: parameter,
                optimizer=optimizer,
                dtype=self._dtype,
                device=self._device,
                clip=clip,
                memory_limit=memory_limit,
                overrides=overrides,
            )
        except RunError as error:
            if error.status == "out_of_memory":
                raise MemoryError(str(error)) from None
            raise ValueError(str(error)) from None
        self._checkpointer: Checkpointer | None = None

    def _chain(self, model: Any) -> Chain:
        if not self._is_whole:
            return Layers(model, model)
        whole_model.require_labels(self._first_example)
        whole_model.adapt(model, self._dtype)
        return split(model, self._first_example, self._dtype, self._device)

    def _on_device(self, batches: Any) -> list[Any]:
        if not batches:
            raise ValueError("a step needs at least one micro-batch")
        if self._is_whole:
            return [whole_model.call_of(batch, self._dtype, self._device) for batch in batches]
        moved = []
        for inputs, targets in batches:
            dtype = self._dtype if inputs.is_floating_point() else None  # token ids stay integers
            moved.append((inputs.to(self._device, dtype), targets.to(self._device)))
        return moved

    def _checked(self, batches: Batches, for_training: bool) -> list[Any]:
        moved = self._on_device(batches)
        for call in moved if self._is_whole else ():
            whole_model.require_known_arguments(call, self._first_example, self._trainer)
            if for_training:
                whole_model.require_labels(call)
        if self._is_whole:
            whole_model.require_same_on_all(batches, self._trainer.peers)
        return moved

    def step(self, batches: Batches, lr: float) -> Tensor:
        """One update. Returns the mean of the micro-batches' losses."""
        arguments.check_numbers(lr=lr)
        arguments.check_frozen_as_planned(self._trainer.chain.model, self._trainer.groups)
        if not any(group.trained for group in self._trainer.groups):
            raise ValueError(
                "no parameter requires a gradient. To train a saved adapter on, load it with "
                "is_trainable=True"
            )
        checked = self._checked(batches, for_training=True)
        return self._trainer.step(checked, lr, mark=lambda _: None).loss

    def evaluate(self, batches: Batches) -> list[Tensor]:
        """For each micro-batch, in `eval` mode: the model's loss, or without labels its logits.

        For a list of layers, what the last one returns.
        """
        return self._trainer.evaluate(self._checked(batches, for_training=False))

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Saves the trained model as it would save itself: under PEFT, only the adapter."""
        if not self._is_whole:
            raise TypeError("only a transformers or PEFT model has save_pretrained. Use `save`")
        whole_model.save_pretrained(self._trainer, Path(folder), self._dtype)

    def _saver(self) -> Checkpointer:
        if self._checkpointer is None:
            is_adapter = hasattr(self._trainer.chain.model, "peft_config")
            source = MobiusSource(self._trainer, with_frozen=not is_adapter)
            self._checkpointer = Checkpointer(source, keep=3)
            self._trainer.gradients.before_update.append(self._checkpointer.before_update)
        return self._checkpointer

    def save(self, folder: str | PathLike[str], step: int, **extra: Any) -> None:
        """Saves in the background, with the direct writer. The folder keeps the last three."""
        self._saver().save(Path(folder), f"step-{step}", {"step": step, **extra})

    def load(self, folder: str | PathLike[str]) -> dict[str, Any] | None:
        """Returns `step` and the rest that the newest save was given, or None if there is none."""
        if Path(folder, MANIFEST).exists():  # None would start the training from scratch
            raise ValueError(f"{folder} is one checkpoint. Give the folder that `save` was given")
        loaded = self._saver().load(Path(folder))
        return loaded.extra if loaded else None

    def write_timeline(self, path: str | PathLike[str]) -> None:
        """Writes a trace of the last steps, which Perfetto can open."""
        self._trainer.write_timeline(Path(path))

    def close(self) -> None:
        """Waits for the last update and save. The rank's layers then hold their weights."""
        if self._checkpointer:
            self._checkpointer.close()
        self._trainer.close()
        if self._is_whole:  # so that all of it is on one device
            self._trainer.chain.model.cpu()
