"""How long a plan's step takes, and how best to share out its updates."""

import math
from itertools import takewhile
from typing import NamedTuple

from shardbench.training.mobius.budget import HALF_UPDATE
from shardbench.training.mobius.schedule import Problem, StagePlan, Visit, limit_prefetch, visits

_LINK_USE = 0.85  # optimizer state comes in bursts, at the host's pace, and cannot fill the link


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
