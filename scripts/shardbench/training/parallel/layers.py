"""The layers of which each rank of a tensor-parallel group holds a part.

A model's layer becomes one of these by a change of its class, so that its parameters' names stay.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.training.checkpointing.state import Cut
from shardbench.training.parallel import collectives

TOKENS = -2
"""The dimension of the hidden states that sequence parallelism splits."""


class TensorGroup:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.index, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.padding: int | None = None
        """While a block runs on each rank's own tokens: how many the last ranks lack."""
        self._last_shared: tuple[Tensor, Tensor] | None = None

    def share(self, inputs: Tensor, is_gathered: bool) -> Tensor:
        """Layers with one input, as queries, keys and values, need one collective between them."""
        if self.padding is not None and is_gathered:
            return inputs
        if self._last_shared is None or self._last_shared[0] is not inputs:
            if self.padding is None:
                self._last_shared = inputs, collectives.share(inputs, self.group)
            else:
                self._last_shared = inputs, self.all_tokens(inputs)
        return self._last_shared[1]

    def sum(self, outputs: Tensor) -> Tensor:
        self._last_shared = None
        if self.padding is None:
            return collectives.add_up(outputs, self.group)
        return collectives.add_up_and_scatter(self._padded(outputs), self.group, TOKENS)

    def all_tokens(self, own: Tensor) -> Tensor:
        """For work that the ranks divide."""
        if self.padding is None:
            return own
        return self._unpadded(collectives.gather_to_share(own, self.group, TOKENS))

    def whole_tokens(self, own: Tensor) -> Tensor:
        """For work that every rank does."""
        return self._unpadded(collectives.gather(own, self.group, TOKENS))

    def own_tokens(self, whole: Tensor) -> Tensor:
        return collectives.scatter(self._padded(whole), self.group, TOKENS)

    def _padded(self, whole: Tensor) -> Tensor:
        return F.pad(whole, (0, 0, 0, self.padding)) if self.padding else whole

    def _unpadded(self, padded: Tensor) -> Tensor:
        return padded[..., : -self.padding, :].contiguous() if self.padding else padded


class _SplitLinear(nn.Linear):
    ranks: TensorGroup
    is_transposed: bool
    regrouping: Cut | None = None
    """For a layer that fuses matrices, and whose ranks hold its rows in their true order."""

    def own_outputs(self, shared: Tensor) -> Tensor:
        operands = [self.weight.T if self.is_transposed else self.weight, self.bias]
        if self.regrouping:
            for index, own in enumerate(operands):
                if own is not None:
                    whole = collectives.gather_to_share(own, self.ranks.group, 0)
                    operands[index] = self.regrouping.take(whole, self.ranks.index)
        return F.linear(shared, *operands)


class ColumnLinear(_SplitLinear):
    gets_all_tokens = False
    """Whether, under sequence parallelism, a module around it has gathered them."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.own_outputs(self.ranks.share(inputs, self.gets_all_tokens))


class GatheredLinear(_SplitLinear):
    def forward(self, inputs: Tensor) -> Tensor:
        own = self.own_outputs(collectives.share(inputs, self.ranks.group))
        return collectives.gather(own, self.ranks.group)


class RowLinear(_SplitLinear):
    scatters_input: bool

    def forward(self, inputs: Tensor) -> Tensor:
        if self.scatters_input:
            inputs = collectives.scatter(inputs, self.ranks.group)
        outputs = self.ranks.sum(F.linear(inputs, self.weight))
        return outputs if self.bias is None else outputs + self.bias


class VocabularyShard(NamedTuple):
    """A rank has consecutive tokens, as `torch.chunk` shares them out."""

    group: Any
    vocab: int

    @property
    def _per_rank(self) -> int:
        return math.ceil(self.vocab / dist.get_world_size(self.group))

    @property
    def tokens(self) -> range:
        start = dist.get_rank(self.group) * self._per_rank
        return range(start, min(start + self._per_rank, self.vocab))

    def whole(self, own: Tensor, dim: int) -> Tensor:
        """From a tensor with this rank's tokens along `dim`."""
        gathered = collectives.gather(collectives.padded(own, self._per_rank, dim), self.group, dim)
        return gathered.narrow(dim, 0, self.vocab).contiguous()

    def of_all_ranks(self, tensor: Tensor) -> Tensor:
        """(rank, *tensor.shape)"""
        return collectives.gather(tensor[None], self.group, 0)

    def own_targets(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Their columns in this rank's logits, and which of them it has. The others get 0."""
        columns = targets - self.tokens.start
        is_own = (columns >= 0) & (columns < len(self.tokens))
        return columns * is_own, is_own

    def combined(
        self, normalisers: Tensor, at_target: Tensor, is_own: Tensor
    ) -> tuple[Tensor, ...]:
        """Both for the whole vocabulary. The ranks exchange two numbers for each token."""
        by_rank = self.of_all_ranks(torch.stack([normalisers, at_target.where(is_own, 0)]))
        return by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0)


class LogitsLinear(nn.Linear):
    """It returns all the logits, unless its owner's loss takes this rank's share."""

    shard: VocabularyShard
    gathers = True

    def forward(self, inputs: Tensor) -> Tensor:
        own = F.linear(collectives.share(inputs, self.shard.group), self.weight, self.bias)
        return self.shard.whole(own, -1) if self.gathers else own


def look_up(
    table: nn.Embedding, shard: VocabularyShard, forward: Callable[[Tensor], Tensor], tokens: Tensor
) -> Tensor:
    """The `forward` of a split token table. The family's own may scale the rows."""
    rows, is_own = shard.own_targets(tokens)
    if not any(table.weight.stride()):  # a pipeline's pass on blanks, whose result is unused
        return forward(rows)
    # A token that no rank has must fail as it does in a whole table.
    rows = rows.where((tokens >= 0) & (tokens < shard.vocab), -1)
    return collectives.add_up(forward(rows).masked_fill(~is_own[..., None], 0), shard.group)
