"""The state of a rank's stages as named pieces. Frozen weights are no part of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardbench.engines.mesh.part import Part
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.plain_source import Shards, TorchSource
from shardbench.training.checkpointing.state import Unit
from shardbench.training.optim.master import MasterOptimizer, local


class MeshSource(TorchSource):
    def __init__(self, optimizer: MasterOptimizer, part: Part) -> None:
        self.device = optimizer.device
        self.optimizer, self._part, self._partition = optimizer, part, part.partition
        self._placements = part.partition.placements

    def units(self) -> Iterator[Unit]:
        for parameter, master, _ in self.optimizer.masters():
            own = self._placements[parameter]
            shard, optimizer = master, self.optimizer.inner
            if isinstance(master, DTensor):  # under `tuned.fully_shard` it is the parameter itself
                shard = local(master.detach())
                optimizer = Shards(optimizer, parameter, shard)
            yield Unit(shard, own.spans(shard), optimizer, own.copy)
        yield from self._partition.buffer_units()

    def buffers(self) -> dict[str, Tensor]:
        return {} if self._partition.stages else state.persistent_buffers(self._part.network)

    def header(self) -> dict[str, Any]:
        return {
            "groups": state.group_settings(self.optimizer),
            "scaling": self.optimizer.loss_scale.state,
            "pretrained": self._part.pretrained,
        } | self._partition.header()

    def restore(self, header: Mapping[str, Any]) -> None:
        self.optimizer.loss_scale.restore(header.get("scaling"))
