"""Applies a function to whole matrices that ranks hold in pieces: once each, by one of its holders.

The others send that owner their pieces, and get the same pieces of the result back. So all ranks
work at once on different matrices, and a rank that holds a whole one, such as an expert, sends
nothing. Every rank derives the same schedule from the shapes alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

_MOST_ELEMENTS = 1 << 26  # that an owner has at a time, unless one matrix is larger
_DTYPE = torch.bfloat16


class Piece(NamedTuple):
    """A box in a stack of (matrix, row, column), or of (matrix, element)."""

    rank: int
    box: tuple[range, ...]
    offset: int = 0
    """Where its elements begin in the rank's own part of the stack."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))

    def of(self, stack: Tensor) -> Tensor:
        shaped = stack.flatten(len(self.box) - 1)
        return shaped[tuple(slice(side.start, side.stop) for side in self.box)]


@dataclass(frozen=True, eq=False)  # the functions that make one are cached, so identity will do
class Holders:
    """Who holds what of a stack of matrices. A lone matrix is a stack of one."""

    shape: tuple[int, int, int]
    pieces: tuple[Piece, ...]
    group: Any = None
    """It has all of them. None is the default group."""


def _as_stack(shape: Sequence[int]) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), shape[-2], shape[-1]


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


@cache
def in_ranges(
    shape: tuple[int, ...], ranges: tuple[tuple[int, range], ...], group: Any = None
) -> Holders:
    """Each of these ranks holds a range of the flattened elements, which may reach beyond them."""
    count, rows, columns = stack = _as_stack(shape)
    size, pieces = rows * columns, []
    for rank, held in ranges:
        start, end = max(held.start, 0), min(held.stop, count * size)
        # The rest of a matrix, whole ones, and the beginning of another.
        cuts = sorted({start, min(end, start + -start % size), max(start, end - end % size), end})
        for low, high in pairwise(cuts if start < end else ()):
            matrices = range(low // size, (high - 1) // size + 1)
            box = matrices, range(low % size, (high - 1) % size + 1)
            pieces.append(Piece(rank, box, low - start))
    return Holders(stack, tuple(pieces), group)


def holders_of(tensor: Tensor) -> Holders:
    """A plain tensor is this rank's alone."""
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        group = mesh.get_group() if mesh.ndim == 1 else None
        return _on_mesh(tuple(tensor.shape), mesh, tuple(tensor.placements), group)
    return in_ranges(tuple(tensor.shape), ((own_rank(), range(tensor.numel())),))


@cache
def _on_mesh(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...], group: Any) -> Holders:
    stack, pieces = _as_stack(shape), []
    # FSDP2's strided kind of shard cuts what tensor parallelism has cut before.
    axes = [axis for axis, along in enumerate(placements) if not along.is_replicate()]
    axes.sort(key=lambda axis: type(placements[axis]) is not Shard)
    ranks = mesh.mesh
    places = torch.ones_like(ranks).nonzero().tolist()
    for rank, place in zip(ranks.flatten().tolist(), places, strict=True):
        box = list(map(range, stack))
        for axis in axes:
            dim = placements[axis].dim + len(stack) - len(shape)
            length = math.ceil(len(box[dim]) / mesh.size(axis))
            box[dim] = box[dim][place[axis] * length : (place[axis] + 1) * length]
        if all(box):
            pieces.append(Piece(rank, tuple(box)))
    return Holders(stack, tuple(pieces), group)


@cache
def _batches(holders: Holders) -> list[Holders]:
    """The stack in runs of matrices that have the same holders."""
    _, rows, columns = holders.shape
    ends = {end for piece in holders.pieces for end in (piece.box[0].start, piece.box[0].stop)}
    most = max(1, _MOST_ELEMENTS // (rows * columns))
    cuts = sorted(ends.union(*(range(low, high, most) for low, high in pairwise(sorted(ends)))))
    batches = []
    for low, high in pairwise(cuts):
        pieces = []
        for rank, (matrices, *others), offset in holders.pieces:
            if low in matrices:
                skipped = (low - matrices.start) * math.prod(map(len, others))
                pieces.append(Piece(rank, (range(high - low), *others), offset + skipped))
        batches.append(Holders((high - low, rows, columns), tuple(pieces)))
    return batches


class _Task(NamedTuple):
    stack: int
    batch: Holders
    owner: int
    own: list[Piece]
    """This rank's."""
    sources: frozenset[Piece]
    """Of those that several ranks hold, only the nearest to the owner is sent."""


@lru_cache(maxsize=256)
def _rounds(stacks: tuple[Holders, ...], rank: int) -> list[list[_Task]]:
    """This rank's tasks. The dearest matrices go first, each to its holder with the least work."""
    batches = [(index, batch) for index, own in enumerate(stacks) for batch in _batches(own)]
    work: Counter[int] = Counter()
    elements: Counter[int] = Counter()
    rounds: dict[int, list[_Task]] = defaultdict(list)
    for index, batch in sorted(batches, key=lambda entry: -_work(entry[1])):
        owner = min((piece.rank for piece in batch.pieces), key=work.__getitem__)
        if own := [piece for piece in batch.pieces if piece.rank == rank]:
            farthest_first = sorted(batch.pieces, key=lambda piece: -abs(piece.rank - owner))
            nearest = {piece.box: piece for piece in farthest_first}.values()
            sources = frozenset(piece for piece in nearest if rank in (owner, piece.rank))
            task = _Task(index, batch, owner, own, sources)
            rounds[elements[owner] // _MOST_ELEMENTS].append(task)
        work[owner] += _work(batch)
        elements[owner] += math.prod(batch.shape)
    return [rounds[number] for number in sorted(rounds)]


def _work(batch: Holders) -> int:
    return math.prod(batch.shape) * min(batch.shape[1:])


def apply(
    function: Callable[[Tensor], Tensor],
    stacks: Sequence[Holders],
    read: Callable[[int, slice], Tensor],
    device: torch.device,
) -> Iterator[tuple[int, slice, Tensor]]:
    """All holders must call it, and exhaust it. `function` gets and gives a stack in bf16.

    `read` is asked once for each range of this rank's flattened part of a stack, which it gets by
    its index. The results come in the same form.
    """
    rank, groups = own_rank(), {holders.group for holders in stacks}
    group = groups.pop() if len(groups) == 1 else None
    for tasks in _rounds(tuple(stacks), rank):
        owned = [task for task in tasks if task.owner == rank]
        mine = [(task, piece) for task in tasks for piece in task.own]
        sources = [(t, piece) for t in owned for piece in t.batch.pieces if piece in t.sources]
        outgoing = []
        for task, piece in mine:
            values = read(task.stack, slice(piece.offset, piece.offset + piece.size))
            if piece in task.sources:
                outgoing.append((task.owner, values.to(device, _DTYPE)))
        incoming = _exchange(outgoing, [(own.rank, own.size) for _, own in sources], device, group)

        outgoing = []
        for task in owned:
            stack = torch.empty(task.batch.shape, dtype=_DTYPE, device=device)
            for piece in filter(task.sources.__contains__, task.batch.pieces):
                piece.of(stack).copy_(next(incoming).view(*map(len, piece.box)))
            result = function(stack).contiguous()
            outgoing += [(piece.rank, piece.of(result).flatten()) for piece in task.batch.pieces]
        incoming = _exchange(outgoing, [(t.owner, piece.size) for t, piece in mine], device, group)
        for (task, piece), values in zip(mine, incoming, strict=True):
            yield task.stack, slice(piece.offset, piece.offset + piece.size), values


def _exchange(
    outgoing: Sequence[tuple[int, Tensor]],
    expected: Sequence[tuple[int, int]],
    device: torch.device,
    group: Any,
) -> Iterator[Tensor]:
    """Vectors go to their ranks, in one message each. Gives those expected, by rank and size."""
    vectors, sizes, rank = defaultdict(list), defaultdict(list), own_rank()
    for peer, vector in outgoing:
        vectors[peer].append(vector)
    for peer, size in expected:
        sizes[peer].append(size)
    arrived = {rank: iter(vectors.pop(rank, []))}
    messages = [dist.P2POp(dist.isend, torch.cat(own), to, group) for to, own in vectors.items()]
    for peer in sizes.keys() - {rank}:
        buffer = torch.empty(sum(sizes[peer]), dtype=_DTYPE, device=device)
        messages.append(dist.P2POp(dist.irecv, buffer, peer, group))
        arrived[peer] = iter(buffer.split(sizes[peer]))
    for request in dist.batch_isend_irecv(messages) if messages else ():
        request.wait()
    return (next(arrived[peer]) for peer, _ in expected)
