"""Whether two cells that trained the same thing got the same losses."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import NamedTuple

from shardbench.analysis import measures
from shardbench.analysis.cells import Cell
from shardbench.analysis.tables import Tables

# Training amplifies rounding errors, so late steps may differ on healthy machines.
_MOST_STEPS = 100
_WINDOW = 5  # steps
_FP32_TOLERANCE, _TOLERANCE = 0.001, 0.02
_TIMES_THE_SCATTER = 3
_INPUTS = ("data_digest", "eval_data_digest", "model_digest", "shardbench_version")

Curve = dict[int, float]
"""Losses by their step."""


class Gap(NamedTuple):
    """The mean losses of the steps in which A and B differ most."""

    a: float
    b: float
    share: float
    """The mean distance in those steps, over the size of A's losses."""
    allowed: float


def should_agree(a: Cell, b: Cell) -> bool:
    """An id covers all that decides the losses. Two sites' ids differ in paths and labels, and two
    releases' may differ because a default was corrected."""
    if {run["run_id"] for run in a.ok} & {run["run_id"] for run in b.ok}:
        return True
    first, second = a.example, b.example
    return bool(first["data_digest"]) and all(first[name] == second[name] for name in _INPUTS)


def curves(cell: Cell, tables: Tables) -> dict[str, list[Curve]]:
    """For each kind of loss that the cell has, those of its runs."""
    training = [sorted(measures.losses(run, tables).items())[:_MOST_STEPS] for run in cell.ok]
    found = {
        "loss": [dict(curve) for curve in training if curve],
        "evaluation loss": [{0: loss} for loss in cell.values("eval_loss")],
    }
    return {name: own for name, own in found.items() if own}


def tolerance_of(a: Cell, b: Cell) -> float:
    """Other hardware or libraries may round otherwise, or draw other dropout masks."""
    is_exact = a.key["precision"] == "fp32" and a.example["exact"] and not a.key["dropout"]
    is_short = (a.key["steps"] or 0) <= _MOST_STEPS or not a.key["eval_data"]
    same_device = a.key["device_name"] == b.key["device_name"]
    return _FP32_TOLERANCE if is_exact and is_short and same_device else _TOLERANCE


def worst_gap(old: Sequence[Curve], new: Sequence[Curve], tolerance: float) -> Gap | None:
    """That of B's worst run from the nearest of A's. None if they have no step in common."""
    scatter = [gap[0] for pair in combinations(old, 2) if (gap := _gap(*pair))]
    nearest = []
    for curve in new:
        if gaps := [gap for other in old if (gap := _gap(other, curve))]:
            nearest.append(min(gaps))
    if not nearest:
        return None
    share, a, b = max(nearest)
    return Gap(a, b, share, tolerance + _TIMES_THE_SCATTER * max(scatter, default=0))


def _size(curve: Curve) -> float:
    return fmean(map(abs, curve.values())) or 1


def _gap(old: Curve, new: Curve) -> tuple[float, float, float] | None:
    """The share, and each side's loss, in the worst window of steps."""
    steps = sorted(old.keys() & new.keys())
    if not steps:
        return None
    size, windows = _size(old), []
    for start in range(max(1, len(steps) - _WINDOW + 1)):
        a, b = ([side[step] for step in steps[start : start + _WINDOW]] for side in (old, new))
        distance = fmean(abs(first - second) for first, second in zip(a, b, strict=True))
        windows.append(
            (distance / size if math.isfinite(distance) else math.inf, fmean(a), fmean(b))
        )
    return max(windows)
