"""Starting weights. Each depends on its name alone, so an engine can fill one at a time, in any
order, on any number of ranks."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.models import from_file, lora
from shardbench.models.factory import DTYPES
from shardbench.models.network import PREFIX
from shardbench.settings.common import Settings
from shardbench.system.files import digest_value
from shardbench.training.parallel import placement


class Weights:
    def __init__(self, settings: Settings, model: nn.Module, device: torch.device) -> None:
        self._settings = settings
        self._model = model
        self._device = device
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        # ZeRO-3 empties a parameter, and keeps its full shape in `ds_shape`.
        self._sizes = {p: getattr(p, "ds_shape", p.shape) for p in self._names}
        self._hf: Any = None
        if settings.model.hf and settings.model.hf.function:
            self._hf = from_file.FileStartingValues(settings.model.hf, settings.seed, device)
        elif settings.model.hf:
            from shardbench.models.hf import HfStartingValues

            self._hf = HfStartingValues(settings.model.hf, settings.seed, device)

    def starting_value(self, parameter: nn.Parameter) -> Tensor:
        """The starting value, rounded to the run's precision.

        DeepSpeed makes its fp32 masters from the rounded values, so all engines do. The rounding
        is as large as an update, and would show in the losses.
        """
        name, size = lora.name_without_adapters(self._names[parameter]), self._sizes[parameter]
        seed = int(digest_value([self._settings.seed, name]), 16)
        generator = torch.Generator(self._device).manual_seed(seed)
        value: Tensor
        if lora.is_adapter(name):
            value = lora.starting_value(name, size, generator)
        elif name.startswith(PREFIX):
            value = self._hf.get(name.removeprefix(PREFIX))
        elif len(size) == 1:  # a bias, or a norm's weight
            value = torch.full(size, 0.0 if name.endswith("bias") else 1.0, device=self._device)
        else:  # GPT-2's initialisation
            deviation = 0.02
            if name.endswith("_out.weight"):  # these feed the residual stream
                deviation /= math.sqrt(2 * self._settings.model.layers)
            value = torch.randn(size, generator=generator, device=self._device).mul_(deviation)
        return value.to(DTYPES[self._settings.precision])

    def forget(self, parameter: nn.Parameter) -> None:
        """Frees what is held of a starting value that will not be asked for again."""
        name = lora.name_without_adapters(self._names[parameter])
        if name.startswith(PREFIX) and not lora.is_adapter(name):
            self._hf.forget(name.removeprefix(PREFIX))

    def fill(self, part: nn.Module, dtype: torch.dtype) -> None:
        """Gives storage and values to those of the part's parameters that have none."""
        for parameter in part.parameters():
            if parameter.is_meta:
                value = self.starting_value(parameter)
                if own := placement.of(parameter):
                    value = own.own_part(value)
                if parameter.requires_grad:  # a frozen weight needs no master
                    value = value.to(dtype)
                filled = nn.Parameter(value, parameter.requires_grad)
                if own:
                    vars(filled)[placement.ATTRIBUTE] = own
                torch.utils.swap_tensors(parameter, filled)

    def fill_buffers(self) -> None:
        """Buffers keep their precision: rotary frequencies must not be rounded to 16 bits."""
        for name, _ in list(self._model.named_buffers(remove_duplicate=False)):
            path, _, leaf = name.rpartition(".")
            assert self._hf is not None  # `factory.build` refuses buffers in our own models
            setattr(self._model.get_submodule(path), leaf, self._hf.get(name.removeprefix(PREFIX)))
