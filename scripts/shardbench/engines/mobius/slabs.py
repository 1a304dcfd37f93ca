"""Parameters that move and are updated together, end to end in one vector."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardbench.checkpointing import pinned
from shardbench.engines.mobius.link import Event, Link

Values = Callable[[nn.Parameter], Tensor]
ALIGNMENT = 64  # elements; the fastest kernels need aligned operands


class Group(NamedTuple):
    layers: tuple[int, ...]
    """Those that use the parameters: several if they are tied."""
    trained: bool
    parameters: list[nn.Parameter]

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    def lands_on_weights(self, dtype: torch.dtype) -> bool:
        """Whether its gradient may take the place of the host's weights, which saves memory and a
        stream through it. Nothing reads them until the update has made them anew. But in fp32 they
        are the master, and in fp16 there may be no update."""
        return dtype == torch.bfloat16 and len(self.layers) == 1


def groups(layers: Sequence[nn.Module]) -> list[Group]:
    users: dict[nn.Parameter, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        for parameter in layer.parameters():
            users[parameter].append(number)
    found: dict[tuple[tuple[int, ...], bool], list[nn.Parameter]] = defaultdict(list)
    for parameter, numbers in users.items():
        found[tuple(numbers), parameter.requires_grad].append(parameter)
    return [Group(*key, parameters) for key, parameters in found.items()]


class Slab:
    """Between visits its parameters point at `weights`, on the host unless it is resident.

    A resident slab that `is_cast` has weights only during a visit, and else shows its master. That
    spares a seventh of its memory.
    """

    def __init__(
        self, group: Group, values: Values, dtype: torch.dtype, link: Link, resident: bool
    ) -> None:
        self.group, self.resident, self._link = group, resident, link
        self.name = f"layer {'+'.join(map(str, group.layers))}"
        self.offsets, size = [], 0
        for parameter in group.parameters:
            self.offsets.append(size)
            size += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
        self._pinned: list[Tensor] = []
        self._buffer = torch.zeros(size, dtype=dtype, device=link.device)
        self.weights = self._buffer if resident else self.zeros_like(self._buffer)
        full = dtype == torch.float32 or not group.trained
        self.master = self.weights if full else self.zeros_like(self.weights, torch.float32)
        self.is_cast = resident and not full
        self._home = self.views(self.master if self.is_cast else self.weights)
        self._away = self.views(self._buffer)
        with torch.no_grad():
            for parameter, target in zip(group.parameters, self.views(self.master), strict=True):
                target.copy_(values(parameter))
        self.refresh()
        for parameter, home in zip(group.parameters, self._home, strict=True):
            if parameter.is_meta:
                torch.utils.swap_tensors(parameter, nn.Parameter(home, group.trained))
            parameter.grad, parameter.data = None, home
        self.landed: dict[int, Tensor] = {}
        """Host buffers for the gradient, by stage."""
        self.updated: Future[list[Event]] | None = None
        self._allocated: Event = None
        self._arrived: Event = None
        self._bound = False
        self._padding = self._buffer.new_zeros(ALIGNMENT)
        self.release()

    def zeros_like(self, vector: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Where the slab lives."""
        if self.resident:
            return torch.zeros_like(vector, dtype=dtype)
        self._pinned.append(pinned.zeros(len(vector), dtype or vector.dtype, self._link.device))
        return self._pinned[-1]

    def views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(self.group.parameters, self.offsets, strict=True)
        return [flat[offset : offset + p.numel()].view(p.shape) for p, offset in pairs]

    @torch.no_grad()
    def refresh(self) -> None:
        """After its master was filled."""
        if not self.is_cast:
            self.weights.copy_(self.master)

    def expect_gradient(self, stage: int) -> None:
        if self.group.trained and not self.resident:
            in_place = self.group.lands_on_weights(self.weights.dtype)
            self.landed[stage] = self.weights if in_place else self.zeros_like(self.weights)

    def settle(self) -> None:
        """Waits for its update."""
        for event in self._end_of_update():
            self._link.host_waits(event)

    def _end_of_update(self) -> list[Event]:
        """Waits for the host's share, and returns the ends of the device's."""
        updated = self.updated
        return updated.result() if updated else []

    @property
    def streamed_bytes(self) -> int:
        return 0 if self.resident else self.group.size * self.weights.itemsize

    def fetch(self, send: bool, wait: bool = False) -> bool:
        """Takes room on the device, and may `send` the weights if (or once) they are updated.
        Returns whether they are on their way."""
        if self.resident or self._arrived:
            return True
        if not self._allocated:
            self._buffer.untyped_storage().resize_(self.weights.nbytes)
            self._allocated = self._link.now()
        if send and (wait or self.updated is None or self.updated.done()):
            after = [self._allocated, *self._end_of_update()]
            self._arrived = self._link.copy("upload", self.name, self._buffer, self.weights, *after)
        return bool(self._arrived)

    def bind(self) -> None:
        """Its parameters are on the device for all work that is queued from now on."""
        if self._bound:
            return
        if self.is_cast:
            self._buffer.untyped_storage().resize_(self.weights.nbytes)
            self._buffer.copy_(self.master)
        elif not self.resident:
            self.fetch(send=True, wait=True)
            self._link.stream_waits(self._arrived)
            # Counted for the step that uses it, which need not be the one that fetched it.
            self._link.record.bytes["upload"] += self.weights.nbytes
        self._point_at(self._away)
        self._bound = True

    def release(self) -> None:
        """The storage shrinks and grows again, so the views that autograd has kept stay right."""
        if self.is_cast or not self.resident:
            if self._arrived:
                self._link.stream_waits(self._arrived)
            self._point_at(self._home)
            self._buffer.untyped_storage().resize_(0)
            self._allocated, self._arrived, self._bound = None, None, False

    def _point_at(self, views: list[Tensor]) -> None:
        for parameter, view in zip(self.group.parameters, views, strict=True):
            parameter.data = view

    def join_gradients(self, more_to_come: bool) -> Tensor:
        """The parameters' gradients as one vector, into which later backward passes add."""
        pieces = []
        for parameter in self.group.parameters:
            own = parameter.grad
            pieces.append((torch.zeros_like(parameter) if own is None else own.to_dense()).ravel())
            if padding := -parameter.numel() % ALIGNMENT:
                pieces.append(self._padding[:padding])
        gradient = torch.cat(pieces)
        self.end_gradient()
        if more_to_come:
            for parameter, view in zip(self.group.parameters, self.views(gradient), strict=True):
                parameter.grad = view
        return gradient

    def end_gradient(self) -> None:
        for parameter in self.group.parameters:
            parameter.grad = None

    def close(self) -> None:
        if self.is_cast:  # on the host, since the device may have no room for all
            self._point_at(self.views(self.master.to(self.weights.dtype).cpu()))
        while self._pinned:
            pinned.release(self._pinned.pop(), self._link.device)
