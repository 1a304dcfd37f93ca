"""How a run's ranks are arranged: the sizes of the axes of one device mesh."""

import math
from collections.abc import Mapping
from typing import NamedTuple

INNER_AXES = {"tensor": "tensor_parallel"}
"""The axes whose ranks work on the same samples, each with the setting that gives its size."""
AXES = {"stage": "pipeline_parallel", "replica": "replicas"} | INNER_AXES
"""The ranks that these leave over are the axis `shard`."""


class Layout(NamedTuple):
    """The mesh is stages x replicas x shards x the inner axes.

    Ranks that differ in a later axis are closer together. So the tensor axis, which communicates
    most, stays within a node if it can, and a pipeline's cuts are the first to leave.
    """

    ranks: int
    degrees: Mapping[str, int]
    """By axis. One that is left out has the size 1."""

    @property
    def tensor(self) -> int:
        return self.degrees.get("tensor", 1)

    @property
    def pipeline(self) -> int:
        return self.degrees.get("stage", 1)

    @property
    def replicas(self) -> int:
        return self.degrees.get("replica", 1)

    @property
    def sharing(self) -> int:
        """The ranks of a stage that work on the same samples."""
        return math.prod(self.degrees.get(axis, 1) for axis in INNER_AXES)

    @property
    def divides_ranks(self) -> bool:
        return self.ranks % math.prod(self.degrees.values()) == 0

    @property
    def data(self) -> int:
        """The ranks that split the batch. 1 for a layout that cannot run."""
        return self.ranks // (self.sharing * self.pipeline) if self.divides_ranks else 1

    @property
    def shards(self) -> int:
        """Among those, the ranks that share one copy of the state."""
        return max(1, self.data // self.replicas)

    @property
    def is_composed(self) -> bool:
        return math.prod(self.degrees.values()) > 1

    @property
    def sizes(self) -> dict[str, int]:
        """Of all axes, in the mesh's order."""
        outer = {"stage": self.pipeline, "replica": self.replicas, "shard": self.shards}
        return outer | {axis: self.degrees.get(axis, 1) for axis in INNER_AXES}

    def data_index(self, rank: int) -> int:
        """Which share of the batch the rank gets."""
        return rank // self.sharing % self.data


def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
