"""One rank's forward and backward passes.

A rank works through its visits. In a visit, one stage is on the device and runs one pass for all
micro-batches, so that a single upload of its weights serves them all. The last stage has only a
backward visit, in which it runs both passes. Meanwhile the rank holds as many weights of later
visits as fit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardbench.training import saved_activations
from shardbench.training.contract import replay
from shardbench.training.contract.chain import Buffer, Chain, MicroBatch
from shardbench.training.mobius import schedule
from shardbench.training.mobius.exchange import Exchange
from shardbench.training.mobius.link import Link
from shardbench.training.mobius.planning import StageLayout
from shardbench.training.mobius.schedule import Visit
from shardbench.training.mobius.slabs import Slab, sums_in_fp32
from shardbench.training.step import Mark

StageDone = Callable[[int, dict[Slab, Tensor]], None]
"""Gets a stage's number and gradients, once all micro-batches have added to them."""
_Graph = tuple[Tensor, Tensor]
"""A stage's input and output, joined by autograd. Between stages: (batch, tokens, hidden)."""


class VisitWeights(NamedTuple):
    """A visit, with the slabs that are on the device while it runs."""

    visit: Visit
    needed: list[Slab]
    """The slabs of its own stage."""
    prefetch: list[Slab]
    """Those to fetch or to keep for later visits, in the order in which they are needed."""


def plan_prefetches(
    visits: Sequence[Visit], slabs: Mapping[int, list[Slab]], into_next_step: bool
) -> list[VisitWeights]:
    """`visits` are one rank's, from `limit_prefetch`, and `slabs` are by stage.

    With `into_next_step`, the last visits also fetch for the next step's forward pass.
    """
    next_step = []
    if into_next_step:
        next_step = [visit for visit in visits if not visit.backward]
    planned = []
    for index, visit in enumerate(visits):
        needed, later = slabs[visit.stage], visits[index + 1 :]
        prefetch = []
        if later:  # what the next visit uses too stays on the device
            prefetch = [slab for slab in needed if slab in slabs[later[0].stage]]

        # The slabs that are needed after this visit, in order, and whether it may fetch each.
        upcoming = [(slab, True) for other in later if other.upload for slab in slabs[other.stage]]
        for other in next_step:
            # Weights whose update has not started would be stale in the next step. An update starts
            # after its stage's backward visit, but that of tied weights only at the step's end.
            is_done = visit.backward and other.stage > visit.stage
            upcoming += [(slab, is_done and not slab.group.is_tied) for slab in slabs[other.stage]]

        free_bytes = visit.free_bytes
        for slab, may_fetch in upcoming:
            # One that may not come yet still takes its bytes, as it is needed before the rest.
            free_bytes -= slab.streamed_bytes
            if free_bytes < 0:
                break
            if may_fetch and not slab.resident and slab not in prefetch:
                prefetch.append(slab)
        planned.append(VisitWeights(visit, needed, prefetch))
    return planned


class Passes:
    def __init__(
        self, chain: Chain, layout: StageLayout, slabs: list[Slab], link: Link, rank: int
    ) -> None:
        self._layers, self._layout, self._link = chain.layers, layout, link
        self._new_exchange = partial(Exchange, layout, rank, link.device)
        self._stages = layout.stages
        self._last_stage = len(self._stages) - 1
        self._copies_inputs = any(layer.changes_input for layer in layout.problem.layers)

        all_visits = schedule.visits(layout.problem, layout.plan)
        visits = [visit for visit in all_visits if layout.rank_of(visit.stage) == rank]
        visits = schedule.limit_prefetch(visits)
        self._stages_in_training = [visit.stage for visit in all_visits]
        by_stage: dict[int, list[Slab]] = {visit.stage: [] for visit in visits}
        self._buffers: dict[int, list[Buffer]] = {stage: [] for stage in by_stage}
        for stage, buffers in self._buffers.items():
            for number in self._stages[stage]:
                buffers.extend(chain.buffers(number))
        for slab in slabs:
            for stage in by_stage.keys() & layout.stages_of(slab.group):
                by_stage[stage].append(slab)

        # If the updates wait for the norm, none of the next step's weights exist during this one.
        into_next_step = not layout.problem.waits_for_norm
        self._training = plan_prefetches(visits, by_stage, into_next_step)
        forward = [v for v in visits if not v.backward or v.stage == self._last_stage]
        self._evaluation = plan_prefetches(forward, by_stage, into_next_step=False)

    def train(
        self,
        batches: Sequence[MicroBatch],
        loss_weights: Sequence[float],
        stage_done: StageDone,
        mark: Mark,
    ) -> list[Tensor]:
        """Runs both passes. Returns the losses, on the rank that has the last layer.

        After an error the buffers are as they were.
        """
        self._exchange = self._new_exchange(self._stages_in_training, batches)
        stash: dict[int, list[Callable[[], _Graph]]] = {}  # by stage, for each micro-batch
        buffers: dict[int, replay.BufferState] = {}  # by stage, from before its forward pass
        losses: list[Tensor] = []

        def backward(stage: int, trained: list[Slab]) -> dict[Slab, Tensor]:
            gradients: dict[Slab, Tensor] = {}
            for batch, weight in zip(batches, loss_weights, strict=True):
                # Get the stage's autograd graph, and the gradient of its output.
                output_grad: Tensor | None
                if stage == self._last_stage:
                    inputs, output = self._run_with_graph(stage, self._input(stage, batch), batch)
                    losses.append(output.detach())
                    mark("forward")
                    output_grad = torch.full_like(output, weight)
                else:
                    inputs, output = stash[stage].pop(0)()
                    output_grad = self._exchange.receive()

                # A frozen first stage has no graph, and a later layer may detach its input.
                if output.requires_grad and output_grad is not None:
                    output.backward(output_grad)
                if stage > 0:
                    self._exchange.send(inputs.grad)
                del inputs, output, output_grad  # before the flat gradients take their memory

                # The first micro-batch makes the flat gradients, and the others add to them.
                for slab in trained:
                    is_wide = sums_in_fp32(slab.weights.dtype, len(batches))
                    collect = slab.add_gradients if is_wide else slab.flatten_gradients
                    gradients[slab] = collect(gradients.get(slab))
                mark("backward")
            for slab in trained:
                gradients[slab] = gradients[slab].to(slab.weights.dtype)
            return gradients

        try:
            for visit, slabs, _ in self._stream_weights(self._training):
                stage = visit.stage
                if stage not in buffers:
                    buffers[stage] = replay.buffer_state(self._buffers[stage])
                if not visit.backward:
                    stash[stage] = [self._forward(stage, batch) for batch in batches]
                    mark("forward")
                    continue

                trained = [slab for slab in slabs if slab.group.trained]
                for slab in trained:  # the model's owner may have run a pass of their own
                    slab.clear_gradients()
                # A recomputation meets the buffers that the forward pass met, and leaves no trace.
                is_recomputed = not self._layout.plan.keeps(self._stages[stage], len(self._layers))
                with replay.keeping(self._buffers[stage] if is_recomputed else []):
                    if is_recomputed:
                        replay.restore_buffers(buffers[stage])
                    gradients = backward(stage, trained)
                for slab in trained:
                    slab.clear_gradients()
                stage_done(stage, gradients)
                del gradients
        except BaseException:
            for state in reversed(buffers.values()):
                replay.restore_buffers(state)
            raise
        return losses

    @torch.no_grad()
    def evaluate(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Returns the last layer's outputs, on the rank that has it."""
        self._exchange = self._new_exchange(range(len(self._stages)), batches)
        results = []
        for visit, _, _ in self._stream_weights(self._evaluation):
            for batch in batches:
                output = self._run(visit.stage, self._input(visit.stage, batch), batch)
                if visit.stage == self._last_stage:
                    results.append(output)
                else:
                    self._exchange.send(output)
        return results

    def _stream_weights(self, visits: list[VisitWeights]) -> Iterator[VisitWeights]:
        """Yields each visit with its weights on the device, and later ones' on their way."""
        link = self._link
        clock = link.now()
        for current in visits:
            name = f"stage {current.visit.stage}"
            for slab in current.needed:
                slab.bind()
            clock = link.end_span("stall", name, clock)

            # Uploads share one stream. Once a slab has to wait for its update, those after it only
            # get their memory, or their copies would hold up the one that is needed sooner.
            upload = True
            for slab in current.prefetch:
                if not slab.fetch(upload=upload):
                    upload = False

            yield current

            name += " backward" if current.visit.backward else " forward"
            clock = link.end_span("compute", name, clock)
            for slab in current.needed:
                if slab not in current.prefetch:
                    slab.release()
        self._exchange.finish()

    def _forward(self, stage: int, batch: MicroBatch) -> Callable[[], _Graph]:
        """Sends the stage's output on. What it returns gives the backward pass its graph."""
        link, plan, hidden = self._link, self._layout.plan, self._input(stage, batch)
        if plan.keeps(self._stages[stage], len(self._layers)):
            inputs, output = self._run_with_graph(stage, hidden, batch)
            self._exchange.send(output.detach())
            return lambda: (inputs, output)
        random_state = replay.random_state(link.device)
        with torch.no_grad():
            self._exchange.send(self._run(stage, hidden, batch))
        is_offloaded = plan.offloads_inputs and stage > 0
        if is_offloaded:
            link.record.bytes["download"] += hidden.nbytes
            saved = hidden.to("cpu", non_blocking=True)
        else:
            saved = saved_activations.keep(hidden)

        def recompute() -> _Graph:
            if is_offloaded:
                link.record.bytes["upload"] += saved.nbytes
            with replay.drawing_from(random_state):
                return self._run_with_graph(stage, saved.to(link.device, non_blocking=True), batch)

        return recompute

    def _input(self, stage: int, batch: MicroBatch) -> Tensor:
        if stage == 0:
            return batch.inputs
        hidden = self._exchange.receive()
        assert hidden is not None
        return hidden

    def _run(self, stage: int, hidden: Tensor, batch: MicroBatch) -> Tensor:
        if self._copies_inputs:  # the input is a leaf, and is needed again to recompute
            hidden = hidden.clone()
        for number in self._stages[stage]:
            hidden = self._layers[number](hidden, *batch.arguments[number])
        return hidden

    def _run_with_graph(self, stage: int, hidden: Tensor, batch: MicroBatch) -> _Graph:
        """The input becomes a leaf, whose gradient goes to the stage before."""
        inputs = hidden.detach().requires_grad_(stage > 0)
        return inputs, self._run(stage, inputs, batch)
