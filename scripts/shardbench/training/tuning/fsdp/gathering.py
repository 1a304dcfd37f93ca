"""Gathers the weights of a unit that have one dtype, with one collective."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.training.internals import private_torch
from shardbench.training.tuning.fsdp.ranks import Ranks
from shardbench.training.tuning.fsdp.streams import SideStream
from shardbench.training.tuning.fsdp.weight import Weight
from shardbench.training.tuning.gathered import Gathered


class Bundle:
    def __init__(self, weights: Sequence[Weight], ranks: Ranks, stream: SideStream) -> None:
        self.weights, self._ranks, self._stream = weights, ranks, stream
        self._dtype = weights[0].dtype
        shapes, sizes = [w.shape for w in weights], [w.shard_size for w in weights]
        self.memory = Gathered(shapes, sizes, self._dtype, ranks.shards)
        self._is_local = ranks.shards == 1 and not ranks.offloads
        self._by_rank: Tensor | None = None
        """The output of the all-gather that is under way."""

    @torch.no_grad()
    def start(self) -> None:
        if self._is_local or self._by_rank is not None:
            return
        ranks, sizes = self._ranks, self.memory.sizes
        shards = [weight.shard().reshape(-1) for weight in self.weights]
        by_rank = torch.empty(ranks.shards, sum(sizes), dtype=self._dtype, device=ranks.device)
        own = by_rank[ranks.index]
        lengths = []  # of each shard, and of the padding behind it
        for shard, size in zip(shards, sizes, strict=True):
            lengths += [len(shard), size - len(shard)]
        with self._stream.running(by_rank):
            _cast(own.split(lengths)[::2], shards)
            if ranks.shards > 1:
                dist.all_gather_into_tensor(by_rank.view(-1), own, group=ranks.shard_group)
        self._by_rank = by_rank

    @torch.no_grad()
    def finish(self) -> None:
        self.memory.allocate()
        if self._is_local:
            _cast(self.memory.wholes, [weight.shard() for weight in self.weights])
            return
        self.start()
        assert self._by_rank is not None
        self._stream.join()
        self.memory.copy_from(self._by_rank)
        self._by_rank = None

    def forget(self) -> None:
        if self._by_rank is not None:
            self._stream.join()
            self._by_rank = None


def _cast(targets: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
    """One kernel copies a list of tensors only if they have the same dtype."""
    by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, shard in zip(targets, shards, strict=True):
        same_targets, same_shards = by_dtype[shard.dtype]
        same_targets.append(target)
        same_shards.append(shard)
    for same_targets, same_shards in by_dtype.values():
        private_torch.foreach_copy_(same_targets, same_shards, non_blocking=True)
