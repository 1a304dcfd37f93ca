"""For each micro-batch, Trainer calls the model's `train` and counts its parameters.

Each walks all the modules, which takes 8 ms with adapters. Here they run only after a change.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache

from torch import nn

from shardbench.system.patching import replaced
from shardbench.training.tuning import patches
from shardbench.training.tuning.survey import Outline


class CachedWalks:
    def __init__(self, wrapped: nn.Module, model: nn.Module) -> None:
        self._wrapped, self._model = wrapped, model
        self._start()

    def _start(self) -> None:
        modules = list(self._wrapped.modules())
        self._outline = Outline(modules, with_weights=True)
        self._attributes = [vars(module) for module in modules]
        self._has_own_train = not all(patches.is_library_code(module.train) for module in modules)
        self._modes: list[bool] | None = None
        """As the last call of `train` left them."""
        count = getattr(self._model, "num_parameters", None)
        self._count = count and cache(count)

    @contextmanager
    def setting_the_mode(self) -> Iterator[None]:
        """Around a micro-batch's step."""
        if self._outline.has_changed():
            self._start()

        def train(mode: bool = True) -> nn.Module:
            until_called.close()  # the step's own code finds the model as it was
            if not mode or self._has_own_train or self._read_modes() != self._modes:
                self._wrapped.train(mode)
                self._modes = self._read_modes() if mode else None
            return self._wrapped

        with ExitStack() as until_called:
            until_called.enter_context(replaced(self._wrapped, "train", train))
            yield

    def _read_modes(self) -> list[bool]:
        return [attributes["training"] for attributes in self._attributes]

    def counting(self) -> AbstractContextManager[None]:
        return (
            replaced(self._model, "num_parameters", self._count) if self._count else nullcontext()
        )
