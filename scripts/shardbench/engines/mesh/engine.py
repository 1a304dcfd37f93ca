"""The engines `fsdp2`, `tensor` and `pipeline`, which differ only in their layout."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule

from shardbench.engines.mesh.part import Part
from shardbench.engines.mesh.source import MeshSource
from shardbench.engines.protocol import HeldTensors, Setup
from shardbench.engines.updater import Updater
from shardbench.models import factory
from shardbench.settings.common import Settings
from shardbench.settings.layout import AXES
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import PipelineSettings
from shardbench.training.checkpointing.state import Source, reshard
from shardbench.training.contract import Call
from shardbench.training.internals import private_fsdp
from shardbench.training.optim.master import local
from shardbench.training.parallel.schedule import Schedule
from shardbench.training.step import Arguments, Mark, Step, Update
from shardbench.training.tuning.fallbacks import Fallbacks


class MeshEngine:
    def __init__(self, setup: Setup[Settings]) -> None:
        self._setup, settings = setup, cast(PipelineSettings, setup.settings)
        self._layout = layout = ENGINES[settings.engine].layout(settings)
        sizes = layout.sizes
        mesh = init_device_mesh(
            setup.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes)
        )
        self.fallbacks = Fallbacks()

        self._part = part = Part(setup, mesh, self.fallbacks)
        self._partition = partition = part.partition
        self._root = next(iter(partition.roots))
        self.network: nn.Module = nn.ModuleList([part.network, *partition.roots])

        copies = {parameter: own.copy[1] for parameter, own in partition.placements.items()}
        if part.optimizer:
            self._updater = Updater(part.optimizer, copies)
        else:
            self._updater = Updater.of(setup, part.network, copies, self.fallbacks)
        self._pipeline = None
        if partition.stages:
            name, group = settings.pipeline_schedule, mesh.get_group("stage")
            self._pipeline = Schedule(name, partition.stages, group, setup.device)

    def train_step(self, step: Step, lr: float, mark: Mark) -> Update:
        # FSDP2 takes the mean of the gradients over the ranks that split the batch.
        weight = self._layout.data / step.labelled_tokens

        def scaled(summed_loss: Tensor) -> Tensor:
            return self._updater.optimizer.scale(summed_loss * weight)

        if self._pipeline:
            losses = self._pipeline.run(_calls(step.micro_batches), mark, scaled)
            self._updater.optimizer.scale(torch.zeros(()))  # earlier stages' gradients came scaled
        else:
            losses, root = [], self._root
            for batch in step.micro_batches:
                if self._layout.replicas > 1:  # which need to agree only before the update
                    cast(FSDPModule, root).set_requires_all_reduce(batch is step.micro_batches[-1])
                summed_loss = root(**batch)
                mark("forward")
                scaled(summed_loss).backward()
                mark("backward")
                losses.append(summed_loss.detach())

        self._partition.sum_gradients(over_inner_axes=not self._part.optimizer)
        mark("backward")

        # Only the last stage knows the loss, and the log takes the mean over all ranks.
        loss = torch.zeros((), device=self._setup.device)
        if losses:
            loss = torch.stack(losses).sum() * (weight * self._layout.pipeline)
        update = self._updater.step(loss, lr)
        mark("optimizer")
        return update

    def evaluate(self, micro_batches: Sequence[Arguments]) -> Tensor:
        if self._pipeline:
            scores = self._pipeline.run(_calls(micro_batches), lambda _: None, lambda own: own)
        else:
            scores = [self._root(**batch) for batch in micro_batches]
        reshard(self.network)
        return torch.cat(scores) if scores else torch.empty(0)

    def held_tensors(self) -> HeldTensors:
        return self._updater.held_tensors()

    def in_force(self) -> dict[str, object]:
        columns, root = self._updater.in_force(), self._root
        if self._pipeline:
            columns["pipeline_schedule"] = self._pipeline.name
        if not isinstance(root, FSDPModule):  # a preset, whose layout is no setting
            return columns | {"precision": factory.precision_of(root)}
        # The last is in a block, since a stage in the middle has no weights outside those.
        *_, unit = (module for module in root.modules() if isinstance(module, FSDPModule))
        offload, mixed_precision = private_fsdp.ModuleSettings(unit).policies
        columns["precision"] = factory.PRECISIONS[mixed_precision.param_dtype]
        place = "cpu" if isinstance(offload, CPUOffloadPolicy) else "none"
        columns |= {"offload_param": place, "offload_optimizer": place}
        return columns | {name: self._partition.degree(axis) for axis, name in AXES.items()}

    def findings(self, folder: Path) -> dict[str, object]:
        return {}

    def source(self) -> Source:
        return MeshSource(self._updater.optimizer, self._part)

    def call_before_update(self, function: Callable[[], None]) -> None:
        self._updater.before_update.append(function)

    def state(self) -> Iterator[tuple[str, object]]:
        held = self.held_tensors()
        yield "the loss scale", self._updater.optimizer.loss_scale.state
        for kind, tensors in (("weights", held.model), ("optimizer state", held.optimizer)):
            for index, tensor in enumerate(tensors):
                yield f"{kind} {index}", local(tensor)


def _calls(micro_batches: Sequence[Arguments]) -> list[Call]:
    return [Call((), batch) for batch in micro_batches]
