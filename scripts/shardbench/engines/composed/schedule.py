"""Runs a rank's stages under one of torch's pipeline schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from shardbench.engines.protocol import Batch
from shardbench.training.step import Mark


class MarkedStage(pipelining.PipelineStage):
    """Marks the end of each pass. A wait for a neighbour counts for the pass that follows it."""

    mark: Mark

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_one_chunk(*args, **kwargs)
        self.mark("forward")
        return output

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        super().backward_one_chunk(*args, **kwargs)
        self.mark("backward")


SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


class Schedule:
    def __init__(
        self,
        name: str,
        stages: list[MarkedStage],
        micro_batches: int,
        scale: Callable[[Tensor], Tensor],
    ) -> None:
        """`scale` applies fp16's loss scale."""
        self._stages, self._micro_batches, self._scale = stages, micro_batches, scale
        self._results: list[Tensor] = []
        if stages[-1].is_last:
            stages[-1].submod.register_forward_hook(self._keep_result)
        # `_scaled_loss` divides by the number of micro-batches, so the schedule must not.
        self._inner = SCHEDULES[name](
            stages if len(stages) > 1 else stages[0],
            micro_batches,
            loss_fn=self._scaled_loss,
            scale_grads=False,
        )

    @property
    def name(self) -> str:
        return next(name for name, kind in SCHEDULES.items() if type(self._inner) is kind)

    def _keep_result(self, _stage: object, _args: object, result: Tensor) -> Tensor:
        """A stage's output must keep its shape, so scores leave it as their sum."""
        self._results.append(result.detach())
        return result.sum()

    def _scaled_loss(self, loss: Tensor, _targets: Tensor) -> Tensor:
        return self._scale(loss / self._micro_batches)

    def run(self, batches: Sequence[Batch], mark: Mark) -> list[Tensor]:
        """What the head returned for each micro-batch. Empty but on the last rank."""
        for stage in self._stages:
            stage.mark = mark
        # The schedule takes the whole batch, and splits it again.
        inputs = torch.cat([batch.inputs for batch in batches])
        targets = torch.cat([batch.targets for batch in batches])
        passes = self._inner.step if torch.is_grad_enabled() else self._inner.eval
        passes(
            *([inputs] if self._stages[0].is_first else []),
            targets=targets,  # for the head, which is part of the last stage
            target=targets if self._stages[-1].is_last else None,
            return_outputs=False,
        )
        results, self._results = self._results, []
        return results
