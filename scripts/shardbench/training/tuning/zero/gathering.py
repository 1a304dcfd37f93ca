"""Gathers many ZeRO-3 parameters with one collective.

The parameters stay DeepSpeed's: each keeps its partition in `ds_tensor`, and its `ds_status` alone
says whether it is whole. So DeepSpeed may gather or release any of them at any time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from shardbench.training.internals import private_torch
from shardbench.training.tuning.gathered import ALIGNMENT, Gathered


class Bundle:
    """Parameters of one dtype that are gathered and released together."""

    def __init__(self, parameters: Sequence[Any], group: Any, device: torch.device) -> None:
        self.parameters = parameters
        self._group, self._ranks = group, comm.get_world_size(group)
        sizes = [parameter.partition_numel() for parameter in parameters]
        self._empty = torch.empty(0, dtype=parameters[0].dtype, device=device)
        self._pending: tuple[Any, Tensor] | None = None
        """The all-gather that is under way, and its output."""
        self._given: list[tuple[Any, Tensor]] = []
        """Each parameter that `gather` made whole, with the tensor that it was given."""
        # As in DeepSpeed, a lone rank's partition is the whole parameter.
        is_aligned = all(p.ds_tensor.data_ptr() % ALIGNMENT == 0 for p in parameters)
        self.memory: Gathered | None = None
        if self._ranks > 1 or not is_aligned:
            shapes = [parameter.ds_shape for parameter in parameters]
            self.memory = Gathered(shapes, sizes, self._empty.dtype, self._ranks)
        self._is_filled = False
        self._views: list[Tensor] = []
        self._viewed: list[int] = []

    def _missing(self) -> list[int]:
        """The indices of the parameters that are not whole."""
        return [
            index
            for index, parameter in enumerate(self.parameters)
            if parameter.ds_status is ZeroParamStatus.NOT_AVAILABLE
        ]

    @torch.no_grad()
    def start(self) -> None:
        """Starts the collective, unless it is under way or not needed."""
        if not self._pending and self._ranks > 1 and self._missing():
            self._start()

    def _start(self) -> None:
        own = torch.cat([parameter.ds_tensor for parameter in self.parameters])
        by_rank = own.new_empty(self._ranks, len(own))
        work = comm.allgather_fn(by_rank.view(-1), own, group=self._group, async_op=True)
        self._pending = work, by_rank

    def gather(self) -> None:
        """Makes every parameter whole."""
        missing = self._missing()
        # Autograd has views of our memory, even if DeepSpeed has since gathered all into its own.
        is_awaited = private_torch.in_backward() and not self._is_filled
        if self.memory and (missing or is_awaited):
            self._fill(self.memory)
        if not missing:
            return
        wholes = self.memory.wholes if self.memory else self._views_of_partitions()
        for index in missing:
            parameter, whole = self.parameters[index], wholes[index]
            parameter.data, parameter.ds_status = whole, ZeroParamStatus.AVAILABLE
            self._given.append((parameter, whole))

    def _views_of_partitions(self) -> list[Tensor]:
        """Made once in a step, since at small micro-batches the GPU waits for them."""
        addresses = [parameter.ds_tensor.data_ptr() for parameter in self.parameters]
        if addresses != self._viewed:
            self._views = [p.ds_tensor.view(p.ds_shape) for p in self.parameters]
            self._viewed = addresses
        return self._views

    def forget_views(self) -> None:
        """They would keep partitions in memory that DeepSpeed has moved."""
        self._views, self._viewed = [], []

    @torch.no_grad()
    def _fill(self, memory: Gathered) -> None:
        memory.allocate()
        self._is_filled = True
        if self._ranks == 1:
            partitions = [parameter.ds_tensor[None] for parameter in self.parameters]
            private_torch.foreach_copy_(memory.rows, partitions)
            return
        if not self._pending:
            self._start()
        memory.copy_from(self._wait())

    def _wait(self) -> Tensor:
        assert self._pending is not None
        work, by_rank = self._pending
        self._pending = None
        work.wait()
        return by_rank

    def forget_prefetch(self) -> None:
        """Drops a pending all-gather, since the weights may change before it would be used."""
        if self._pending:
            self._wait()

    def release(self) -> None:
        """Releases only what `gather` made whole. The user may hold other parameters whole."""
        for parameter, whole in self._given:
            if parameter.data_ptr() == whole.data_ptr():
                parameter.data, parameter.ds_status = self._empty, ZeroParamStatus.NOT_AVAILABLE
        self._given, self._is_filled = [], False
        if self.memory:
            self.memory.free()
