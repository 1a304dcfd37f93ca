"""Cuts a model into stages, and runs a rank's under one of torch's pipeline schedules."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from shardbench.engines.protocol import Setup
from shardbench.models import factory
from shardbench.models.network import Network
from shardbench.settings.common import Settings
from shardbench.training.checkpointing.state import persistent_buffers
from shardbench.training.contract import Call, SplitError
from shardbench.training.step import Arguments, Mark

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


class PipelineStage(nn.Module):
    """Consecutive layers of the split model. Its parameters are all that the rank holds of it."""

    def __init__(
        self, network: Network, blocks: list[range], number: int, setup: Setup[Settings]
    ) -> None:
        super().__init__()
        self._dtype = factory.DTYPES[setup.settings.precision]
        one_sample = {name: value[:1] for name, value in setup.example.items()}
        split, self._chain = network.split(one_sample, self._dtype, setup.device)
        split.shell.skips_hooks = True
        self.hidden_shape = self._chain.prepare(Call((), setup.example)).hidden_shape

        # The entry is layer 0, and goes with the first blocks. The head goes with the last.
        bounds = [0, *(own.stop + 1 for own in blocks[:-1]), len(split.layers)]
        stages = [nn.ModuleList(self._chain.layers[start:stop]) for start, stop in pairwise(bounds)]
        self._numbers, self.layers = range(*bounds[number : number + 2]), stages[number]
        self.blocks = [split.shell.blocks[index] for index in blocks[number]]
        self._is_last = number == len(stages) - 1

        self.at_both_ends: set[nn.Parameter] = set()
        """Tied weights, of which the first and the last stage each hold a copy."""
        self.unused = nn.ParameterList()
        """Such as a vision tower's. The first stage holds them, so that a save does."""
        held = [set(stage.parameters()) for stage in stages]
        for name, parameter in network.named_parameters():
            holders = [index for index, own in enumerate(held) if parameter in own]
            if holders == [0, len(stages) - 1]:
                self.at_both_ends.add(parameter)
            elif len(holders) > 1:
                raise SplitError(name, "it is shared between stages of the pipeline")
            elif not holders and number == 0:
                self.unused.append(parameter)

        # A buffer belongs to the stage that may update it, or else to the first.
        owners: dict[int, int] = {}
        for layer in reversed(range(len(split.layers))):
            owners |= {id(buffer.tensor): layer for buffer in self._chain.buffers(layer)}
        self.buffer_names = []
        for name, buffer in persistent_buffers(network).items():
            if owners.get(id(buffer), 0) in self._numbers:
                self.buffer_names.append(name)

        self.micro_batch = setup.example
        """The one that the next call is for."""
        self.results: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        arguments = self._chain.prepare(Call((), self.micro_batch)).arguments
        for number, layer in zip(self._numbers, self.layers, strict=True):
            hidden = layer(hidden, *arguments[number])
        if not self._is_last:
            return hidden.to(self._dtype).contiguous()  # as the next rank expects it
        self.results.append(hidden.detach())
        return hidden.sum()  # an output must keep its shape, also when it is scores


class _MarkedStage(pipelining.PipelineStage):
    """Marks the end of each pass. A wait for a neighbour counts for the pass that follows it."""

    mark: Mark
    micro_batches: Sequence[Arguments]

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.submod.micro_batch = self.micro_batches[fwd_chunk_id]  # type: ignore[assignment]
        output = super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)
        self.mark("forward")
        return output

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        super().backward_one_chunk(*args, **kwargs)
        self.mark("backward")


class Pipeline:
    def __init__(
        self,
        schedule: str,
        stages: Mapping[int, Any],
        count: int,
        micro_batches: int,
        group: Any,
        setup: Setup[Settings],
    ) -> None:
        """`stages` are this rank's `PipelineStage`s by number, of `count` in all."""
        # torch wants a batch to split. Every rank has the real one, so a placeholder does.
        self._placeholder = torch.zeros(micro_batches, dtype=torch.long, device=setup.device)
        self._stages = []
        for number, stage in stages.items():
            # Given the shapes, torch makes no trial pass, which would draw random numbers.
            with torch.device("meta"):
                dtype = factory.DTYPES[setup.settings.precision]
                hidden = torch.empty(stage.hidden_shape, dtype=dtype, requires_grad=True)
                given = torch.empty(1, dtype=torch.long) if number == 0 else hidden
                output = torch.empty((), requires_grad=True) if number == count - 1 else hidden
            self._stages.append(
                _MarkedStage(stage, number, count, setup.device, given, output, group=group)
            )
        self._scaled: Callable[[Tensor], Tensor]
        self._schedule = _SCHEDULES[schedule](
            self._stages if len(stages) > 1 else self._stages[0],
            micro_batches,
            loss_fn=lambda loss, _target: self._scaled(loss),
            scale_grads=False,
        )

    @property
    def schedule_name(self) -> str:
        return next(name for name, kind in _SCHEDULES.items() if type(self._schedule) is kind)

    def run(
        self, micro_batches: Sequence[Arguments], mark: Mark, scaled: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """What the head returned for each micro-batch. Empty but on the last rank."""
        self._scaled, first, last = scaled, self._stages[0], self._stages[-1]
        for stage in self._stages:
            stage.mark, stage.micro_batches = mark, micro_batches
        results: list[Tensor] = []
        last.submod.results = results  # type: ignore[assignment]
        passes = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        inputs = [self._placeholder] if first.is_first else []
        passes(*inputs, target=self._placeholder if last.is_last else None, return_outputs=False)
        return results
