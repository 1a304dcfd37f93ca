"""Whole weights in the hands of the user's program, outside any pass.

FSDP2 leaves the weights outside the blocks gathered after a forward pass, and programs rely on
that, for a head that they apply themselves. It loses what they write to them. Here that is kept.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.tuning.fsdp.weight import Weight


class Loan:
    def __init__(
        self,
        weights: Sequence[Weight],
        lent: Sequence[nn.Parameter],
        words: Sequence[Tensor],
        rank: int,
    ) -> None:
        """Makes the modules' attributes give `lent`. `parameters()` still gives the shards.

        A write through `data` leaves no trace but in the values. To find those too, pass each
        tensor's memory in `words`. That costs a wait for the device when the loan ends.
        """
        self._weights, self._lent, self._words, self._rank = weights, lent, words, rank
        self._memory = [tensor.data for tensor in lent]
        self._writes = [private_torch.writes_to(tensor) for tensor in lent]
        self._were_trained = [tensor.requires_grad for tensor in lent]
        self._checksums = self._checksum() if words else None
        for weight, tensor in zip(weights, lent, strict=True):
            for module, name in weight.places:
                vars(module)[name] = tensor

    def replace_parameters(self) -> None:
        """Makes `parameters()` give the lent tensors too."""
        for weight, tensor in zip(self._weights, self._lent, strict=True):
            weight.put(tensor)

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
                self._write_back(weight, memory)

    def _write_back(self, weight: Weight, whole: Tensor) -> None:
        """An element that is as it was lent keeps the digits that only its master has."""
        shard = private_fsdp.shard_of(weight.sharded)
        start = self._rank * weight.shard_size if weight.shape else 0
        own = whole.reshape(-1)[start : start + shard.numel()].view(shard.shape).to(shard.device)
        shard.copy_(torch.where(own == shard.to(own.dtype), shard, own))
