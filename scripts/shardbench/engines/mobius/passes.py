"""One rank's visits: each stage comes to the device once for a pass over all micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.engines.mobius import schedule
from shardbench.engines.mobius.exchange import Exchange
from shardbench.engines.mobius.link import Link
from shardbench.engines.mobius.planning import Layout
from shardbench.engines.mobius.schedule import Visit
from shardbench.engines.mobius.slabs import Slab
from shardbench.engines.protocol import Batch, Mark
from shardbench.models import saved

Finished = Callable[[int, dict[Slab, Tensor]], None]
"""Gets a stage's number and gradients, once all micro-batches have added to them."""


class Passes:
    def __init__(
        self, layers: Sequence[nn.Module], layout: Layout, slabs: list[Slab], link: Link, rank: int
    ) -> None:
        self._layers, self._layout, self._link = layers, layout, link
        self._stages = layout.stages
        self._last = len(self._stages) - 1
        self._exchange = Exchange(layout, rank, link.device)
        everyones = schedule.visits(layout.problem, layout.plan)
        self._visits = [visit for visit in everyones if layout.rank_of(visit.stage) == rank]
        self._slabs: dict[int, list[Slab]] = {visit.stage: [] for visit in self._visits}
        for slab in slabs:
            for stage in self._slabs.keys() & layout.stages_of(slab.group):
                self._slabs[stage].append(slab)

    def _each(self, visits: list[Visit]) -> Iterator[Visit]:
        """Yields each with its weights on the device, and the next one's on their way."""
        for visit, following in zip(visits, [*visits[1:], None], strict=True):
            own, name = self._slabs[visit.stage], f"stage {visit.stage}"
            coming = self._slabs[following.stage] if following else []
            with self._link.span("stall", name):
                for slab in own:
                    slab.allocate()
                    slab.send(wait=True)
                for slab in own:
                    slab.bind()
            room = visit.room
            for slab in coming:
                if (room := room - slab.missing_bytes) >= 0:
                    slab.allocate()
                    slab.send(wait=False)
            with self._link.span(
                "compute", f"{name} {'backward' if visit.backward else 'forward'}"
            ):
                yield visit
            self._exchange.end_visit()
            for slab in own:
                if slab not in coming:
                    slab.release()
        self._exchange.end_visit()

    def _run(self, stage: int, hidden: Tensor, batch: Batch) -> Tensor:
        for number in self._stages[stage]:
            is_last = number == len(self._layers) - 1
            hidden = self._layers[number](hidden, *[batch.targets] * is_last)
        return hidden

    def _input(self, stage: int, batch: Batch) -> Tensor:
        if stage == 0:
            return batch.inputs
        return self._exchange.receive(stage - 1, self._stages[stage].start - 1)

    @torch.no_grad()
    def evaluate(self, batches: Sequence[Batch]) -> list[Tensor]:
        """What the last layer returns, on the rank that has it."""
        results = []
        for visit in self._each(
            [v for v in self._visits if not v.backward or v.stage == self._last]
        ):
            for batch in batches:
                output = self._run(visit.stage, self._input(visit.stage, batch), batch)
                if visit.stage == self._last:
                    results.append(output)
                else:
                    self._exchange.send(output, visit.stage + 1)
        return results

    def train(
        self, batches: Sequence[Batch], scale: float, finished: Finished, mark: Mark
    ) -> list[Tensor]:
        """Returns the losses, on the rank that has the last layer."""
        stash: dict[int, list[Any]] = {}
        losses: list[Tensor] = []
        for visit in self._each(self._visits):
            stage = visit.stage
            if not visit.backward:
                stash[stage] = [self._forward(stage, batch) for batch in batches]
                mark("forward")
                continue
            trained = [slab for slab in self._slabs[stage] if slab.group.trained]
            gradients = {slab: slab.start_gradient() for slab in trained}
            for batch in batches:
                if stage == self._last:
                    inputs, output = self._with_graph(stage, self._input(stage, batch), batch)
                    losses.append(output.detach())
                    mark("forward")
                    seed = torch.full_like(output, scale / len(batches))
                else:
                    inputs, output = self._graph_of(stage, stash[stage].pop(0), batch)
                    seed = self._exchange.receive(stage + 1, self._stages[stage].stop - 1)
                if output.requires_grad:
                    output.backward(seed)
                if stage:
                    back = torch.zeros_like(inputs) if inputs.grad is None else inputs.grad
                    self._exchange.send(back, stage - 1)
                del inputs, output, seed
                mark("backward")
            for slab in trained:
                slab.end_gradient()
            finished(stage, gradients)
            del gradients
        return losses

    def _with_graph(self, stage: int, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = hidden.detach().requires_grad_(stage > 0)
        return inputs, self._run(stage, inputs, batch)

    def _forward(self, stage: int, batch: Batch) -> tuple[Tensor, Any]:
        """Returns the stage's input, with its output or else the random state to recompute it."""
        plan, hidden = self._layout.plan, self._input(stage, batch)
        if plan.keeps(self._stages[stage], len(self._layers)):
            inputs, output = self._with_graph(stage, hidden, batch)
            self._exchange.send(output.detach(), stage + 1)
            return inputs, output
        random = self._random_state()
        with torch.no_grad():
            self._exchange.send(self._run(stage, hidden, batch), stage + 1)
        if plan.offloads_inputs and stage:
            self._link.record.bytes["download"] += hidden.nbytes
            return hidden.to("cpu", non_blocking=True), random
        return saved.keep(hidden), random

    def _graph_of(
        self, stage: int, stashed: tuple[Tensor, Any], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        hidden, output_or_random = stashed
        if isinstance(output_or_random, Tensor):
            return hidden, output_or_random
        if self._layout.plan.offloads_inputs and stage:
            self._link.record.bytes["upload"] += hidden.nbytes
        with self._drawing_again(output_or_random):
            return self._with_graph(stage, hidden.to(self._link.device, non_blocking=True), batch)

    def _generators(self) -> list[torch.Generator]:
        device = self._link.device
        own = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        return [torch.default_generator, *own]

    def _random_state(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators()]

    @contextmanager
    def _drawing_again(self, states: list[Tensor]) -> Iterator[None]:
        """So that dropout's masks are those of the forward pass."""
        now = self._random_state()
        for generator, state in zip(self._generators(), states, strict=True):
            generator.set_state(state)
        yield
        for generator, state in zip(self._generators(), now, strict=True):
            generator.set_state(state)
