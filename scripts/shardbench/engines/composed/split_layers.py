"""Turns a model's linear layers into one rank's share of them, as its tensor plan says."""

from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.engines.composed.collectives import Gather, Scatter, Share, Sum
from shardbench.models import parallel_plan
from shardbench.models.parallel_plan import Split, TensorPlan
from shardbench.training.checkpointing.cuts import Cut


class TensorGroup:
    """The ranks that share each block's matrices."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.index, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._last_shared: tuple[Tensor, Tensor] | None = None

    def share(self, inputs: Tensor) -> Tensor:
        """Layers with one input, as queries, keys and values, need one all-reduce between them."""
        if self._last_shared is None or self._last_shared[0] is not inputs:
            self._last_shared = inputs, Share.apply(inputs, self.group)
        return self._last_shared[1]

    def sum(self, outputs: Tensor) -> Tensor:
        self._last_shared = None
        total: Tensor = Sum.apply(outputs, self.group)
        return total


class ColumnLinear(nn.Linear):
    ranks: TensorGroup
    gathers_output: bool

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = F.linear(self.ranks.share(inputs), self.weight, self.bias)
        if self.gathers_output:
            outputs = Gather.apply(outputs, self.ranks.group)
        return outputs


class RowLinear(nn.Linear):
    ranks: TensorGroup
    scatters_input: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scatters_input:
            inputs = Scatter.apply(inputs, self.ranks.group)
        outputs = self.ranks.sum(F.linear(inputs, self.weight))
        return outputs if self.bias is None else outputs + self.bias


def splits_outputs(layer: nn.Module) -> bool:
    return isinstance(layer, ColumnLinear) and not layer.gathers_output


def sums_outputs(layer: nn.Module) -> bool:
    return isinstance(layer, RowLinear)


def split(plan: TensorPlan, ranks: TensorGroup) -> dict[nn.Parameter, Cut]:
    """Changes what the layers compute. Returns how their parameters must be cut for that."""
    cuts: dict[nn.Parameter, Cut] = {}
    for layer, how in plan.items():
        if how.style != parallel_plan.ON_OWN_HEADS:
            cuts |= _split_linear(layer, how, ranks)
    return cuts


def _split_linear(layer: Any, how: Split, ranks: TensorGroup) -> dict[nn.Parameter, Cut]:
    layer.ranks = ranks
    if how.style in (parallel_plan.COLUMNS, parallel_plan.COLUMNS_GATHERED):
        layer.__class__ = ColumnLinear  # so the parameters and their names stay
        layer.gathers_output = how.style == parallel_plan.COLUMNS_GATHERED
        return dict.fromkeys(layer.parameters(), Cut(0, ranks.size, how.widths))
    layer.__class__ = RowLinear
    layer.scatters_input = how.style == parallel_plan.ROWS_OF_WHOLE_INPUT
    return {layer.weight: Cut(1, ranks.size)}


def on_own_heads(plan: TensorPlan) -> set[nn.Parameter]:
    """The parameters of whose gradient each rank computes only a part."""
    parameters: set[nn.Parameter] = set()
    for module, how in plan.items():
        if how.style == parallel_plan.ON_OWN_HEADS:
            parameters.update(module.parameters())
    return parameters
