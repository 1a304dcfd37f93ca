"""How the data fills its samples. Counts of tokens and FLOPs, and predictions, follow from it."""

import numpy as np
from pydantic import BaseModel


class Lengths(BaseModel, frozen=True):
    """The defaults are those of windows of a running text. Lengths are shares of `seq_len`."""

    tokens: float = 1
    """A sample's real tokens, on average."""
    context: float = 1
    """The length of the record that a token is in, on average over the tokens."""
    labelled: float = 1
    """The share of the tokens that are no prompt's."""
    widths: tuple[float, ...] = (1,)
    """Equally likely widths of a sample, in rising order. A micro-batch takes its widest one's."""

    def width(self, micro_batch: int) -> float:
        """The expected width of a micro-batch, with its padding."""
        if len(self.widths) == 1:  # a search asks a hundred thousand times
            return float(self.widths[0])
        none_is_wider = np.linspace(0, 1, len(self.widths) + 1) ** micro_batch
        return float(np.diff(none_is_wider) @ self.widths)

    def padding_share(self, micro_batch: int) -> float:
        return max(0.0, 1 - self.tokens / self.width(micro_batch))
