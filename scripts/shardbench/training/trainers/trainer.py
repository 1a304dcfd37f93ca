"""The Trainer that `shardbench.trainer` exports."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import TrainerCallback
from transformers.integrations import WandbCallback

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError, DamagedCheckpointError, TuningError
from shardbench.training.checkpointing.direct import placeholder, saver
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer, memory_in_bytes
from shardbench.training.checkpointing.direct.saver import TorchCheckpointer
from shardbench.training.internals.private_trainer import HookedTrainer, Stock
from shardbench.training.trainers import output_dir as folders
from shardbench.training.trainers import saved_model
from shardbench.training.trainers.checkpoint_folders import CheckpointFolders
from shardbench.training.tuning.fallbacks import TuningWarning


class Trainer(HookedTrainer):
    """It has no `__init__`, so it can be a base class beside any other subclass of Trainer."""

    checkpoint_memory: int | str | None = None
    """Bounds each rank's host buffers, as `memory` does for `attach`."""

    _writer: Checkpointer | None = None
    _has_tried_saver = False
    _said_why_stock: str | None = None
    _resumed_from: Path | None = None
    _is_in_checkpoint = False

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if self.args.save_strategy != "no":
            model_folder.check(self.args.output_dir)
        resume = self._folders.to_resume_from(resume_from_checkpoint, self.args)
        self._resumed_from = resume
        self._from_files.clear()
        with self._our_engine() if self.is_deepspeed_enabled else nullcontext():
            try:
                return super().train(resume and str(resume), *arguments, **keywords)
            except DamagedCheckpointError as error:
                _name_the_one_before(error, resume)
                raise
            except Exception as error:
                if file := resume and folders.unreadable_file(resume):
                    damage = DamagedCheckpointError(f"{file} is damaged")
                    _name_the_one_before(damage, resume)
                    raise damage from error
                raise
            finally:
                self._noting.close()
                self._leave_the_optimizer()

    def before_loading(self) -> None:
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
            if not self.has_own_model_files():
                saved_model.require_the_same(self.model, folder)

        self._folders.peers.run_on_all(check)
        if not self.is_deepspeed_enabled and placeholder.is_in(folder):  # an engine checks itself
            if not folders.has_optimizer_state(folder):
                raise DamagedCheckpointError(f"{folder} has lost its .direct folder")
            saver.check_model(self.model, folder)
            self._noting.enter_context(saved_model.noting_loads(self.model, self._from_files))
        if self.args.should_save and (
            lacking := folders.lacking(folder, self.is_deepspeed_enabled)
        ):
            folders.say(f"{folder} has no {' and no '.join(lacking)}, so that starts afresh")

    def before_epoch(self) -> None:
        """So that what keeps the direct writer from saving is said before training."""
        saves = self.args.save_strategy != "no" and not self.args.save_only_model
        if saves and not self._has_tried_saver:
            self._writer_for_this_save()

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable and the old ones are gone, or raises
        `CheckpointError`. Call it on every rank."""
        self.after_attempt()

    def after_attempt(self) -> None:
        save = self._writer.last if self._writer else None
        try:
            if self._writer:
                self._writer.wait()
        finally:
            if save is None or save.ended.is_set():  # or else it hangs, which was just raised
                self._folders.wait()

    @contextmanager
    def _our_engine(self) -> Iterator[None]:
        """Accelerate calls `deepspeed.initialize` by that name, and Trainer loads right after."""
        import deepspeed

        stock_initialize = deepspeed.initialize

        def initialize(*arguments: Any, **keywords: Any) -> Any:
            with mock.patch.object(deepspeed, "initialize", stock_initialize):
                if keywords.get("model") is not self.model:  # such as a reference model
                    return stock_initialize(*arguments, **keywords)
                return self._initialize(*arguments, **keywords)

        with mock.patch.object(deepspeed, "initialize", initialize):
            yield

    def _initialize(self, *arguments: Any, **keywords: Any) -> Any:
        import deepspeed

        from shardbench.training.checkpointing.deepspeed.attachment import for_a_careful_caller
        from shardbench.training.tuning.zero.initialize import initialize

        try:
            results = initialize(*arguments, **keywords)
        except TuningError as error:
            warnings.warn(f"training is not tuned: {error}", TuningWarning, stacklevel=1)
            results = deepspeed.initialize(*arguments, **keywords)
        self._close_writer()
        with self._fall_back_to_stock_writer():
            self._writer = for_a_careful_caller(results[0], self._memory())
        return results

    def _memory(self) -> int | None:
        if self.args.save_on_each_node:
            raise CheckpointError("with save_on_each_node the nodes share no folder")
        return memory_in_bytes(self.checkpoint_memory)

    @contextmanager
    def _fall_back_to_stock_writer(self) -> Iterator[None]:
        try:
            yield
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

    def _leave_the_optimizer(self) -> None:
        """Another `train` may have another optimizer. An engine keeps its writer."""
        if not self.is_deepspeed_enabled:
            self._has_tried_saver = False
            self._close_writer()

    def _torch_writer(self) -> TorchCheckpointer | None:
        """For a plain or DDP model."""
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return None
        if not self._has_tried_saver:
            self._has_tried_saver = True
            with self._fall_back_to_stock_writer():
                memory = self._memory()
                self._writer = TorchCheckpointer(self.model, self.optimizer, None, None, memory)
        return self._writer if isinstance(self._writer, TorchCheckpointer) else None

    def _writer_for_this_save(self) -> Checkpointer | None:
        """An optimizer may show only after a step what it keeps."""
        writer = self._torch_writer()
        if writer and (reason := writer.why_stock()):
            self._say_why_stock(reason)
            return None
        return writer

    def around_saving_the_optimizer(self, stock: Stock, folder: Path) -> None:
        writer = self._writer_for_this_save()
        if writer is None:
            stock()
        else:  # Trainer has saved the frozen weights, or under PEFT knows that they are not needed
            writer.save(folder, "optimizer", {}, with_frozen=False)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")
                placeholder.write(folder)

    def around_loading_the_optimizer(self, stock: Stock, folder: Path) -> None:
        self._load_renamed_weights(folder)
        self._noting.close()
        if self.is_deepspeed_enabled or not placeholder.is_in(folder):
            stock()
            return
        writer = self._torch_writer()
        if writer is None:
            raise CheckpointError(f"{folder} is of the direct writer, which cannot load it here")
        if writer.load(folder, strict=False, kept=self._from_files) is None:
            raise DamagedCheckpointError(f"{folder} has lost its .direct folder")
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def around_loading_the_best(self, stock: Stock, folder: Path) -> None:
        from_files: set[str] = set()
        with saved_model.noting_loads(self.model, from_files):
            stock()
            self._load_renamed_weights(folder)
        if writer := self._torch_writer() if placeholder.is_in(folder) else None:
            writer.load(folder, weights_only=True, strict=False, kept=from_files)

    def _load_renamed_weights(self, folder: Path) -> None:
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled or self.has_own_model_files()):
            saved_model.load_renamed_weights(self.model, folder)

    def around_checkpoint(self, stock: Callable[[Path], None], folder: Path) -> None:
        self.wait_for_checkpoint()
        place = self._folders.begin(folder, self.args)
        earlier_save = self._writer.last if self._writer else None
        with mock.patch.object(self, "_is_in_checkpoint", True):
            stock(place)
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
        if place != folder or any(map(_may_read_the_folder, self.callback_handler.callbacks)):
            self.wait_for_checkpoint()

    @cached_property
    def _from_files(self) -> set[str]:
        """The weights that a resume took from Trainer's own files, which a user may have edited."""
        return set()

    @cached_property
    def _noting(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def _folders(self) -> CheckpointFolders:
        return CheckpointFolders()

    def around_saving_the_model(self, stock: Callable[[str], None], folder: str) -> None:
        # Under transformers' own parallelism all ranks save together, and only the first writes.
        is_collective = getattr(self, "is_distributed_loading_by_transformers", False)
        writes = self.is_world_process_zero() if is_collective else self.args.should_save
        if self._is_in_checkpoint or not writes:
            stock(folder)
            return
        with model_folder.replacing(folder) as staged:
            stock(str(staged))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under ZeRO-3 Trainer saves the engine in place of the weights, unless the configuration
        lets it gather them. That would be a second save within a checkpoint, and no model after."""
        model_folder.check(output_dir or self.args.output_dir)
        engine = self.deepspeed if self.is_deepspeed_enabled else None
        if engine is None:
            change: Any = nullcontext()
        elif self._is_in_checkpoint and not self.args.save_only_model:
            change = mock.patch.object(engine, "save_checkpoint", _save_nothing)
        else:
            change = mock.patch.object(
                engine, "zero_gather_16bit_weights_on_model_save", return_value=True
            )
        with change:
            super().save_model(output_dir, _internal_call)


def _may_read_the_folder(callback: Any) -> bool:
    """One that copies or uploads it in `on_save` must find it whole."""
    on_save = getattr(callback.on_save, "__func__", None)
    if on_save is WandbCallback.on_save:
        return os.environ.get("WANDB_LOG_MODEL", "").lower() == "checkpoint"
    return on_save is not TrainerCallback.on_save


def _name_the_one_before(error: Exception, resume: Path | None) -> None:
    if older := resume and folders.whole_before(resume):
        error.add_note(f"To go on from an earlier step, resume from {older}")


def _save_nothing(_folder: str, exclude_frozen_parameters: bool = False) -> None:
    """Trainer looks for that parameter in the signature."""
