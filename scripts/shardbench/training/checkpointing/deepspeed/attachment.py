"""Makes a DeepSpeed engine's `save_checkpoint` and `load_checkpoint` use the direct writer."""

import gc
import sys
import warnings
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

from shardbench.system.errors import CheckpointError
from shardbench.system.files import local_path
from shardbench.training import self_checks, versions
from shardbench.training.checkpointing import json_values, randomness
from shardbench.training.checkpointing.deepspeed import accelerate_state
from shardbench.training.checkpointing.deepspeed.source import DeepSpeedSource
from shardbench.training.checkpointing.direct import latest
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer, Loaded
from shardbench.training.checkpointing.direct.unsharded import Checkpoint
from shardbench.training.internals import private_deepspeed

_STOCK_WARNING = "DeepSpeed's own writer saves this engine, and `keep` does not apply: {}"
_RANDOM = "shardbench_random_states"
"""In the `client_state` of a save by DeepSpeed's writer, which keeps none itself."""


class _NoFolderError(CheckpointError, ValueError):
    """DeepSpeed raises the second."""


class Attachment:
    """What `attach` returns. `_save` and `_load` take the arguments of DeepSpeed's methods."""

    def __init__(self, engine: Any, keep: int | None, memory: int | None) -> None:
        self.client_states: list[dict[str, Any]] = []
        """After a load: the `client_state` of each rank that saved."""
        self._engine, self._source = engine, DeepSpeedSource(engine)
        self._checkpointer = Checkpointer(self._source, memory, keep, store=latest.DeepSpeedStore)
        self._warned_of: set[str] = set()
        self._waits_for_new_folders = True
        self._stock_save, self._stock_load = engine.save_checkpoint, engine.load_checkpoint
        self._stock_destroy = engine.destroy
        private_deepspeed.call_before_update(engine, self._checkpointer.before_update)
        engine.save_checkpoint, engine.load_checkpoint = self._save, self._load
        engine.destroy = self._destroy
        self._checkpointer.on_close.append(self._detach)
        if "accelerate" in sys.modules:
            accelerate_state.protect(_checkpointer_of)
        if not self._falls_back(None):
            self._checkpointer.reserve()

    def _detach(self) -> None:
        engine = self._engine
        if engine.save_checkpoint == self._save:  # and not those of a later attachment
            engine.save_checkpoint, engine.load_checkpoint = self._stock_save, self._stock_load

    def _destroy(self) -> None:
        try:
            # The garbage collector calls it too, in any thread, and would swallow a failure.
            if not gc.is_finalized(self._engine):
                self.close()
        finally:
            self._stock_destroy()

    def close(self) -> None:
        """Waits as `wait` does, frees the threads and buffers, and gives the engine its own writer
        back. `engine.destroy()` calls it."""
        self._checkpointer.close()

    def _falls_back(self, client_state: dict[str, Any] | None) -> bool:
        """Whether any rank has something that only DeepSpeed's own writer can save.

        `client_state` is None outside a save.
        """

        def why() -> str | None:
            small_state = [self._source.header(), client_state]
            reason = self._source.why_stock() or json_values.why_not(small_state)
            if not reason and client_state is not None and self._source.has_edited_weights():
                return "the model's weights were changed since the optimizer's last step"
            return reason

        reason = next(filter(None, self._checkpointer.peers.run_on_all(why)), None)
        if reason and reason not in self._warned_of:
            self._warned_of.add(reason)
            warnings.warn(_STOCK_WARNING.format(reason), stacklevel=3)
        return reason is not None

    def wait(self) -> None:
        """Returns once the last save is durable, or raises `CheckpointError` on every rank."""
        self._checkpointer.wait()

    def _save(
        self,
        save_dir: str | PathLike[str],
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if not save_dir:
            raise _NoFolderError(f"save_dir must name a folder, not {save_dir!r}")
        root = local_path(save_dir)
        name = f"global_step{self._engine.global_steps}" if tag is None else str(tag)
        self.wait()
        if self._falls_back(client_state or {}):
            states = self._checkpointer.peers.gather(randomness.capture(self._source.device))
            with_random = {**(client_state or {}), _RANDOM: json_values.dumps(states).decode()}
            options = (with_random, save_latest, exclude_frozen_parameters)
            self._stock_save(save_dir, tag, *options)
            self._checkpointer.peers.run_on_all(partial(latest.flush_stock_save, root, name))
            return True
        must_wait = self._waits_for_new_folders and latest.is_a_trainers(root, name)
        with_frozen = not exclude_frozen_parameters
        self._checkpointer.save(root, name, client_state or {}, save_latest, with_frozen)
        if must_wait:
            self.wait()
        return True

    def _load(
        self,
        load_dir: str | PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> Any:
        engine = self._engine
        root, name = local_path(load_dir), None if tag is None else str(tag)
        is_stage_3 = engine.zero_optimization_partition_weights()
        scheduler = engine.lr_scheduler
        if not load_lr_scheduler_states:  # the load restores whichever scheduler the engine has
            engine.lr_scheduler = None
        try:
            # At stage 3 DeepSpeed takes the weights from its shards, whatever the function does.
            if custom_load_fn and load_module_only and not is_stage_3:
                loaded = self._checkpointer.peek(root, name)
            else:
                weights_only = load_module_only or not load_optimizer_states
                strict = load_module_strict and not custom_load_fn
                loaded = self._checkpointer.load(root, name, weights_only, strict)
            if loaded and not load_module_only and not load_optimizer_states:
                self._source.restore_progress(loaded.header)
        finally:
            engine.lr_scheduler = scheduler

        if loaded is None:  # the folder may hold one of DeepSpeed's own
            self.client_states = []
            tag = latest.for_the_stock_loader(root, name)
            options = (load_optimizer_states, load_lr_scheduler_states, load_module_only)
            result = self._stock_load(load_dir, tag, load_module_strict, *options, custom_load_fn)
            states = (result[1] or {}).pop(_RANDOM, None)
            if states and load_optimizer_states and not load_module_only:
                rank = self._checkpointer.peers.rank
                randomness.restore(json_values.loads(states.encode()), rank, self._source.device)
            return result
        if custom_load_fn:
            self._load_with(custom_load_fn, loaded, load_module_only)
        self.client_states = loaded.extras
        return str(loaded.path), loaded.extra

    def _load_with(self, function: Callable[..., Any], loaded: Loaded, module_only: bool) -> None:
        """The function gets the whole state dict, so each rank needs the memory for that."""
        import deepspeed

        engine = self._engine
        with Checkpoint(loaded.path) as checkpoint:
            weights = checkpoint.tensors(list(checkpoint.catalogue))
        for alias, name in loaded.header.get("tied", {}).items():
            if name in weights:
                weights[alias] = weights[name]
        parameters = list(engine.module.parameters())
        with deepspeed.zero.GatheredParameters(parameters, modifier_rank=0):
            function(src=weights, dst=engine.module)
        if module_only and engine.optimizer is not engine.basic_optimizer:
            engine.optimizer.refresh_fp32_params()


def _checkpointer_of(engine: Any) -> Checkpointer | None:
    owner = getattr(getattr(engine, "save_checkpoint", None), "__self__", None)
    return owner._checkpointer if isinstance(owner, Attachment) else None  # noqa: SLF001


class NoAttachment:
    """What `attach` returns after a failed self-check. The engine keeps DeepSpeed's own writer."""

    def __init__(self, engine: Any, reason: str) -> None:
        self.client_states: list[dict[str, Any]] = []
        warnings.warn(_STOCK_WARNING.format(reason), stacklevel=3)

        def load(
            stock: Any, load_dir: Any, tag: object = None, *others: Any, **options: Any
        ) -> Any:
            # DeepSpeed would find nothing, or an older save, and training would go on from there.
            name = None if tag is None else str(tag)
            if latest.DeepSpeedStore(None).candidates(local_path(load_dir), name):
                raise CheckpointError(f"only the direct writer can load {load_dir}, and {reason}")
            return stock(load_dir, tag, *others, **options)

        private_deepspeed.replace(engine, "load_checkpoint", load)

    def wait(self) -> None:
        """DeepSpeed's writer has returned only after its save."""

    close = wait


def why_not_attach(engine: Any) -> str | None:
    precision = "bf16" if engine.bfloat16_enabled() else "fp16" if engine.fp16_enabled() else "fp32"
    offloaded = ("offload_optimizer",) if engine.zero_use_cpu_optimizer() else ()
    stage = int(engine.zero_optimization_stage())
    kind = self_checks.ZeroKind(stage, offloaded, engine.device.index, precision)
    return versions.why_fall_back(["torch", "deepspeed"], self_checks.attach, DeepSpeedSource, kind)


def attach_without_rotation(engine: Any, memory: int | None) -> Checkpointer:
    """Attaches for a caller that deletes no checkpoint before a newer one is durable."""
    if reason := why_not_attach(engine):
        raise CheckpointError(reason)
    attachment = Attachment(engine, keep=None, memory=memory)
    attachment._waits_for_new_folders = False  # noqa: SLF001
    return attachment._checkpointer  # noqa: SLF001
