"""Lays records that lie end to end out as rows, for a causal layer that takes only whole rows.

Those of similar length go together, to limit the padding. The tokens that follow a record serve
as its padding, since a causal layer never looks ahead.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class RecordGroups(NamedTuple):
    groups: list[Tensor]
    """(record, position): each group's indices into the tokens."""
    back: Tensor
    """For each token, its index in the groups' flattened outputs."""


def by_length(bounds: Sequence[int], device: torch.device) -> RecordGroups:
    """`bounds` has where each record begins, and where the last ends."""
    similar: dict[int, list[range]] = defaultdict(list)
    for start, stop in pairwise(bounds):
        similar[(stop - start).bit_length()].append(range(start, stop))
    groups, back, offset = [], np.empty(bounds[-1], np.int64), 0
    for records in similar.values():
        width = max(map(len, records))
        for record in records:
            back[record.start : record.stop] = np.arange(offset, offset + len(record))
            offset += width
        indices = np.array([own.start for own in records])[:, None] + np.arange(width)
        groups.append(torch.tensor(indices.clip(max=bounds[-1] - 1), device=device))
    return RecordGroups(groups, torch.tensor(back, device=device))
