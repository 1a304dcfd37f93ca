"""One rank's visits: each stage comes to the device once for a pass over all micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.engines.mobius import schedule
from shardbench.engines.mobius.exchange import Exchange
from shardbench.engines.mobius.link import Link
from shardbench.engines.mobius.lookahead import Turn, turns
from shardbench.engines.mobius.planning import Layout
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
        visits = schedule.with_lookahead([v for v in everyones if layout.rank_of(v.stage) == rank])
        by_stage: dict[int, list[Slab]] = {visit.stage: [] for visit in visits}
        for slab in slabs:
            for stage in by_stage.keys() & layout.stages_of(slab.group):
                by_stage[stage].append(slab)
        self._training = turns(visits, by_stage, not layout.problem.waits_for_norm)
        forward = [visit for visit in visits if not visit.backward or visit.stage == self._last]
        self._evaluation = turns(forward, by_stage, False)

    def _each(self, turns: list[Turn]) -> Iterator[Turn]:
        """Yields each with its weights on the device, and later ones' on their way."""
        self._exchange.begin()
        link = self._link
        clock = link.now()
        for turn in turns:
            name = f"stage {turn.visit.stage}"
            for slab in turn.own:
                slab.bind()
            clock = link.end_span("stall", name, clock)
            in_order = True  # or one that waits for its room would hold up those needed sooner
            for slab in turn.ahead:
                in_order = slab.fetch(send=in_order) and in_order
            yield turn
            name += " backward" if turn.visit.backward else " forward"
            clock = link.end_span("compute", name, clock)
            self._exchange.end_visit()
            for slab in turn.own:
                if slab not in turn.ahead:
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
        for visit, _, _ in self._each(self._evaluation):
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
        for visit, own, _ in self._each(self._training):
            stage = visit.stage
            if not visit.backward:
                stash[stage] = [self._forward(stage, batch) for batch in batches]
                mark("forward")
                continue
            trained = [slab for slab in own if slab.group.trained]
            gradients: dict[Slab, Tensor] = {}
            for slab in trained:  # in case a step before this one raised an error
                slab.end_gradient()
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
                gradients = gradients or {s: s.join_gradients(len(batches) > 1) for s in trained}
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
