"""Which blocks each stage of a pipeline gets."""

from shardbench.settings.common import Settings
from shardbench.specs import costs
from shardbench.training import stage_sizes


def stage_blocks(settings: Settings, stages: int) -> list[range]:
    """Each stage's blocks: at least one, and about equal FLOPs with the head counted in."""
    shape = settings.model
    forward_flops = costs.block_flops(shape, settings.seq_len)
    total_flops = costs.flops_per_token(shape, settings.seq_len, settings.task)
    head_in_blocks = 0.0  # without a count of FLOPs the blocks are shared out evenly
    if forward_flops and total_flops:
        blocks_flops = 3 * forward_flops  # the backward pass takes twice the forward pass
        head_in_blocks = (total_flops - blocks_flops) / (blocks_flops / shape.layers)
    return stage_sizes.share_out(shape.layers, stages, head_in_blocks)
