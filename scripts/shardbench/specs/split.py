"""The part of a model that one rank has under a layout, and its share of each kind of work."""

import math
from typing import NamedTuple

from shardbench.settings.common import Settings
from shardbench.specs import costs
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.training.unit_sizes import is_sharded_by_rows


class Split(NamedTuple):
    """The part of the model that one rank computes."""

    tensor: int = 1
    """Ranks that share each block's matrices."""
    stages: int = 1
    """Ranks that share the blocks."""
    blocks: float = 1
    """Its share of them."""
    table: float = 1
    """Its share of the token table, before `tensor` cuts that."""
    head: float = 1
    in_flight: float = 1
    """Micro-batches whose activations its blocks hold at once."""
    in_head: float = 1
    """The same for its head."""
    row_shards: int = 1
    """Ranks that shard each parameter by its first dimension, as under FSDP2."""
    shards_by_rows: bool = False
    """Whether they shard a stack by its matrices' rows instead, where that saves padding."""
    splits_sequence: bool = False
    """Whether the `tensor` ranks each hold some tokens of the hidden states."""
    splits_vocabulary: bool = True
    """If not, it holds all logits and the whole token table, as under DeepSpeed's AutoTP."""


UNSPLIT = Split()


def matmul_share(settings: Settings, split: Split) -> float:
    """Of the FLOPs of a block's matmuls, those that the rank computes.

    Under tensor parallelism every rank runs all stacked experts.
    """
    model = settings.model.hf
    if split.tensor == 1 or not model or not model.unsplit_parameters or not model.block_flops:
        return 1 / split.tensor
    divided = min(1, 2 * model.split_parameters / (model.block_flops - model.attention_flops))
    return 1 - divided + divided / split.tensor


def token_share(split: Split) -> float:
    return 1 / split.tensor if split.splits_sequence else 1


def attention_share(settings: Settings, split: Split) -> float:
    """Without a plan the ranks gather each layer's outputs, and all compute every head."""
    return 1 if settings.model.hf and settings.model.hf.gathered_width else 1 / split.tensor


def own_activations(inner: float, settings: Settings, split: Split) -> float:
    """Of so many values for a token inside a block's attention and MLP, those of the rank."""
    shape, divided = settings.model, inner
    if shape.hf and shape.hf.unsplit_parameters:  # only the narrow sides of the split layers
        divided = min(inner, shape.hf.split_parameters / (shape.layers * shape.hidden))
    return inner - divided * (1 - attention_share(settings, split))


def stack_padding(settings: Settings, split: Split) -> float:
    """In parameters, over all blocks.

    Stock FSDP2 pads a stack to a multiple of its ranks. So with 8 experts on 64, eight ranks hold
    all, and every collective moves eight times their bytes.
    """
    model, shards, padding = settings.model.hf, split.row_shards, 0.0
    for length, parameters in model.stacks if model else ():
        assert model is not None
        group = math.gcd(settings.expert_parallel, length, shards)
        own = length // group, model.stack_rows, shards // group
        if not (split.shards_by_rows and is_sharded_by_rows(*own)):
            padding += parameters * (-length % shards) / length
    return padding


def block_parameters(settings: Settings, split: Split) -> float:
    """Those of the rank's part of its largest block, with all experts, before they are sharded."""
    model, size = settings.model.hf, costs.block_parameters(settings.model)
    whole = 0.0
    if model and model.unsplit_parameters:
        whole = model.unsplit_parameters / (model.unsplit_parameters + model.split_parameters)
    padding = stack_padding(settings, split)
    in_blocks = model.unsplit_parameters + model.split_parameters if model else 0
    return size * (whole + (1 - whole) / split.tensor + padding / max(1, in_blocks))


def parameter_share(settings: Settings, split: Split) -> float:
    """Of the model's parameters, those of the rank's part, before they are sharded."""
    model = settings.model.hf
    if split.tensor * split.stages == 1 and not (model and model.stacks):
        return 1
    shape, total = settings.model, costs.parameters(settings.model, settings.task)
    table = min(total, shape.vocab * shape.hidden)
    head = ARCHITECTURES[shape.arch].head_weights(shape, settings.task)
    is_tied = shape.tied and settings.task != "qqp"
    in_blocks = max(0, total - table - head * (not is_tied))
    own_table = table / (split.tensor if split.splits_vocabulary else 1)
    outside = split.table * own_table + split.head * head / split.tensor
    if is_tied:  # each end of a pipeline has a copy
        outside = own_table * max(split.table, split.head)
    of_a_block = block_parameters(settings, split) / max(1, costs.block_parameters(shape))
    return (split.blocks * in_blocks * of_a_block + outside) / total
