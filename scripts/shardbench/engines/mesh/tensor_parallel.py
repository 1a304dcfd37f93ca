"""Gives each rank a share of the blocks' matrices and of the vocabulary, as in Megatron-LM."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.engines import split_dropout
from shardbench.engines.mesh import collectives
from shardbench.engines.mesh.trials import TensorTrial
from shardbench.engines.protocol import Setup
from shardbench.models import tensor_plan
from shardbench.models.network import Network
from shardbench.settings.common import Settings
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.state import Cut
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.loss import VocabularyShard


class Division(NamedTuple):
    """What an axis means for the parameters. Its ranks hold the others whole, and get the same
    gradients for them."""

    cuts: dict[nn.Parameter, Cut]
    partial_gradients: set[nn.Parameter]
    """Each rank holds all of these, and computes a part of their gradient."""


class _TensorGroup:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.index, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._last_shared: tuple[Tensor, Tensor] | None = None

    def share(self, inputs: Tensor) -> Tensor:
        """Layers with one input, as queries, keys and values, need one all-reduce between them."""
        if self._last_shared is None or self._last_shared[0] is not inputs:
            self._last_shared = inputs, collectives.share(inputs, self.group)
        return self._last_shared[1]

    def sum(self, outputs: Tensor) -> Tensor:
        self._last_shared = None
        return collectives.add_up(outputs, self.group)


class _ColumnLinear(nn.Linear):
    ranks: _TensorGroup

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(self.ranks.share(inputs), self.weight, self.bias)


class _GatheredLinear(nn.Linear):
    ranks: _TensorGroup
    is_transposed: bool

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.T if self.is_transposed else self.weight
        own = F.linear(collectives.share(inputs, self.ranks.group), weight, self.bias)
        return collectives.gather(own, self.ranks.group)


class _RowLinear(nn.Linear):
    ranks: _TensorGroup
    scatters_input: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scatters_input:
            inputs = collectives.scatter(inputs, self.ranks.group)
        outputs = self.ranks.sum(F.linear(inputs, self.weight))
        return outputs if self.bias is None else outputs + self.bias


def divide(network: Network, setup: Setup[Settings], group: Any) -> Division:
    settings, ranks = setup.settings, _TensorGroup(group)
    try:
        plan = tensor_plan.declared(network.body, settings.model.hidden)
    except tensor_plan.NoPlanError as error:
        reason = f"every linear layer gathers its outputs, since {error}"
        fallbacks.attach(network).add("tensor parallelism", reason)
        plan = {}
        for layer, style in tensor_plan.gathered(network.body).items():
            if tensor_plan.features(layer)[1] % ranks.size == 0:
                plan[layer] = style

    # A person's own code may not expect the split, and nobody has tested it as a family's plan is.
    trial = TensorTrial(network, setup.example["input_ids"])
    is_tried = bool(settings.model.hf and settings.model.hf.function)
    expected = trial.loss_and_gradient({}, 0) if is_tried else []

    table, logits = network.vocabulary() or (None, None)
    splits_vocabulary = isinstance(table, nn.Embedding) and len(list(table.parameters())) == 1
    splits_vocabulary &= type(logits) is nn.Linear
    if logits and splits_vocabulary and logits is not network.head.logits:
        splits_vocabulary = trial.can_split_logits(logits)

    division = Division({}, set())
    for layer, style in plan.items():
        if style.name == tensor_plan.ON_OWN_HEADS:
            division.partial_gradients.update(layer.parameters())
        else:
            division.cuts.update(_split_linear(layer, style, ranks))
    if not division.cuts:
        reason = f"the blocks have no plain linear layer that {ranks.size} ranks can split"
        raise RunError("unsupported", f"{reason}. Experts and recurrent layers stay whole")
    if splits_vocabulary:
        division.cuts.update(_split_vocabulary(network, table, logits, ranks, settings.task))
    else:
        reason = "it is not split, since the model has no plain token table and head"
        fallbacks.attach(network).add("vocabulary", reason)
    if settings.model.hf and (settings.dropout or is_tried):  # ours drop only whole hidden states
        split_dropout.install(
            network,
            lambda layer: isinstance(layer, _ColumnLinear),
            lambda layer: isinstance(layer, _RowLinear),
            ranks.index,
            setup.device,
        )

    found = trial.loss_and_gradient(division.cuts, ranks.index) if is_tried else []
    for ours, theirs in zip(found, expected, strict=True):
        if not (ours - theirs).norm() <= 1e-3 * theirs.norm():
            raise RunError(
                "unsupported",
                "split by tensor parallelism, the model computes other values or gradients. It "
                "must use a linear layer only by calling it, and under a tp_plan take its "
                "number of heads from the width of what the layer returns",
            )
    return division


def _split_linear(layer: Any, style: tensor_plan.Style, ranks: _TensorGroup) -> dict[Any, Cut]:
    """It changes the layer's class, so that the parameters and their names stay."""
    layer.in_features, layer.out_features = tensor_plan.features(layer)
    layer.ranks, layer.is_transposed = ranks, not isinstance(layer, nn.Linear)
    if style.name in (tensor_plan.ROWS, tensor_plan.ROWS_OF_WHOLE_INPUT):
        layer.__class__ = _RowLinear
        layer.scatters_input = style.name == tensor_plan.ROWS_OF_WHOLE_INPUT
        return {layer.weight: Cut(1, ranks.size)}
    layer.__class__ = _ColumnLinear if style.name == tensor_plan.COLUMNS else _GatheredLinear
    cuts = dict.fromkeys(layer.parameters(), Cut(0, ranks.size, style.widths))
    return cuts | {layer.weight: Cut(int(layer.is_transposed), ranks.size, style.widths)}


def _split_vocabulary(
    network: Network, table: Any, logits: Any, ranks: _TensorGroup, task: str
) -> dict[Any, Cut]:
    """No rank then sees all the logits. A classifier's head stays whole."""
    if table.num_embeddings < ranks.size:
        return {}
    cut = Cut(0, ranks.size)

    def own_tokens(vocab: int) -> range:
        tokens = cut.take(torch.arange(vocab), ranks.index)
        return range(int(tokens[0]), int(tokens[-1]) + 1)

    own = own_tokens(table.num_embeddings)
    if table.padding_idx is not None:  # that row gets no gradient
        table.padding_idx = table.padding_idx - own.start if table.padding_idx in own else None

    def look_up(family_forward: Any, tokens: Tensor) -> Tensor:
        is_foreign = (tokens < own.start) | (tokens >= own.stop)
        rows: Tensor = family_forward((tokens - own.start).masked_fill(is_foreign, 0))  # may scale
        if not any(table.weight.stride()):  # a pipeline's pass on blanks, whose result is unused
            return rows
        return collectives.add_up(rows.masked_fill(is_foreign[..., None], 0), ranks.group)

    table.forward = partial(look_up, table.forward)
    if task == "qqp":
        return {table.weight: cut}
    logits.register_forward_pre_hook(lambda _, args: collectives.share(args[0], ranks.group))
    network.head.loss.shard = VocabularyShard(ranks.group, own_tokens(logits.out_features).start)
    network.head.is_stock = False
    return dict.fromkeys([table.weight, *logits.parameters()], cut)
