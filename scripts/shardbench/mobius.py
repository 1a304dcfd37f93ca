"""The Mobius engine, for your own training loop. See docs/mobius.md."""

import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from shardbench.system import model_folder
from shardbench.system.errors import RunError
from shardbench.system.files import local_path
from shardbench.system.sizes import in_bytes
from shardbench.training import export
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from shardbench.training.checkpointing.direct.manifest import MANIFEST
from shardbench.training.contract import split
from shardbench.training.contract.chain import Chain, Layers, move_buffers
from shardbench.training.mobius import access, arguments, planning, whole_model
from shardbench.training.mobius.compact import OPTIMIZER_STATES
from shardbench.training.mobius.source import MobiusSource
from shardbench.training.mobius.trainer import StreamingTrainer
from shardbench.training.tuning.causal_lm import pretrained_models

__all__ = ["Mobius"]

Batches = Sequence[tuple[Tensor, Tensor]] | Sequence[Mapping[str, Any]]


class Mobius:
    """Trains a model with AdamW, streaming it from host memory through the device.

    `layers` is a transformers or PEFT model, and a micro-batch is a dictionary of its arguments.
    Or it is a list in which each layer takes the output of the one before. Then a micro-batch is
    (inputs, targets), and the last layer also takes the targets and returns the mean loss.

    `example` is one step's micro-batches. `dtype` is that of the passes, and the master weights are
    fp32. Under torch.distributed every rank makes every call, with the same model and batches.
    With `keep`, a folder keeps only so many of the checkpoints that `save` writes.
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
        keep: int | None = None,
    ) -> None:
        arguments.check_options(optimizer_state, dtype, betas, keep)
        arguments.check_numbers(clip=clip, eps=eps, weight_decay=weight_decay)
        model: Any = layers
        self._is_one_model = isinstance(layers, nn.Module) and not isinstance(layers, Iterable)
        if not self._is_one_model:
            model = nn.ModuleList(model)
        elif not pretrained_models(model):
            kind = type(model).__name__
            raise TypeError(
                f"{kind} is not a transformers or PEFT model. Give a list of its layers"
            )
        access.wait_for_other_engines(model)
        arguments.check_weights(model)
        self._dtype, self._device = dtype, torch.device("cpu")
        if torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())
        if isinstance(memory_limit, str):
            memory_limit = in_bytes(memory_limit)
        overrides = None
        if param_groups is not None:
            overrides = arguments.overrides(model, param_groups)

        planning.avoid_fragmentation(self._device)
        batches = self._on_device(example)
        wide = access.wide_weights(model, dtype)
        optimizer = OPTIMIZER_STATES[optimizer_state](betas, eps, weight_decay)
        with _as_builtin_errors(), whole_model.without_checkpointing(model):
            planning.require_room(model, optimizer, dtype, self._device, memory_limit)
            chain: Chain
            if self._is_one_model:
                whole_model.require_labels(batches[0])
                whole_model.adapt(model, dtype)
                chain = split(model, batches, dtype, self._device)
                self._objective = whole_model.Objective(chain, batches[0])
            else:
                chain = Layers(model, model)
            self._trainer = StreamingTrainer(
                chain,
                batches,
                values=lambda parameter: parameter,
                optimizer=optimizer,
                dtype=self._dtype,
                device=self._device,
                clip=clip,
                memory_limit=memory_limit,
                overrides=overrides,
            )
        self._model, self._keep, self._is_closed = model, keep, False
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        planned = {p: group.trained for group in self._trainer.groups for p in group.parameters}
        self._as_planned = [(n, p, planned[p]) for n, p in model.named_parameters() if p in planned]
        self._access = access.Access(self._trainer, dtype, wide)
        self._checkpointer: Checkpointer | None = None
        self._saves_base = not hasattr(model, "peft_config")

    @contextmanager
    def _in_charge(self) -> Iterator[None]:
        """Inside it the model is the engine's, with all that its owner has written to it."""
        if self._is_closed:
            raise ValueError("this engine is closed. Use the model itself, or make a new engine")
        arguments.check_same_parameters(self._model, self._parameters)
        with _as_builtin_errors(), self._access.withheld():
            yield

    def _on_device(self, batches: Any) -> list[Any]:
        if not batches:
            raise ValueError("a step needs at least one micro-batch")
        if self._is_one_model:
            return [whole_model.call_of(batch, self._dtype, self._device) for batch in batches]
        moved = []
        for inputs, targets in batches:
            dtype = self._dtype if inputs.is_floating_point() else None  # token ids stay integers
            moved.append((inputs.to(self._device, dtype), targets.to(self._device)))
        return moved

    def _checked(self, batches: Batches, for_training: bool) -> list[Any]:
        moved = self._on_device(batches)
        for call in moved if self._is_one_model and for_training else ():
            whole_model.require_labels(call)
        arguments.check_same_on_all(batches, self._trainer.peers)
        return moved

    def step(self, batches: Batches, lr: float) -> Tensor:
        """One update. Returns the mean loss of all labelled tokens, or of a list's batches."""
        arguments.check_numbers(lr=lr)
        if not any(group.trained for group in self._trainer.groups):
            raise ValueError(
                "no parameter requires a gradient. To train a saved adapter on, load it with "
                "is_trainable=True"
            )
        with self._in_charge(), whole_model.without_checkpointing(self._model):
            for name, parameter, is_trained in self._as_planned:
                if parameter.requires_grad != is_trained:
                    raise ValueError(f"requires_grad of {name} has changed. {arguments.START_ANEW}")
            checked, weights = self._checked(batches, for_training=True), None
            if self._is_one_model:
                checked, weights = self._objective.of_step(checked)
            return self._trainer.step(checked, lr, lambda _: None, weights).loss

    def evaluate(self, batches: Batches) -> list[Tensor]:
        """For each micro-batch, in `eval` mode: the model's loss, or without labels its logits.

        For a list of layers, what the last one returns.
        """
        self._trainer.require_intact_weights()
        with self._in_charge():
            return self._trainer.evaluate(self._checked(batches, for_training=False))

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Saves the trained model as it would save itself: under PEFT, only the adapter."""
        if not self._is_one_model:
            raise TypeError("only a transformers or PEFT model has save_pretrained. Use `save`")
        trainer = self._trainer
        trainer.require_intact_weights()
        path = model_folder.check(local_path(folder))

        def save(weights: Mapping[Tensor, Tensor]) -> None:
            model = self._model
            with ExitStack() as stack:  # PEFT computes a tuned prompt from the parameters
                for parameter in model.parameters():
                    stack.callback(setattr, parameter, "data", parameter.data)
                    # With a storage of its own, or transformers would take the slab's views for
                    # tied weights, and copy them all.
                    parameter.data = from_dlpack(weights.get(parameter, parameter.data))
                export.save_pretrained(model, model.state_dict(), model.dtype, path)

        if self._is_closed:  # the model has its weights on every rank
            arguments.check_same_parameters(self._model, self._parameters)
            trainer.peers.run_on_first(lambda: save({}))
            return
        with self._in_charge():
            weights = self._access.collect(on_every_rank=False)
            trainer.share_buffers()
            trainer.peers.run_on_first(lambda: save(weights))

    def _saver(self) -> Checkpointer:
        if self._checkpointer is None:
            self._source = MobiusSource(self._trainer)
            self._checkpointer = Checkpointer(self._source, keep=self._keep)
            self._trainer.gradients.before_update.append(self._checkpointer.before_update)
        return self._checkpointer

    def save(self, folder: str | PathLike[str], step: int, **extra: Any) -> None:
        """Saves in the background, with the direct writer."""
        self._trainer.require_intact_weights()
        with self._in_charge():
            tag, extra = f"step-{step}", {"step": step, **extra}
            self._saver().save(local_path(folder), tag, extra, with_frozen=self._saves_base)

    def load(self, folder: str | PathLike[str]) -> dict[str, Any] | None:
        """Returns `step` and the rest that the newest save was given, or None if there is none."""
        path, trainer = local_path(folder), self._trainer
        if path.suffix == ".direct" and (path / MANIFEST).exists():
            raise ValueError(f"{folder} is one checkpoint. Give the folder that `save` was given")
        if trainer.peers.count > 1:  # after an error they may not be in step
            trainer.require_intact_weights()
        with self._in_charge():
            saver = self._saver()
            self._source.has_changed = False
            try:
                loaded = saver.load(path, strict=self._saves_base)
            except BaseException as error:
                if self._source.has_changed:
                    trainer.failure = f"a load raised {error!r} after it had begun"
                raise
        if loaded:
            trainer.failure = None
        return loaded.extra if loaded else None

    def write_timeline(self, path: str | PathLike[str]) -> None:
        """Writes a trace of the last steps, which Perfetto can open."""
        self._trainer.write_timeline(Path(path))

    def close(self) -> None:
        """Waits for the last update and save. The model then holds its weights, on the host."""
        if self._is_closed:
            return
        self._is_closed, trainer = True, self._trainer
        try:
            # While an error passes through one rank, the others may be anywhere.
            if trainer.peers.count > 1 and (trainer.failure or sys.exc_info()[1]):
                trainer.failure = trainer.failure or "the engine was closed during an error"
            else:
                for wait in trainer.gradients.before_update:
                    wait()
                trainer.share_buffers()
                if self._access.close():
                    move_buffers(self._model, torch.device("cpu"))
                if trainer.failure:
                    warnings.warn(
                        f"the weights may be partly changed: {trainer.failure}", stacklevel=2
                    )
        finally:
            try:
                if self._checkpointer:
                    self._checkpointer.close()
            finally:
                trainer.close()


@contextmanager
def _as_builtin_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if error.status == "out_of_memory":
            raise MemoryError(str(error)) from None
        raise ValueError(str(error)) from None
