"""Chooses the stages, and what to spend spare device memory on."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

from shardbench.engines.mobius.schedule import Plan, Problem, visits
from shardbench.engines.mobius.step_time import step_seconds

Cuts = tuple[int, ...]
_MOST_LAYERS_FOR_ALL_CUTS = 10


def best_plan(problem: Problem, uniform: bool = False, may_keep: bool = True) -> Plan | None:
    """The plan with the shortest predicted step that the search finds, or None if nothing fits."""
    finest = finest_cuts(problem)
    for offloads_inputs in (False, True):  # inputs go to the host only if nothing else fits
        # First the cuts alone, with every layer streamed and recomputed.
        base = best_cuts(problem, Plan(finest, offloads_inputs=offloads_inputs), uniform)
        if step_seconds(problem, base) == math.inf:
            continue
        # Then the best use of spare memory, for a few promising cuts.
        promising = {base.cuts, finest}
        if not uniform:
            promising.add(_leanest_cuts(problem, base))
        plan = _fastest(problem, _uses_of_spare_memory(problem, base, promising, may_keep))
        # Then the cuts again, for that use.
        return best_cuts(problem, plan, uniform)
    return None


def finest_cuts(problem: Problem) -> Cuts:
    """Those that make each layer a stage."""
    return tuple(range(1, len(problem.layers)))


def best_cuts(problem: Problem, plan: Plan, uniform: bool = False) -> Plan:
    """The plan with the fastest cuts that give every device a stage.

    Short models are searched in full, and others by descent.
    """
    layers, fewest_cuts = len(problem.layers), problem.devices - 1
    even = [_even_cuts(layers, stages) for stages in range(problem.devices, layers + 1)]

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


def _even_cuts(layers: int, stages: int) -> Cuts:
    return tuple(layers * stage // stages for stage in range(1, stages))


def _fastest(problem: Problem, plans: Iterable[Plan]) -> Plan:
    """Ties go to more resident layers, and then to fewer stages."""

    def cost(plan: Plan) -> tuple[float, int, int, Cuts]:
        return step_seconds(problem, plan), -plan.resident, len(plan.cuts), plan.cuts

    return min(plans, key=cost)


def _leanest_cuts(problem: Problem, plan: Plan) -> Cuts:
    """The cuts whose fullest visits leave the most memory free.

    Long stages stash fewer inputs, and short ones need less while the stash is high.
    """

    @cache
    def fullness(cuts: Cuts) -> tuple[float, ...]:
        """Compares by the fullest visit, then by the second fullest, and so on."""
        if len(cuts) < problem.devices - 1:
            return (math.inf,)
        order = visits(problem, replace(plan, cuts=cuts))
        return tuple(sorted((-visit.free_bytes for visit in order), reverse=True))

    return _descend(finest_cuts(problem), len(problem.layers), fullness)


def _uses_of_spare_memory(
    problem: Problem, base: Plan, choices: set[Cuts], may_keep: bool
) -> Iterator[Plan]:
    """For each number of resident layers, plans with all kept activations that fit, and none."""
    layers = len(problem.layers)
    for cuts in choices:
        kept = layers if may_keep else 0
        for resident in range(layers + 1):
            plan = replace(base, cuts=cuts, resident=resident, kept=kept)
            while plan.kept and step_seconds(problem, plan) == math.inf:
                plan = replace(plan, kept=plan.kept - 1)
            kept = plan.kept  # the next round has more resident layers, so it starts from here
            yield plan
            yield replace(plan, kept=0)  # kept activations also take memory from the prefetch


def _descend(cuts: Cuts, layers: int, cost: Callable[[Cuts], Any]) -> Cuts:
    """Moves to the best neighbour for as long as that lowers the cost."""
    while True:
        best = min(_neighbours(cuts, layers), key=cost, default=cuts)
        if cost(best) >= cost(cuts):
            return cuts
        cuts = best


def _neighbours(cuts: Cuts, layers: int) -> Iterator[Cuts]:
    """The cuts with one added, removed, or moved by one layer."""
    present = set(cuts)
    for place in range(1, layers):
        yield tuple(sorted(present ^ {place}))
        if place + 1 < layers and (place in present) != (place + 1 in present):
            yield tuple(sorted(present ^ {place, place + 1}))
