"""What a pass computes of its samples, where these have padding, several records or prompts."""

import math
from typing import NamedTuple

from shardbench.settings.common import Settings
from shardbench.training.unit_sizes import logits_in_a_chunk

_STEPS_IN_EPOCHS = 1000  # a guess, since their number is unknown until the data is tokenised


class Computed(NamedTuple):
    """Lengths are shares of `seq_len`."""

    positions: float
    """Those that the blocks compute for a sample, on average."""
    most_positions: float
    """The same in the largest micro-batch."""
    context: float
    """The positions that attention's kernel goes through for each."""
    is_masked: bool
    """Whether that kernel gets a dense mask, and so cannot skip the future."""
    with_logits: float
    """The share of the positions for which the head makes logits."""


def computed(settings: Settings) -> Computed:
    lengths, is_padded = settings.lengths, settings.batching == "padded"
    positions = context = lengths.width(settings.micro_batch)
    most = lengths.widths[-1]
    if settings.unpadded:
        context = lengths.context
        if is_padded:  # the little padding behind packed records counts as one more record
            positions, most = lengths.tokens, min(most, _most_tokens(settings))
    # Our own causal models never look ahead to the padding, so they need no mask for it.
    gets_mask = not settings.unpadded and (not is_padded or bool(settings.model.hf))
    with_logits = lengths.labelled * lengths.tokens / positions if settings.fused_head else 1
    return Computed(positions, most, context, gets_mask and lengths.context < 1, with_logits)


def _most_tokens(settings: Settings) -> float:
    """For a sample of the run's fullest micro-batch: the largest of so many normal variables."""
    lengths = settings.lengths
    variance = max(0, lengths.tokens * (lengths.context - lengths.tokens)) / settings.micro_batch
    draws = settings.micro_batches * (_STEPS_IN_EPOCHS if settings.epochs else settings.steps)
    return lengths.tokens + math.sqrt(2 * math.log(max(1, draws)) * variance)


def logits_held(settings: Settings, logits: float, tensor: int = 1) -> float:
    """Of a micro-batch's. A fused head holds one chunk, and makes the others a second time."""
    if not settings.fused_head or not settings.model.hf:
        return logits
    weights = settings.model.hf.head_width * settings.model.vocab // tensor
    return min(logits, logits_in_a_chunk(weights))
