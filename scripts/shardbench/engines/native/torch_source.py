"""The state of one of torch's engines as named pieces. Frozen weights are no part of it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.training.checkpointing import pretrained
from shardbench.training.checkpointing.cuts import Cut, part_name
from shardbench.training.checkpointing.plain_source import Shards
from shardbench.training.checkpointing.state import Names, Span, Unit, persistent_buffers
from shardbench.training.optim.master import MasterOptimizer, local


class OptimizerSource:
    """A base class. `units` says where each of the optimizer's masters lies in the model."""

    transient = False

    def __init__(self, model: nn.Module, optimizer: MasterOptimizer) -> None:
        self.device = optimizer.device
        self._model, self._optimizer = model, optimizer

    def units(self) -> Iterator[Unit]:
        raise NotImplementedError

    def units_to_fill(self) -> Iterator[list[Unit]]:
        units = list(self.units())
        yield units
        for unit in units:
            if isinstance(unit.optimizer, Shards):
                unit.optimizer.give_back()
        self._optimizer.write_weights()

    def buffers(self) -> dict[str, Tensor]:
        return persistent_buffers(self._model)

    def size(self) -> int:
        # The master, and AdamW's two moments.
        vectors = 3 if isinstance(self._optimizer.inner, torch.optim.AdamW) else 1
        held = self._optimizer.masters()
        return sum(local(master).nbytes * vectors // copies for _, master, copies in held)

    def header(self) -> dict[str, Any]:
        group = self._optimizer.inner.param_groups[0]
        settings = {key: value for key, value in group.items() if key != "params"}
        return {"groups": [settings], "scaling": self._optimizer.loss_scale.state}

    def restore(self, header: Mapping[str, Any]) -> None:
        self._optimizer.loss_scale.restore(header.get("scaling"))


class TorchSource(OptimizerSource):
    def __init__(
        self, model: nn.Module, optimizer: MasterOptimizer, cuts: Mapping[str, Cut]
    ) -> None:
        """`cuts` has the tensors that tensor parallelism has cut, by name."""
        super().__init__(model, optimizer)
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._names, self._cuts = Names(model), cuts
        self._pretrained = pretrained.describe(model, self._names.all())

    def _unit(self, parameter: Tensor, master: Tensor, copies: int) -> Unit:
        rank, ranks = self._rank, self._ranks
        optimizer: Any = self._optimizer.inner
        if isinstance(master, DTensor):  # under tuned FSDP2 a parameter is its own master
            master = local(master.detach())
            optimizer = Shards(optimizer, parameter, master)
        if copies > 1:  # on all ranks, or at both ends of a pipeline
            spans = self._names.spans(parameter, 0, master.numel(), 0)
            return Unit(master, spans, optimizer, (min(rank, copies - 1), copies))
        whole_name = self._names.spans(parameter, 0, 0, 0)[0].name
        if whole_name in self._cuts:
            name = part_name(whole_name, rank, ranks)
            return Unit(master, [Span(name, tuple(master.shape), 0, master.numel(), 0)], optimizer)
        start = 0
        if isinstance(parameter, DTensor):  # sharded by rows, as torch.chunk splits them
            rows_per_rank = math.ceil(len(parameter) / ranks)
            start = rank * rows_per_rank * parameter.shape[1:].numel()
        return Unit(master, self._names.spans(parameter, start, master.numel(), 0), optimizer)

    def units(self) -> Iterator[Unit]:
        return (self._unit(*held) for held in self._optimizer.masters())

    def header(self) -> dict[str, Any]:
        cuts = {name: cut._asdict() for name, cut in self._cuts.items()}
        return super().header() | {"pretrained": self._pretrained, "cuts": cuts}
