"""A split model whose blocks need more than hidden states and their own arguments."""

from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training.contract.balancing import Balancing
from shardbench.training.contract.chain import MicroBatch
from shardbench.training.contract.layers import Call, SplitModel
from shardbench.training.contract.records import RecordsApart


class CarryingChain:
    """A `Chain` that tells recurrent layers where records start, and carries the routers'
    statistics to the head.

    Those travel behind the hidden states in one flat tensor, and their gradient comes back the same
    way. So a pipeline and Mobius pass them between ranks without knowing of them.
    """

    def __init__(
        self, split: SplitModel, balancing: Balancing | None, records: RecordsApart | None
    ) -> None:
        self._split, self._balancing = split, balancing
        self.model, self.buffers = split.model, split.buffers
        self.layers: list[nn.Module] = []
        for layer in split.layers:
            ends = layer is split.layers[0], layer is split.layers[-1]
            self.layers.append(_CarryingLayer(layer, balancing, records, *ends))

    def prepare(self, batch: Call) -> MicroBatch:
        inputs, arguments, shape = self._split.prepare(batch)
        assert shape is not None
        arguments = [(batch.kwargs, shape, *own) for own in arguments]
        if self._balancing:
            shape = torch.Size([shape.numel() + self._balancing.shape.numel()])
        return MicroBatch(inputs, arguments, shape)


class _CarryingLayer(nn.Module):
    def __init__(
        self,
        layer: nn.Module,
        balancing: Balancing | None,
        records: RecordsApart | None,
        is_first: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        self.layer, self._balancing, self._records = layer, balancing, records
        self._is_first, self._is_last = is_first, is_last

    def forward(self, state: Tensor, batch: dict[str, Tensor], shape: torch.Size, *own: Any) -> Any:
        if self._records:
            self._records.begin(batch.get("position_ids"))
        balancing = self._balancing
        if balancing is None:
            return self.layer(state, *own)

        balancing.forget()
        if not self._is_first:
            hidden, carried = state.split([shape.numel(), balancing.shape.numel()])
            state, balancing.carried = hidden.view(shape), carried.view(balancing.shape).float()
        output = self.layer(state, *own)
        if self._is_last:  # the model's own code has added the loss
            return output
        is_token = batch.get("is_token", batch.get("attention_mask"))
        statistics = balancing.collect(is_token, output.device)
        return torch.cat([output.flatten(), statistics.flatten().to(output.dtype)])
