"""`batching: padded`: a micro-batch is as wide as its longest sample, as a collator makes it.

Samples come padded to `seq_len`, so that they are the same whichever micro-batch takes them.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardbench.data.lengths import Lengths
from shardbench.data.sampling import IGNORED, Array, Arrays, Samples

_QUANTILES = 128


class Collator(NamedTuple):
    seq_len: int
    multiple: int
    """Of every width below `seq_len`. An engine that needs one shape asks for `seq_len` itself."""

    @property
    def varies(self) -> bool:
        """Whether the work of a step depends on the samples that it draws."""
        return self.multiple < self.seq_len

    def width(self, longest: Array) -> Array:
        return np.minimum(-(-longest // self.multiple) * self.multiple, self.seq_len)

    def collate(self, arrays: Arrays, least_width: int | None = None) -> Arrays:
        """One micro-batch, without the padding that none of its samples needs."""
        width = self.width(arrays["is_token"].sum(1).max(initial=least_width or 1))
        batch = {name: arrays[name][:, :width] for name in ("input_ids", "labels", "is_token")}
        if "label_positions" in arrays:
            count = (arrays["labels"] != IGNORED).sum(1).max()
            if not self.varies or least_width:
                count = arrays["labels"].shape[1]
            batch |= {name: arrays[name][:, :count] for name in ("labels", "label_positions")}
        return batch | {"attention_mask": batch["is_token"]}

    def expected(self, samples: Samples) -> Lengths:
        """For micro-batches of any size that are drawn at random."""
        sizes = samples.token_counts(range(samples.per_epoch))
        # The upper end of each quantile, so that the last is the longest sample.
        ranks = -(-np.arange(1, _QUANTILES + 1) * len(sizes) // _QUANTILES) - 1
        return self._lengths(samples, sizes, self.width(np.sort(sizes)[ranks]).tolist())

    def met(self, samples: Samples, indices: Iterable[int], micro_batch: int) -> Lengths:
        """For these samples, of which each `micro_batch` in a row go together."""
        sizes = samples.token_counts(indices)
        starts = np.arange(0, len(sizes), micro_batch)
        widths = self.width(np.maximum.reduceat(sizes, starts)).repeat(micro_batch)[: len(sizes)]
        return self._lengths(samples, sizes, [widths.mean()])

    def _lengths(self, samples: Samples, sizes: Array, widths: Iterable[float]) -> Lengths:
        return Lengths(
            tokens=sizes.mean() / self.seq_len,
            context=np.average(sizes, weights=sizes) / self.seq_len,
            labelled=samples.lengths.labelled,
            widths=tuple(width / self.seq_len for width in widths),
        )
