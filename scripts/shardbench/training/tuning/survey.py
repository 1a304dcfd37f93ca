"""What a decoder's modules mean for a flat row. A program may change them in mid-run."""

import re
from collections.abc import Sequence
from itertools import chain
from types import MethodType
from typing import Any

from torch import nn

from shardbench.training.internals import private_fsdp, private_torch, private_transformers
from shardbench.training.tuning import dropout, patches

_NOISE = re.compile("^p$|drop|jitter")


def noise_rates(modules: Sequence[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """Of dropout and its like: each as a module's attributes, and its name among them."""
    rates = []
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, int | float) and _NOISE.search(name):
                rates.append((vars(module), name))
    return rates


class Outline:
    """Notices a module or a weight that is added, removed or replaced, and another `forward`."""

    def __init__(self, modules: Sequence[nn.Module], with_weights: bool = False) -> None:
        self._attributes = [vars(module) for module in modules]
        self._tables = [private_torch.children_table(module) for module in modules]
        if with_weights:
            self._tables += map(private_fsdp.parameter_table, modules)
        self._classes = list({type(module) for module in modules})
        self._first = self._members()
        self._held = modules, self._forwards()  # so that no later one gets the same id

    def _forwards(self) -> list[Any]:
        own = [attributes.get("forward") for attributes in self._attributes]
        return own + [vars(kind).get("forward") for kind in self._classes]

    def _members(self) -> list[int]:
        return [*map(id, chain(self._forwards(), *map(dict.values, self._tables)))]

    def has_changed(self) -> bool:
        return self._members() != self._first


class Survey:
    """Its checks run before every pass, so they go over tables, and do not walk the modules."""

    def __init__(self, decoder: nn.Module, model_patches: patches.Patches) -> None:
        # The embedding runs on the batch as it came, so hooks like NEFTune's may stay on it.
        embedding = private_transformers.input_embedding_modules(decoder)
        modules = [module for module in decoder.modules() if module not in embedding]
        self._hook_tables: list[Any] = []
        self._rates = noise_rates(modules)
        self.own_code: str | None = None
        """A module with the program's code, which may keep or put aside what it sees."""
        for module in modules:
            self._hook_tables += private_torch.hook_tables(module)
            if type(module) is nn.Dropout and "forward" not in vars(module):
                model_patches.set(module, "forward", MethodType(dropout.forward, module))
            if patches.is_own_code(module):
                self.own_code = type(module).__name__
        kinds = " ".join(str(getattr(module, "rope_type", "")) for module in modules)
        self.rotates_by_length = "dynamic" in kinds or "longrope" in kinds

        self.outline = Outline(modules)

    def has_foreign_hooks(self) -> bool:
        return patches.has_foreign_hooks(self._hook_tables)

    def noise(self) -> tuple[bool, ...]:
        """Which of the rates of dropout and their like are in force."""
        return tuple(bool(own["training"] and own[name]) for own, name in self._rates)
