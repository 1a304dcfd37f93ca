"""What a rehearsal runs in place of all its job's ranks."""

from typing import cast

from shardbench.settings.common import Settings
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.stages import stage_blocks


def rehearsed_ranks(settings: Settings) -> list[int]:
    """The first rank of each stage that differs: the ends, and one for each other count of blocks.

    Of stages that are alike, the earliest holds the most micro-batches.
    """
    layout = ENGINES[settings.engine].layout(settings)
    if layout.pipeline == 1:
        return [0]
    stages = layout.pipeline * cast(PipelineSettings, settings).stages_per_rank
    blocks = [len(own) for own in stage_blocks(settings, stages)]
    in_the_middle: dict[tuple[int, ...], int] = {}
    for stage in range(1, layout.pipeline - 1):
        in_the_middle.setdefault(tuple(blocks[stage :: layout.pipeline]), stage)
    chosen = [0, *in_the_middle.values(), layout.pipeline - 1]
    return [stage * layout.ranks // layout.pipeline for stage in chosen]
