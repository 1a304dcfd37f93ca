"""A plan's visits to the devices, what each needs of its memory, and how long a step takes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, takewhile
from typing import NamedTuple

from shardbench.training.mobius.budget import HALF_UPDATE

_LINK_USE = 0.85  # optimizer state comes in bursts, at the host's pace, and cannot fill the link


class Layer(NamedTuple):
    """A profile for one micro-batch. Passes and updates are in seconds, the rest in bytes."""

    forward: float
    backward: float
    weights: int
    shared: int
    """Of `weights`, those that another layer has too. They always live on the host."""
    state: int
    """The optimizer's state, for the weights that are not shared."""
    update: float
    """The host's time to update it. Shared weights count for their first layer."""
    output: int
    activations: int
    temporaries: int
    cast: int = 0
    """Of `weights`, those that a resident layer makes from their master for each visit."""
    frozen: int = 0
    """Of `weights`, those without a gradient."""
    changes_input: bool = False
    """Whether it works in place, as `nn.ReLU(inplace=True)` does."""

    @property
    def gradients(self) -> int:
        return self.weights - self.frozen


class _LayerSums(NamedTuple):
    """Sums and maxima over consecutive layers."""

    total: Layer
    most_activations: int
    most_temporaries: int
    most_gradients: int
    untied_gradients: int


@dataclass(frozen=True)
class Problem:
    """The model and the machine that a plan is made for."""

    layers: Sequence[Layer]
    devices: int
    micro_batches: int
    memory: float
    """The bytes that each device has for the plan."""
    bandwidth: float
    """Bytes a second in each direction, while the other and the host's updates are busy too."""
    waits_for_norm: bool
    """Whether no update may start before the last gradient is there."""
    device_updates: bool = False
    """Whether the device may take a share of the updates of layers that live on the host."""
    splits_updates: bool = False
    """Whether the host may make a layer's weights first, and store its moments later."""
    sums_in_fp32: bool = False
    """Whether a visit holds its 16-bit gradients' sum beside them, at twice their size."""

    @cached_property
    def span(self) -> Callable[[int, int], _LayerSums]:
        """Of the layers from a start to a stop. A search meets the same stages again and again."""
        layers = self.layers

        @cache
        def span(start: int, stop: int) -> _LayerSums:
            own = layers[start:stop] or [Layer(0, 0, 0, 0, 0, 0, 0, 0, 0)]
            return _LayerSums(
                Layer._make(map(sum, zip(*own, strict=True))),
                max(layer.activations for layer in own),
                max(layer.temporaries for layer in own),
                max(layer.gradients for layer in own),
                sum(max(0, layer.gradients - layer.shared) for layer in own),
            )

        return span


@dataclass(frozen=True)
class StagePlan:
    cuts: tuple[int, ...]
    """The first layer of each stage after the first."""
    resident: int = 0
    """So many first layers stay on their device, with their optimizer state."""
    kept: int = 0
    """Stages within so many last layers keep their activations instead of recomputing them."""
    offloads_inputs: bool = False
    """Whether the inputs of recomputed stages wait on the host for the backward pass."""

    def stages(self, layers: int) -> list[range]:
        return [range(start, stop) for start, stop in pairwise((0, *self.cuts, layers))]

    def keeps(self, stage: range, layers: int) -> bool:
        """Whether the stage keeps its activations. The last one always does."""
        return stage.stop == layers or stage.start >= layers - self.kept


class Visit(NamedTuple):
    """A stage's stay on its device, for one pass over all micro-batches.

    The last stage has only a backward visit, in which it runs both passes.
    """

    stage: int
    backward: bool
    seconds: float
    """The compute time of each micro-batch."""
    upload: int
    """The bytes of weights that it needs from the host."""
    free_bytes: float
    """The device memory left for later visits' weights. Negative if the visit does not fit."""


def visits(problem: Problem, plan: StagePlan) -> list[Visit]:
    """All devices' visits in a step: the forward ones up the stages, then the backward ones."""
    layers, devices, micro_batches = problem.layers, problem.devices, problem.micro_batches
    stages = plan.stages(len(layers))
    # Outputs that arrive for a visit, and those that it and the one before have yet to hand on.
    outputs_in_flight = 2 if devices == 1 else 3
    in_flight = outputs_in_flight * micro_batches * max(layer.output for layer in layers)
    permanent = [in_flight] * devices  # bytes that are taken during every visit
    stashed = [0] * devices  # for the backward pass: it grows on the way up, and shrinks again
    # Of each stage's gradients: those that wait on the device for the norm, and the others.
    left_behind: list[tuple[int, int]] = []
    forward, backward = [], []
    for index, stage in enumerate(stages):
        device = index % devices
        span = problem.span(stage.start, stage.stop)
        total, temporaries = span.total, span.most_temporaries
        weights, gradients, activations = total.weights, total.gradients, total.activations
        is_last = stage.stop == len(layers)
        saves_activations = plan.keeps(stage, len(layers)) and not is_last

        # What its resident layers take for good.
        resident = problem.span(stage.start, max(stage.start, min(plan.resident, stage.stop)))
        resident_weights = resident.total.weights - resident.total.shared
        cast = resident.total.cast
        permanent[device] += resident_weights - cast + resident.total.state
        waiting = resident.untied_gradients if problem.waits_for_norm else 0
        left_behind.append((waiting, gradients - waiting))

        # What it holds from its forward visit to its backward visit.
        if saves_activations:
            stashed[device] += micro_batches * (activations + layers[stage.stop - 1].output)
        elif index > 0 and not is_last and not plan.offloads_inputs:
            stashed[device] += micro_batches * layers[stage.start - 1].output

        upload = weights - resident_weights
        in_both_visits = stashed[device] + upload + cast + temporaries
        forward_seconds = total.forward
        if not is_last:
            need = in_both_visits + span.most_activations
            forward.append((index, False, forward_seconds, upload, need))

        need = in_both_visits + gradients * (3 if problem.sums_in_fp32 else 1)
        # Once a micro-batch is done, each layer's gradients are copied into one vector.
        need += max(0, span.most_gradients - activations - temporaries)
        backward_seconds = total.backward
        if not saves_activations:  # the forward pass runs in this visit
            backward_seconds += forward_seconds
            need += activations
        backward.append((index, True, backward_seconds, upload, need))

    # Only now is it known what all resident layers of a device take.
    in_order = []
    # The gradients that each device still holds of its higher stages.
    for_norm, being_downloaded = [0] * devices, [0] * devices
    for index, is_backward, seconds, upload, need in (*forward, *reversed(backward)):
        device = index % devices
        free_bytes = problem.memory - permanent[device] - need
        if is_backward:
            free_bytes -= for_norm[device] + being_downloaded[device]
            waiting, being_downloaded[device] = left_behind[index]
            for_norm[device] += waiting
        in_order.append(Visit(index, is_backward, seconds, upload, free_bytes))
    return in_order


def limit_prefetch(own: Sequence[Visit]) -> list[Visit]:
    """One device's visits, each with `free_bytes` cut down to what it may prefetch.

    What a visit fetches must also fit beside every visit up to the one that needs it, be that in
    the next step.
    """
    limited = list(own)
    for index in range(1, len(own)):
        if own[index].stage == own[index - 1].stage:  # its weights stay
            limited[index] = own[index]._replace(upload=0)
    next_can_hold = math.inf
    for _ in range(2):  # the second round carries the next step's limits into this step's end
        for index in reversed(range(len(own))):
            next_upload = limited[(index + 1) % len(own)].upload
            # Beyond the next visit's weights it fills half at most, or the allocator keeps
            # stopping the device to close gaps.
            allowed = min(next_can_hold, max(own[index].free_bytes / 2, next_upload))
            if limited[index].free_bytes > allowed:
                limited[index] = Visit(*limited[index][:-1], allowed)
            next_can_hold = limited[index].free_bytes + limited[index].upload
    return limited


# How long a step takes, and how best to share out its updates.


class Prediction(NamedTuple):
    seconds: float
    """The time of a step. Infinite if the plan does not fit."""
    share: float
    """The best share for the device, of the updates of layers that live on the host."""
    late_moments: tuple[int, ...] = ()
    """The stages whose moments the host stores during the next backward pass."""


def step_seconds(problem: Problem, plan: StagePlan) -> float:
    return predict(problem, plan).seconds


def predict(problem: Problem, plan: StagePlan) -> Prediction:
    """A step takes as long as the slowest of the passes, the host's updates and the link.

    A stage's update starts once its gradient is downloaded, gives way to those of lower stages,
    and must end in time for the stage's upload in the next step.
    """
    order = visits(problem, plan)
    if any(visit.free_bytes < 0 for visit in order):
        return Prediction(math.inf, 0.0)
    devices, stages = problem.devices, plan.stages(len(problem.layers))
    starts, ends = _simulate_passes(problem, order)
    passes_seconds = ends[0]  # the first stage ends the backward pass
    upload_bytes = [0.0] * devices  # of the uploads that share the link with the updates
    for visit in order:
        if not (visit.backward and problem.waits_for_norm):
            upload_bytes[visit.stage % devices] += visit.upload

    state_bytes = [0.0] * devices  # what would cross the link if the device did all updates
    # For each stage, the host's time to update all of it, and the time from its start in one step
    # to that in the next, but for the host's updates.
    update_seconds, busy_seconds = [], []
    # The step ends with the backward visits, so from the end they come in the order of the stages.
    for visit, stage in zip(reversed(order), stages, strict=False):
        on_host = 0.0
        for number in stage:
            layer = problem.layers[number]
            if number < plan.resident:  # only its shared weights live on the host
                on_host += layer.update * (layer.shared / max(1, layer.weights))
            else:
                on_host += layer.update
                untied_gradients = max(0, layer.gradients - layer.shared)
                state_bytes[visit.stage % devices] += untied_gradients + layer.state
        copy_seconds = visit.upload / problem.bandwidth  # of its gradient, and of its new weights
        update_start = ends[visit.stage] + copy_seconds
        if problem.waits_for_norm:
            update_start = max(update_start, passes_seconds)
        update_seconds.append(on_host)
        busy_seconds.append(update_start + copy_seconds - starts[visit.stage])

    rate = _LINK_USE * problem.bandwidth
    most_upload, most_state = max(upload_bytes), max(state_bytes)
    has_idle_host = problem.splits_updates and problem.waits_for_norm

    def with_share(share: float) -> Prediction:
        own = [(1 - share) * seconds for seconds in update_seconds]
        # The stages whose moments the host has time for in the backward pass, from the top down. A
        # stage's must be stored when its backward visit starts, since that ends with a gradient.
        late: list[int] = []
        if has_idle_host:
            free_at = [starts[len(stages) - 1]] * devices  # by then all weights are made
            for stage in reversed(range(len(stages) - 1)):
                is_tied = any(problem.layers[number].shared for number in stages[stage])
                stored_at = free_at[stage % devices] + HALF_UPDATE * own[stage]
                if own[stage] and not is_tied and stored_at <= ends[stage + 1]:
                    free_at[stage % devices] = stored_at
                    own[stage] *= HALF_UPDATE
                    late.insert(0, stage)
        seconds = passes_seconds
        updated_at = [0.0] * devices  # a stage waits for the device's lower stages too
        for stage, busy in enumerate(busy_seconds):
            updated_at[stage % devices] += own[stage]
            seconds = max(seconds, busy + updated_at[stage % devices])
        if share:
            seconds = max(seconds, busy_seconds[-1] + (most_upload + share * most_state) / rate)
        return Prediction(seconds, share, tuple(late))

    most_host = max(sum(update_seconds[device::devices]) for device in range(devices))
    shares = [0.0]
    if problem.device_updates and most_host:
        # The share at which the host and the link take equally long. Less may be better.
        balanced = (most_host * rate - most_upload) / (most_host * rate + most_state)
        parts = (0.5, 0.7, 0.85, 1) if has_idle_host else (0.5, 1)
        shares += [round(max(0, balanced) * part, 2) for part in parts]
    return min(map(with_share, shares), key=lambda prediction: prediction.seconds)


def _simulate_passes(
    problem: Problem, order: list[Visit]
) -> tuple[dict[int, float], dict[int, float]]:
    """When each stage's first visit starts and its last one ends, if none waits for an update."""
    devices, bandwidth = problem.devices, problem.bandwidth
    remaining = []  # each device's visits
    prefetched = []  # each device's bytes of weights for visits to come
    for device in range(devices):
        own = limit_prefetch([visit for visit in order if visit.stage % devices == device])
        remaining.append(iter(own))
        head_start = 0.0
        if own and not problem.waits_for_norm:  # it fetches while a step ends on resident stages
            without_upload = takewhile(lambda visit: not visit.upload, reversed(own))
            idle = sum(visit.seconds for visit in without_upload)
            head_start = min(own[-1].free_bytes, bandwidth * problem.micro_batches * idle)
        prefetched.append(head_start)
    idle_at = [0.0] * devices
    ready_at = [0.0] * problem.micro_batches  # when each leaves the visit before
    starts: dict[int, float] = {}
    ends: dict[int, float] = {}
    for unlimited in order:
        device = unlimited.stage % devices
        visit = next(remaining[device])  # the same visit, after `limit_prefetch`
        missing = max(0.0, visit.upload - prefetched[device])
        start = max(idle_at[device] + missing / bandwidth, ready_at[0])
        clock = start
        for micro_batch, ready in enumerate(ready_at):
            clock = max(clock, ready) + visit.seconds
            ready_at[micro_batch] = clock
        idle_at[device] = clock
        # The link has prefetched all through the visit, as far as memory allowed.
        left_over = prefetched[device] + missing - visit.upload
        prefetched[device] = min(visit.free_bytes, left_over + bandwidth * (clock - start))
        starts.setdefault(visit.stage, start)
        ends[visit.stage] = clock
    return starts, ends
