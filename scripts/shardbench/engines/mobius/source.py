"""Mobius' state as named pieces."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from shardbench.checkpointing import pretrained, state
from shardbench.checkpointing.state import Names, Unit
from shardbench.engines.mobius.slabs import Slab
from shardbench.engines.mobius.trainer import Trainer


class MobiusSource:
    def __init__(self, trainer: Trainer, with_frozen: bool = True) -> None:
        model = trainer.chain.model
        self._slabs = [slab for slab in trainer.slabs if slab.group.trained or with_frozen]
        self._trainer, self._names, self.device = trainer, Names(model), trainer.link.device
        self._pretrained = pretrained.describe(model, self._names.all())
        own = {id(buffer) for layer in trainer.own_layers for buffer in layer.buffers()}
        buffers = state.persistent_buffers(model).items()
        self._buffers = [state.whole(name, buffer) for name, buffer in buffers if id(buffer) in own]
        self.transient = bool(self._buffers)  # a forward pass may change them
        self._on_every_rank = []
        if with_frozen:
            copy = trainer.peers.rank, trainer.peers.count
            for name, tensor in trainer.tensors_outside_layers().items():
                self._on_every_rank.append(state.whole(name, tensor)._replace(copy=copy))

    def _unit(self, slab: Slab) -> Unit:
        trainer, spans = self._trainer, []
        for parameter, offset in zip(slab.group.parameters, slab.offsets, strict=True):
            spans += self._names.spans(parameter, 0, parameter.numel(), offset)
        ranks = trainer.layout.ranks_of(slab.group)  # several for tied weights
        copy = ranks.index(trainer.peers.rank), len(ranks)
        optimizer = trainer.optimizer if slab.group.trained else None
        return Unit(slab.master, spans, optimizer, copy)

    def _expanded(self, slab: Slab, take_back: bool) -> AbstractContextManager[Unit]:
        slab.wait_for_update()
        unit = self._unit(slab)
        if not slab.group.trained:
            return nullcontext(unit)
        return self._trainer.optimizer.expanded(unit, take_back)

    def units(self) -> Iterator[Unit]:
        for slab in self._slabs:
            with self._expanded(slab, take_back=False) as unit:
                yield unit
        yield from self._buffers
        yield from self._on_every_rank

    def units_to_fill(self) -> Iterator[list[Unit]]:
        self._trainer.synchronize()
        for slab in self._slabs:  # the host has room to expand one at a time
            with self._expanded(slab, take_back=True) as unit:
                yield [unit]
            slab.copy_master_to_weights()
        yield [*self._buffers, *self._on_every_rank]

    def buffers(self) -> dict[str, Tensor]:
        return {}

    def size(self) -> int:
        vectors = 1 + len(self._trainer.optimizer.moment_names)
        total = 0
        for slab in self._slabs:
            total += 4 * vectors * len(slab.master) if slab.group.trained else slab.master.nbytes
        return total

    def header(self) -> dict[str, Any]:
        optimizer = self._trainer.optimizer
        group = {name: getattr(optimizer, name) for name in ("betas", "eps", "weight_decay")}
        scaling = self._trainer.scale.state
        return {"groups": [group], "scaling": scaling, "pretrained": self._pretrained}

    def restore(self, header: Mapping[str, Any]) -> None:
        self._trainer.scale.restore(header.get("scaling"))
