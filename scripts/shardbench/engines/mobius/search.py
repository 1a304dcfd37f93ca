"""Chooses the stages, and what to spend spare device memory on."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

from shardbench.engines.mobius.schedule import Plan, Problem, step_seconds, visits

Cuts = tuple[int, ...]
_MOST_LAYERS_FOR_ALL_CUTS = 10


def best_plan(problem: Problem, uniform: bool = False, may_keep: bool = True) -> Plan | None:
    """None if nothing fits."""
    count = len(problem.layers)
    finest = tuple(range(1, count))
    for offloads_inputs in (False, True):
        base = best_cuts(problem, Plan(finest, offloads_inputs=offloads_inputs), uniform)
        if step_seconds(problem, base) < math.inf:
            choices = {base.cuts, finest} | (set() if uniform else {_roomiest(problem, base)})
            spent = _best(problem, _spendings(problem, base, choices, may_keep))
            return best_cuts(problem, spent, uniform)
    return None


def _best(problem: Problem, plans: Iterable[Plan]) -> Plan:
    return min(plans, key=lambda p: (step_seconds(problem, p), -p.resident, len(p.cuts), p.cuts))


def _roomiest(problem: Problem, plan: Plan) -> Cuts:
    """The cuts whose fullest visits leave the most. Long stages stash fewer inputs, and short ones
    need less while the stash is high."""
    count = len(problem.layers)

    @cache
    def fullness(cuts: Cuts) -> tuple[float, ...]:
        if len(cuts) < problem.devices - 1:
            return (math.inf,)
        found = visits(problem, replace(plan, cuts=cuts))
        return tuple(sorted((-visit.room for visit in found), reverse=True))

    return _descend(tuple(range(1, count)), count, fullness)


def _spendings(problem: Problem, base: Plan, cuts: set[Cuts], may_keep: bool) -> Iterator[Plan]:
    """For each number of resident layers, as many kept activations as fit beside them."""
    count = len(problem.layers)
    for choice in cuts:
        kept = count if may_keep else 0
        for resident in range(count + 1):
            plan = replace(base, cuts=choice, resident=resident, kept=kept)
            while plan.kept and step_seconds(problem, plan) == math.inf:
                plan = replace(plan, kept=plan.kept - 1)
            kept = plan.kept
            yield from (plan, replace(plan, kept=0))  # they also take room from the prefetch


def best_cuts(problem: Problem, plan: Plan, uniform: bool = False) -> Plan:
    """Every device gets a stage. Short models are searched in full, and others by descent."""
    count, least = len(problem.layers), problem.devices - 1
    even = [tuple(count * n // s for n in range(1, s)) for s in range(least + 1, count + 1)]
    if uniform:
        return _best(problem, (replace(plan, cuts=cuts) for cuts in even))
    if count <= _MOST_LAYERS_FOR_ALL_CUTS:
        every = (c for size in range(least, count) for c in combinations(range(1, count), size))
        return _best(problem, (replace(plan, cuts=cuts) for cuts in every))

    @cache
    def seconds(cuts: Cuts) -> float:
        return step_seconds(problem, replace(plan, cuts=cuts)) if len(cuts) >= least else math.inf

    starts = [plan.cuts, *sorted(even, key=seconds)[:2]]
    return _best(problem, (replace(plan, cuts=_descend(cuts, count, seconds)) for cuts in starts))


def _descend(cuts: Cuts, count: int, cost: Callable[[Cuts], Any]) -> Cuts:
    while cost(step := min(_neighbours(cuts, count), key=cost, default=cuts)) < cost(cuts):
        cuts = step
    return cuts


def _neighbours(cuts: Cuts, count: int) -> Iterator[Cuts]:
    """With one cut added, removed or moved by one."""
    held = set(cuts)
    for place in range(1, count):
        yield tuple(sorted(held ^ {place}))
        if place + 1 < count and (place in held) != (place + 1 in held):
            yield tuple(sorted(held ^ {place, place + 1}))
