"""A plan's visits to the devices, and what each needs of its device's memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple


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
