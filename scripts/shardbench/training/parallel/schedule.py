"""Runs a rank's stages under one of torch's pipeline schedules."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from shardbench.training.contract import Call
from shardbench.training.parallel.stages import PipelineStage
from shardbench.training.step import Mark
from shardbench.training.tuning.backward_hooks import tensors_in

SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


class _MarkedStage(pipelining.PipelineStage):
    """Marks the end of each pass. A wait for a neighbour counts for the pass that follows it."""

    mark: Mark
    micro_batches: Sequence[Call]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.micro_batch = self.micro_batches[fwd_chunk_id]  # type: ignore[assignment]
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        self.mark("forward")
        return output

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        super().backward_one_chunk(*args, **kwargs)
        self.mark("backward")


class Schedule:
    def __init__(
        self, name: str, stages: Sequence[PipelineStage], group: Any, device: torch.device
    ) -> None:
        self._kind, self._stages = SCHEDULES[name], stages
        self._group, self._device = group, device
        self._sizes: dict[Hashable, int] = {}
        """Of the hidden states, by the shapes of a micro-batch."""
        self._built_for = 0, 0
        """The count of micro-batches, and the size of a message."""
        self._scaled: Callable[[Tensor], Tensor]

    @property
    def name(self) -> str:
        return next(name for name, kind in SCHEDULES.items() if kind is self._kind)

    def run(
        self, micro_batches: Sequence[Call], mark: Mark, scaled: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """What the head returned for each micro-batch. Empty but on the last rank."""
        for batch in micro_batches:
            shapes = tuple(tensor.shape for tensor in tensors_in(batch))
            if shapes not in self._sizes:
                self._sizes[shapes] = self._stages[0].hidden_size(batch)
        needed = len(micro_batches), max(self._sizes.values())
        if needed != self._built_for:
            self._build(*needed)

        self._scaled, first, last = scaled, self._marked[0], self._marked[-1]
        for stage in self._marked:
            stage.mark, stage.micro_batches = mark, micro_batches
        results = self._stages[-1].results = []
        # torch wants a batch to split. Every rank has the real one, so a placeholder does.
        placeholder = torch.zeros(len(micro_batches), dtype=torch.long, device=self._device)
        passes = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        inputs = [placeholder] if first.is_first else []
        passes(*inputs, target=placeholder if last.is_last else None, return_outputs=False)
        return results

    def _build(self, micro_batches: int, message_size: int) -> None:
        self._built_for = micro_batches, message_size
        self._marked: list[_MarkedStage] = []
        for stage in self._stages:
            stage.message_size = message_size
            # Given the shapes, torch makes no trial pass, which would draw random numbers.
            with torch.device("meta"):
                hidden = torch.empty(message_size, dtype=stage.dtype, requires_grad=True)
                given = hidden if stage.number else torch.empty(1, dtype=torch.long)
                output = torch.empty((), requires_grad=True) if stage.is_last else hidden
            place = stage.number, stage.count, self._device
            self._marked.append(_MarkedStage(stage, *place, given, output, group=self._group))
        self._schedule = self._kind(
            self._marked if len(self._marked) > 1 else self._marked[0],
            micro_batches,
            loss_fn=lambda loss, _target: self._scaled(loss),
            scale_grads=False,
        )
