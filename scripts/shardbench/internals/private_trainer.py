"""The private methods of transformers' Trainer that we override, under names of our own.

Its callbacks cannot change how a checkpoint is written or when an old one is deleted, and cannot
stop it before a step.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import transformers.trainer

Stock = Callable[[], None]
"""What Trainer itself would do in that place."""


class HookedTrainer(transformers.Trainer):  # type: ignore[misc]
    def around_checkpoint(self, stock: Stock, folder: Path) -> None:
        """`stock` writes the whole folder, but deletes no older one."""
        raise NotImplementedError

    def around_saving_the_optimizer(self, stock: Stock, folder: Path) -> None:
        raise NotImplementedError

    def around_loading_the_optimizer(self, stock: Stock, folder: Path) -> None:
        raise NotImplementedError

    def after_loading_the_best(self, folder: Path) -> None:
        raise NotImplementedError

    def wait_for_checkpoint(self) -> None:
        """Called before Trainer loads the best checkpoint and deletes the others."""
        raise NotImplementedError

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        """Trainer looks at `max_steps` only after a step, so a run that is resumed from its last
        checkpoint would take one too many."""
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(*arguments, **keywords)
        else:
            self.control.should_training_stop = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        with mock.patch.object(transformers.trainer, "rotate_checkpoints"):
            self.around_checkpoint(partial(super()._save_checkpoint, model, trial), folder)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        stock = partial(super()._save_optimizer_and_scheduler, output_dir)
        self.around_saving_the_optimizer(stock, Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            stock = partial(super()._load_optimizer_and_scheduler, checkpoint)
            self.around_loading_the_optimizer(stock, Path(checkpoint))

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self.after_loading_the_best(Path(self.state.best_model_checkpoint))

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self.wait_for_checkpoint()
        return super()._finalize_training(*arguments, **keywords)
