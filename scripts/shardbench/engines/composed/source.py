"""The state of a rank's stages as named pieces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from shardbench.engines.composed.part import Part
from shardbench.engines.native.torch_source import OptimizerSource
from shardbench.training.checkpointing.state import Unit
from shardbench.training.optim.master import MasterOptimizer


class ComposedSource(OptimizerSource):
    def __init__(
        self,
        optimizer: MasterOptimizer,
        parts: Mapping[nn.Parameter, Part],
        copies: Mapping[nn.Parameter, tuple[int, int]],
        shard: tuple[int, int],
    ) -> None:
        """Each pair is this rank's index and the count: among the ranks that have the same values,
        and among those that FSDP2 shards over."""
        self._first_part = next(iter(parts.values()))
        super().__init__(self._first_part.stage.network, optimizer)  # it has all the buffers
        self._parts, self._copies, self._shard = parts, copies, shard

    def units(self) -> Iterator[Unit]:
        index, shards = self._shard
        for parameter, master, _ in self._optimizer.masters():
            # It is sharded by rows, as torch.chunk splits them.
            start = index * math.ceil(len(parameter) / shards) * parameter.shape[1:].numel()
            spans = self._parts[parameter].names.spans(parameter, start, master.numel(), 0)
            yield Unit(master, spans, self._optimizer.inner, self._copies[parameter])

    def header(self) -> dict[str, Any]:
        part = self._first_part
        cuts = {name: cut._asdict() for name, cut in part.cuts.items()}
        return super().header() | {"pretrained": part.pretrained, "cuts": cuts}
