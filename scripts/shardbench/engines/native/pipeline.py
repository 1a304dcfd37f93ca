"""torch's pipeline schedules, with one stage on each rank."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.engines.composed.engine import ComposedEngine
from shardbench.engines.composed.schedule import SCHEDULES, MarkedStage
from shardbench.engines.composed.stage import stage_layers
from shardbench.engines.native.torch_engine import TorchEngine
from shardbench.engines.protocol import Batch, Engine, Setup
from shardbench.engines.updater import Updater
from shardbench.models import factory
from shardbench.models.weights import Weights
from shardbench.specs.engines.pipeline import layout_of
from shardbench.specs.layouts import PipelineSettings
from shardbench.training.step import Mark, Update
from shardbench.training.tuning import fallbacks


def create(setup: Setup[PipelineSettings]) -> Engine:
    if setup.settings.stages_per_rank > 1:
        return ComposedEngine(setup, layout_of(setup.settings))
    return PipelineEngine(setup)


class _Part(nn.Module):
    """One stage's modules. The head runs as the schedule's loss function."""

    def __init__(self, body: list[nn.Module], head: nn.Module | None) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.head = head

    def forward(self, inputs: Tensor) -> Tensor:
        hidden: Tensor = self.body(inputs)
        return hidden


class PipelineEngine(TorchEngine):
    def __init__(self, setup: Setup[PipelineSettings]) -> None:
        settings, device, rank = setup.settings, setup.device, dist.get_rank()
        first, last = rank == 0, rank == settings.ranks - 1
        self._model = model = factory.build_on_meta(settings, device)
        self.fallbacks = fallbacks.attach(model)
        embedding, *blocks, head = model.layers()
        body = [blocks[layer] for layer in stage_layers(settings, settings.ranks)[rank]]
        if first:
            body.insert(0, embedding)
        self.network = self._part = _Part(body, head if last else None)
        weights = Weights(settings, model, device)
        weights.fill(self._part, factory.DTYPES[settings.precision])
        weights.fill_buffers()
        self._tied = None
        tied = set(embedding.parameters()) & set(head.parameters())
        if tied and settings.ranks > 1:  # each end holds a copy of the table
            self._ends = dist.new_group([0, settings.ranks - 1])
            if first or last:
                (self._tied,) = tied
        copies = dict.fromkeys(self._part.parameters(), 1)
        if self._tied is not None:
            copies[self._tied] = 2
        self._updater = Updater.of(setup, copies, self.fallbacks)
        self._stage = MarkedStage(self._part, rank, settings.ranks, device)
        self._micro_batches = settings.global_batch // settings.micro_batch
        # `_scaled_loss` divides by the number of micro-batches, so the schedule must not.
        self._schedule = SCHEDULES[settings.pipeline_schedule](
            self._stage, self._micro_batches, loss_fn=self._scaled_loss, scale_grads=False
        )

    def _whole_model(self) -> nn.Module:
        return self._model

    def _scaled_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        assert self._part.head is not None
        loss: Tensor = self._part.head(hidden, targets)
        self._stage.mark("forward")
        if not self._part.training:
            return loss
        return self._updater.optimizer.scale(loss / self._micro_batches)

    def _run(
        self, passes: Callable[..., object], batches: Sequence[Batch], mark: Mark
    ) -> list[Tensor]:
        """What the head returned for each micro-batch, on the last stage."""
        stage = self._stage
        stage.mark = mark
        # The schedule takes the whole batch, and splits it again.
        inputs = torch.cat([batch.inputs for batch in batches])
        targets = torch.cat([batch.targets for batch in batches])
        arguments = [inputs] if stage.is_first else []
        losses: list[Tensor] = []
        passes(
            *arguments,
            target=targets if stage.is_last else None,
            losses=losses,
            return_outputs=False,
        )
        return losses

    def evaluate(self, batches: Sequence[Batch]) -> Tensor:
        scores = self._run(self._schedule.eval, batches, lambda _: None)
        return torch.cat(scores) if scores else torch.empty(0)

    def train_step(self, batches: Sequence[Batch], lr: float, mark: Mark) -> Update:
        stage, device = self._stage, batches[0].inputs.device
        losses = self._run(self._schedule.step, batches, mark)
        if self._tied is not None:
            dist.all_reduce(self._tied.grad, group=self._ends)
        mark("backward")
        # Only the last stage knows the loss, and the log takes the mean over ranks.
        scaled = sum((loss.detach() for loss in losses), torch.zeros((), device=device))
        scale = self._updater.optimizer.scale(torch.ones((), device=device))
        update = self._updater.step(scaled * stage.num_stages / scale, lr)
        mark("optimizer")
        return update

    def in_force(self) -> dict[str, object]:
        (schedule,) = (name for name, kind in SCHEDULES.items() if type(self._schedule) is kind)
        return self._updater.in_force() | {
            "precision": factory.precision_of(self._part),
            "pipeline_schedule": schedule,
        }
