"""What a plan needs of each device's memory, and how long its step takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

_LINK_USE = 0.85  # optimizer state comes in bursts, at the host's pace, and cannot fill the link


class Layer(NamedTuple):
    """Seconds and bytes for one micro-batch."""

    forward: float
    backward: float
    weights: int
    shared: int
    """Of `weights`, those that another layer has too. They always live on the host."""
    state: int
    """The optimizer's, for the rest."""
    update: float
    """For all its weights, on the host."""
    output: int
    activations: int
    temporaries: int
    cast: int = 0
    """Of `weights`, those that a resident layer makes from their master for each visit."""


@dataclass(frozen=True)
class Problem:
    layers: Sequence[Layer]
    devices: int
    micro_batches: int
    memory: float
    bandwidth: float
    """Each way, with the other way and the host's updates under way."""
    waits_for_norm: bool
    """Whether no update may start before the last gradient is there."""
    device_updates: bool = False
    """Whether the device may take a share of the updates of layers that live on the host."""


@dataclass(frozen=True)
class Plan:
    cuts: tuple[int, ...]
    """The first layer of each stage after the first."""
    resident: int = 0
    """So many first layers stay on their device, with their optimizer state."""
    kept: int = 0
    """Stages within so many last layers keep their activations instead of recomputing them."""
    offloads_inputs: bool = False

    def stages(self, layers: int) -> list[range]:
        return [range(a, b) for a, b in pairwise((0, *self.cuts, layers))]

    def keeps(self, stage: range, layers: int) -> bool:
        return stage.stop == layers or stage.start >= layers - self.kept


class Visit(NamedTuple):
    """A stage's turn on its device. The last stage has one, for both passes."""

    stage: int
    backward: bool
    seconds: float
    """For each micro-batch."""
    upload: int
    room: float
    """What is left for later visits' weights. Negative if the visit does not fit."""


def visits(problem: Problem, plan: Plan) -> list[Visit]:
    layers, count, micro = problem.layers, problem.devices, problem.micro_batches
    stages = plan.stages(len(layers))
    # What arrives for a visit, and what it and the one before have yet to hand on.
    passing = (2 if count == 1 else 3) * micro * max(layer.output for layer in layers)
    fixed = [passing] * count
    stashed = [0] * count  # for the backward pass: it grows on the way up, and shrinks again
    forward, backward = [], []
    for index, stage in enumerate(stages):
        own, last = layers[stage.start : stage.stop], stage.stop == len(layers)
        resident = own[: max(0, plan.resident - stage.start)]
        staying = sum(layer.weights - layer.shared for layer in resident)
        weights = sum(layer.weights for layer in own)
        device = index % count
        cast = sum(layer.cast for layer in resident)
        fixed[device] += staying * (1 + problem.waits_for_norm) - cast
        fixed[device] += sum(layer.state for layer in resident)
        activations = sum(layer.activations for layer in own)
        keeps = plan.keeps(stage, len(layers)) and not last
        if keeps:
            stashed[device] += micro * (activations + own[-1].output)
        elif stage.start and not last and not plan.offloads_inputs:
            stashed[device] += micro * layers[stage.start - 1].output
        upload, there = weights - staying, sum(layer.forward for layer in own)
        temporaries = max(layer.temporaries for layer in own)
        need = stashed[device] + upload + cast + temporaries
        if not last:
            forward.append((index, False, there, upload, need + max(x.activations for x in own)))
        after = stages[index + count] if index + count < len(stages) else range(0)
        gradients = weights + sum(layers[n].weights for n in after)  # those are still leaving
        # Once a micro-batch is done, each layer's gradients are copied into one vector.
        gradients += max(0, max(layer.weights for layer in own) - activations - temporaries)
        back = sum(layer.backward for layer in own) + there * (not keeps)
        backward.append((index, True, back, upload, need + gradients + activations * (not keeps)))
    return [
        Visit(index, back, seconds, upload, problem.memory - fixed[index % count] - need)
        for index, back, seconds, upload, need in (*forward, *reversed(backward))
    ]


def with_lookahead(own: Sequence[Visit]) -> list[Visit]:
    """One device's visits, each with only the room that it can fill: what it fetches must also fit
    beside every visit up to the one that needs it, be that in the next step. Beyond the next
    visit it fills half at most, or the allocator keeps stopping the device to close gaps."""
    result = list(own)
    for index in range(1, len(own)):
        if own[index].stage == own[index - 1].stage:  # its weights stay
            result[index] = own[index]._replace(upload=0)
    most = math.inf
    for index in [*reversed(range(len(own)))] * 2:
        useful = min(most, max(own[index].room / 2, result[(index + 1) % len(own)].upload))
        if result[index].room > useful:
            result[index] = result[index]._replace(room=useful)
        most = result[index].room + result[index].upload
    return result


class Prediction(NamedTuple):
    seconds: float
    """Infinite if the plan does not fit."""
    share: float
    """Of the updates of layers on the host, what the device had best take."""


def step_seconds(problem: Problem, plan: Plan) -> float:
    return predict(problem, plan).seconds


def predict(problem: Problem, plan: Plan) -> Prediction:
    order = visits(problem, plan)
    if any(visit.room < 0 for visit in order):
        return Prediction(math.inf, 0.0)
    count, bandwidth = problem.devices, problem.bandwidth
    turns = [with_lookahead([v for v in order if v.stage % count == n]) for n in range(count)]
    fetched = [_head_start(problem, own) for own in turns]  # bytes, of visits to come
    coming, free = [iter(own) for own in turns], [0.0] * count
    arrived = [0.0] * problem.micro_batches
    spans: dict[int, tuple[float, float]] = {}  # each stage's first start and last end
    for device in (visit.stage % count for visit in order):
        visit = next(coming[device])
        late = max(0.0, visit.upload - fetched[device])
        start = clock = max(free[device] + late / bandwidth, arrived[0])
        for micro, arrival in enumerate(arrived):
            arrived[micro] = clock = max(clock, arrival) + visit.seconds
        left = fetched[device] + late - visit.upload
        free[device], fetched[device] = clock, min(visit.room, left + bandwidth * (clock - start))
        spans[visit.stage] = spans.get(visit.stage, (start,))[0], clock
    return _with_updates(problem, plan, order, spans)


def _head_start(problem: Problem, own: list[Visit]) -> float:
    """What a device fetches for the next step while it ends this one on resident stages."""
    if problem.waits_for_norm or not own:
        return 0.0
    idle = sum(visit.seconds for visit in takewhile(lambda v: not v.upload, reversed(own)))
    return min(own[-1].room, problem.bandwidth * problem.micro_batches * idle)


def _with_updates(
    problem: Problem, plan: Plan, order: list[Visit], spans: dict[int, tuple[float, float]]
) -> Prediction:
    """A stage's update starts once its gradient has landed, gives way to those of lower stages,
    and must end in time for the stage's upload in the next step."""
    count, passes = problem.devices, spans[0][1]
    host, state, uploads = [0.0] * count, [0.0] * count, [0.0] * count
    for visit in order:  # those that share the link with the updates
        uploads[visit.stage % count] += visit.upload * (
            not visit.backward or not problem.waits_for_norm
        )
    chains = []  # for each stage: how long its weights are away apart from updates, and those
    for visit, stage in zip(reversed(order), plan.stages(len(problem.layers)), strict=False):
        device, (start, end) = visit.stage % count, spans[visit.stage]
        for number in stage:
            layer, resident = problem.layers[number], number < plan.resident
            host[device] += layer.update * (layer.shared / max(1, layer.weights) if resident else 1)
            state[device] += (layer.weights - layer.shared + layer.state) * (not resident)
        crossing = visit.upload / problem.bandwidth
        landed = max(end + crossing, passes * problem.waits_for_norm)
        chains.append((landed + crossing - start, host[device]))

    rate = _LINK_USE * problem.bandwidth

    def seconds(share: float) -> float:
        updates = max(away + (1 - share) * work for away, work in chains)
        link = share and chains[-1][0] + (max(uploads) + share * max(state)) / rate
        return max(passes, updates, link)

    share = 0.0
    if problem.device_updates and any(host):  # where the host and the link take equally long
        even = (max(host) * rate - max(uploads)) / (max(host) * rate + max(state))
        share = min((round(max(0, even) * part, 2) for part in (0, 0.5, 1)), key=seconds)
    return Prediction(seconds(share), share)
