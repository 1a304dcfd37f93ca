"""The Trainer that `shardbench.trainer` exports.

It overrides private methods of transformers' Trainer. The callbacks cannot change how a checkpoint
is written or when an old one is deleted, and cannot stop training before a step.
"""

import os
import warnings
from collections.abc import Callable, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial, wraps
from pathlib import Path
from typing import Any

import torch
import transformers.trainer
from transformers import TrainerCallback
from transformers.integrations import WandbCallback

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError, DamagedCheckpointError, TuningError
from shardbench.system.files import local_path
from shardbench.system.patching import replaced
from shardbench.training import self_checks, versions
from shardbench.training.checkpointing.deepspeed.attachment import attach_without_rotation
from shardbench.training.checkpointing.direct import placeholder, saver, store
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer, memory_in_bytes
from shardbench.training.checkpointing.direct.saver import TorchCheckpointer
from shardbench.training.optim import muon, zero_muon
from shardbench.training.trainers import output_dir as folders
from shardbench.training.trainers import saved_model
from shardbench.training.trainers.checkpoint_folders import CheckpointFolders
from shardbench.training.trainers.private_tuning import TuningTrainer
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.zero.initialize import initialize


def _unless_stock(override: Callable[..., Any]) -> Callable[..., Any]:
    """After a failed self-check, transformers' own method runs in its place."""

    @wraps(override)
    def method(self: "Trainer", *arguments: Any, **keywords: Any) -> Any:
        if self._is_stock:
            return getattr(super(Trainer, self), override.__name__)(*arguments, **keywords)
        return override(self, *arguments, **keywords)

    return method


class Trainer(TuningTrainer):
    """It has no `__init__`, so it can be a base class beside any other subclass of Trainer."""

    checkpoint_memory: int | str | None = None
    """Bounds each rank's host buffers, as `memory` does for `attach`."""

    optimizer: Any
    _writer: Checkpointer | None = None
    _has_tried_saver = _has_spent_muon = False
    _said_why_stock: str | None = None
    _resumed_from: Path | None = None
    _from_files: Set[str] = frozenset()
    """The weights that a resume took from Trainer's own files, which a user may have edited."""
    _is_in_checkpoint = False

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if self.args.save_strategy != "no":
            model_folder.check(self.args.output_dir)
        reason = versions.why_fall_back(["torch", "transformers"], self_checks.trainer, Trainer)
        self._is_stock = reason is not None
        if reason:
            self._say_why_stock(reason)
            fallbacks.attach(self.model).add("all", reason)
        resume = self._folders.to_resume_from(resume_from_checkpoint, self.args)
        if reason and resume and any(resume.glob("*.direct")):
            raise CheckpointError(f"only the direct writer can load {resume}, and {reason}")
        self._resumed_from, self._from_files = resume, frozenset()
        with (
            self._tuning_for_one_run(),
            self._keeping_muon(),
            self._our_engine(),
            self._our_sharding(),
        ):
            try:
                return super().train(resume and str(resume), *arguments, **keywords)
            except DamagedCheckpointError as error:
                folders.name_the_one_before(resume, error)
                raise
            except Exception as error:
                if file := resume and folders.unreadable_file(resume):
                    damage = DamagedCheckpointError(f"{file} is damaged")
                    folders.name_the_one_before(resume, damage)
                    raise damage from error
                raise
            finally:
                self._recording.close()
                # Another `train` may have another optimizer. An engine keeps its writer.
                if not self.is_deepspeed_enabled:
                    self._has_tried_saver = False
                    self._close_writer()

    @_unless_stock
    def _hp_search_setup(self, trial: Any) -> None:
        """`train` calls it once `model_init` has made the model, and before it loads anything."""
        super()._hp_search_setup(trial)
        folder = self._resumed_from
        if folder is None:
            return

        def check() -> None:
            if not folder.is_dir():
                raise CheckpointError(f"{folder} is no folder of a checkpoint")
            needed = [folders.STATE, *(["scheduler.pt"] if placeholder.is_in(folder) else [])]
            for name in needed:
                if not (folder / name).exists():
                    raise DamagedCheckpointError(f"{folder} has no {name}")
            if not self._has_own_model_files():
                saved_model.require_the_same(self.model, folder)

        self._folders.peers.run_on_all(check)
        if not self.is_deepspeed_enabled and placeholder.is_in(folder):  # an engine checks itself
            if not folders.has_optimizer_state(folder):
                raise DamagedCheckpointError(f"{folder} has lost its .direct folder")
            saver.check_model(self.model, folder)
            self._from_files = self._recording.enter_context(saved_model.record_loads(self.model))
        # Trainer would resume without these in silence. `save_only_model` leaves them out.
        parts = {"random state": "rng_state*"}
        if not self.is_deepspeed_enabled:  # which raises
            parts |= {"optimizer state": "optimizer*", "scheduler": "scheduler.pt"}
        lacking = [part for part, pattern in parts.items() if not any(folder.glob(pattern))]
        if lacking and self.args.should_save:
            store.say(f"{folder} has no {' and no '.join(lacking)}, so that starts afresh")

    @_unless_stock
    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:  # `auto_find_batch_size` destroys the engine after a failure
            self.wait_for_checkpoint()

    @_unless_stock
    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        # Trainer looks at `max_steps` only after a step, so a run that is resumed from its last
        # checkpoint would take one too many.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
            return
        saves = self.args.save_strategy != "no" and not self.args.save_only_model
        if saves and not self._has_tried_saver:
            self._writer_for_this_save()  # so that a fallback is reported before training
        with self._without_waits():
            super()._run_epoch(*arguments, **keywords)

    @_unless_stock
    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self.wait_for_checkpoint()  # Trainer now loads the best, and deletes the others
        return super()._finalize_training(*arguments, **keywords)

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable and the old ones are gone, or raises
        `CheckpointError`. Call it on every rank."""
        save = self._writer.last if self._writer else None
        try:
            if self._writer:
                self._writer.wait()
        finally:
            if save is None or save.ended.is_set():  # or else it hangs, which was just raised
                self._folders.wait()

    def _keeping_muon(self) -> AbstractContextManager[None]:
        """Under DeepSpeed, Trainer drops the optimizer that it was given, and makes an AdamW."""
        given = self.optimizer
        if self._has_spent_muon and hasattr(given, "optimizer"):  # the last engine's
            raise TuningError("DeepSpeed has used up your Muon. Give `trainer.optimizer` a new one")
        if not (self.is_deepspeed_enabled and muon.among(given)):
            return nullcontext()
        self._has_spent_muon = True

        def create_optimizer() -> Any:
            self.optimizer = given
            return given

        return replaced(self, "create_optimizer", create_optimizer)

    def _our_engine(self) -> AbstractContextManager[None]:
        """Accelerate calls `deepspeed.initialize` by that name, and Trainer loads right after."""
        if self._is_stock or not self.is_deepspeed_enabled:
            return nullcontext()
        import deepspeed

        stock_initialize = deepspeed.initialize

        def our_initialize(*arguments: Any, **keywords: Any) -> Any:
            if keywords.get("model") is not self.model:  # such as a reference model
                return stock_initialize(*arguments, **keywords)
            with replaced(deepspeed, "initialize", stock_initialize):
                try:
                    start: Any = stock_initialize if self.tuning is False else initialize
                    results = start(*arguments, **keywords, **self._switches("merge"))
                except TuningError as error:
                    fallbacks.attach(keywords["model"]).add("all", str(error))
                    results = stock_initialize(*arguments, **keywords)
                zero_muon.follow(results[0])
                self._close_writer()
                self._open_writer(partial(attach_without_rotation, results[0]))
            return results

        return replaced(deepspeed, "initialize", our_initialize)

    def _open_writer(self, with_memory: Callable[[int | None], Checkpointer]) -> None:
        """If the direct writer refuses, Trainer writes the checkpoints itself."""
        try:
            if self.args.save_on_each_node:
                raise CheckpointError("with save_on_each_node the nodes share no folder")
            self._writer = with_memory(memory_in_bytes(self.checkpoint_memory))
        except CheckpointError as error:
            self._say_why_stock(str(error))

    def _say_why_stock(self, reason: str) -> None:
        if reason != self._said_why_stock:
            warnings.warn(f"checkpoints are written by Trainer itself: {reason}", stacklevel=1)
        self._said_why_stock = reason

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _torch_writer(self) -> TorchCheckpointer | None:
        """For a plain or DDP model."""
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return None
        if not self._has_tried_saver:
            self._has_tried_saver = True
            self._open_writer(partial(TorchCheckpointer, self.model, self.optimizer, None, None))
        return self._writer if isinstance(self._writer, TorchCheckpointer) else None

    def _writer_for_this_save(self) -> Checkpointer | None:
        """An optimizer may show only after a step what it keeps."""
        writer = self._torch_writer()
        if writer and (reason := writer.why_stock()):
            self._say_why_stock(reason)
            return None
        return writer

    @_unless_stock
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, writer = Path(output_dir), self._writer_for_this_save()
        if writer is None:
            super()._save_optimizer_and_scheduler(output_dir)
        else:  # Trainer has saved the frozen weights, or under PEFT knows that they are not needed
            writer.save(folder, "optimizer", {}, with_frozen=False)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")
                placeholder.write(folder)

    @_unless_stock
    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        folder = Path(checkpoint)
        self._load_renamed_weights(folder)
        self._recording.close()
        if self.is_deepspeed_enabled or not placeholder.is_in(folder):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        writer = self._torch_writer()
        if writer is None:
            raise CheckpointError(f"{folder} is of the direct writer, which cannot load it here")
        if writer.load(folder, strict=False, kept=self._from_files) is None:
            raise DamagedCheckpointError(f"{folder} has lost its .direct folder")
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    @_unless_stock
    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        with saved_model.record_loads(self.model) as from_files:
            super()._load_best_model()
            self._load_renamed_weights(folder)
        if writer := self._torch_writer() if placeholder.is_in(folder) else None:
            writer.load(folder, weights_only=True, strict=False, kept=from_files)

    def _load_renamed_weights(self, folder: Path) -> None:
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled or self._has_own_model_files()):
            saved_model.load_renamed_weights(self.model, folder)

    def _has_own_model_files(self) -> bool:
        """Whether a subclass writes or reads them, so that they need not hold the state dict."""
        for kind in type(self).__mro__:
            is_foreign = kind.__module__.partition(".")[0] not in ("shardbench", "transformers")
            if is_foreign and vars(kind).keys() & {"_save", "save_model", "_load_from_checkpoint"}:
                return True
        return False

    @_unless_stock
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = local_path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        self.wait_for_checkpoint()
        place = self._folders.begin(folder, self.args)
        earlier_save = self._writer.last if self._writer else None
        with ExitStack() as stack:
            stack.enter_context(replaced(self, "_is_in_checkpoint", True))
            # Both must wait until the folder is durable.
            stack.enter_context(replaced(transformers.trainer, "rotate_checkpoints", _do_nothing))
            stack.enter_context(replaced(self, "_push_from_checkpoint", _do_nothing))
            if place != folder:
                parent = str(place.parent)
                stack.enter_context(replaced(self, "_get_output_dir", lambda trial: parent))
            super()._save_checkpoint(model, trial)
        if place != folder and self.state.best_model_checkpoint == str(place):
            self.state.best_model_checkpoint = str(folder)
            if self.args.should_save:
                self.state.save_to_json(place / folders.STATE)
        save = self._writer.last if self._writer else None
        if save is earlier_save:
            save = None
        if save is None and self.args.should_save and not self.is_fsdp_enabled:
            saved_model.describe_the_base(self.model, place)
        self._folders.finish(folder, place, save, self.args, self.state.best_model_checkpoint)
        is_read = any(map(_may_read_the_folder, self.callback_handler.callbacks))
        if place != folder or is_read or self.args.push_to_hub:
            self.wait_for_checkpoint()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(folder))

    @cached_property
    def _recording(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def _folders(self) -> CheckpointFolders:
        return CheckpointFolders()

    @_unless_stock
    def _save(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        folder = output_dir or self.args.output_dir
        # Under transformers' own parallelism all ranks save together, and only the first writes.
        is_collective = getattr(self, "is_distributed_loading_by_transformers", False)
        writes = self.is_world_process_zero() if is_collective else self.args.should_save
        if self._is_in_checkpoint or not writes:
            super()._save(folder, *arguments, **keywords)
            return
        with model_folder.replacing(folder) as staged:
            super()._save(str(staged), *arguments, **keywords)

    @_unless_stock
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under ZeRO-3 Trainer saves the engine in place of the weights, unless the configuration
        lets it gather them. That would be a second save within a checkpoint, and no model after."""
        model_folder.check(output_dir or self.args.output_dir)
        engine = self.deepspeed if self.is_deepspeed_enabled else None
        if engine is None:
            change: Any = nullcontext()
        elif self._is_in_checkpoint and not self.args.save_only_model:
            change = replaced(engine, "save_checkpoint", _do_nothing)
        else:
            change = replaced(engine, "zero_gather_16bit_weights_on_model_save", lambda: True)
        with change:
            super().save_model(output_dir, _internal_call)


def _may_read_the_folder(callback: Any) -> bool:
    """One that copies or uploads it in `on_save` must find it whole."""
    on_save = getattr(callback.on_save, "__func__", None)
    if on_save is WandbCallback.on_save:
        return os.environ.get("WANDB_LOG_MODEL", "").lower() == "checkpoint"
    return on_save is not TrainerCallback.on_save


def _do_nothing(*_arguments: Any, exclude_frozen_parameters: bool = False, **_others: Any) -> None:
    """Trainer looks for that parameter in the signature of an engine's `save_checkpoint`."""
