"""The Trainer that `shardbench.trainer` exports."""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from shardbench.checkpointing.direct import buffer_memory, placeholder, saver
from shardbench.checkpointing.direct.background_save import Save
from shardbench.checkpointing.direct.checkpointer import Checkpointer
from shardbench.checkpointing.peers import Peers
from shardbench.internals.private_trainer import HookedTrainer, Stock
from shardbench.system.errors import CheckpointError, DamagedCheckpointError, TuningError
from shardbench.trainers import output_dir as folders
from shardbench.tuning.notes import TuningWarning


class Trainer(HookedTrainer):
    """It has no `__init__`, so it can be a base class beside any other subclass of Trainer."""

    checkpoint_memory: int | str | None = None
    """Bounds each rank's host buffers, as `memory` does for `attach`."""

    _writer: Checkpointer | None = None
    _has_tried_saver = False
    _finishing: Future[None] | None = None
    _last_folder: Path | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        resume = None
        if resume_from_checkpoint:
            asked = None if resume_from_checkpoint is True else Path(resume_from_checkpoint)
            resume = folders.to_resume_from(asked, Path(self.args.output_dir))
        self._last_folder = resume.resolve() if resume else None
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
                self._wait_here()  # after an error the other ranks may not come
                self._leave_the_optimizer()

    def wait_for_checkpoint(self) -> None:
        """Returns once the last checkpoint is durable and the old ones are gone, or raises
        `CheckpointError`. Call it on every rank."""
        if self._finishing:
            self._peers.run_on_all(self._wait_here)

    def _wait_here(self) -> None:
        finishing, self._finishing = self._finishing, None
        if self._writer:
            self._writer.wait()
        if finishing:
            finishing.result()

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

        from shardbench.engines.deepspeed.attachment import for_a_careful_caller
        from shardbench.tuning.zero.initialize import initialize

        try:
            results = initialize(*arguments, **keywords)
        except TuningError as error:
            warnings.warn(f"training is not tuned: {error}", TuningWarning, stacklevel=1)
            results = deepspeed.initialize(*arguments, **keywords)
        self._close_writer()
        with self._or_the_stock_writer():
            self._writer = for_a_careful_caller(results[0], self._memory())
        return results

    def _memory(self) -> int | None:
        if self.args.save_on_each_node:
            raise CheckpointError("with save_on_each_node the nodes share no folder")
        return buffer_memory.in_bytes(self.checkpoint_memory)

    @contextmanager
    def _or_the_stock_writer(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            warnings.warn(f"checkpoints are written by Trainer itself: {error}", stacklevel=1)

    def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close()

    def _leave_the_optimizer(self) -> None:
        """Another `train` may have another optimizer. An engine keeps its writer."""
        if not self.is_deepspeed_enabled:
            self._has_tried_saver = False
            self._close_writer()

    def _torch_writer(self) -> Checkpointer | None:
        """For a plain or DDP model. It is made once the optimizer has state to look at."""
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            return None
        if not self._has_tried_saver:
            self._has_tried_saver = True
            with self._or_the_stock_writer():
                memory = self._memory()
                self._writer = saver.checkpointer_for(
                    self.model, self.optimizer, None, None, memory
                )
        return self._writer

    def around_saving_the_optimizer(self, stock: Stock, folder: Path) -> None:
        writer = self._torch_writer()
        if writer is None:
            stock()
        else:  # Trainer has saved the frozen weights, or under PEFT knows that they are not needed
            writer.save(folder, "optimizer", {}, with_frozen=False)
            if self.args.should_save:
                torch.save(self.lr_scheduler.state_dict(), folder / "scheduler.pt")
                placeholder.write(folder)
        if self.args.push_to_hub and self._writer:  # Trainer is about to upload the folder
            self._writer.wait()

    def around_loading_the_optimizer(self, stock: Stock, folder: Path) -> None:
        if self.is_deepspeed_enabled or not placeholder.is_in(folder):
            stock()
            return
        writer = self._torch_writer()
        if writer is None:
            raise CheckpointError(f"{folder} is of the direct writer, which cannot load it here")
        if writer.load(folder, strict=False) is None:
            raise DamagedCheckpointError(f"{folder} has lost its .direct folder")
        self.lr_scheduler.load_state_dict(torch.load(folder / "scheduler.pt", weights_only=True))

    def after_loading_the_best(self, folder: Path) -> None:
        """Trainer passes over the weights that transformers renames when saving, as of experts."""
        writer = self._torch_writer() if placeholder.is_in(folder) else None
        if writer:
            writer.load(folder, weights_only=True, strict=False)

    def around_checkpoint(self, stock: Stock, folder: Path) -> None:
        self.wait_for_checkpoint()

        def begin() -> None:
            # A second save of one step changes nothing, and the folder may be the only one.
            if self.args.should_save and folder.resolve() != self._last_folder:
                folders.begin(folder)

        self._peers.run_on_all(begin)
        self._last_folder = folder.resolve()
        stock()
        self._peers.gather(None)  # each rank has written its random state
        save = self._writer.last if self._writer else None
        self._finishing = Future()
        finish = partial(
            self._finish, self._finishing, save, folder, self.state.best_model_checkpoint
        )
        threading.Thread(target=finish, name="checkpoint-rotation", daemon=True).start()

    def _finish(
        self, done: Future[None], save: Save | None, folder: Path, best: str | None
    ) -> None:
        """Runs beside training."""
        if save:
            save.ended.wait()
        has_failed = save is not None and save.path is None  # the writer's `wait` raises why
        try:
            if self.args.should_save and not has_failed:
                folders.finish(folder, self.args.save_total_limit, best)
        except Exception as error:
            done.set_exception(CheckpointError(f"cannot finish {folder}: {error}"))
        else:
            done.set_result(None)

    @cached_property
    def _peers(self) -> Peers:
        return Peers()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Under ZeRO-3 Trainer saves the engine in place of the weights, unless the configuration
        lets it gather them. That would be a second save within a checkpoint, and no model after."""
        engine = self.deepspeed if self.is_deepspeed_enabled else None
        if engine is None:
            change: Any = nullcontext()
        elif _internal_call and not self.args.save_only_model:
            change = mock.patch.object(engine, "save_checkpoint", _save_nothing)
        else:
            change = mock.patch.object(
                engine, "zero_gather_16bit_weights_on_model_save", return_value=True
            )
        with change:
            super().save_model(output_dir, _internal_call)


def _name_the_one_before(error: Exception, resume: Path | None) -> None:
    if older := resume and folders.whole_before(resume):
        error.add_note(f"To go on from an earlier step, resume from {older}")


def _save_nothing(_folder: str, exclude_frozen_parameters: bool = False) -> None:
    """Trainer looks for that parameter in the signature."""
