"""How a run's ranks are arranged: the sizes of the axes of one device mesh."""

import math
from collections.abc import Mapping
from typing import NamedTuple

INNER_AXES = {"tensor": "tensor_parallel"}
"""The axes whose ranks work on the same samples, each with the setting that gives its size."""
WITHIN_SHARD = {"context": "context_parallel", "expert": "expert_parallel"}
"""These are no dimensions of the mesh. Their groups are among the ranks that shard the state."""
AXES = {"stage": "pipeline_parallel", "replica": "replicas"} | INNER_AXES | WITHIN_SHARD
"""The ranks that these leave over are the axis `shard`."""


class Layout(NamedTuple):
    """The mesh is stages x replicas x shards x the inner axes.

    Ranks that differ in a later axis are closer together. So the tensor axis, which communicates
    most, stays within a node if it can, and a pipeline's cuts are the first to leave.
    """

    ranks: int
    degrees: Mapping[str, int]
    """By axis. One that is left out has the size 1."""

    def degree(self, axis: str) -> int:
        return self.degrees.get(axis, 1)

    @property
    def tensor(self) -> int:
        return self.degree("tensor")

    @property
    def context(self) -> int:
        return self.degree("context")

    @property
    def pipeline(self) -> int:
        return self.degree("stage")

    @property
    def replicas(self) -> int:
        return self.degree("replica")

    @property
    def expert(self) -> int:
        return self.degree("expert")

    @property
    def sharing(self) -> int:
        """The ranks of a stage that work on the same samples. They are neighbours."""
        return self.context * math.prod(map(self.degree, INNER_AXES))

    @property
    def divides_ranks(self) -> bool:
        """The axes within `shard` each divide it by themselves, so their groups may overlap."""
        others = math.prod(size for axis, size in self.degrees.items() if axis not in WITHIN_SHARD)
        return all(self.ranks % (others * self.degree(axis)) == 0 for axis in WITHIN_SHARD)

    @property
    def data(self) -> int:
        """The ranks that split the batch. 1 for a layout that cannot run."""
        return self.ranks // (self.sharing * self.pipeline) if self.divides_ranks else 1

    @property
    def shards(self) -> int:
        """The ranks that share one copy of the state: they split the batch, or a sample."""
        return max(1, self.data // self.replicas) * self.context

    @property
    def is_composed(self) -> bool:
        return math.prod(self.degrees.values()) > 1

    @property
    def sizes(self) -> dict[str, int]:
        """Of the mesh's dimensions, in their order."""
        outer = {"stage": self.pipeline, "replica": self.replicas, "shard": self.shards}
        return outer | {axis: self.degree(axis) for axis in INNER_AXES}

    def with_each_size(self, axis: str) -> list["Layout"]:
        """Those that divide the ranks, of the layouts that differ from it only in this axis."""
        found = [Layout(self.ranks, {**self.degrees, axis: size}) for size in divisors(self.ranks)]
        return [layout for layout in found if layout.divides_ranks]

    def data_index(self, rank: int) -> int:
        """Which share of the batch the rank gets."""
        return rank // self.sharing % self.data


def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
