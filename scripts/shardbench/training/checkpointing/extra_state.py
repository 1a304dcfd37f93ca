"""What modules add to their state dict through `get_extra_state`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardbench.training.checkpointing.state import unwrapped_name


def _owners(root: nn.Module) -> dict[str, nn.Module]:
    owners = {}
    for path, module in root.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            owners[unwrapped_name(f"{path}.").strip(".")] = module
    return owners


def capture(root: nn.Module) -> dict[str, Any]:
    return {path: module.get_extra_state() for path, module in _owners(root).items()}


def restore(root: nn.Module, states: Mapping[str, Any]) -> None:
    for path, module in _owners(root).items():
        if path in states:
            module.set_extra_state(states[path])
