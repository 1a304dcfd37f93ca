"""Mobius' state as named pieces."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from shardbench.training.checkpointing import pretrained, state
from shardbench.training.checkpointing.state import Names, Unit
from shardbench.training.mobius.slabs import Slab
from shardbench.training.mobius.trainer import StreamingTrainer


class MobiusSource:
    def __init__(self, trainer: StreamingTrainer, with_frozen: bool = True) -> None:
        model = trainer.chain.model
        self._slabs = [slab for slab in trainer.slabs if slab.group.trained or with_frozen]
        self._trainer, self._names, self.device = trainer, Names(model), trainer.link.device
        self._pretrained = pretrained.describe(model, self._names.all())
        self._with_frozen = with_frozen
        adapters = set(getattr(model, "peft_config", ()))
        self._of_adapters = {
            name for name in self._names.all() if adapters.intersection(name.split("."))
        }
        self.has_changed = False
        """Set once a load has got past its checks."""
        self.transient = bool(trainer.own_persistent_buffers())  # a forward pass may change them

    @contextmanager
    def _expanded(self, slab: Slab, take_back: bool) -> Iterator[list[Unit]]:
        """A unit for each parameter, since each has its own count of steps."""
        trainer = self._trainer
        slab.wait_for_update()
        ranks = trainer.layout.ranks_of(slab.group)  # several for tied weights
        copy = ranks.index(trainer.peers.rank), len(ranks)
        places, spans = [], []
        for parameter, offset in zip(slab.group.parameters, slab.offsets, strict=True):
            places.append(slice(offset, offset + parameter.numel()))
            spans.append([self._names.span(parameter, 0, parameter.numel())])
        if not slab.group.trained:
            pairs = zip(places, spans, strict=True)
            yield [self._frozen(Unit(slab.master[place], own, None, copy)) for place, own in pairs]
            return

        with trainer.optimizer.in_fp32(slab.master, take_back) as (master, *vectors):
            moments = dict(zip(trainer.optimizer.moment_names, vectors, strict=True))
            optimizer, units = SimpleNamespace(state={}), []
            for place, own, steps in zip(places, spans, slab.steps, strict=True):
                units.append(Unit(master[place], own, optimizer, copy))
                parts = {name: vector[place] for name, vector in moments.items()}
                optimizer.state[units[-1].master] = parts | {"step": steps}
            yield units
            for index, unit in enumerate(units if take_back else []):
                # torch's optimizers save no state for a parameter that has had no gradient.
                loaded = optimizer.state.get(unit.master, {})
                slab.steps[index] = int(loaded.get("step", 0))
                for name in moments.keys() - loaded.keys():
                    moments[name][places[index]].zero_()

    def _frozen(self, unit: Unit) -> Unit:
        """A frozen part of an adapter is in no base model, so every save must hold it."""
        return unit._replace(is_buffer=unit.spans[0].name in self._of_adapters)

    def _outside_slabs(self) -> list[Unit]:
        """Found anew each time, since a forward pass may replace a buffer."""
        trainer = self._trainer
        buffers = trainer.own_persistent_buffers().items()
        units = [state.unsharded(name, buffer)._replace(is_buffer=True) for name, buffer in buffers]
        if self._with_frozen:
            copy = trainer.peers.rank, trainer.peers.count
            for name, tensor in trainer.tensors_outside_layers().items():
                units.append(self._frozen(state.unsharded(name, tensor)._replace(copy=copy)))
        return units

    def units(self) -> Iterator[Unit]:
        for slab in self._slabs:
            with self._expanded(slab, take_back=False) as units:
                yield from units
        yield from self._outside_slabs()

    def units_to_fill(self) -> Iterator[list[Unit]]:
        self._trainer.synchronize()
        self.has_changed = True
        for slab in self._slabs:  # the host has room to expand one at a time
            with self._expanded(slab, take_back=True) as units:
                yield units
            slab.copy_master_to_weights()
        yield self._outside_slabs()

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
        header = {"groups": [group], "scaling": scaling, "pretrained": self._pretrained}
        return header | {"optimizer": optimizer.algorithm}

    def restore(self, header: Mapping[str, Any]) -> None:
        self._trainer.scale.restore(header.get("scaling"))
