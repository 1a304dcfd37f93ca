"""The state of a rank's stages as named pieces. Frozen weights are no part of it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.engines.mesh.part import Part, Placement
from shardbench.engines.mesh.pipeline import PipelineStage
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.plain_source import Shards, TorchSource
from shardbench.training.checkpointing.state import Span, Unit
from shardbench.training.optim.master import MasterOptimizer, local


class MeshSource(TorchSource):
    def __init__(
        self,
        optimizer: MasterOptimizer,
        parts: Sequence[Part],
        placements: Mapping[nn.Parameter, Placement],
    ) -> None:
        self.device = optimizer.device
        self.optimizer, self._parts, self._placements = optimizer, parts, placements

    def units(self) -> Iterator[Unit]:
        for parameter, master, _ in self.optimizer.masters():
            name, start, copy, _ = self._placements[parameter]
            shard, optimizer = master, self.optimizer.inner
            if isinstance(master, DTensor):  # under `tuned.fully_shard` it is the parameter itself
                shard = local(master.detach())
                optimizer = Shards(optimizer, parameter, shard)
            length = shard.numel()
            span = Span(name, tuple(parameter.shape), start if length else 0, length, 0)
            yield Unit(shard, [span], optimizer, copy)

        for part in self._parts:
            if isinstance(part.root, PipelineStage):  # only its own ranks update a stage's buffers
                axes = [axis for axis in part.mesh.mesh_dim_names or () if axis != "stage"]
                for name in part.root.buffer_names:
                    unit = state.unsharded(name, part.network.get_buffer(name))
                    yield unit._replace(copy=part.place_among(axes), is_buffer=True)

    def buffers(self) -> dict[str, Tensor]:
        part = self._parts[0]
        return state.persistent_buffers(part.network) if part.root is part.network else {}

    def header(self) -> dict[str, Any]:
        return {
            "groups": state.group_settings(self.optimizer),
            "scaling": self.optimizer.loss_scale.state,
            "pretrained": self._parts[0].pretrained,
            "cuts": {name: cut._asdict() for name, cut in self._parts[0].cuts.items()},
        }

    def restore(self, header: Mapping[str, Any]) -> None:
        self.optimizer.loss_scale.restore(header.get("scaling"))
