"""The pass through a module of transformers' experts interface.

A row's routing weight scales the input of the second matmul, and not its output. Then that output
is not needed for the weight's gradient, and the only activation that a compiled block saves for
each row is the first matmul's output.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning.experts import grouped, routing
from shardbench.training.tuning.experts.grouped import Recipe

_INTERFACE = "transformers.integrations.moe"


class Adapter(NamedTuple):
    """Adds `scale * left @ right` to the stacked matrices of this name."""

    name: str
    left: Tensor
    right: Tensor
    scale: float


def is_experts(module: nn.Module) -> bool:
    """Whether its class leaves the whole of its `forward` to the interface."""
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _INTERFACE


def is_transformed() -> bool:
    """By `torch.func`, for which our operators have no rules."""
    return not torch.compiler.is_compiling() and private_torch.in_function_transform()


def experts_in(model: nn.Module) -> dict[str, Any]:
    """By their paths."""
    return {path: module for path, module in model.named_modules() if is_experts(module)}


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def run(
    module: Any,
    hidden: Tensor,
    chosen: Tensor,
    weights: Tensor,
    recorded: bool = True,
    adapters: Sequence[Adapter] = (),
) -> Tensor:
    """(token, width): the weighted sum of each token's experts. The others are (token, k).

    The experts are those that the module's weights hold now, which may be one rank's share.
    """
    up, down = matrix_names(module)
    count, dtype = getattr(module, up).shape[0], getattr(module, up).dtype
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    # In the interface, a number beyond the last expert stands for none.
    weights, chosen = weights * (chosen < count), chosen.clamp(max=count - 1)
    route = routing.sort(chosen, count, recorded)
    scales = route.of_rows(weights)
    ones = torch.ones_like(scales)

    def project(name: str, rows: Tensor, recipe: Recipe, bias_scales: Tensor) -> Tensor:
        ends, inputs_first = route.ends, module.is_transposed
        output = grouped.linear(rows, getattr(module, name), ends, inputs_first, recipe)
        for adapted, left, right, scale in adapters:
            if adapted == name:
                first, second = (left, right) if inputs_first else (right, left)
                narrow = grouped.linear(rows, first, ends, inputs_first, recipe) * scale
                output = output + grouped.linear(narrow, second, ends, inputs_first)
        if module.has_bias:
            bias = getattr(module, f"{name}_bias").to(dtype)
            output = output + grouped.biases(bias, route.experts, ends, bias_scales)
        return output

    tokens = hidden.to(dtype)
    inner = project(up, route.dispatch(tokens), Recipe(routing.gather, tokens, route.tokens), ones)
    inner = private_transformers.activate_experts(module, inner).to(dtype)
    # A norm behind the experts is not linear, so there the weights must come last.
    has_norm = getattr(module, "has_post_expert_norm", False)
    early = ones if has_norm else scales
    output = project(down, _scaled(inner, early), Recipe(_scaled, inner, early), early)
    if has_norm:
        output = _scaled(private_transformers.norm_experts(module, output, route.experts), scales)
    return route.combine(output).to(hidden.dtype)


def _scaled(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows * scales[:, None]).to(rows.dtype)
