"""The private methods of transformers' Trainer that we override, under names of our own.

Its callbacks cannot change how a checkpoint is written or when an old one is deleted, and cannot
stop it before a step.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import transformers.trainer

from shardbench.system.files import local_path

Stock = Callable[[], None]
"""What Trainer itself would do in that place."""


class HookedTrainer(transformers.Trainer):  # type: ignore[misc]
    def before_loading(self) -> None:
        """Called in `train`, once `model_init` has made the model."""
        raise NotImplementedError

    def before_epoch(self) -> None:
        raise NotImplementedError

    def after_attempt(self) -> None:
        """Called when the loop ends or fails. `auto_find_batch_size` then destroys the engine."""
        raise NotImplementedError

    def around_checkpoint(self, stock: Callable[[Path], None], folder: Path) -> None:
        """`stock` writes a whole folder of that name, anywhere, but deletes no older one."""
        raise NotImplementedError

    def around_saving_the_model(self, stock: Callable[[str], None], folder: str) -> None:
        raise NotImplementedError

    def around_saving_the_optimizer(self, stock: Stock, folder: Path) -> None:
        raise NotImplementedError

    def around_loading_the_optimizer(self, stock: Stock, folder: Path) -> None:
        raise NotImplementedError

    def around_loading_the_best(self, stock: Stock, folder: Path) -> None:
        raise NotImplementedError

    def wait_for_checkpoint(self) -> None:
        """Called before Trainer uploads a checkpoint, or loads the best and deletes the others."""
        raise NotImplementedError

    def has_own_model_files(self) -> bool:
        """Whether a subclass writes or reads them, so that they need not hold the state dict."""
        for kind in type(self).__mro__:
            is_foreign = kind.__module__.partition(".")[0] not in ("shardbench", "transformers")
            if is_foreign and vars(kind).keys() & {"_save", "save_model", "_load_from_checkpoint"}:
                return True
        return False

    def _hp_search_setup(self, trial: Any) -> None:
        super()._hp_search_setup(trial)
        self.before_loading()

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            self.after_attempt()

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> None:
        """Trainer looks at `max_steps` only after a step, so a run that is resumed from its last
        checkpoint would take one too many."""
        if self.state.global_step < self.state.max_steps:
            self.before_epoch()
            super()._run_epoch(*arguments, **keywords)
        else:
            self.control.should_training_stop = True

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = local_path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
        save = super()._save_checkpoint

        def stock(place: Path) -> None:
            with ExitStack() as stack:
                stack.enter_context(mock.patch.object(transformers.trainer, "rotate_checkpoints"))
                stack.enter_context(mock.patch.object(self, "_push_from_checkpoint"))
                if place != folder:
                    elsewhere = mock.Mock(return_value=str(place.parent))
                    stack.enter_context(mock.patch.object(self, "_get_output_dir", elsewhere))
                save(model, trial)

        self.around_checkpoint(stock, folder)
        if self.args.push_to_hub:
            self.wait_for_checkpoint()
            self._push_from_checkpoint(str(folder))

    def _save(self, output_dir: str | None = None, *arguments: Any, **keywords: Any) -> None:
        save = super()._save
        self.around_saving_the_model(
            lambda folder: save(folder, *arguments, **keywords), output_dir or self.args.output_dir
        )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        stock = partial(super()._save_optimizer_and_scheduler, output_dir)
        self.around_saving_the_optimizer(stock, Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            stock = partial(super()._load_optimizer_and_scheduler, checkpoint)
            self.around_loading_the_optimizer(stock, Path(checkpoint))

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        self.around_loading_the_best(super()._load_best_model, folder)

    def _finalize_training(self, *arguments: Any, **keywords: Any) -> Any:
        self.wait_for_checkpoint()
        return super()._finalize_training(*arguments, **keywords)
