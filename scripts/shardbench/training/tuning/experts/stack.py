"""The pass through a module of transformers' experts interface, and the trial that allows it.

A row's routing weight scales the input of the second matmul, and not its output. Then that output
is not needed for the weight's gradient, and the only activation that a compiled block saves for
each row is the first matmul's output.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.training.contract import chain, replay, structure
from shardbench.training.contract.stand_ins import StandIns, is_quantised
from shardbench.training.internals import private_deepspeed, private_torch, private_transformers
from shardbench.training.tuning.experts import grouped, routing
from shardbench.training.tuning.experts.grouped import Recipe

_INTERFACE = "transformers.integrations.moe"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_TRIAL_EXPERTS, _TRIAL_WIDTH, _TRIAL_TOKENS = 4, 8, 7
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 5e-2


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


def why_not(module: Any) -> str | None:
    """Whether `run` would give other values or gradients than the family's own loop over experts.

    It tries a few thin experts with random weights on the CPU, so the module's may be anywhere.
    """
    matrices = matrix_names(module)
    known = {*matrices, *(f"{name}_bias" for name in matrices if module.has_bias)}
    own = dict(module.named_parameters(recurse=False))
    if unknown := sorted(own.keys() ^ known):
        return f"their weights are not the interface's usual ones ({unknown[0]})"
    for parameter in own.values():
        if is_quantised(parameter) or type(parameter).__module__.startswith("torchao"):
            return "their weights are quantised"
        if parameter.dtype not in _DTYPES:
            return f"torch has no grouped matmul in {parameter.dtype}"
    if own[matrices[0]].is_cuda and torch.cuda.get_device_capability() < (8, 0):
        return "torch's grouped matmul needs a newer GPU"

    cpu = torch.device("cpu")
    with ExitStack() as stack:
        for context in (
            cpu,
            replay.drawing_from(replay.random_state(cpu)),
            private_torch.without_hooks(module.modules()),
            private_deepspeed.without_gathering(module.modules()),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            stack.enter_context(context)
        try:
            values, width = _thin_weights(module)
            stack.enter_context(private_torch.with_tensors(module, values))
            expected = _outcome(inspect.unwrap(type(module).forward), module, width)
            found = _outcome(lambda *args: run(*args, recorded=False), module, width)
        except Exception as error:  # the family's own code may raise anything
            first_line = str(error).strip().partition("\n")[0][:120]
            return f"their trial fails ({type(error).__name__}: {first_line})"
    tolerance = _ROUNDED_TOLERANCE if replay.rounds_matmuls(cpu) else _TOLERANCE
    for ours, theirs in zip(found, expected, strict=True):
        if not (ours - theirs).norm() <= tolerance * theirs.norm():
            return "their own code gives other values"
    return None


def _thin_weights(module: Any) -> tuple[dict[str, Tensor], int]:
    """With the width of the hidden states, which stays, since a norm may have it too."""
    up, down = matrix_names(module)
    width = structure.shape_in_passes(getattr(module, down))[2 if module.is_transposed else 1]
    sides = {up: (width, _TRIAL_WIDTH * (1 + module.has_gate)), down: (_TRIAL_WIDTH, width)}
    generator, values = torch.Generator().manual_seed(0), dict[str, Tensor]()
    for name, (inputs, outputs) in sides.items():
        shape = (inputs, outputs) if module.is_transposed else (outputs, inputs)
        matrices = torch.randn(_TRIAL_EXPERTS, *shape, generator=generator, dtype=torch.float32)
        values[name] = matrices * inputs**-0.5
        if module.has_bias:
            values[f"{name}_bias"] = matrices.new_empty(_TRIAL_EXPERTS, outputs)
            values[f"{name}_bias"].normal_(generator=generator)
    stand_ins = StandIns(torch.float32, torch.device("cpu"), keeps_scale=True)
    for path, child in module.named_children():
        values |= {f"{path}.{name}": own for name, own in stand_ins.of(child).items()}
    values |= {name: own.cpu() for name, own in chain.owned_buffers(module).items()}
    return values, width


def _outcome(forward: Any, module: nn.Module, width: int) -> list[Tensor]:
    """The output, and the gradients of the hidden states and of the routing weights."""
    generator = torch.Generator().manual_seed(1)
    noise = torch.randn(3, _TRIAL_TOKENS, width, generator=generator, dtype=torch.float32)
    hidden = (5 * noise[0]).requires_grad_()  # large enough to reach a gate's limits
    scores, chosen = noise[1, :, : _TRIAL_EXPERTS - 1].sigmoid().topk(2)
    weights = scores.requires_grad_()
    output = forward(module, hidden, chosen, weights)
    return [output, *torch.autograd.grad(output, [hidden, weights], noise[2])]
