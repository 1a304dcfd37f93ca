"""Matmuls in fp8, through torchao. Weights, gradients and all else stay in bf16."""

import sys

import torch
from torch import nn

from shardbench.runs.variants import FP8_MULTIPLE
from shardbench.system.errors import RunError

_LEAST_CAPABILITY = (8, 9)  # Ada Lovelace


def require_hardware(device: torch.device) -> None:
    if device.type != "cuda":
        raise RunError("unsupported", "fp8 needs a GPU")
    if torch.version.hip:  # torchao knows which of AMD's have it
        return
    if torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise RunError("unsupported", f"fp8 needs compute capability 8.9 or more, not a {name}")


def convert(blocks: nn.ModuleList, tokens: int, emulate: bool = False) -> None:
    """Every linear layer of the blocks, with one scale for each tensor. `tokens` is a pass's."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layers = [module for module in blocks.modules() if isinstance(module, nn.Linear)]
    if not layers:
        raise RunError("unsupported", "fp8 needs blocks that are made of torch's Linear")
    sides = [tokens]
    for layer in layers:
        sides += [layer.in_features, layer.out_features]
    config = Float8LinearConfig(emulate=emulate)
    if odd := [side for side in sides if side % FP8_MULTIPLE]:
        raise RunError(
            "unsupported",
            f"fp8 needs the layers' widths and micro_batch x seq_len in multiples of "
            f"{FP8_MULTIPLE}, and one is {odd[0]}",
        )
    convert_to_float8_training(blocks, config=config)


def is_used(model: nn.Module) -> bool:
    if "torchao" not in sys.modules:
        return False
    from torchao.float8.float8_linear import Float8Linear

    return any(isinstance(module, Float8Linear) for module in model.modules())
