"""Which layouts a model allows, and how one spreads the work."""

import math
from typing import Annotated, Literal

from shardbench.settings.common import Settings
from shardbench.settings.declaration import setting
from shardbench.settings.layout import AXES, WITHIN_SHARD, Layout
from shardbench.settings.values import spelled
from shardbench.specs import context, experts, memory
from shardbench.specs.architectures import ARCHITECTURES, model_label
from shardbench.specs.split import Split
from shardbench.specs.stages import stage_blocks

_SUGGESTIONS = 3
_SEQUENCE_STYLES = {"colwise", "rowwise", "replicated_with_grad_allreduce"}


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
    """If it does not divide the ranks or the model. It names the nearest that do."""
    layout = settings.layout
    reason = why_it_does_not_divide(layout, settings)
    if reason is None:
        return None

    def distance(other: Layout) -> tuple[float, int]:
        ratios = [other.degrees[axis] / size for axis, size in layout.degrees.items()]
        changed = sum(ratio != 1 for ratio in ratios)
        return round(sum(abs(math.log(ratio)) for ratio in ratios), 6), changed

    nearest = sorted(_possible_layouts(settings), key=distance)[:_SUGGESTIONS]
    axes = _named_axes(layout)
    listed = ", ".join(str(tuple(map(one.degree, axes))) for one in nearest)
    return f"{reason}. Nearest valid ({', '.join(AXES[axis] for axis in axes)}): {listed}"


def _named_axes(layout: Layout) -> list[str]:
    """Those that suit any model, and the others if the layout has them."""
    usual = ["tensor", "stage", "replica"]
    return usual + [axis for axis in AXES if axis not in usual and layout.degree(axis) > 1]


def why_it_does_not_divide(layout: Layout, settings: Settings) -> str | None:
    shape = settings.model
    if not layout.divides_ranks:
        sizes = {axis: f"{AXES[axis]} {layout.degree(axis)}" for axis in _named_axes(layout)}
        product = " x ".join(size for axis, size in sizes.items() if axis not in WITHIN_SHARD)
        if within := " or ".join(sizes[axis] for axis in WITHIN_SHARD if axis in sizes):
            product += f" x {within}"
        return f"{product} does not divide the {layout.ranks} rank(s)"
    parts = ARCHITECTURES[shape.arch].tensor_parts(shape)
    if parts % layout.tensor:
        return (
            f"tensor_parallel {layout.tensor} does not divide the heads and the MLP of "
            f"{model_label(shape)}, which split into at most {parts} equal part(s)"
        )
    if layout.pipeline > shape.layers:
        return f"{shape.layers} layers are too few for pipeline_parallel {layout.pipeline}"
    reason = context.why_it_does_not_divide(layout, settings)
    return reason or experts.why_they_do_not_divide(layout, settings)


def _possible_layouts(settings: Settings) -> list[Layout]:
    found = [Layout(settings.ranks, dict.fromkeys(AXES, 1))]
    for axis in _named_axes(settings.layout):
        found = [wider for layout in found for wider in layout.with_each_size(axis)]
    return [layout for layout in found if not why_it_does_not_divide(layout, settings)]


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


def bubble(settings: Settings, layout: Layout) -> float:
    if layout.pipeline == 1:
        return 0
    assert isinstance(settings, PipelineSettings)
    return (layout.pipeline - 1) / (settings.stages_per_rank * passes(settings, layout))


def state_bytes(parameters: int, settings: Settings, layout: Layout) -> int:
    """Of the mesh's fullest rank."""
    return max(memory.state_bytes(parameters, settings, 3, own) for own in splits(settings, layout))


def splits_sequence(settings: Settings) -> bool:
    """Whether the mesh's tensor parallelism will probably have sequence parallelism."""
    model = settings.model.hf
    if not model:
        return settings.tuned and not settings.dropout
    is_plain = set(model.tensor_styles) <= _SEQUENCE_STYLES and not model.unsplit_parameters
    return settings.tuned and is_plain and not model.function and not model.why_no_tensor_plan


def splits(settings: Settings, layout: Layout) -> list[Split]:
    """The part of each rank along the pipeline."""
    ranks = layout.pipeline
    whole = Split(
        layout.tensor,
        ranks,
        row_shards=layout.shards,
        shards_by_rows=settings.tuned or layout.expert > 1,
        splits_sequence=splits_sequence(settings),
    )
    is_runnable = isinstance(settings, PipelineSettings) and not why_model_is_not_split(
        settings, layout
    )
    if ranks == 1 or not is_runnable:  # then the parts are taken to be equal
        share = 1 / ranks
        return [whole._replace(blocks=share, table=share, head=share)]
    assert isinstance(settings, PipelineSettings)
    blocks = stage_blocks(settings, ranks * settings.stages_per_rank)
    micro_batches, parts = passes(settings, layout), []
    for rank in range(ranks):
        # As Narayanan et al. count. An interleaved stage has half of the rank's blocks.
        most = {"1f1b": ranks - rank, "interleaved": ranks - rank + (ranks - 1) / 2}
        in_flight = min(micro_batches, most.get(settings.pipeline_schedule, math.inf))
        part = whole._replace(
            blocks=sum(map(len, blocks[rank::ranks])) / settings.model.layers,
            table=rank == 0,
            head=rank == ranks - 1,
            in_flight=in_flight,
            in_head=in_flight if settings.pipeline_schedule == "gpipe" else 1,
        )
        parts.append(part)
    return parts
