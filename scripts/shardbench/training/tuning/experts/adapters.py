"""PEFT's LoRA on stacked experts, as two thin matmuls of the rows.

PEFT itself adds the adapter to all experts' weights in every pass. That takes a second copy of
them, and in the backward pass their whole gradient.
"""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from shardbench.training.tuning.experts import stack


def is_wrapper(module: nn.Module) -> bool:
    """What `target_parameters` puts around a module, once for each of its adapted weights."""
    kind = type(module)
    return kind.__name__ == "ParamWrapper" and kind.__module__.startswith("peft.tuners.lora")


def why_not(wrapper: Any) -> str | None:
    if not hasattr(wrapper, "get_delta_factors"):
        return "this version of PEFT does not give out an adapter's factors"
    if wrapper.parameter_name not in stack.matrix_names(wrapper.get_base_layer()):
        return f"{wrapper.parameter_name} has an adapter, and is none of their matrices"
    return None


def forward(
    wrapper: Any, *args: Any, adapters: Sequence[stack.Adapter] = (), **kwargs: Any
) -> Tensor:
    """In place of the wrapper's own. Under this name, a pickled model gets its class's back."""
    if adapters:  # of the wrappers around this one
        kwargs["adapters"] = adapters
    is_special = wrapper.disable_adapters or wrapper.merged or "adapter_names" in kwargs
    if is_special or stack.is_transformed():
        return cast(Tensor, type(wrapper).forward(wrapper, *args, **kwargs))
    own = [
        stack.Adapter(wrapper.parameter_name, *wrapper.get_delta_factors(name))
        for name in wrapper.active_adapters
        if name in wrapper.lora_A
    ]
    return cast(Tensor, wrapper.base_layer(*args, **kwargs | {"adapters": [*adapters, *own]}))
