"""Which layouts a model allows, and what a rank sends under one."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from shardbench.settings.common import Settings
from shardbench.settings.declaration import setting
from shardbench.settings.layout import Layout, divisors
from shardbench.settings.values import spelled
from shardbench.specs import costs, memory
from shardbench.specs.architectures import ARCHITECTURES, model_label
from shardbench.specs.work import Traffic

_SUGGESTIONS = 3


class PipelineSettings(Settings):
    pipeline_schedule: Annotated[
        Literal["1f1b", "gpipe", "interleaved"], spelled(interleaved_1f1b="interleaved")
    ] = setting(
        "1f1b",
        "1f1b, gpipe, or interleaved: 1F1B with two stages on each rank",
        searched=("1f1b", "interleaved"),  # GPipe has the bubble of 1F1B, in more memory
        label={"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "interleaved 1F1B"}.__getitem__,
        used_if=lambda values: (
            values["engine"] == "pipeline" or values["pipeline_parallel"] not in (None, 1)
        ),
    )

    @property
    def stages_per_rank(self) -> int:
        return 2 if self.pipeline_schedule == "interleaved" else 1


def why_layout_is_impossible(settings: Settings) -> str | None:
    """If it does not divide the ranks, the heads or the layers. It names the nearest that do."""
    layout = settings.layout
    reason = why_it_does_not_divide(layout, settings)
    if reason is None:
        return None

    def distance(other: Layout) -> tuple[float, int]:
        ratios = [other.degrees[axis] / size for axis, size in layout.degrees.items()]
        changed = sum(ratio != 1 for ratio in ratios)
        return round(sum(abs(math.log(ratio)) for ratio in ratios), 6), changed

    nearest = sorted(_possible_layouts(settings), key=distance)[:_SUGGESTIONS]
    listed = ", ".join(f"({one.tensor}, {one.pipeline}, {one.replicas})" for one in nearest)
    return f"{reason}. Nearest valid (tensor_parallel, pipeline_parallel, replicas): {listed}"


def why_it_does_not_divide(layout: Layout, settings: Settings) -> str | None:
    shape = settings.model
    if not layout.divides_ranks:
        return (
            f"tensor_parallel {layout.tensor} x pipeline_parallel {layout.pipeline} x replicas "
            f"{layout.replicas} does not divide the {layout.ranks} rank(s)"
        )
    parts = ARCHITECTURES[shape.arch].tensor_parts(shape)
    if parts % layout.tensor:
        return (
            f"tensor_parallel {layout.tensor} does not divide the heads and the MLP of "
            f"{model_label(shape)}, which split into at most {parts} equal part(s)"
        )
    if layout.pipeline > shape.layers:
        return f"{shape.layers} layers are too few for pipeline_parallel {layout.pipeline}"
    return None


def _possible_layouts(settings: Settings) -> Iterator[Layout]:
    ranks = settings.ranks
    for tensor in divisors(ranks):
        for pipeline in divisors(ranks // tensor):
            for replicas in divisors(ranks // tensor // pipeline):
                degrees = {"tensor": tensor, "stage": pipeline, "replica": replicas}
                layout = Layout(ranks, {**settings.layout.degrees, **degrees})
                if not why_it_does_not_divide(layout, settings):
                    yield layout


def why_model_is_not_split(settings: PipelineSettings, layout: Layout) -> str | None:
    """If the model cannot be cut into the stages, or their schedule cannot be filled."""
    shape = settings.model
    if layout.pipeline == 1:
        return None
    if shape.hf and shape.hf.has_encoder:
        return f"no pipeline for {model_label(shape)}: it has an encoder and a decoder"
    stages = layout.pipeline * settings.stages_per_rank
    if stages > shape.layers:
        return f"{shape.layers} layers are too few for {stages} pipeline stages"
    micro_batches, ranks = passes(settings, layout), layout.pipeline
    if micro_batches < ranks:
        return f"a pipeline of {ranks} ranks needs an accumulation of {ranks} or more"
    if settings.stages_per_rank > 1 and micro_batches % ranks:
        return f"the interleaved schedule needs an accumulation that is a multiple of {ranks}"
    return None


def passes(settings: Settings, layout: Layout) -> int:
    """The micro-batches that a rank sees in a step."""
    return settings.micro_batches // layout.data


def bubble(settings: PipelineSettings, layout: Layout) -> float:
    return (layout.pipeline - 1) / (settings.stages_per_rank * passes(settings, layout))


def split(settings: Settings, layout: Layout) -> memory.Split:
    in_flight: float = 1
    if layout.pipeline > 1:
        assert isinstance(settings, PipelineSettings)
        # Those of the first rank, as Narayanan et al. count.
        most = {"1f1b": layout.pipeline, "interleaved": layout.pipeline + (layout.pipeline - 1) / 2}
        in_flight = min(passes(settings, layout), most.get(settings.pipeline_schedule, math.inf))
    return memory.Split(tensor=layout.tensor, stages=layout.pipeline, in_flight=in_flight)


def traffic(settings: PipelineSettings, layout: Layout, all_reduces: bool = False) -> Traffic:
    """The mean over ranks. An all-reduce counts as a reduce-scatter and a gather.

    `all_reduces` is as for `timing.in_one_ring`.
    """
    by_dimension = {
        "tensor": _tensor_bytes(settings, layout),
        "shard": _shard_bytes(settings, layout),
        "replica": _replica_bytes(settings, layout),
        "stage": _pipeline_bytes(settings, layout),
    }
    gathered = reduced = between_nodes = 0.0
    for dimension, (own_gathered, own_reduced) in by_dimension.items():
        gathered += own_gathered
        reduced += own_reduced
        share = _share_between_nodes(settings, layout, dimension)
        is_doubled = all_reduces and dimension == "shard"
        between_nodes += share * (own_gathered + own_reduced * (2 if is_doubled else 1))
    if layout.pipeline > 1 and settings.model.tied and not settings.lora_rank:
        # Both ends hold the token table, and add up its gradient. Each sends half, twice.
        table = settings.model.vocab * settings.model.hidden * costs.weight_bytes(settings)
        each_way = table * layout.replicas / layout.ranks
        gathered += each_way
        reduced += each_way
        between_nodes += 2 * each_way * (settings.nodes > 1)
    return Traffic(gathered, reduced, between_nodes=between_nodes)


def with_tensor_traffic(zero: Traffic, settings: Settings, all_reduces: bool) -> Traffic:
    """From ZeRO's traffic over all ranks, that of ZeRO under tensor parallelism."""
    layout = settings.layout
    share = _others_share(layout.data) / _others_share(layout.ranks) / layout.tensor
    in_blocks, _ = _tensor_bytes(settings, layout)
    gathered, reduced = zero.gathered * share, zero.reduced * share
    sent = gathered + reduced * (2 if all_reduces else 1)
    between_nodes = sent * _ring_share(settings, layout.data, layout.tensor)
    between_nodes += 2 * in_blocks * _ring_share(settings, layout.tensor, 1)
    return Traffic(gathered + in_blocks, reduced + in_blocks, between_nodes=between_nodes)


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


def all_reduces_in_blocks(settings: Settings) -> float:
    """Of a micro-batch's hidden states. A block has two in each pass."""
    shape, runs = settings.model, 3 if settings.recompute else 2
    if shape.hf and shape.hf.gathered_width:
        # Each layer gathers its outputs, which is half an all-reduce, and all-reduces its inputs'
        # gradient. The two widths are taken to be equal.
        return shape.hf.gathered_width / shape.hidden * (runs + 1) / 4
    return 2 * runs * shape.layers


def _tensor_bytes(settings: Settings, layout: Layout) -> tuple[float, float]:
    """The embedding and the head all-reduce once each."""
    all_reduces = (all_reduces_in_blocks(settings) + 2) / layout.pipeline
    hidden = passes(settings, layout) * memory.usual_hidden_bytes(settings)
    moved = all_reduces * hidden * _others_share(layout.tensor)
    return moved, moved


def _own_bytes(parameters: int, settings: Settings, layout: Layout) -> float:
    """Of these parameters, those of one stage and one share of the matrices."""
    return parameters * costs.weight_bytes(settings) / (layout.tensor * layout.pipeline)


def _shard_bytes(settings: Settings, layout: Layout) -> tuple[float, float]:
    """A pipeline's stage is gathered and reduced once in a step, not for each micro-batch."""
    gathers = reductions = 1
    if layout.pipeline == 1:
        gathers, reductions = 2 * settings.accumulation, settings.accumulation
    weights = _own_bytes(costs.parameters_of(settings), settings, layout)
    gradients = _own_bytes(costs.trained_parameters(settings), settings, layout)
    share = _others_share(layout.shards)
    return gathers * weights * share, reductions * gradients * share


def _replica_bytes(settings: Settings, layout: Layout) -> tuple[float, float]:
    """Replicas add up their shards' gradients once in a step."""
    shard = _own_bytes(costs.trained_parameters(settings), settings, layout) / layout.shards
    moved = shard * _others_share(layout.replicas)
    return moved, moved


def _pipeline_bytes(settings: PipelineSettings, layout: Layout) -> tuple[float, float]:
    """Activations go forward over each cut, and their gradients come back."""
    if layout.pipeline == 1:
        return 0, 0
    cuts = layout.pipeline * settings.stages_per_rank - 1
    hidden = passes(settings, layout) * memory.usual_hidden_bytes(settings)
    return 2 * hidden * cuts / layout.pipeline, 0


def _share_between_nodes(settings: PipelineSettings, layout: Layout, dimension: str) -> float:
    sizes, position = list(layout.sizes.values()), list(layout.sizes).index(dimension)
    size, stride = sizes[position], math.prod(sizes[position + 1 :])
    if dimension == "stage":  # a chain, which an interleaved schedule runs along twice
        return _ring_share(settings, size, stride, links=size * settings.stages_per_rank - 1)
    return _ring_share(settings, size, stride)


def _ring_share(settings: Settings, size: int, stride: int, links: int | None = None) -> float:
    """Of the links in a ring of `size` ranks that are `stride` apart, those that leave a node."""
    links = links or size
    nodes = [index * stride // settings.ranks_per_node for index in range(size)]
    leaving = sum(nodes[link % size] != nodes[(link + 1) % size] for link in range(links))
    return leaving / links
