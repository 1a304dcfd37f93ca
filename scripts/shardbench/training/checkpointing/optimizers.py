"""Which algorithm an optimizer runs, and whether its state can be saved in pieces."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from shardbench.training.checkpointing.state import WEIGHT, is_plain

# Their implementations of one algorithm share their state.
_LIBRARIES = ("torch", "deepspeed")
_IMPLEMENTATIONS = ("DeepSpeedCPU", "Fused")


def algorithm(optimizer: Any) -> str:
    """The same for optimizers that can go on from each other's state."""
    for kind in type(optimizer).__mro__:
        if kind is not torch.optim.Optimizer and kind.__module__.partition(".")[0] in _LIBRARIES:
            name = kind.__name__
            for prefix in _IMPLEMENTATIONS:
                name = name.removeprefix(prefix)
            if name not in ("Adam", "AdamW"):
                return name
            # Only Adam adds the decay to the gradient. DeepSpeed's classes have a switch for it.
            switch = getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", False))
            for group in optimizer.param_groups:
                if group.get("weight_decay") and not group.get("decoupled_weight_decay", switch):
                    return "Adam"
            return "AdamW"
    return f"the class {type(optimizer).__name__}"


def expected_vectors(optimizer: Any) -> int:
    """For an estimate before the first step: a master, and how many moments usually go with it."""
    if isinstance(optimizer, torch.optim.SGD):
        return 1 + any(group["momentum"] for group in optimizer.param_groups)
    return 3


def has_its_own_state_dict(optimizer: Any) -> bool:
    for name in ("state_dict", "load_state_dict"):
        usual = getattr(torch.optim.Optimizer, name)
        if getattr(type(optimizer), name, usual) is not usual:
            return True
    return False


def writes_outside_its_step(optimizer: Any) -> bool:
    """A schedule-free optimizer moves the weights in `train` and `eval`."""
    return hasattr(optimizer, "train")


def why_not_in_pieces(optimizer: Any) -> str | None:
    """Pieces need state that is a value for each weight, or a single number.

    Most optimizers make their state in the first step, so the answer may change then.
    """
    name = type(optimizer).__name__
    if has_its_own_state_dict(optimizer):
        return f"{name} keeps its state in a way of its own"
    for master, values in optimizer.state.items():
        if not isinstance(master, Tensor) or not isinstance(values, Mapping):
            return f"{name} has state that belongs to no parameter"
        for key, value in values.items():
            fits = value is None or isinstance(value, Number | str)
            if isinstance(value, Tensor):
                is_single = value.dim() == 0 or (key == "step" and value.numel() == 1)
                fits = is_plain(value) and (is_single or value.shape == master.shape)
            if not fits or not isinstance(key, str) or key == WEIGHT:
                return f"the {key} of {name} does not have one value for each weight"
    return None
