"""The sizes by which the tuning gathers, replays and chunks. The predictions follow them too."""

MOST_PARAMETERS = 400_000_000
"""Below DeepSpeed's default bucket, and two units stay below its limit on gathered parameters."""
MOST_REPLAYED_FLOPS = 2.5e12
"""A larger block keeps a GPU busy for as long as Python needs, and so gets no CUDA graph."""
FEWEST_LOGITS, MOST_LOGITS = 1 << 22, 1 << 29
LONG_TOKENS = 1 << 13
"""From this length of a record on, attention's output is dearer for its bytes than the rest of a
block. A micro-batch of fewer tokens gains too little by tiles or offload."""
VERY_LONG_TOKENS = 1 << 15
"""From here on, a dense mask or an MLP's activations take gigabytes."""
MLP_TILES = 8
"""Enough for attention to set a block's peak, and few, since their gradients add up in 16 bits."""
_MOST_BLOCKS = 4
_FEWEST_UNITS = 8


def most_parameters(reduce_bucket_size: int, max_live_parameters: int) -> int:
    """Under ZeRO-3 a unit is reduced as one bucket, and is in memory together with the next."""
    return min(MOST_PARAMETERS, reduce_bucket_size, max_live_parameters // 2)


def logits_in_a_chunk(head_weights: int) -> int:
    """Of a fused head: twice its weight, whose gradient must be held anyway, within bounds."""
    return min(MOST_LOGITS, max(FEWEST_LOGITS, 2 * head_weights))


def is_sharded_by_rows(matrices: int, rows: int, shards: int) -> bool:
    """Whether each shard of a stack has some rows of every matrix, in place of whole matrices.

    Those would need padding: 8 experts on 64 shards would be sent as 64. A little padding stays,
    since whole matrices are copied and saved in fewer pieces.
    """
    return rows % shards == 0 and -matrices % shards > matrices / 8


def blocks_per_unit(blocks: int, block_parameters: int, limit: int) -> int:
    """Larger units cost less host time and fewer collectives. But enough of them must remain for
    one unit's computation to hide the next one's gather."""
    that_fit = limit // max(1, block_parameters)
    return max(1, min(_MOST_BLOCKS, blocks // _FEWEST_UNITS, that_fit))
