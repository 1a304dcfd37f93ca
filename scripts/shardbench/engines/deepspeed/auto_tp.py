"""DeepSpeed's own tensor parallelism, AutoTP, for a model of transformers."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.module_inject import layers
from deepspeed.utils import groups
from torch import nn

from shardbench.training.contract.structure import full_size
from shardbench.training.parallel import split_dropout


def split_the_dropout(engine: Any) -> None:
    """AutoTP leaves every rank with the same random numbers, also for its own heads."""

    def splits(layer: nn.Module) -> bool:
        is_by_columns = isinstance(layer, layers.LinearLayer | layers.SubParamLinearLayer)
        return is_by_columns and not getattr(layer, "gather_output", False)

    def sums(layer: nn.Module) -> bool:
        return isinstance(layer, layers.LinearAllreduce | layers.SubParamLinearAllreduce)

    index = groups.get_tensor_model_parallel_rank()
    split_dropout.install(engine.module, splits, sums, index, engine.device)


def parameter_count(engine: Any) -> int:
    """Of the whole model, of which this rank has a part."""
    count = 0.0
    for parameter in engine.module.parameters():
        is_split = getattr(parameter, "tensor_model_parallel", False)
        count += full_size(parameter) / (1 if is_split else engine.autotp_size())
    total = torch.tensor(count, dtype=torch.float64, device=engine.device)
    dist.all_reduce(total, group=groups.get_tensor_model_parallel_group())
    return round(total.item())
