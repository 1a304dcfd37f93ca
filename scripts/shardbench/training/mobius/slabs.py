"""A slab is a layer's parameters end to end in one vector, like FSDP's flat parameter.

So a layer is uploaded in one copy and updated in one call. Its frozen parameters, those that it
shares with other layers, and those of each of the optimizer's groups form slabs of their own.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardbench.training.checkpointing import pinned
from shardbench.training.mobius.budget import WAIT_FOR_HOST_UPDATE
from shardbench.training.mobius.link import Event, Link
from shardbench.training.mobius.updates import Overrides, SlabOptimizer

Values = Callable[[nn.Parameter], Tensor]
"""Gives the starting value of a parameter, which may be on the meta device."""
ALIGNMENT = 64  # elements; the fastest kernels need aligned operands
_MOST_SUMMANDS_IN_16_BITS = 8


def sums_in_fp32(dtype: torch.dtype, micro_batches: int) -> bool:
    """Each addition in 16 bits rounds, so many micro-batches' gradients get a wider vector."""
    return dtype.itemsize < 4 and micro_batches > _MOST_SUMMANDS_IN_16_BITS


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
        optimizer: SlabOptimizer,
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
        self.streamed_bytes = 0 if resident else group.size * dtype.itemsize
        self.idle_views = self.group.views(self.master if self.is_cast else self.weights)
        """What each parameter is a view of between visits."""
        self._device_views = self.group.views(self._device_weights)

        if group.trained:
            optimizer.prepare(self.master, self.zeros_like)
            for parameter, offset in zip(group.parameters, self.offsets, strict=True):
                value = values(parameter)
                optimizer.set_master(
                    self.master, offset, value.to(dtype) if optimizer.is_compact else value
                )
        else:
            for parameter, target in zip(group.parameters, self.idle_views, strict=True):
                target.copy_(values(parameter).detach())
        self.copy_master_to_weights()
        for parameter, view in zip(group.parameters, self.idle_views, strict=True):
            if parameter.is_meta:  # its `data` cannot be set to a tensor of another device
                torch.utils.swap_tensors(parameter, nn.Parameter(view, group.trained))
            parameter.grad, parameter.data = None, view

        self.host_gradients: dict[int, Tensor] = {}
        """Where the gradient is downloaded to, by stage. Tied weights may have several."""
        self.has_gradient = [False] * len(group.parameters)
        """For each parameter, whether a pass of this step has used it."""
        self.steps = [0] * len(group.parameters)
        """The updates that each parameter has had."""
        self.pending_updates: list[Future[list[Event]]] = []
        """The parts of the latest update, from `Background.submit`."""
        self.pending_moments: list[Future[list[Event]]] = []
        """The rest of that update, if it left the moments for later."""
        self._allocated: Event = None  # from then on, an upload may write to the device's weights
        self._uploaded: Event = None
        self._bound = False
        self._outside_flat: Sequence[int] = ()  # the parameters that the visit has not used yet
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

    def wait_for_update(self) -> None:
        for event in self._wait_for_host_update():
            self._link.host_waits(event)
        self.wait_for_moments()

    def wait_for_moments(self) -> None:
        for moments in self.pending_moments:
            moments.result()

    def _wait_for_host_update(self) -> list[Event]:
        """Waits for the host's share of the update. Returns the events that end the device's."""
        if not self._is_updated():
            with torch.profiler.record_function(WAIT_FOR_HOST_UPDATE):
                futures.wait(self.pending_updates)
        return [event for update in self.pending_updates for event in update.result()]

    def _is_updated(self) -> bool:
        return all(update.done() for update in self.pending_updates)

    def fetch(self, upload: bool, wait: bool = False) -> bool:
        """Allocates the device's weights. Returns whether they are there or on their way.

        With `upload` it starts their copy, if their update is done or it may `wait` for that.
        """
        if self.resident or self._uploaded:
            return True
        if not self._allocated:
            self._device_weights.untyped_storage().resize_(self.weights.nbytes)
            self._allocated = self._link.now()
        if upload and (wait or self._is_updated()):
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
        if self._bound:
            self._point_at(self.idle_views)
        # The same storage shrinks and grows again, so the views that autograd has saved stay right.
        self._device_weights.untyped_storage().resize_(0)
        self._allocated, self._uploaded, self._bound = None, None, False

    def _point_at(self, views: list[Tensor]) -> None:
        for parameter, view in zip(self.group.parameters, views, strict=True):
            parameter.data = view

    def flatten_gradients(self, flat: Tensor | None) -> Tensor:
        """Moves the gradients into one vector, (slab's size,), into which later passes add.

        `flat` is that vector, after the first pass. A parameter that no pass has used has no
        `grad`, as in plain PyTorch.
        """
        parameters = self.group.parameters
        is_filled = flat is None
        if flat is None:
            self._outside_flat = range(len(parameters))
            pieces = []
            for parameter in parameters:
                grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                pieces.append(grad.to_dense().ravel())
                if padding := _padding_after(parameter):
                    pieces.append(self._padding[:padding])
            flat = torch.cat(pieces)
        unused = []
        for index in self._outside_flat:
            parameter, offset = parameters[index], self.offsets[index]
            if parameter.grad is None:
                unused.append(index)
                continue
            view = flat[offset : offset + parameter.numel()].view(parameter.shape)
            parameter.grad = view if is_filled else view.copy_(parameter.grad.to_dense())
            self.has_gradient[index] = True
        self._outside_flat = unused
        return flat

    def add_gradients(self, total: Tensor | None) -> Tensor:
        """Like `flatten_gradients`, but the vector is in fp32, so no pass can add into it."""
        if total is None:
            total = torch.zeros(len(self.master), device=self._link.device)
        pairs = zip(self.group.parameters, self.group.views(total), strict=True)
        for index, (parameter, view) in enumerate(pairs):
            if parameter.grad is not None:
                view.add_(parameter.grad.to_dense())
                parameter.grad, self.has_gradient[index] = None, True
        return total

    def count_step(self) -> list[tuple[int, int, int]]:
        """Counts an update for each parameter that has a gradient, as torch's optimizers do.

        Returns where each run of those with the same count starts and stops, and that count.
        """
        numbers = []
        for index, has_gradient in enumerate(self.has_gradient):
            self.steps[index] += has_gradient
            numbers.append(self.steps[index] if has_gradient else None)
        bounds, runs, first = [*self.offsets, len(self.master)], [], 0
        for number, members in groupby(numbers):
            end = first + len(list(members))
            if number is not None:
                runs.append((bounds[first], bounds[end], number))
            first = end
        return runs

    def clear_gradients(self) -> None:
        for parameter in self.group.parameters:
            parameter.grad = None

    def close(self) -> None:
        """Unpins the host's memory."""
        while self._pinned:
            pinned.release(self._pinned.pop(), self._link.device)
