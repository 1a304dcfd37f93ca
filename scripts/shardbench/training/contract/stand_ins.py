"""Random weights, on which a trial runs a model without reading its own."""

import torch
from torch import Tensor, nn

from shardbench.training.contract import chain, structure
from shardbench.training.contract.layers import SplitError


def is_quantised(parameter: Tensor) -> bool:
    """bitsandbytes may store its codes in a floating type."""
    return not parameter.is_floating_point() or hasattr(parameter, "quant_state")


class StandIns:
    """Those of one shape share their values."""

    def __init__(self, dtype: torch.dtype, device: torch.device, keeps_scale: bool = False) -> None:
        """With `keeps_scale` a matmul's outputs are as large as its inputs, so every path shows."""
        self._dtype, self._device, self._keeps_scale = dtype, device, keeps_scale
        self._by_shape: dict[torch.Size, Tensor] = {}

    def of(self, module: nn.Module, keeps_quantised: bool = False) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, parameter in chain.owned_parameters(module).items():
            shape = structure.shape_in_passes(parameter)
            if is_quantised(parameter):
                if keeps_quantised:
                    continue
                raise SplitError(name, "it is quantised")
            if shape not in self._by_shape:
                generator = torch.Generator(self._device).manual_seed(len(self._by_shape))
                values = torch.empty(shape, dtype=self._dtype, device=self._device)
                mean = 1.0 if len(shape) == 1 else 0.0  # as for a norm's weight
                deviation = shape[-1] ** -0.5 if self._keeps_scale and len(shape) > 1 else 0.02
                self._by_shape[shape] = values.normal_(mean, deviation, generator=generator)
            # A parameter, or PEFT's LoRA of experts would turn it into a buffer of the model.
            found[name] = nn.Parameter(self._by_shape[shape], requires_grad=False)
        return found
