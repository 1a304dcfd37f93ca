"""A slab is a layer's parameters end to end in one vector, like FSDP's flat parameter.

So a layer is uploaded in one copy and updated in one call. Its frozen parameters, those that it
shares with other layers, and those of each of the optimizer's groups form slabs of their own.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardbench.checkpointing import pinned
from shardbench.engines.mobius.link import Event, Link
from shardbench.engines.mobius.updates import Optimizer, Overrides
from shardbench.records.traces import WAIT_FOR_HOST_UPDATE

Values = Callable[[nn.Parameter], Tensor]
"""Gives the starting value of a parameter, which may be on the meta device."""
ALIGNMENT = 64  # elements; the fastest kernels need aligned operands


class Group(NamedTuple):
    """The parameters of one slab, before any memory is allocated for them."""

    layers: tuple[int, ...]
    """The layers that use the parameters: several if they are tied."""
    trained: bool
    parameters: list[nn.Parameter]
    overrides: Overrides = Overrides()

    @property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    @property
    def offsets(self) -> list[int]:
        """Where each parameter starts in the slab, and then where the slab ends."""
        sizes = [p.numel() + _padding_after(p) for p in self.parameters]
        return list(accumulate(sizes, initial=0))

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each parameter's part of a vector that is laid out like the slab."""
        pairs = zip(self.parameters, self.offsets, strict=False)
        return [flat[offset : offset + p.numel()].view(p.shape) for p, offset in pairs]

    @property
    def is_tied(self) -> bool:
        return len(self.layers) > 1


def groups(layers: Sequence[nn.Module], overrides: Mapping[Tensor, Overrides]) -> list[Group]:
    """Groups the parameters by the layers that use them, and by how they are trained."""
    users: dict[nn.Parameter, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        for parameter in layer.parameters():
            users[parameter].append(number)
    grouped: dict[tuple[tuple[int, ...], bool, Overrides], list[nn.Parameter]]
    grouped = defaultdict(list)
    for parameter, numbers in users.items():
        own = overrides.get(parameter, Overrides())
        grouped[tuple(numbers), parameter.requires_grad, own].append(parameter)
    return [Group(key[0], key[1], members, key[2]) for key, members in grouped.items()]


def _padding_after(parameter: Tensor) -> int:
    return -parameter.numel() % ALIGNMENT


class Slab:
    """A group's `weights`, in the type that the passes use, and their `master`.

    The two are one tensor, except for trained weights in fp16. A slab is of one of three kinds:

    - Streamed: both are in pinned host memory, and the weights are uploaded for each visit.
    - `resident`: both stay on the device.
    - Resident and `is_cast`, if the two differ: only the master stays, and each visit casts
      the weights from it. That spares 2 of AdamW's 14 bytes for each weight.

    From `bind` to `release` the parameters are views of the device's weights. Otherwise they are
    views of what lasts between visits.
    """

    def __init__(
        self,
        group: Group,
        values: Values,
        dtype: torch.dtype,
        link: Link,
        resident: bool,
        optimizer: Optimizer,
    ) -> None:
        self.group, self.resident, self._link = group, resident, link
        self.name = f"layer {'+'.join(map(str, group.layers))}"
        *self.offsets, size = group.offsets

        self._pinned: list[Tensor] = []
        self._device_weights = torch.zeros(size, dtype=dtype, device=link.device)
        self.weights = self._device_weights if resident else self.zeros_like(self._device_weights)
        needs_master = group.trained and optimizer.has_master(dtype)
        self.master = self.zeros_like(self.weights, torch.float32) if needs_master else self.weights
        self.is_cast = resident and needs_master
        self._idle_views = self.group.views(self.master if self.is_cast else self.weights)
        self._device_views = self.group.views(self._device_weights)

        if group.trained:
            optimizer.prepare(self.master, self.zeros_like)
            for parameter, offset in zip(group.parameters, self.offsets, strict=True):
                optimizer.set_master(self.master, offset, values(parameter))
        else:
            for parameter, target in zip(group.parameters, self._idle_views, strict=True):
                target.copy_(values(parameter).detach())
        self.copy_master_to_weights()
        for parameter, view in zip(group.parameters, self._idle_views, strict=True):
            if parameter.is_meta:  # its `data` cannot be set to a tensor of another device
                torch.utils.swap_tensors(parameter, nn.Parameter(view, group.trained))
            parameter.grad, parameter.data = None, view

        self.host_gradients: dict[int, Tensor] = {}
        """Where the gradient is downloaded to, by stage. Tied weights may have several."""
        self.pending_update: Future[list[Event]] | None = None
        """The latest update, from `Background.submit`."""
        self.pending_moments: Future[list[Event]] | None = None
        """The rest of that update, if it left the moments for later."""
        self._allocated: Event = None  # from then on, an upload may write to the device's weights
        self._uploaded: Event = None
        self._bound = False
        self._padding = self._device_weights.new_zeros(ALIGNMENT)
        self.release()

    def zeros_like(self, vector: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """On the device for a resident slab, and otherwise in pinned host memory."""
        if self.resident:
            return torch.zeros_like(vector, dtype=dtype)
        zeros = pinned.zeros(len(vector), dtype or vector.dtype, self._link.device)
        self._pinned.append(zeros)
        return zeros

    @torch.no_grad()
    def copy_master_to_weights(self) -> None:
        if not self.is_cast:
            self.weights.copy_(self.master)

    def allocate_host_gradient(self, stage: int) -> None:
        if self.group.trained and not self.resident:
            self.host_gradients[stage] = self.zeros_like(self.weights)

    def wait_for_update(self) -> None:
        for event in self._wait_for_host_update():
            self._link.host_waits(event)
        self.wait_for_moments()

    def wait_for_moments(self) -> None:
        if self.pending_moments:
            self.pending_moments.result()

    def _wait_for_host_update(self) -> list[Event]:
        """Waits for the host's share of the update. Returns the events that end the device's."""
        update = self.pending_update
        if update and not update.done():
            with torch.profiler.record_function(WAIT_FOR_HOST_UPDATE):
                return update.result()
        return update.result() if update else []

    @property
    def streamed_bytes(self) -> int:
        return 0 if self.resident else self.group.size * self.weights.itemsize

    def fetch(self, upload: bool, wait: bool = False) -> bool:
        """Allocates the device's weights. Returns whether they are there or on their way.

        With `upload` it starts their copy, if their update is done or it may `wait` for that.
        """
        if self.resident or self._uploaded:
            return True
        if not self._allocated:
            self._device_weights.untyped_storage().resize_(self.weights.nbytes)
            self._allocated = self._link.now()
        if upload and (wait or self.pending_update is None or self.pending_update.done()):
            after = [self._allocated, *self._wait_for_host_update()]
            self._uploaded = self._link.copy(
                "upload", self.name, self._device_weights, self.weights, after
            )
        return bool(self._uploaded)

    def bind(self) -> None:
        """Puts the parameters on the device, for all work that is queued from now on."""
        if self._bound:
            return
        if self.is_cast:
            self._device_weights.untyped_storage().resize_(self.weights.nbytes)
            self._device_weights.copy_(self.master)
        elif not self.resident:
            self.fetch(upload=True, wait=True)
            self._link.stream_waits(self._uploaded)
            # Counted for the step that uses it, which need not be the one that fetched it.
            self._link.record.bytes["upload"] += self.weights.nbytes
        self._point_at(self._device_views)
        self._bound = True

    def release(self) -> None:
        """Frees the device's weights, unless they stay there."""
        if self.resident and not self.is_cast:
            return
        if self._uploaded:  # a prefetch may still be writing to this memory
            self._link.stream_waits(self._uploaded)
        self._point_at(self._idle_views)
        # The same storage shrinks and grows again, so the views that autograd has saved stay right.
        self._device_weights.untyped_storage().resize_(0)
        self._allocated, self._uploaded, self._bound = None, None, False

    def _point_at(self, views: list[Tensor]) -> None:
        for parameter, view in zip(self.group.parameters, views, strict=True):
            parameter.data = view

    def flatten_gradients(self, accumulate: bool) -> Tensor:
        """Moves the gradients into one vector. With `accumulate`, later passes add into it."""
        pieces = []
        for parameter in self.group.parameters:
            grad = parameter.grad
            if grad is None:  # the pass did not use it
                pieces.append(torch.zeros_like(parameter).ravel())
            else:
                pieces.append(grad.to_dense().ravel())
            if padding := _padding_after(parameter):
                pieces.append(self._padding[:padding])
        flat = torch.cat(pieces)
        self.clear_gradients()
        if accumulate:
            for parameter, view in zip(self.group.parameters, self.group.views(flat), strict=True):
                parameter.grad = view
        return flat

    def clear_gradients(self) -> None:
        for parameter in self.group.parameters:
            parameter.grad = None

    def on_host(self) -> Tensor:
        """The weights, once their update is done. Those of a resident slab are copied."""
        self.wait_for_update()
        if self.is_cast:
            return self.master.to(self.weights.dtype).cpu()
        return self.weights.cpu()

    def close(self) -> None:
        """Leaves the parameters with their trained weights, and unpins the host's memory."""
        if self.is_cast:  # to the host, since the device may be too small for all of them
            self._idle_views = self.group.views(self.on_host())
            self._point_at(self._idle_views)
        while self._pinned:
            pinned.release(self._pinned.pop(), self._link.device)
