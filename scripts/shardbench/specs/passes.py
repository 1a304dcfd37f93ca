"""What a pass computes of its samples, where these have padding or hold several records."""

from typing import NamedTuple

from shardbench.settings.common import Settings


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


def computed(settings: Settings) -> Computed:
    lengths = settings.lengths
    width = lengths.width(settings.micro_batch)
    # Our own causal models never look ahead to the padding, so they need no mask for it.
    gets_mask = settings.batching == "packed" or bool(settings.model.hf)
    return Computed(width, lengths.widths[-1], width, gets_mask and lengths.context < 1)
