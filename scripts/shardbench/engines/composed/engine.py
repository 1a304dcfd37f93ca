"""The engine: its mesh, its step, and the sums that make the ranks' gradients those of one."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule

from shardbench.engines.composed.part import Part
from shardbench.engines.composed.schedule import MarkedStage, Schedule
from shardbench.engines.composed.source import ComposedSource
from shardbench.engines.composed.stage import stage_layers
from shardbench.engines.native import stock_fsdp
from shardbench.engines.native.torch_engine import TorchEngine
from shardbench.engines.protocol import Batch, Setup
from shardbench.engines.updater import Updater
from shardbench.models import factory
from shardbench.settings.layout import Coordinates, Layout
from shardbench.specs import layouts
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import PipelineSettings
from shardbench.training.checkpointing.state import Source
from shardbench.training.optim.master import local
from shardbench.training.step import Mark, Update
from shardbench.training.tuning.fallbacks import Fallbacks


class ComposedEngine(TorchEngine):
    def __init__(self, setup: Setup[PipelineSettings], layout: Layout) -> None:
        settings = setup.settings
        self._setup, self._layout = setup, layout
        self._place = layout.coordinates(dist.get_rank())
        self._mesh = init_device_mesh(
            setup.device.type, tuple(layout.sizes), mesh_dim_names=Coordinates._fields
        )
        self.fallbacks = Fallbacks()

        # With two stages on each rank, the pass goes round the ranks twice.
        stages = layout.pipeline * settings.stages_per_rank if layout.pipeline > 1 else 1
        numbers = range(self._place.stage, stages, layout.pipeline)
        layers = stage_layers(settings, stages)
        self._parts = [
            Part(setup, layers[number], self._mesh, self.fallbacks) for number in numbers
        ]
        self._part_of: dict[nn.Parameter, Part] = {}
        for part in self._parts:
            self._part_of |= dict.fromkeys(part.stage.parameters(), part)

        self._copies = {parameter: self._copies_of(parameter) for parameter in self._part_of}
        counts = {parameter: count for parameter, (_, count) in self._copies.items()}
        self._updater = Updater.of(setup, counts, self.fallbacks)
        for part in self._parts:
            if part.units:
                self._updater.before_update.append(part.units.before_update)
        self._sums = self._sums_of_gradients()

        self.network = self._parts[0].stage
        self._schedule = None
        if stages > 1:
            self.network = nn.ModuleList(part.stage for part in self._parts)
            self._schedule = Schedule(
                settings.pipeline_schedule,
                [self._marked(*pair, stages) for pair in zip(self._parts, numbers, strict=True)],
                layouts.passes(settings, layout),
                self._updater.optimizer.scale,
            )

    def _copies_of(self, parameter: nn.Parameter) -> tuple[int, int]:
        """This rank's index among those that hold the same values, and their count."""
        part, place, layout = self._part_of[parameter], self._place, self._layout
        index, count = place.replica, layout.replicas
        if part.sharing(parameter) != "cut":
            index, count = index * layout.tensor + place.tensor, count * layout.tensor
        if part.is_at_both_ends(parameter):
            index, count = index * 2 + part.stage.is_last, count * 2
        return index, count

    def _sums_of_gradients(self) -> list[tuple[nn.Parameter, object]]:
        """The parameters whose gradients are not whole after FSDP2's reduction, with the ranks
        that have the rest."""
        ends = None
        if self._layout.pipeline > 1:
            first_and_last = self._mesh.mesh[[0, -1]].flatten(1).T.tolist()
            ends, _ = dist.new_subgroups_by_enumeration(first_and_last)
        sums: list[tuple[nn.Parameter, object]] = []
        for parameter, part in self._part_of.items():
            if parameter.requires_grad and part.sharing(parameter) == "summed":
                sums.append((parameter, self._mesh.get_group("tensor")))
            if parameter.requires_grad and part.is_at_both_ends(parameter):
                sums.append((parameter, ends))
        return sums

    def _marked(self, part: Part, number: int, stages: int) -> MarkedStage:
        """Given its shapes, torch makes no trial pass, which would draw random numbers."""
        settings, stage = self._setup.settings, part.stage
        size = (settings.micro_batch, settings.seq_len)
        dtype = factory.DTYPES[settings.precision]
        with torch.device("meta"):
            tokens = torch.empty(size, dtype=torch.long)
            hidden = torch.empty(*size, settings.model.hidden, dtype=dtype, requires_grad=True)
            loss = torch.empty((), requires_grad=True)
        return MarkedStage(
            stage,
            number,
            stages,
            self._setup.device,
            input_args=tokens if stage.is_first else hidden,
            output_args=loss if stage.is_last else hidden,
            group=self._mesh.get_group("stage"),
        )

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        if self._schedule:
            losses = self._schedule.run(batches, mark)
        else:
            losses = self._accumulate(batches, mark)
        with torch.no_grad():
            for parameter, group in self._sums:
                assert parameter.grad is not None
                dist.all_reduce(local(parameter.grad), group=group)
        mark("backward")

        # Only the last stage knows the loss, and the log takes the mean over all ranks.
        loss = torch.zeros((), device=self._setup.device)
        if losses:
            loss = torch.stack(losses).mean() * self._layout.pipeline
        update = self._updater.step(loss, lr)
        mark("optimizer")
        return update

    def _accumulate(self, batches: Sequence[Batch], mark: Mark) -> list[Tensor]:
        losses = []
        for number, batch in enumerate(batches, 1):
            # Replicas need to agree only before the update.
            cast(FSDPModule, self.network).set_requires_all_reduce(number == len(batches))
            loss = self.network(*batch)
            mark("forward")
            self._updater.optimizer.scale(loss / len(batches)).backward()
            mark("backward")
            losses.append(loss.detach())
        return losses

    def evaluate(self, batches: Sequence[Batch]) -> Tensor:
        if not self._schedule:
            return super().evaluate(batches)
        scores = self._schedule.run(batches, lambda _: None)
        return torch.cat(scores) if scores else torch.empty(0)

    def source(self) -> Source:
        shard = self._place.shard, self._layout.shards
        return ComposedSource(self._updater.optimizer, self._part_of, self._copies, shard)

    def in_force(self) -> dict[str, object]:
        columns = self._updater.in_force() | stock_fsdp.in_force(self._parts[0].stage.own_blocks[0])
        if self._schedule:
            columns["pipeline_schedule"] = self._schedule.name
        if ENGINES[self._setup.settings.engine].splits_batch:  # else the layout is no setting
            columns["tensor_parallel"] = self._mesh["tensor"].size()
            columns["pipeline_parallel"] = self._mesh["stage"].size()
            columns["replicas"] = self._mesh["replica"].size()
        return columns
