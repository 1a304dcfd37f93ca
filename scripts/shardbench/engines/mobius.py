"""Mobius as an engine of the benchmark."""

import json
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from shardbench.engines.protocol import HeldTensors, Setup
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.specs.engines.mobius import MobiusSettings
from shardbench.training.checkpointing.state import Source
from shardbench.training.contract import Call
from shardbench.training.mobius import planning
from shardbench.training.mobius.source import MobiusSource
from shardbench.training.mobius.trainer import StreamingTrainer
from shardbench.training.step import Arguments, Mark, Step, Update
from shardbench.training.tuning import fallbacks


class MobiusEngine:
    def __init__(self, setup: Setup[MobiusSettings]) -> None:
        self._settings = settings = setup.settings
        planning.avoid_fragmentation(setup.device)
        # Mobius recomputes whole stages, so the blocks must not recompute themselves too.
        plain = settings.model_copy(update={"recompute": False})
        self.network = model = factory.build_on_meta(plain, setup.device, setup.packs_records)
        self.fallbacks = fallbacks.attach(model)
        weights = Weights(settings, model, setup.device)
        weights.fill_buffers()
        variant: list[object] = [settings.tuned, factory.compiles(settings, setup.device)]
        variant += [settings.model.heads, settings.attention]
        dtype = factory.DTYPES[settings.precision]
        constructor = settings.optimizer_spec.under_mobius[settings.optimizer_state]
        optimizer = pkgutil.resolve_name(constructor)(**settings.adamw)
        optimizer.fallbacks = self.fallbacks
        planning.require_room(model, optimizer, dtype, setup.device, settings.device_memory_limit)
        _, chain = model.split(setup.example, dtype, setup.device)
        self._trainer = StreamingTrainer(
            chain,
            [Call((), setup.example)] * (settings.global_batch // settings.micro_batch),
            values=weights.starting_value,
            optimizer=optimizer,
            dtype=dtype,
            device=setup.device,
            clip=settings.clip,
            memory_limit=settings.device_memory_limit,
            uniform=settings.partition == "uniform",
            cross=settings.mapping == "cross",
            may_keep=not settings.recompute,
            variant=str(variant),
            value_taken=weights.forget,
        )
        for tensor in self._trainer.tensors_outside_layers().values():
            if isinstance(tensor, nn.Parameter):  # no pass uses it, but a save holds it
                value = nn.Parameter(weights.starting_value(tensor).cpu(), tensor.requires_grad)
                torch.utils.swap_tensors(tensor, value)

    def train_step(self, step: Step, lr: float, mark: Mark) -> Update:
        calls = [Call((), batch) for batch in step.micro_batches]
        return self._trainer.step(calls, lr, mark, [1 / step.labelled_tokens] * len(calls))

    def evaluate(self, micro_batches: Sequence[Arguments]) -> Tensor:
        return torch.cat(self._trainer.evaluate([Call((), batch) for batch in micro_batches]))

    def held_tensors(self) -> HeldTensors:
        trainer = self._trainer
        on_device, on_host = [], []
        for slab in trainer.slabs:
            on_device += [p.grad for p in slab.group.parameters if p.grad is not None]
            on_host += list(slab.host_gradients.values())
        moments = []
        for state in trainer.optimizer.state.values():
            moments += [value for value in state.values() if isinstance(value, Tensor)]
        masters = [slab.master for slab in trainer.slabs if slab.group.trained]
        return HeldTensors(
            model=[slab.weights for slab in trainer.slabs],
            gradient=on_device + on_host,
            optimizer=masters + moments,
        )

    def in_force(self) -> dict[str, object]:
        trainer = self._trainer
        dtype = trainer.slabs[0].weights.dtype
        groups = [slab.group for slab in trainer.slabs]
        # A layer's frozen and trained weights are two groups.
        own_sizes = {(group.layers, group.trained): group.size for group in groups}
        sizes = {}  # by group, so that tied weights on several ranks count once
        for rank_sizes in trainer.peers.gather(own_sizes):
            sizes.update(rank_sizes)
        outside = trainer.tensors_outside_layers().values()
        unused = [tensor for tensor in outside if isinstance(tensor, nn.Parameter)]
        counts = {"parameters": sum(sizes.values()) + sum(p.numel() for p in unused)}
        if self._settings.lora_rank:
            counts["trained_parameters"] = sum(n for (_, trained), n in sizes.items() if trained)
        return counts | {
            "precision": factory.PRECISIONS[dtype],
            "optimizer": trainer.optimizer.algorithm.lower(),
            "optimizer_state": "compact" if trainer.optimizer.is_compact else "full",
            "optimizer_class": "Mobius" if trainer.optimizer.has_kernel(dtype) else "torch",
            "mobius_plan": json.dumps(planning.describe(trainer.layout)),
            "recomputed_share": _recomputed_share(trainer.layout),
        }

    def findings(self, folder: Path) -> dict[str, object]:
        self._trainer.write_timeline(folder / "timeline.json")
        return self._trainer.traffic(self._settings.steps - self._settings.warmup_steps)

    def source(self) -> Source:
        # A run builds its frozen weights again, from the model's files or from the seed.
        return MobiusSource(self._trainer, with_frozen=not self._settings.lora_rank)

    def call_before_update(self, function: Callable[[], None]) -> None:
        self._trainer.gradients.before_update.append(function)

    def state(self) -> Iterator[tuple[str, object]]:
        trainer = self._trainer
        trainer.synchronize()
        yield "the loss scale", trainer.scale.state
        for slab in trainer.slabs:
            if not slab.is_cast:
                yield f"weights of {slab.name}", slab.weights
            yield f"fp32 weights of {slab.name}", slab.master
            if slab.group.trained:
                yield f"steps of {slab.name}", slab.steps.copy()
                for key, value in trainer.optimizer.state[slab.master].items():
                    yield f"{key} of {slab.name}", value


def _recomputed_share(layout: planning.StageLayout) -> float:
    """The share of the blocks, which lie between the embedding and the head, that run twice."""
    layers = len(layout.problem.layers)
    blocks = range(1, layers - 1)
    recomputed = 0
    for stage in layout.stages:
        if not layout.plan.keeps(stage, layers):
            recomputed += sum(number in blocks for number in stage)
    return recomputed / len(blocks)
