"""This rank's place in the mesh."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor


class Ranks:
    """FSDP2 shards along the mesh's last dimension, and replicates along one before it."""

    def __init__(self, mesh: DeviceMesh, offload: bool) -> None:
        self.mesh = mesh
        self.device = torch.device(mesh.device_type)
        if mesh.device_type == "cuda":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.offloads = offload and mesh.device_type != "cpu"
        """Whether the shards are in host memory while the passes run elsewhere."""
        last = mesh.ndim - 1
        self.shards, self.index = mesh.size(last), mesh.get_local_rank(last)
        self.shard_group = mesh.get_group(last)
        self.replicas = mesh.size() // self.shards
        self.replica_group = mesh.get_group(0)


def shard_like(parameter: DTensor, whole: Tensor) -> Tensor:
    """This rank's part of a tensor that has the parameter's shape and that all ranks have."""
    mesh, placements = parameter.device_mesh, parameter.placements
    sharded = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return sharded.to(parameter.device, copy=True)  # a view would keep the whole in memory


def shard_gradient(parameter: Any) -> None:
    """A term of the loss on the DTensor itself, as a penalty is, may leave other placements."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements).contiguous()
