"""A toy engine: every rank holds the whole model, and they average their gradients."""

import torch
import torch.distributed as dist

from shardbench.engines.mesh.engine import MeshEngine


class ReplicaEngine(MeshEngine):
    def __init__(self, setup):
        super().__init__(setup)
        self._dtype = getattr(torch, setup.settings.reduce_dtype)

    def train_step(self, step, lr, mark):
        update = super().train_step(step, lr, mark)
        total = update.loss.to(self._dtype)
        dist.all_reduce(total)
        return update._replace(loss=total / dist.get_world_size())

    def in_force(self):
        columns = super().in_force() | {"reduce_dtype": str(self._dtype).removeprefix("torch.")}
        del columns["replicas"]  # this engine's layout is no setting
        return columns
