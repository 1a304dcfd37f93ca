"""DeepSpeed's own expert parallelism, AutoEP, for a model of transformers."""

import pkgutil
import re
from collections.abc import Iterable
from typing import Any

from deepspeed.moe.utils import configure_moe_param_groups
from torch import nn

from shardbench.models.network import Network
from shardbench.settings.common import Settings
from shardbench.system.errors import RunError
from shardbench.training.contract.structure import full_size
from shardbench.training.tuning.experts import stack


def show_the_experts(network: Network) -> dict[str, Any]:
    """AutoEP takes the outermost module for the model. Returns the keys that lead it inside."""
    vars(network)["config"] = network.body.config
    paths = [path for path, module in network.named_modules() if stack.is_experts(module)]
    pattern = "|".join(re.escape(path.rpartition(".")[0]) for path in paths)
    return {"expert_parallel.moe_layer_pattern": pattern}


def optimizer(settings: Settings, parameters: Iterable[nn.Parameter]) -> Any:
    """DeepSpeed calls it after making the experts anew. Below ZeRO-3 it wants them in groups."""
    constructor = pkgutil.resolve_name(settings.optimizer_spec.constructor)
    return constructor(configure_moe_param_groups(list(parameters)), **settings.optimizer_arguments)


def _layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == "AutoEPMoELayer"]


def size_in_force(model: nn.Module) -> int:
    layers = _layers(model)
    if layers and any(map(stack.is_experts, model.modules())):
        raise RunError("failed", "AutoEP has split only some of the model's experts")
    return int(layers[0].ep_size) if layers else 1


def parameters_elsewhere(model: nn.Module) -> int:
    """Those of the experts that other ranks of this one's group have."""
    return sum(
        (layer.ep_size - 1) * full_size(parameter)
        for layer in _layers(model)
        for parameter in layer.experts.parameters()
    )
