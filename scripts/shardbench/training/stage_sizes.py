"""Where a pipeline cuts a model. Planning reads this too, so it imports no torch."""

from itertools import pairwise


def share_out(blocks: int, stages: int, head_in_blocks: float) -> list[range]:
    """Each stage's blocks: at least one, and about equal work with the head's counted in."""
    if stages == 1:
        return [range(blocks)]
    in_last_stage = max(1, round((blocks + head_in_blocks) / stages - head_in_blocks))
    in_other_stages = blocks - in_last_stage
    starts = [in_other_stages * stage // (stages - 1) for stage in range(stages)]
    return [range(start, stop) for start, stop in pairwise([*starts, blocks])]
