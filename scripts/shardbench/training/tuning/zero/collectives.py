"""Gathers many ZeRO-3 parameters with one collective, and reduces their gradients with another.

The parameters stay DeepSpeed's: each keeps its partition in `ds_tensor`, and its `ds_status` alone
says whether it is unsharded. So DeepSpeed may gather or release any of them at any time.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from shardbench.training.internals import private_torch, private_zero
from shardbench.training.tuning.scheduler import ALIGNMENT, Gathered


class ZeroBundle:
    """Parameters of one dtype that are gathered and released together."""

    def __init__(self, parameters: Sequence[Any], group: Any, device: torch.device) -> None:
        self.parameters = parameters
        self._group, self._ranks = group, comm.get_world_size(group)
        sizes = [parameter.partition_numel() for parameter in parameters]
        self._empty = torch.empty(0, dtype=parameters[0].dtype, device=device)
        self._pending: tuple[Any, Tensor] | None = None
        """The all-gather that is under way, and its output."""
        self._given: list[tuple[Any, Tensor]] = []
        """Each parameter that `gather` made unsharded, with the tensor that it was given."""
        # As in DeepSpeed, a lone rank's partition is the unsharded parameter.
        is_aligned = all(p.ds_tensor.data_ptr() % ALIGNMENT == 0 for p in parameters)
        self.memory: Gathered | None = None
        if self._ranks > 1 or not is_aligned:
            shapes = [parameter.ds_shape for parameter in parameters]
            self.memory = Gathered(shapes, sizes, self._empty.dtype, self._ranks)
        self._is_filled = False
        self._views: list[Tensor] = []
        self._viewed: list[int] = []

    def _missing(self) -> list[int]:
        """The indices of the parameters that are not unsharded."""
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
        own = torch.cat([parameter.ds_tensor for parameter in self.parameters])  # [size]
        by_rank = own.new_empty(self._ranks, len(own))  # [ranks, size]
        work = comm.allgather_fn(by_rank.view(-1), own, group=self._group, async_op=True)
        self._pending = work, by_rank

    def gather(self) -> None:
        """Makes every parameter unsharded."""
        missing = self._missing()
        # Autograd has views of our memory, even if DeepSpeed has since gathered all into its own.
        is_awaited = private_torch.in_backward() and not self._is_filled
        if self.memory and (missing or is_awaited):
            self._fill(self.memory)
        if not missing:
            return
        tensors = self.memory.unsharded if self.memory else self._views_of_partitions()
        for index in missing:
            parameter, unsharded = self.parameters[index], tensors[index]
            parameter.data, parameter.ds_status = unsharded, ZeroParamStatus.AVAILABLE
            self._given.append((parameter, unsharded))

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
        """Releases only what `gather` made unsharded. The user may have gathered others."""
        for parameter, unsharded in self._given:
            if parameter.data_ptr() == unsharded.data_ptr():
                parameter.data, parameter.ds_status = self._empty, ZeroParamStatus.NOT_AVAILABLE
        self._given, self._is_filled = [], False
        if self.memory:
            self.memory.free()


class ZeroReducer:
    def __init__(self, zero: Any, overlap: bool) -> None:
        self._zero, self._overlap = zero, overlap
        self._group = zero.dp_process_group
        self._ranks, self._rank = comm.get_world_size(self._group), comm.get_rank(self._group)
        self._pending: list[tuple[Any, Sequence[Any], Tensor]] = []

    @torch.no_grad()
    def reduce(self, parameters: Sequence[Any]) -> None:
        """Takes the parameters' gradients, and starts to reduce them.

        One that is missing counts as zero, since another rank may have sent tokens to that expert.
        """
        self.wait()
        by_dtype = defaultdict(list)
        for parameter in parameters:
            by_dtype[parameter.dtype].append(parameter)
        for same_dtype in by_dtype.values():
            gradients = [self._take_gradient(parameter) for parameter in same_dtype]
            if self._ranks == 1:
                self._accumulate(same_dtype, gradients)
            else:
                self._start(same_dtype, gradients)
        if not self._overlap:
            self.wait()

    def _take_gradient(self, parameter: Any) -> Tensor:
        gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            gradient = parameter.new_zeros(parameter.ds_numel)
        elif self._ranks == 1 and self._zero.offload_optimizer:
            # Another stream copies it to the host. If it is the output of a CUDA graph, the next
            # replay overwrites it without waiting for that. Several ranks pack a copy anyway.
            gradient = gradient.clone()
        flat: Tensor = (gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1)
        return flat

    def _start(self, parameters: Sequence[Any], gradients: list[Tensor]) -> None:
        size = sum(parameter.partition_numel() for parameter in parameters)
        dtype = self._zero.get_param_comm_dtype(parameters[0])
        by_rank = gradients[0].new_empty(self._ranks, size)  # row r has partition r of each
        private_torch.pack_by_rank(gradients, by_rank)
        by_rank = by_rank.to(dtype).div_(self._ranks)  # first, as DeepSpeed does: fp16 may overflow
        own = by_rank[self._rank]  # [size], which the sum over ranks overwrites
        work = comm.reduce_scatter_fn(own, by_rank.view(-1), group=self._group, async_op=True)
        self._pending.append((work, parameters, own))

    @torch.no_grad()
    def wait(self) -> None:
        """Afterwards the partitions hold every gradient that was given to `reduce`."""
        pending, self._pending = self._pending, []
        for work, parameters, own in pending:
            work.wait()
            sizes = [parameter.partition_numel() for parameter in parameters]
            self._accumulate(parameters, own.split(sizes))

    def _accumulate(self, parameters: Sequence[Any], pieces: Sequence[Tensor]) -> None:
        if self._zero.offload_optimizer:
            private_zero.offload_gradients(self._zero, parameters, pieces)
            return
        # Neither is kept, since DeepSpeed replaces them: at a step, and at `reload_states`.
        written = private_zero.written_this_step(self._zero)
        partitions = private_zero.gradient_partitions(self._zero)
        # A step's first gradient overwrites the last step's, and further ones are added to it.
        copy_to, copy_from, add_to, add_from = [], [], [], []
        for parameter, piece in zip(parameters, pieces, strict=True):
            if self._rank * piece.numel() >= parameter.ds_numel:  # this rank holds only padding
                continue
            partition = partitions[parameter.ds_id]
            if parameter.ds_id in written:
                add_to.append(partition)
                add_from.append(piece)
            else:
                copy_to.append(partition)
                copy_from.append(piece)
                written.add(parameter.ds_id)
        if copy_to:
            private_torch.foreach_copy_(copy_to, copy_from)
        if add_to:
            private_torch.foreach_add_(add_to, add_from)
