"""Reduces a unit's gradients with one collective, into DeepSpeed's gradient partitions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from deepspeed import comm
from torch import Tensor

from shardbench.training.internals import private_torch, private_zero


class Reducer:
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
        by_rank = gradients[0].new_empty(self._ranks, size)
        private_torch.pack_by_rank(gradients, by_rank)
        by_rank = by_rank.to(dtype).div_(self._ranks)  # first, as DeepSpeed does: fp16 may overflow
        own = by_rank[self._rank]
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
