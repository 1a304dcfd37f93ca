"""The cheapest way for a pass's activations to fit. Each step is taken only if the last is short.

1. Recompute the first blocks, since the last are freed soonest. Long records keep their attention.
2. Offload what the first blocks keep. That costs host memory, and hardly any time.
3. Recompute attention too.
4. Run the MLPs in tiles. They then run three times, and their gradients round differently.
"""

from collections.abc import Sequence
from typing import NamedTuple

_BLOCKS_IN_BACKWARD = 3  # one that is recomputed, its gradients, and its kernels' temporaries
# The same without a reserve, so that a pass which fits with step 1 alone takes no further one.
_FEWEST_BLOCKS_IN_BACKWARD = 2


class Plan(NamedTuple):
    """Ranks that must run alike take the largest of each. Blocks are counted from the first."""

    recomputed: int
    offloaded: int = 0
    repeats_attention: bool = True
    tiled: bool = False


class BlockBytes(NamedTuple):
    saved: float
    """If it is not recomputed."""
    input: float
    attention: float
    spared_by_tiles: float = 0

    def kept(self, with_attention: bool) -> float:
        """If it is recomputed."""
        return self.input + with_attention * self.attention


class Room(NamedTuple):
    """In bytes."""

    free: float
    """On the device, without all that the pass takes beside the blocks and the head."""
    head: float
    """What the head and the loss are known to take."""
    reserve: float
    """What they may take beyond that, if the program reads its logits."""
    margin: float = 0
    """What the device has beyond `free`."""
    host: float = 0


def recomputing(
    blocks: Sequence[BlockBytes], asked: Sequence[int], room: Room, keeps_attention: bool
) -> int:
    """How many of the blocks that may be recomputed must be."""
    sizes = [block.saved for block in blocks]
    excess = sum(sizes) + _BLOCKS_IN_BACKWARD * max(sizes) + room.head + room.reserve - room.free
    for count, index in enumerate(asked):
        if excess <= 0:
            return count
        excess -= sizes[index] - blocks[index].kept(keeps_attention)
    return len(asked)


def beyond_recomputing(
    blocks: Sequence[BlockBytes], asked: Sequence[int], room: Room, keeps_attention: bool
) -> Plan:
    """For a pass that recomputes all that it may. If nothing fits, the plan that takes least."""
    not_asked = sum(block.saved for index, block in enumerate(blocks) if index not in asked)
    candidates = []
    for tiled in (False, True):
        largest = max(block.saved - tiled * block.spared_by_tiles for block in blocks)
        for keeps in (True, False) if keeps_attention else (False,):
            kept = [blocks[index].kept(keeps) for index in asked]
            peak = not_asked + max(_FEWEST_BLOCKS_IN_BACKWARD * largest, room.head)
            count = 0
            while count < len(kept) and peak + sum(kept[count:]) > room.free:
                if sum(kept[: count + 1]) > room.host:
                    break
                count += 1
            needed = peak + sum(kept[count:])
            plan = Plan(len(asked), count, not keeps, tiled)
            if needed <= room.free:
                return plan
            candidates.append((needed, plan))
        least, leanest = min(candidates, key=lambda candidate: candidate[0])
        if least <= room.free + room.margin:
            break
    return leanest
