"""Chooses the stages, and what to spend spare device memory on.

A prediction takes time in proportion to the layers. So that planning does too, a deep model gets
no more predictions than one of about `_MOST_CHOICES` layers.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

from shardbench.training.mobius.schedule import Problem, StagePlan, step_seconds, visits

Cuts = tuple[int, ...]
_MOST_LAYERS_FOR_ALL_CUTS = 10
_MOST_CHOICES = 40


def best_plan(problem: Problem, uniform: bool = False, may_keep: bool = True) -> StagePlan | None:
    """The plan with the shortest predicted step that the search finds, or None if nothing fits."""
    finest = finest_cuts(problem)
    # First the cuts alone, with every layer streamed and recomputed.
    for offloads_inputs in (False, True):  # inputs go to the host only if nothing else fits
        base = best_cuts(problem, StagePlan(finest, offloads_inputs=offloads_inputs), uniform)
        if step_seconds(problem, base) < math.inf:
            break
    else:
        return None

    @cache
    def fullness(cuts: Cuts) -> tuple[float, ...]:
        """Compares by the fullest visit, then by the second fullest, and so on."""
        if len(cuts) < problem.devices - 1:
            return (math.inf,)
        order = visits(problem, replace(base, cuts=cuts))
        return tuple(sorted((-visit.free_bytes for visit in order), reverse=True))

    # Then the best use of spare memory, for a few promising cuts. The leanest are among them: long
    # stages stash fewer inputs, and short ones need less while the stash is high.
    promising = {base.cuts, finest}
    if not uniform:
        promising.add(_descend(finest, len(problem.layers), fullness))
    plan = _fastest(problem, _uses_of_spare_memory(problem, base, promising, may_keep))
    # Then the cuts again, for that use.
    return best_cuts(problem, plan, uniform)


def finest_cuts(problem: Problem) -> Cuts:
    """Those that make each layer a stage."""
    return tuple(range(1, len(problem.layers)))


def best_cuts(problem: Problem, plan: StagePlan, uniform: bool = False) -> StagePlan:
    """The plan with the fastest cuts that give every device a stage.

    Short models are searched in full, and others by descent.
    """
    layers, fewest_cuts = len(problem.layers), problem.devices - 1
    counts = set(_sample(range(problem.devices, layers + 1)))
    counts |= {max(problem.devices, math.ceil(layers / length)) for length in range(1, 9)}
    even = []
    for stages in sorted(counts):
        even.append(tuple(layers * stage // stages for stage in range(1, stages)))

    @cache
    def seconds(cuts: Cuts) -> float:
        if len(cuts) < fewest_cuts:
            return math.inf
        return step_seconds(problem, replace(plan, cuts=cuts))

    candidates: list[Cuts] = []
    if uniform:
        candidates = even
    elif layers <= _MOST_LAYERS_FOR_ALL_CUTS:
        for count in range(fewest_cuts, layers):
            candidates += combinations(range(1, layers), count)
    else:
        starts = [plan.cuts, *sorted(even, key=seconds)[:2]]
        candidates = [_descend(cuts, layers, seconds) for cuts in starts]
    return _fastest(problem, (replace(plan, cuts=cuts) for cuts in candidates))


def _sample(choices: range) -> list[int]:
    """All of them if they are few, and otherwise some that lie ever closer towards both ends."""
    if len(choices) <= _MOST_CHOICES:
        return list(choices)
    steps = _MOST_CHOICES // 4
    distances = {round((len(choices) / 2) ** (step / steps)) - 1 for step in range(steps + 1)}
    return sorted({choices[n] for distance in distances for n in (distance, -1 - distance)})


def _fastest(problem: Problem, plans: Iterable[StagePlan]) -> StagePlan:
    """Ties go to more resident layers, and then to fewer stages."""

    def cost(plan: StagePlan) -> tuple[float, int, int, Cuts]:
        return step_seconds(problem, plan), -plan.resident, len(plan.cuts), plan.cuts

    return min(plans, key=cost)


def _uses_of_spare_memory(
    problem: Problem, base: StagePlan, choices: set[Cuts], may_keep: bool
) -> Iterator[StagePlan]:
    """For each number of resident layers, plans with all saved activations that fit, and none."""
    layers = len(problem.layers)

    def most(plan: StagePlan, name: str) -> int:
        """The largest value of that field with which the plan fits, or 0."""

        def is_too_many(count: int) -> bool:
            order = visits(problem, replace(plan, **{name: count}))  # type: ignore[arg-type]
            return any(visit.free_bytes < 0 for visit in order)

        if not is_too_many(layers):
            return layers
        return bisect_left(range(1, layers), True, key=is_too_many)

    for cuts in choices:
        lean = replace(base, cuts=cuts, resident=0, kept=0)
        for resident in _sample(range(most(lean, "resident") + 1)):
            plan = replace(lean, resident=resident)
            if may_keep:
                yield replace(plan, kept=most(plan, "kept"))
            yield plan  # saved activations also take memory from the prefetch


def _descend(cuts: Cuts, layers: int, cost: Callable[[Cuts], Any]) -> Cuts:
    """Moves to the best neighbour for as long as that lowers the cost."""
    for _ in range(max(2, _MOST_CHOICES**2 // layers)):
        present, neighbours = set(cuts), []  # with one cut added, removed, or moved by one layer
        for place in _sample(range(1, layers)):
            neighbours.append(tuple(sorted(present ^ {place})))
            if place + 1 < layers and (place in present) != (place + 1 in present):
                neighbours.append(tuple(sorted(present ^ {place, place + 1})))
        best = min(neighbours, key=cost, default=cuts)
        if cost(best) >= cost(cuts):
            break
        cuts = best
    return cuts
