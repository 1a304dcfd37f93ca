"""Checks the arguments that a person gives to `Mobius`, before anything changes."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.engines.mobius.compact import OPTIMIZERS
from shardbench.engines.mobius.slabs import Group
from shardbench.engines.mobius.updates import Overrides
from shardbench.tuning import structure


def check_state(optimizer_state: str, dtype: torch.dtype) -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}. Give one of torch's, such as torch.bfloat16")
    if optimizer_state not in OPTIMIZERS:
        raise ValueError(f"optimizer_state is {optimizer_state!r}. Valid: {', '.join(OPTIMIZERS)}")
    if optimizer_state == "compact" and dtype == torch.float16:
        raise ValueError("the optimizer_state compact needs bf16 or fp32")


def check_numbers(**values: Any) -> None:
    for name, value in values.items():
        if name == "clip" and value is None:  # as 0, it turns clipping off
            continue
        if not isinstance(value, Real | Tensor) or not float(value) >= 0:
            raise ValueError(f"{name} is {value!r}, and must be a number of 0 or more")


def check_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas are {betas!r}, and must be two numbers from 0 to below 1")


def check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device. Load the model into host memory")
    if reason := structure.why_flattening_unties(model):
        raise ValueError(reason)


def check_frozen_as_planned(model: nn.Module, groups: Iterable[Group]) -> None:
    for group in groups:
        for parameter in group.parameters:
            if parameter.requires_grad != group.trained:
                name = next(name for name, p in model.named_parameters() if p is parameter)
                raise ValueError(
                    f"requires_grad of {name} has changed. Close this engine, and make a new one"
                )


def overrides(model: nn.Module, groups: Iterable[Mapping[str, Any]]) -> dict[Tensor, Overrides]:
    """Reads groups of parameters in the form that torch's optimizers take."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    found: dict[Tensor, Overrides] = {}
    for group in groups:
        settings = dict(group)
        members = settings.pop("params", [])
        if unknown := settings.keys() - set(Overrides._fields):
            raise ValueError(
                f"a group of parameters cannot set {min(unknown)}. Valid: params, weight_decay, "
                "and lr_scale, which multiplies each step's lr"
            )
        check_numbers(**settings)
        for parameter in [members] if isinstance(members, Tensor) else members:
            if parameter not in names:
                raise ValueError("a group holds something that is not a parameter of the model")
            if parameter in found:
                raise ValueError(f"{names[parameter]} is in two groups")
            found[parameter] = Overrides(**settings)
    for parameter, name in names.items():
        if parameter.requires_grad and parameter not in found:
            raise ValueError(f"{name} is in no group. Add it to one, or freeze it")
    return found
