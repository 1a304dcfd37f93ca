"""Finds out whether the fused pass gives the values and gradients of a family's own experts.

It tries a few thin experts with random weights, so the module's own may be anywhere. The family's
loop runs on the CPU in fp32. The fused pass runs there too, and then with the device's kernels.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardbench.training.contract import chain, replay, structure
from shardbench.training.contract.stand_ins import StandIns, is_quantised
from shardbench.training.internals import private_deepspeed, private_torch
from shardbench.training.tuning.experts import stack

_CPU = torch.device("cpu")
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_EXPERTS, _INNER_WIDTH, _TOKENS = 4, 8, 21
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 5e-2


def why_not(module: Any) -> str | None:
    matrices = stack.matrix_names(module)
    known = {*matrices, *(f"{name}_bias" for name in matrices if module.has_bias)}
    own = dict(module.named_parameters(recurse=False))
    if unknown := sorted(own.keys() ^ known):
        return f"their weights are not the interface's usual ones ({unknown[0]})"
    for parameter in own.values():
        if is_quantised(parameter) or type(parameter).__module__.startswith("torchao"):
            return "their weights are quantised"
        if parameter.dtype not in _DTYPES:
            return f"torch has no grouped matmul in {parameter.dtype}"

    weight = own[matrices[1]]
    device = weight.device if weight.is_cuda else _CPU
    if not weight.is_cuda and torch.cuda.is_initialized():  # an engine will bring them there
        device = torch.device("cuda", torch.cuda.current_device())
    with ExitStack() as contexts:
        for context in (
            _CPU,
            replay.drawing_from(replay.random_state(_CPU)),
            private_torch.without_hooks(module.modules()),
            private_deepspeed.without_gathering(module.modules()),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            contexts.enter_context(context)
        try:
            trial = _Trial(module, structure.shape_in_passes(weight))
            # Large values reach a gate's limits, where rounding would decide on a gradient.
            if not trial.agrees(5.0, _CPU, torch.float32):
                return "their own code gives other values"
            for dtype in dict.fromkeys([torch.bfloat16, weight.dtype]):
                if not trial.agrees(1.0, device, dtype):
                    return f"the grouped matmul gives other values in {dtype} on {device.type}"
        except Exception as error:  # the family's own code may raise anything
            first_line = str(error).strip().partition("\n")[0][:120]
            return f"their trial fails ({type(error).__name__}: {first_line})"
    return None


class _Trial:
    def __init__(self, module: Any, down_shape: torch.Size) -> None:
        """The hidden states' width stays the module's, since a norm may have it too."""
        self._module = module
        count, width = min(down_shape[0], _EXPERTS), down_shape[2 if module.is_transposed else 1]
        generator = torch.Generator().manual_seed(0)
        draw = partial(torch.randn, generator=generator, dtype=torch.float32)

        up, down = stack.matrix_names(module)
        sides = {up: (width, _INNER_WIDTH * (1 + module.has_gate)), down: (_INNER_WIDTH, width)}
        self._stacks: dict[str, Tensor] = {}
        for name, (inputs, outputs) in sides.items():
            shape = (inputs, outputs) if module.is_transposed else (outputs, inputs)
            self._stacks[name] = draw(count, *shape) * inputs**-0.5
            if module.has_bias:
                self._stacks[f"{name}_bias"] = draw(count, outputs)
        self._others = dict(chain.owned_buffers(module))
        stand_ins = StandIns(torch.float32, _CPU, keeps_scale=True)
        for path, child in module.named_children():
            self._others |= {f"{path}.{name}": own for name, own in stand_ins.of(child).items()}

        self._hidden, self._gradient = draw(2, _TOKENS, width)
        scores = draw(_TOKENS, count).sigmoid()
        if count > 2:  # a kernel must write the zero gradient of an expert without rows
            scores[:, 1] = 0
        self._weights, self._chosen = scores.topk(min(2, count))

    def agrees(self, size: float, device: torch.device, dtype: torch.dtype) -> bool:
        """For hidden states of about this size. Both passes get the same, rounded values."""
        inputs = [size * self._hidden, self._weights, *self._stacks.values()]
        inputs = [own.to(dtype) for own in inputs]
        theirs = inspect.unwrap(type(self._module).forward)
        expected = self._outcome(theirs, [own.float() for own in inputs])
        found = self._outcome(partial(stack.run, recorded=False), [x.to(device) for x in inputs])
        is_rounded = dtype.itemsize < 4 or any(map(replay.rounds_matmuls, {_CPU, device}))
        tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
        pairs = zip(found, expected, strict=True)
        return all((ours - own).norm() <= tolerance * own.norm() for ours, own in pairs)

    def _outcome(self, forward: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """The output, and the gradient of each input."""
        hidden, weights, *stacks = leaves = [own.detach().requires_grad_() for own in inputs]
        tensors = {name: own.to(hidden.device) for name, own in self._others.items()}
        tensors |= dict(zip(self._stacks, stacks, strict=True))
        with private_torch.with_tensors(self._module, tensors):
            output = forward(self._module, hidden, self._chosen.to(hidden.device), weights)
        gradients = torch.autograd.grad(output, leaves, self._gradient.to(output))
        return [own.detach().to(_CPU, torch.float32) for own in (output, *gradients)]
