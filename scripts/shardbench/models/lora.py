"""LoRA adapters, which PEFT puts on the linear layers and the experts of a model's blocks."""

import math
from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from shardbench.data.hub import split_revision
from shardbench.settings.common import Settings
from shardbench.training.contract.structure import linear_layers
from shardbench.training.tuning.experts import stack

_BASE = ".base_layer"  # where PEFT keeps the layer that it wraps, which may be a wrapper too


def linear_widths(blocks: nn.ModuleList) -> dict[str, int]:
    widths: Counter[str] = Counter()
    for name, layer in linear_layers(blocks):
        widths[name] += sum(layer.get_parameter("weight").shape)
    return widths


def _stacks(blocks: nn.ModuleList) -> Iterator[tuple[str, nn.Module, str]]:
    """Each stack of experts' matrices: its name as a target, its module, and its name there."""
    for path, experts in stack.experts_in(blocks).items():
        for name in stack.matrix_names(experts):
            yield f"{path.rpartition('.')[2]}.{name}", experts, name


def expert_matrices(blocks: nn.ModuleList) -> list[tuple[str, int, int]]:
    widths, parameters = Counter[str](), Counter[str]()
    for target, experts, name in _stacks(blocks):
        count, *sides = experts.get_parameter(name).shape
        widths[target] += count * sum(sides)
        parameters[target] += count * math.prod(sides)
    return [(target, widths[target], parameters[target]) for target in widths]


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
        target_parameters=sorted({name for name, *_ in _stacks(blocks) if name in wanted}) or None,
        fan_in_fan_out=bool(layers) and not isinstance(layers[0], nn.Linear),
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
    return name.replace(_BASE, "")


def starting_value(name: str, size: torch.Size, generator: torch.Generator) -> Tensor:
    """As PEFT draws it: the adapter adds nothing at first, since its second matrix is zero."""
    value = torch.zeros(size, device=generator.device)
    if ".lora_A." in name:
        nn.init.kaiming_uniform_(value, a=math.sqrt(5), generator=generator)
    return value
