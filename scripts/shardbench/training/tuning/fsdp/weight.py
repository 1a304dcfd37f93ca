"""This rank's place in the mesh, and each parameter of a sharded model in its two forms."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from shardbench.training.checkpointing.state import chunk
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.parallel import placement
from shardbench.training.parallel.expert_parallel import ExpertGroups

GIVEN_DTYPE = "given_dtype"
"""The attribute in which a parameter that has become its own fp32 master keeps its former dtype."""
KEEPS_DTYPE = "keeps_dtype"
"""The attribute which says that a parameter is never to become one."""

Place = tuple[nn.Module, str]
"""A module, and the name under which it holds a parameter."""


def device_of(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(mesh.device_type)


class Ranks:
    """FSDP2 shards along the mesh's last dimension, and replicates along one before it."""

    def __init__(
        self,
        mesh: DeviceMesh,
        offload: bool,
        layout: DeviceMesh | None = None,
        experts: ExpertGroups | None = None,
    ) -> None:
        """`layout` is the mesh of all ranks, if those of `mesh` have only a part of the model."""
        self.mesh, self.has_offload_policy, self.layout = mesh, offload, layout
        self.device = device_of(mesh)
        self.offloads = offload and mesh.device_type != "cpu"
        """Whether the shards are in host memory while the passes run elsewhere."""
        last = mesh.ndim - 1
        self.shards, self.index = mesh.size(last), mesh.get_local_rank(last)
        self.shard_group = mesh.get_group(last)
        self.replicas = mesh.size() // self.shards
        self.replica_group = mesh.get_group(0)
        self.experts, self.of_experts = experts, self
        if experts:  # fewer ranks shard them, but their gradient is still a mean over all of `mesh`
            self.of_experts = own = copy.copy(self)
            own.shards, own.index = experts.shards, experts.shard_index
            own.shard_group = experts.shard_group


def shard_like(parameter: DTensor, whole: Tensor) -> Tensor:
    """This rank's part of a tensor that has the parameter's shape and that all ranks have."""
    mesh, placements, own = parameter.device_mesh, parameter.placements, whole.detach()
    # Where FSDP2 shards what tensor parallelism has cut, it has a strided placement.
    for axis in sorted(range(mesh.ndim), key=lambda axis: type(placements[axis]) is not Shard):
        if (dim := getattr(placements[axis], "dim", None)) is not None:
            own = chunk(own, dim, mesh.size(axis), mesh.get_local_rank(axis))
    # A view would keep the whole in memory.
    own = own.to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    shape, stride = parameter.shape, parameter.stride()
    return DTensor.from_local(own, mesh, placements, shape=shape, stride=stride).to(
        parameter.device
    )


def shard_gradient(parameter: Any) -> None:
    """A term of the loss on the DTensor itself, as a penalty is, may leave other placements."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
        parameter.grad = gradient.redistribute(placements=parameter.placements).contiguous()


def places_of(model: nn.Module) -> dict[nn.Parameter, list[Place]]:
    """A tied parameter has several."""
    places: dict[nn.Parameter, list[Place]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((module, name))
    return places


class Weight:
    """`sharded` is the model's parameter, and holds the truth. `unsharded` stands in for it while
    its module runs, and is filled from it anew for every pass."""

    unsharded: nn.Parameter

    def __init__(
        self,
        places: list[Place],
        dtype: torch.dtype,
        reduce_dtype: torch.dtype | None,
        ranks: Ranks,
    ) -> None:
        """`dtype` is that of the passes."""
        self.places, self.dtype, self.reduce_dtype = places, dtype, reduce_dtype or dtype
        self._tables = [(private_fsdp.parameter_table(module), name) for module, name in places]
        self.sharded: nn.Parameter = getattr(*places[0])
        self.shape = structure.shape_in_passes(self.sharded)
        own = placement.of(self.sharded)
        self.summed_over = own.summed_over if own else ()
        self.may_be_lent = self.shape == self.sharded.shape and not self.summed_over
        """A rank's part would pass for the whole weight, and a whole gradient for a part."""
        self.ranks = ranks.of_experts if own and own.experts is not None else ranks
        """Those that shard it."""
        shard = private_fsdp.shard_of(self.sharded)
        self.is_by_rows = shard.shape[1:] != self.shape[1:]
        """Whether a shard has some rows of each matrix of a stack."""
        self.shard_size = shard.numel()  # every rank has all of a scalar
        """With the padding that makes it the same on all ranks."""
        if self.shape and not self.is_by_rows:
            self.shard_size = math.ceil(self.shape[0] / self.ranks.shards) * self.shape[1:].numel()
        self.is_held = False
        """Whether a backward pass has gone by that did not reduce its gradient."""
        self._held: Tensor | None = None

    def by_shard(self, unsharded: Tensor) -> Tensor:
        """[shards, matrices, size]: a view, for a weight that is sharded by rows."""
        return unsharded.view(self.shape[0], self.ranks.shards, -1).transpose(0, 1)

    def place_in(self, memory: Tensor) -> None:
        # Through `data` it has its own count of writes, so that autograd sees no gather as one.
        self.unsharded = nn.Parameter(memory.data, self.sharded.requires_grad)
        self._memory = memory

    def shard(self) -> Tensor:
        """This rank's values. `load_state_dict(assign=True)` may have replaced the parameter."""
        table, name = self._tables[0]
        found = table.get(name)
        if found is not self.sharded and found is not self.unsharded and found is not None:
            if not isinstance(found, DTensor) or found.shape != self.sharded.shape:
                owner = type(self.places[0][0]).__name__
                raise RuntimeError(
                    f"{owner}.{name} was replaced after the model was sharded, by a tensor that is "
                    "not sharded like it. Change the model first, and shard it afterwards"
                )
            for key in {placement.ATTRIBUTE, structure.PART_SHAPE} & vars(self.sharded).keys():
                vars(found)[key] = vars(self.sharded)[key]
            self.sharded = found  # type: ignore[assignment]
        return private_fsdp.shard_of(self.sharded)

    def show(self) -> None:
        if self.unsharded.requires_grad != self.sharded.requires_grad:
            self.unsharded.requires_grad_(self.sharded.requires_grad)
            is_narrow = self.sharded.itemsize < torch.float32.itemsize
            if self.sharded.requires_grad and is_narrow and not vars(self.sharded).get(KEEPS_DTYPE):
                # It was frozen so far, and now becomes a master. Optimizers know the object.
                with torch.inference_mode(False):
                    master = nn.Parameter(self.sharded.detach().float())
                vars(master).update(vars(self.sharded))
                torch.utils.swap_tensors(self.sharded, master)
        if self.unsharded.data_ptr() != self._memory.data_ptr():  # a pass has set its `data`
            self.unsharded.data = self._memory
        self.put(self.unsharded)

    def put(self, parameter: Tensor) -> None:
        for table, name in self._tables:
            if name in table:
                table[name] = parameter

    @property
    def is_trained(self) -> bool:
        """The same on every rank, unlike whether it has a gradient."""
        return (self.unsharded.requires_grad or self.is_held) and self.shard_size > 0

    def take_gradient(self) -> Tensor | None:
        """This rank's unsharded gradient, of all backward passes since it was last taken."""
        gradient, self.unsharded.grad = self.unsharded.grad, None
        held, self._held, self.is_held = self._held, None, False
        if gradient is None:
            return held
        gradient = gradient.to_dense().to(self.reduce_dtype)
        return gradient if held is None else held.add_(gradient)

    def hold_gradient(self) -> None:
        is_first = self._held is None
        gradient = self.take_gradient()
        if gradient is not None and is_first:
            gradient = gradient.clone()  # the next replay of a CUDA graph would overwrite it
        self._held, self.is_held = gradient, True


class Loan:
    """Unsharded weights in the hands of the user's program, outside any pass.

    FSDP2 leaves the weights outside the blocks gathered after a forward pass, and programs rely on
    that, for a head that they apply themselves. It loses what they write to them. We keep that.
    """

    def __init__(
        self,
        weights: Sequence[Weight],
        lent: Sequence[nn.Parameter],
        words: Sequence[Tensor],
    ) -> None:
        """Makes the modules' attributes give `lent`. `parameters()` still gives the shards.

        A write through `data` leaves no trace but in the values. To find those too, pass each
        tensor's memory in `words`. That costs a wait for the device when the loan ends.
        """
        self._weights, self._lent, self._words = weights, lent, words
        self._memory = [tensor.data for tensor in lent]
        self._writes = [private_torch.writes_to(tensor) for tensor in lent]
        self._were_trained = [tensor.requires_grad for tensor in lent]
        self._checksums = self._checksum() if words else None
        for weight, tensor in zip(weights, lent, strict=True):
            for module, name in weight.places:
                vars(module)[name] = tensor

    def _checksum(self) -> Tensor:
        return torch.stack([words.sum() for words in self._words])

    @torch.no_grad()
    def end(self) -> None:
        differs = [False] * len(self._lent)
        if self._checksums is not None:
            differs = (self._checksum() != self._checksums).tolist()
        for index, (weight, tensor) in enumerate(zip(self._weights, self._lent, strict=True)):
            for module, name in weight.places:
                vars(module).pop(name, None)
                table = private_fsdp.parameter_table(module)
                if table.get(name) is tensor:
                    table[name] = weight.sharded
            if tensor.requires_grad != self._were_trained[index]:
                weight.sharded.requires_grad_(tensor.requires_grad)
                tensor.requires_grad_(self._were_trained[index])
            memory = self._memory[index]
            is_moved = tensor.data_ptr() != memory.data_ptr()
            if is_moved:
                memory.copy_(tensor)
                tensor.data = memory
            if is_moved or differs[index] or private_torch.writes_to(tensor) != self._writes[index]:
                shard = private_fsdp.shard_of(weight.sharded)
                own, ranks = memory, weight.ranks
                if weight.shape:
                    own = chunk(memory, int(weight.is_by_rows), ranks.shards, ranks.index)
                own = own.to(shard.device)
                # An element that is as it was lent keeps the digits that only its master has.
                shard.copy_(torch.where(own == shard.to(own.dtype), shard, own))
