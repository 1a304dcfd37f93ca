"""One parameter of a sharded model, in its two forms."""

import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.training.internals import private_fsdp

GIVEN_DTYPE = "given_dtype"
"""The attribute in which a parameter that has become its own fp32 master keeps its former dtype."""

Place = tuple[nn.Module, str]
"""A module, and the name under which it holds a parameter."""


def places_of(model: nn.Module) -> dict[nn.Parameter, list[Place]]:
    """A tied parameter has several."""
    places: dict[nn.Parameter, list[Place]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(parameter, []).append((module, name))
    return places


class Weight:
    """`sharded` is the model's parameter, and holds the truth. `whole` stands in for it while its
    module runs, and is filled from it anew for every pass."""

    whole: nn.Parameter

    def __init__(self, places: list[Place], dtype: torch.dtype, ranks: int) -> None:
        """`dtype` is that of the passes."""
        self.places, self.dtype = places, dtype
        self._tables = [(private_fsdp.parameter_table(module), name) for module, name in places]
        self.sharded: nn.Parameter = getattr(*places[0])
        self.shape = self.sharded.shape
        self.shard_size = 1  # every rank has all of a scalar
        """With the padding that makes it the same on all ranks."""
        if self.shape:
            self.shard_size = math.ceil(self.shape[0] / ranks) * self.shape[1:].numel()
        self.is_held = False
        """Whether a backward pass has gone by that did not reduce its gradient."""
        self._held: Tensor | None = None

    def place_in(self, memory: Tensor) -> None:
        # Through `data` it has its own count of writes, so that autograd sees no gather as one.
        self.whole = nn.Parameter(memory.data, self.sharded.requires_grad)
        self._memory = memory

    def shard(self) -> Tensor:
        """This rank's values. `load_state_dict(assign=True)` may have replaced the parameter."""
        table, name = self._tables[0]
        found = table.get(name)
        if found is not self.sharded and found is not self.whole and found is not None:
            if not isinstance(found, DTensor) or found.shape != self.shape:
                owner = type(self.places[0][0]).__name__
                raise RuntimeError(
                    f"{owner}.{name} was replaced after the model was sharded, by a tensor that is "
                    "not sharded like it. Change the model first, and shard it afterwards"
                )
            self.sharded = found  # type: ignore[assignment]
        return private_fsdp.shard_of(self.sharded)

    def show(self) -> None:
        if self.whole.requires_grad != self.sharded.requires_grad:
            self._follow_freezing()
        if self.whole.data_ptr() != self._memory.data_ptr():  # a pass has assigned to its `data`
            self.whole.data = self._memory
        self.put(self.whole)

    def put(self, parameter: Tensor) -> None:
        for table, name in self._tables:
            if name in table:
                table[name] = parameter

    def _follow_freezing(self) -> None:
        self.whole.requires_grad_(self.sharded.requires_grad)
        if self.sharded.requires_grad and self.sharded.itemsize < torch.float32.itemsize:
            # It was frozen from the start, and now becomes a master. Optimizers know the object.
            with torch.inference_mode(False):
                master = nn.Parameter(self.sharded.detach().float())
            vars(master).update(vars(self.sharded))
            torch.utils.swap_tensors(self.sharded, master)

    @property
    def is_trained(self) -> bool:
        """The same on every rank, unlike whether it has a gradient."""
        return (self.whole.requires_grad or self.is_held) and self.shard_size > 0

    def take_gradient(self) -> Tensor | None:
        """This rank's whole gradient, of all backward passes since it was last taken."""
        gradient, self.whole.grad = self.whole.grad, None
        held, self._held, self.is_held = self._held, None, False
        if gradient is None:
            return held
        gradient = gradient.to_dense()
        return gradient if held is None else held.add_(gradient)

    def hold_gradient(self) -> None:
        is_first = self._held is None
        gradient = self.take_gradient()
        if gradient is not None and is_first:
            gradient = gradient.clone()  # the next replay of a CUDA graph would overwrite it
        self._held, self.is_held = gradient, True
