"""What a decoder's modules mean for a flat row. A program may change them in mid-run."""

import re
from itertools import chain
from types import MethodType
from typing import Any

from torch import nn

from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning import dropout, patches

_NOISE = re.compile("^p$|drop|jitter")


class Survey:
    """Its checks run before every pass, so they go over tables, and do not walk the modules."""

    def __init__(self, decoder: nn.Module, model_patches: patches.Patches) -> None:
        # The embedding runs on the batch as it came, so hooks like NEFTune's may stay on it.
        embedding = private_transformers.input_embedding_modules(decoder)
        modules = [module for module in decoder.modules() if module not in embedding]
        self._hook_tables: list[Any] = []
        self._rates: list[tuple[dict[str, Any], str]] = []
        self.own_code: str | None = None
        """A module with the program's code, which may keep or put aside what it sees."""
        for module in modules:
            self._hook_tables += private_torch.hook_tables(module)
            for name, value in vars(module).items():
                if isinstance(value, int | float) and _NOISE.search(name):
                    self._rates.append((vars(module), name))
            if type(module) is nn.Dropout and "forward" not in vars(module):
                model_patches.set(module, "forward", MethodType(dropout.forward, module))
            is_replaced = "forward" in vars(module) and not patches.is_library_code(module.forward)
            if is_replaced or not patches.is_of_a_library(type(module).__module__):
                self.own_code = type(module).__name__
        kinds = " ".join(str(getattr(module, "rope_type", "")) for module in modules)
        self.rotates_by_length = "dynamic" in kinds or "longrope" in kinds

        self._attributes = [vars(module) for module in modules]
        self._children = [private_torch.children_table(module) for module in modules]
        self._surveyed = self._structure()

    def _structure(self) -> list[object]:
        forwards = [attributes.get("forward") for attributes in self._attributes]
        return [*forwards, *chain.from_iterable(map(dict.values, self._children))]

    def is_up_to_date(self) -> bool:
        return self._structure() == self._surveyed

    def has_foreign_hooks(self) -> bool:
        return patches.has_foreign_hooks(self._hook_tables)

    def noise(self) -> tuple[bool, ...]:
        """Which of the rates of dropout and their like are in force."""
        return tuple(bool(own["training"] and own[name]) for own, name in self._rates)
