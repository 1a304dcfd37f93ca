"""Values for the buffers of a model on the meta device."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning import causal_lm


def starting_values(
    model: nn.Module, values: Callable[[Any], Tensor] | None
) -> dict[tuple[nn.Module, str], Tensor]:
    """By module and name. It changes nothing.

    No checkpoint has a buffer that is not persistent, such as rotary frequencies, so the model's
    own code computes those where it can. The others come from `values`, as the parameters do.
    """
    family_of: dict[nn.Module, nn.Module] = {}
    for pretrained in causal_lm.pretrained_models(model):  # the innermost comes last
        family_of |= dict.fromkeys(pretrained.modules(), pretrained)
    found = {}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if not buffer.is_meta:
                continue
            value = None
            if module in family_of and not private_torch.is_persistent(module, name):
                value = _computed(family_of[module], module, name)
            if value is None:
                value = _given(values, buffer, f"{path}.{name}".lstrip("."))
            found[module, name] = value
    return found


@torch.no_grad()
def _computed(family: nn.Module, module: nn.Module, name: str) -> Tensor | None:
    """None if the family's initialisation does not write all of the buffer."""
    results = []
    for filler in (0, 1):
        trial = copy.deepcopy(module)  # of tensors without storage
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                setattr(trial, key, torch.full_like(buffer, filler, device="cpu"))
        with torch.random.fork_rng([]):
            private_transformers.initialise_weights(family, trial)
        results.append(trial.get_buffer(name))
    return results[0] if results[0].equal(results[1]) else None


def _given(values: Callable[[Any], Tensor] | None, buffer: Tensor, name: str) -> Tensor:
    try:
        value = values(buffer) if values else None
    except LookupError:
        value = None
    if value is None or value.is_meta or value.shape != buffer.shape:
        raise TuningError(f"the buffer {name} is on the meta device, and `values` does not give it")
    return value.detach()
