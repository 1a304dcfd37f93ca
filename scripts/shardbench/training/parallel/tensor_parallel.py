"""Gives each rank a share of the blocks' matrices and of the vocabulary, as in Megatron-LM."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardbench.system.errors import RunError
from shardbench.training.checkpointing.state import Cut
from shardbench.training.contract import structure
from shardbench.training.parallel import layers, sequence, split_dropout, tensor_plan
from shardbench.training.parallel.layers import TensorGroup, VocabularyShard
from shardbench.training.parallel.partition import Division
from shardbench.training.parallel.trials import TensorTrial
from shardbench.training.tuning import fallbacks

_CLASSES = {
    tensor_plan.COLUMNS: layers.ColumnLinear,
    tensor_plan.COLUMNS_GATHERED: layers.GatheredLinear,
    tensor_plan.ROWS: layers.RowLinear,
    tensor_plan.ROWS_OF_WHOLE_INPUT: layers.RowLinear,
}


class Vocabulary(NamedTuple):
    table: nn.Embedding
    logits: nn.Linear | None
    """None for a classifier, whose head stays whole."""


def plain_vocabulary(model: nn.Module, table: Any, logits: Any, ranks: int) -> Vocabulary | None:
    """None unless both layers are torch's own, and no other module has their weights."""
    if not isinstance(table, nn.Embedding) or len(list(table.parameters())) > 1:
        return None
    if logits is not None and type(logits) is not nn.Linear:
        return None
    both = [layer for layer in (table, logits) if layer is not None]
    weights = set(nn.ModuleList(both).parameters())
    for module in model.modules():
        if module not in both and not weights.isdisjoint(module.parameters(recurse=False)):
            return None
    if any(len(Cut(0, ranks).take(layer.weight.to("meta"), ranks - 1)) == 0 for layer in both):
        return None
    return Vocabulary(table, logits)


def divide(
    model: nn.Module,
    group: Any,
    device: torch.device,
    vocabulary: Vocabulary | None,
    trial: TensorTrial,
    *,
    is_trusted: bool,
    keeps_order: bool,
    sequence_parallel: sequence.Wanted,
) -> Division:
    """Nothing changes until the division is applied. Raises `RunError` if it cannot be.

    Unless the model `is_trusted`, the trial must show that the split leaves it as it was.

    A rank computes some rows of each matrix that a layer fuses. Holding just those is cheapest,
    but no DTensor describes them. With `keeps_order` it holds consecutive rows, and fetches others.
    """
    ranks, reasons = TensorGroup(group), {}
    try:
        plan = tensor_plan.declared(model)
    except tensor_plan.NoPlanError as error:
        reasons["tensor parallelism"] = f"every linear layer gathers its outputs, since {error}"
        plan = {}
        for layer, style in tensor_plan.gathered(model).items():
            if tensor_plan.features(layer)[1] % ranks.size == 0:
                plan[layer] = style
    else:
        if (parts := tensor_plan.most_parts(plan, tensor_plan.head_counts(model))) % ranks.size:
            reason = f"the blocks' heads and widths divide into {parts} equal part(s)"
            raise RunError("unsupported", f"{reason}, and so not among {ranks.size} ranks")

    changes: dict[nn.Module, dict[str, Any]] = {}
    cuts: dict[nn.Parameter, Cut] = {}
    partial_gradients: set[nn.Parameter] = set()
    for layer, style in plan.items():
        if style.name == tensor_plan.ON_OWN_HEADS:
            partial_gradients.update(layer.parameters())
        else:
            changes[layer], own_cuts = _split_linear(layer, style, ranks, keeps_order)
            cuts |= own_cuts
    if not cuts:
        reason = f"the blocks have no plain linear layer that {ranks.size} ranks can split"
        raise RunError("unsupported", f"{reason}. Experts and recurrent layers stay whole")
    if vocabulary:
        changes |= _split_vocabulary(vocabulary, group)
        cut_layers = nn.ModuleList(layer for layer in vocabulary if layer is not None)
        cuts |= dict.fromkeys(cut_layers.parameters(), Cut(0, ranks.size))
    else:
        reasons["vocabulary"] = "it is not split, since the model has no plain token table and head"

    if not is_trusted:
        expected = trial.values_and_gradient({}, 0)
        with _changed(changes):
            trial.require(expected, cuts, group)

    splits_tokens = bool(sequence_parallel) and "tensor parallelism" not in reasons
    if splits_tokens and (why := sequence.why_not(plan, trial, sequence_parallel == "always")):
        splits_tokens, reasons["sequence parallelism"] = False, why
    gathering = [own for own in sequence.entries(model, plan) if own not in plan] * splits_tokens
    if splits_tokens:
        in_blocks = nn.ModuleList(structure.find_blocks(model)).parameters()
        partial_gradients.update(own for own in in_blocks if own not in cuts)

    def apply() -> None:
        _changed(changes).pop_all()
        for module in gathering:
            sequence.gather_the_input(module, ranks)
            for layer in module.children():
                if isinstance(layer, layers.ColumnLinear):
                    layer.gets_all_tokens = True
        for part, reason in reasons.items():
            fallbacks.attach(model).add(part, reason)
        if split_dropout.may_drop(structure.find_blocks(model)):
            splits, sums = _is_a(layers.ColumnLinear), _is_a(layers.RowLinear)
            split_dropout.install(model, splits, sums, ranks.index, device)

    wrap = partial(sequence.SplitTokens, ranks) if splits_tokens else None
    return Division(cuts, partial_gradients, apply, wrap)


def _is_a(kind: type) -> Callable[[nn.Module], bool]:
    return lambda layer: isinstance(layer, kind)


def _changed(changes: dict[nn.Module, dict[str, Any]]) -> ExitStack:
    """Sets the modules' attributes, until the stack is closed."""
    undo = ExitStack()
    for module, attributes in changes.items():
        undo.callback(vars(module).update, dict(vars(module)))
        undo.callback(vars(module).clear)
        undo.callback(object.__setattr__, module, "__class__", type(module))
        for name, value in attributes.items():
            setattr(module, name, value)
    return undo


def _split_linear(
    layer: Any, style: tensor_plan.Style, ranks: TensorGroup, keeps_order: bool
) -> tuple[dict[str, Any], dict[nn.Parameter, Cut]]:
    """The layer's new attributes, and the cuts of its parameters."""
    inputs, outputs = tensor_plan.features(layer)
    kind, is_transposed = _CLASSES[style.name], not isinstance(layer, nn.Linear)
    attributes = {"__class__": kind, "ranks": ranks, "is_transposed": is_transposed}
    attributes |= {"in_features": inputs, "out_features": outputs}
    if kind is layers.RowLinear:
        attributes["scatters_input"] = style.name == tensor_plan.ROWS_OF_WHOLE_INPUT
        return attributes, {layer.weight: Cut(1, ranks.size)}
    cut = Cut(0, ranks.size, style.widths)
    if keeps_order and len(style.widths) > 1:
        attributes["regrouping"], cut = cut, Cut(0, ranks.size)
    cuts = dict.fromkeys(layer.parameters(), cut)
    return attributes, cuts | {layer.weight: cut._replace(dim=int(is_transposed))}


def _split_vocabulary(vocabulary: Vocabulary, group: Any) -> dict[nn.Module, dict[str, Any]]:
    table, logits = vocabulary
    shard, padding = VocabularyShard(group, table.num_embeddings), table.padding_idx
    changes: dict[nn.Module, dict[str, Any]] = {}
    changes[table] = {"forward": partial(layers.look_up, table, shard, table.forward)}
    if padding is not None:  # that row gets no gradient
        own = shard.tokens
        changes[table]["padding_idx"] = padding - own.start if padding in own else None
    if logits is not None:
        shard = VocabularyShard(group, logits.out_features)
        changes[logits] = {"__class__": layers.LogitsLinear, "shard": shard}
    return changes
