"""LoRA adapters, which PEFT puts on the linear layers of a model's blocks."""

import math
from collections import Counter

import torch
from torch import Tensor, nn

from shardbench.data.hub import split_revision
from shardbench.settings.common import Settings
from shardbench.training.contract.structure import linear_layers

_BASE = ".base_layer."  # where PEFT keeps the layer that it wraps


def linear_widths(blocks: nn.ModuleList) -> dict[str, int]:
    widths: Counter[str] = Counter()
    for name, layer in linear_layers(blocks):
        widths[name] += sum(layer.get_parameter("weight").shape)
    return widths


def add_adapters(model: nn.Module, blocks: nn.ModuleList, settings: Settings) -> None:
    """Changes the model in place, and freezes all of its own weights."""
    import peft

    wanted = settings.lora_layers
    layers = [layer for name, layer in linear_layers(blocks) if not wanted or name in wanted]
    paths = {module: path for path, module in model.named_modules()}
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=[paths[layer] for layer in layers],
        fan_in_fan_out=not isinstance(layers[0], nn.Linear),
    )
    if settings.model.hf:
        config.task_type = "CAUSAL_LM"
        config.base_model_name_or_path = source = settings.model.hf.source
        if settings.model.hf.revision:
            config.base_model_name_or_path, config.revision = split_revision(source)
    peft.inject_adapter_in_model(config, model)


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def name_without_adapters(name: str) -> str:
    return name.replace(_BASE, ".")


def starting_value(name: str, size: torch.Size, generator: torch.Generator) -> Tensor:
    """As PEFT draws it: the adapter adds nothing at first, since its second matrix is zero."""
    value = torch.zeros(size, device=generator.device)
    if ".lora_A." in name:
        nn.init.kaiming_uniform_(value, a=math.sqrt(5), generator=generator)
    return value
