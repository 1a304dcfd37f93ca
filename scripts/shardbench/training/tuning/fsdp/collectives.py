"""Gathers a unit's weights with one collective, and reduces their gradients with another.

As under FSDP2, the ranks' gradients are averaged in the policy's `reduce_dtype`, by default that of
the passes, and those of several micro-batches are summed in the precision of the shards.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.parallel.collectives import sum_in_place
from shardbench.training.tuning.fsdp.weight import Ranks, Weight, shard_gradient
from shardbench.training.tuning.scheduler import Gathered


class SideStream:
    """On a CPU, the work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._in_use: list[object] = []

    @contextmanager
    def running(self, *tensors: object) -> Iterator[None]:
        """The work inside follows all that was asked of the current stream so far.

        `tensors` are those of the current stream that it uses. They are held until `join`, or the
        allocator would hand out their memory again while the work still needs it.
        """
        if self._stream is None:
            yield
            return
        self._in_use += tensors
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """The current stream waits for the work."""
        if self._stream is not None and self._in_use:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._in_use = []

    def synchronize(self) -> None:
        """The host waits for the work."""
        if self._stream is not None:
            self._stream.synchronize()
            self._in_use = []


class FsdpBundle:
    def __init__(self, weights: Sequence[Weight], stream: SideStream) -> None:
        """The weights have one dtype, and the same ranks shard them in the same way."""
        ranks = weights[0].ranks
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
        own = by_rank[ranks.index]  # [sum(sizes)], so the all-gather works in place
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
            _cast(self.memory.unsharded, [weight.shard() for weight in self.weights])
            return
        self.start()
        assert self._by_rank is not None
        self._stream.join()
        if self.weights[0].is_by_rows:
            parts = self._by_rank.split(self.memory.sizes, 1)
            for weight, whole, part in zip(self.weights, self.memory.unsharded, parts, strict=True):
                weight.by_shard(whole).copy_(part.unflatten(1, (len(whole), -1)))
        else:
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


_ROW_ALIGNMENT = 8  # in elements


@dataclass
class _Reduction:
    weights: tuple[Weight, ...]
    settings: private_fsdp.ModuleSettings
    own: Tensor
    """[size + marks]: this rank's shard of each gradient, and then whether any rank had each.

    A weight that no rank has used keeps None as its gradient, so that no optimizer moves it."""
    used_here: set[Weight]


class FsdpReducer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._network, self._to_host = SideStream(ranks.device), SideStream(ranks.device)
        self._pending: list[_Reduction] = []
        self._unshared: dict[tuple[Weight, ...], _Reduction] = {}
        """Sums over this replica only, under `set_requires_all_reduce(False)`."""

    @torch.no_grad()
    def reduce(
        self, bundles: Iterable[Sequence[Weight]], settings: private_fsdp.ModuleSettings
    ) -> None:
        """With one collective for each bundle. Every rank must pass the same weights."""
        self._add_pending()
        for weights in bundles:
            self._start(weights, settings)

    def _start(self, weights: Sequence[Weight], settings: private_fsdp.ModuleSettings) -> None:
        ranks, gradients = weights[0].ranks, {}
        for weight in weights:
            if (gradient := weight.take_gradient()) is not None:
                gradients[weight] = gradient
        for axis in sorted({axis for weight in gradients for axis in weight.summed_over}):
            assert self._ranks.layout is not None
            parts = [own for weight, own in gradients.items() if axis in weight.summed_over]
            sum_in_place(parts, self._ranks.layout.get_group(axis))
        is_alone = ranks.shards * ranks.replicas == 1
        if is_alone and not settings.divisor and not settings.all_reduce_hook:
            if gradients and ranks.mesh.size() > 1:  # an expert's, which has all ranks' tokens
                private_torch.foreach_mul_(list(gradients.values()), 1 / ranks.mesh.size())
            self._add(gradients)
            return
        by_rank = self._pack(weights, gradients)
        reduction = _Reduction(tuple(weights), settings, by_rank[ranks.index], set(gradients))
        earlier = self._unshared.pop(reduction.weights, None)
        divisor = settings.divisor or ranks.mesh.size()
        with self._network.running(by_rank, earlier):
            if by_rank.dtype == torch.float16:  # the sum might overflow
                by_rank /= divisor
            if ranks.shards > 1:
                dist.reduce_scatter_tensor(reduction.own, by_rank.view(-1), group=ranks.shard_group)
            if by_rank.dtype != torch.float16:
                reduction.own /= divisor
            if earlier:
                reduction.own += earlier.own
                reduction.used_here |= earlier.used_here
        if ranks.replicas > 1 and not settings.all_reduces:
            self._network.join()
            reduction.own = reduction.own.clone()  # frees the other ranks' rows
            self._unshared[reduction.weights] = reduction
        else:
            self._share(reduction)

    def _pack(self, weights: Sequence[Weight], gradients: dict[Weight, Tensor]) -> Tensor:
        """[shards, size]: row r has shard r of every gradient, and then the marks of use."""
        shards, dtype, device = weights[0].ranks.shards, weights[0].reduce_dtype, self._ranks.device
        size = sum(weight.shard_size for weight in weights)
        padding = -(size + len(weights)) % _ROW_ALIGNMENT
        marks = torch.ones(shards, len(weights) + padding, dtype=dtype, device=device)
        parts = []
        for index, weight in enumerate(weights):
            gradient = gradients.get(weight)
            if gradient is None:
                gradient = torch.zeros(weight.shape, dtype=dtype, device=device)
                marks[:, index] = 0
            parts.append(gradient.contiguous() if weight.shape else gradient.repeat(shards))
        by_rank = torch.empty(shards, size + marks.shape[1], dtype=dtype, device=device)
        if weights[0].is_by_rows:
            targets = by_rank[:, :size].split([weight.shard_size for weight in weights], 1)
            for weight, target, part in zip(weights, targets, parts, strict=True):
                target.unflatten(1, (len(part), -1)).copy_(weight.by_shard(part))
            by_rank[:, size:] = marks
        else:
            private_torch.pack_by_rank([*parts, marks], by_rank)
        return by_rank

    def _share(self, reduction: _Reduction) -> None:
        with self._network.running(reduction.own):
            if self._ranks.replicas > 1:
                dist.all_reduce(reduction.own, group=self._ranks.replica_group)
            if hook := reduction.settings.all_reduce_hook:
                hook(reduction.own[: sum(weight.shard_size for weight in reduction.weights)])
        self._pending.append(reduction)

    def _add_pending(self) -> None:
        pending, self._pending = self._pending, []
        for reduction in pending:
            self._network.join()
            self._add(self._unpack(reduction))

    def _unpack(self, reduction: _Reduction) -> dict[Weight, Tensor]:
        weights = reduction.weights
        sizes = [weight.shard_size for weight in weights]
        *pieces, marks = reduction.own.split([*sizes, len(reduction.own) - sum(sizes)])
        is_used = [True] * len(weights)
        if len(reduction.used_here) < len(weights):  # only then does the host wait for the marks
            is_used = marks[: len(weights)].bool().tolist()
        gradients = {}
        for weight, piece, used in zip(weights, pieces, is_used, strict=True):
            if used:
                shard = private_fsdp.shard_of(weight.sharded)
                gradients[weight] = piece[: shard.numel()].view(shard.shape)
        return gradients

    def _add(self, gradients: dict[Weight, Tensor]) -> None:
        """Each gradient has the shape of its weight's shard."""
        first_targets, first, further_targets, further = [], [], [], []
        for weight, gradient in gradients.items():
            parameter = weight.sharded
            if parameter.grad is None:
                # New memory, since the program may have kept the last step's gradient.
                shard = private_fsdp.shard_of(parameter)
                target = torch.empty_like(shard, pin_memory=self._ranks.offloads)
                parameter.grad = private_fsdp.sharded_like(parameter, target)
                first_targets.append(target)
                first.append(gradient)
            else:
                shard_gradient(parameter)
                further_targets.append(private_fsdp.shard_of(parameter.grad))
                further.append(gradient)
        if self._ranks.offloads:
            self._to_host.join()
            with self._to_host.running(gradients):
                for target, gradient in zip(first_targets, first, strict=True):
                    target.copy_(gradient, non_blocking=True)
                for target, gradient in zip(further_targets, further, strict=True):
                    total = target.to(gradient.device, non_blocking=True).add_(gradient)
                    target.copy_(total, non_blocking=True)
        else:
            if first:
                private_torch.foreach_copy_(first_targets, first)
            if further:
                private_torch.foreach_add_(further_targets, further)
        for weight in gradients:
            for hook in private_fsdp.post_accumulate_grad_hooks(weight.sharded):
                self._wait_for_the_host()
                hook(weight.sharded)

    def _wait_for_the_host(self) -> None:
        if self._ranks.offloads:
            self._to_host.synchronize()

    @torch.no_grad()
    def wait(self) -> None:
        """Afterwards the parameters have every gradient that the settings allow to be shared."""
        self._add_pending()
        for reduction in list(self._unshared.values()):
            if reduction.settings.all_reduces:
                self._share(self._unshared.pop(reduction.weights))
                self._add_pending()
        self._wait_for_the_host()

    def abandon(self) -> None:
        """Drops what a backward pass that failed has left under way."""
        self._network.join()
        self._pending = []
        self._wait_for_the_host()
