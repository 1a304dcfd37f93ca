"""The collectives of a rank's step under ZeRO and the mesh's layouts, and when it needs them.

Sizes are means over a pipeline's stages. Moments are shares of the time that the passes take.
"""

from statistics import fmean
from typing import NamedTuple

from shardbench.settings.common import Settings
from shardbench.settings.layout import Layout
from shardbench.specs import context, costs, experts, layouts, memory
from shardbench.specs.communication import Collective, Kind
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.memory import Machine
from shardbench.specs.split import parameter_share, stack_padding
from shardbench.specs.work import Traffic

_BUCKET = 5 * 10**8  # the parameters that DeepSpeed reduces or gathers at once below stage 3


class Group(NamedTuple):
    ranks: int
    stride: int


def group(layout: Layout, *axes: str) -> Group:
    """The ranks that differ only in these neighbouring axes."""
    ranks = stride = 1
    is_inside = True
    for axis, size in reversed(layout.sizes.items()):
        if axis in axes:
            ranks, is_inside = ranks * size, False
        elif is_inside:
            stride *= size
    return Group(ranks, stride)


class _Sharded(NamedTuple):
    """What a rank computes with, of one stage and one share of the matrices."""

    weights: float
    gradients: float
    """Both in bytes."""
    in_blocks: float
    table: float
    """Both as shares of the weights."""
    shards: Group

    def edge(self, units: float) -> float:
        """The share that is gathered before a pass can begin and reduced after its end: the first
        unit of blocks and the token table."""
        return min(1, self.in_blocks / units + self.table)


def _sharded(settings: Settings, layout: Layout) -> list[_Sharded]:
    """Under expert parallelism a rank's own experts come second, since fewer ranks shard them."""
    shape, splits, size = (
        settings.model,
        layouts.splits(settings, layout),
        costs.weight_bytes(settings),
    )
    each = size * fmean(parameter_share(settings, own) for own in splits)
    weights, gradients = (
        costs.parameters_of(settings) * each,
        costs.trained_parameters(settings) * each,
    )
    blocks, shards = shape.layers * costs.block_parameters(shape), group(layout, "shard")
    apart = experts.parameters(settings)
    in_blocks = min(1, (blocks - apart) / (costs.parameters(shape, settings.task) - apart))
    table = shape.vocab * shape.hidden / (costs.parameters_of(settings) - apart)
    if not apart:
        return [_Sharded(weights, gradients, in_blocks, table, shards)]
    stacks = size * (apart + stack_padding(settings, splits[0])) / layout.pipeline
    trained, ranks = stacks * (not settings.lora_rank), layout.expert
    alike = Group(shards.ranks // ranks, shards.stride * ranks)
    return [
        _Sharded(weights - stacks, gradients - trained, in_blocks, table, shards),
        _Sharded(stacks / ranks, trained / ranks, 1, 0, alike),
    ]


def _reduction(machine: Machine) -> Kind:
    """gloo has no reduce-scatter of its own."""
    return "all_reduce" if machine.device == "cpu" else "reduce_scatter"


def _forward_share(settings: Settings) -> float:
    return 1 / (3 + costs.recomputed_share(settings))


def fully_sharded(
    settings: Settings,
    layout: Layout,
    machine: Machine,
    unit_blocks: int,
    secondary: int = 1,
    kept: float = 0,
) -> list[Collective]:
    """Each micro-batch gathers the weights for both passes, a unit ahead, and reduces behind.

    What is outside the blocks stays gathered between the passes, or else so many `kept`
    parameters. With ZeRO++'s `secondary` partition, the backward pass gathers among so many
    neighbours.
    """
    passes, units = layouts.passes(settings, layout), settings.model.layers / unit_blocks
    forward, reduction, collectives = _forward_share(settings), _reduction(machine), []
    for own in _sharded(settings, layout):
        weights, gradients, in_blocks, _, shards = own
        edge, calls = own.edge(units), passes * units
        in_backward = Group(secondary, 1) if secondary > 1 else shards
        again = min(max(0, weights - kept * costs.weight_bytes(settings)), weights * in_blocks)
        # The micro-batches are alike, so their forward passes are laid end to end, then the others.
        collectives += [
            Collective("all_gather", edge * weights, *shards, passes),
            Collective("all_gather", (1 - edge) * weights / units, *shards, calls, 0, forward),
            Collective("all_gather", again / units, *in_backward, calls, forward, 1),
            Collective(reduction, (1 - edge) * gradients / units, *shards, calls, forward, 1),
            Collective(reduction, edge * gradients, *shards, passes, 1, 1),
        ]
    return collectives


def zero(settings: Settings, stage: int) -> list[Collective]:
    """Below stage 3. Unlike the ZeRO paper, DeepSpeed all-reduces whole buckets at every stage."""
    passes, collectives = settings.accumulation if stage == 2 else 1, []
    for own in _sharded(settings, settings.layout):
        buckets = max(1, own.gradients / costs.weight_bytes(settings) / _BUCKET)
        bucket = own.gradients / buckets
        collectives.append(Collective("all_reduce", bucket, *own.shards, passes * buckets, 1, 1))
        if stage:  # only what was updated is gathered
            collectives.append(Collective("all_gather", bucket, *own.shards, buckets, 1, 1))
    return collectives


def to_experts(settings: Settings, layout: Layout) -> list[Collective]:
    """Under expert parallelism each token goes to its experts and comes back, in every pass."""
    model = settings.model.hf
    if layout.expert == 1 or not model:
        return []
    tokens = memory.usual_hidden_bytes(settings) / settings.model.hidden  # times a value's bytes
    rows = tokens * model.routed_values / model.expert_layers
    in_a_pass = 2 * model.expert_layers / layout.pipeline
    calls = layouts.passes(settings, layout) * in_a_pass * (2 + bool(settings.recompute))
    return [Collective("all_to_all", rows, layout.expert, group(layout, "shard").stride, calls)]


def between_heads(settings: Settings, layout: Layout) -> list[Collective]:
    """Under context parallelism, four all-to-alls go with each pass through a block's attention."""
    if layout.context == 1:
        return []
    tokens = memory.usual_hidden_bytes(settings) / settings.model.hidden  # times a value's bytes
    each = tokens * context.exchanged_values(settings, layout) / 4
    blocks = layouts.passes(settings, layout) * settings.model.layers / layout.pipeline
    calls = 4 * blocks * (2 + bool(settings.recompute))
    return [Collective("all_to_all", each, layout.context, group(layout, "shard").stride, calls)]


def _around_the_blocks(settings: Settings, layout: Layout, machine: Machine) -> list[Collective]:
    """The mesh's context parallelism gathers what leaves the blocks, and their input's gradient."""
    if layout.context == 1:
        return []
    whole = memory.usual_hidden_bytes(settings) * layout.context
    ranks = Group(layout.context, group(layout, "shard").stride)
    passes = layouts.passes(settings, layout)
    return [
        Collective("all_gather", whole, *ranks, 2 * passes),
        Collective(_reduction(machine), whole, *ranks, passes),
    ]


def offloaded(settings: Settings, machine: Machine) -> Traffic:
    """The copies between a rank's device and its host."""
    share = settings.replicas / settings.ranks
    trained, size = costs.trained_parameters(settings), costs.weight_bytes(settings)
    to_device = to_host = 0.0
    if machine.device != "cpu" and settings.offload_optimizer != "none":
        to_device, to_host = trained * size * share, 4 * trained * share
    if machine.device != "cpu" and settings.offload_param != "none":
        to_device = 2 * settings.accumulation * costs.parameters_of(settings) * size * share
    return Traffic(to_device=to_device, to_host=to_host)


def _in_blocks(settings: Settings, layout: Layout, in_backward: int = 2) -> Collective:
    """Tensor parallelism all-reduces the hidden states after a block's attention and its MLP, and
    their gradients before them. A recomputation ends before the MLP's."""
    shape, recomputed = settings.model, bool(settings.recompute)
    all_reduces: float = shape.layers * (2 + recomputed + in_backward)
    if shape.hf and shape.hf.gathered_width:
        # Each layer gathers its outputs, which is half an all-reduce, and all-reduces its inputs'
        # gradient. The two widths are taken to be equal.
        all_reduces = shape.hf.gathered_width / shape.hidden * (3 + recomputed) / 4
    elif shape.hf and shape.hf.unsplit_parameters > shape.hf.split_parameters:
        all_reduces -= 2 * shape.layers  # experts stay whole, so only the attention has any
    count = layouts.passes(settings, layout) * all_reduces / layout.pipeline
    hidden = memory.usual_hidden_bytes(settings)
    return Collective("all_reduce", hidden, *group(layout, "tensor"), count)


def under_auto_tp(settings: Settings) -> list[Collective]:
    """Queries, keys, values and the MLP's two inputs each all-reduce their own gradient, and the
    ranks gather the logits."""
    layout, passes = settings.layout, settings.accumulation
    logits = memory.logits(settings) * memory.usual_share(settings) * costs.weight_bytes(settings)
    gathered = Collective("all_gather", logits, *group(layout, "tensor"), passes)
    return [_in_blocks(settings, layout, in_backward=5), gathered]


def of_the_mesh(settings: Settings, layout: Layout, machine: Machine, unit_blocks: int) -> Traffic:
    sharded = _sharded(settings, layout)
    passes, forward = layouts.passes(settings, layout), _forward_share(settings)
    units = settings.model.layers / unit_blocks / layout.pipeline
    in_blocks = _in_blocks(settings, layout)
    # The embedding and the head all-reduce once each.
    more = 2 / layout.pipeline
    if layouts.splits_sequence(settings):
        # An all-reduce becomes a reduce-scatter and a gather, of the same bytes. Both ends of a
        # stage gather once more, and so does a recomputed MLP.
        more += 1 + bool(settings.recompute) * settings.model.layers / layout.pipeline / 2
    within = [in_blocks._replace(calls=in_blocks.calls + more * passes)]
    within += to_experts(settings, layout) + between_heads(settings, layout)
    within += _around_the_blocks(settings, layout, machine)
    if layout.pipeline == 1:
        beside = fully_sharded(settings, layout, machine, unit_blocks)
        last_backward = 1 - (1 - forward) / passes
    else:
        # A stage is gathered in its first pass, and reduced after its last.
        assert isinstance(settings, PipelineSettings)
        beside, last_backward = [], 1
        for weights, gradients, _, _, shards in sharded:
            beside += [
                Collective("all_gather", weights / units, *shards, units, 0, forward / passes),
                Collective(_reduction(machine), gradients / units, *shards, units, 1, 1),
            ]
        beside += _tied_table(settings, layout)
        # Activations go forward over each cut, and their gradients come back.
        cuts = layout.pipeline * settings.stages_per_rank - 1
        hidden, sends = memory.usual_hidden_bytes(settings), 2 * passes * cuts / layout.pipeline
        within.append(Collective("send", hidden * layout.context, *group(layout, "stage"), sends))

    # Replicas add up their shards' gradients once in a step, behind the last reductions.
    replicas = group(layout, "replica")
    for own in sharded:
        shard, edge = own.gradients / own.shards.ranks, own.edge(units * layout.pipeline)
        of_a_unit = (1 - edge) * shard / units
        beside += [
            Collective("all_reduce", of_a_unit, *replicas, units, last_backward, 1),
            Collective("all_reduce", edge * shard, *replicas, 1, 1, 1),
        ]
    return offloaded(settings, machine)._replace(beside=beside, within=within)


def _tied_table(settings: Settings, layout: Layout) -> list[Collective]:
    """Both ends of a pipeline hold the token table, and add up its gradient."""
    if not settings.model.tied or settings.lora_rank:
        return []
    table = settings.model.vocab * settings.model.hidden * costs.weight_bytes(settings)
    ends = Group(2, group(layout, "stage").stride * (layout.pipeline - 1))
    own = table / (layout.tensor * layout.shards)
    return [Collective("all_reduce", own, *ends, 2 / layout.pipeline, 1, 1)]
