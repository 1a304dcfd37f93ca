"""How often to save, and what share of the time then trains. docs/answers.md has the formulas."""

import math
from typing import NamedTuple

from shardbench.analysis import samples
from shardbench.analysis.cells import TRAINED, Cell
from shardbench.analysis.tables import Tables

# A save says something about a training run only if these are equal.
_SAME_WORK = (*TRAINED, "task", "optimizer", "device", "device_name", "label")
# These may differ, and the advice names those that do.
_PLACEMENT = (
    "nodes",
    "ranks_per_node",
    "engine",
    "tensor_parallel",
    "context_parallel",
    "expert_parallel",
    "pipeline_parallel",
    "replicas",
    "zero_stage",
    "offload_param",
    "offload_optimizer",
    "precision",
)
_MAX_EXPONENT = 500  # beyond it the goodput is as good as 0, and math.exp soon overflows


class Costs(NamedTuple):
    """What a checkpoint costs, in seconds."""

    save: float
    """What training loses: the stall, and the slowing of the steps beside the write."""
    durable: float
    load: float


class SaveSchedule(NamedTuple):
    """The interval between saves, and the share of the time that then trains."""

    steps: int
    seconds: float
    goodput: float


def schedule(costs: Costs, step_seconds: float, mtbf: float, restart: float) -> SaveSchedule:
    """Young's interval, and Daly's expected time for failures that come at random.

    `mtbf` is the mean time between the job's failures. All times are in seconds.
    """
    young_interval = math.sqrt(2 * costs.save * mtbf) - costs.save
    wait_until_durable = costs.durable - costs.save
    # The interval is no shorter than the time for which a save is still being written.
    steps = max(
        1, round(young_interval / step_seconds), math.ceil(wait_until_durable / step_seconds)
    )
    interval = steps * step_seconds

    # Until a save is durable, a failure still falls back to the one before.
    recovery = restart + costs.load + max(0, wait_until_durable)
    failures_per_period = (interval + costs.save) / mtbf
    if failures_per_period + recovery / mtbf > _MAX_EXPONENT:
        return SaveSchedule(steps, interval, 0.0)
    expected_seconds = mtbf * math.exp(recovery / mtbf) * math.expm1(failures_per_period)
    return SaveSchedule(steps, interval, interval / expected_seconds)


def measured_costs(trained: Cell, cells: list[Cell], tables: Tables) -> list[tuple[Cell, Costs]]:
    """Of the verified saves of the same model, those in the most similar placement."""
    by_distance: dict[int, list[tuple[Cell, Costs]]] = {}
    for cell in cells:
        if cell.faults or any(cell.key[name] != trained.key[name] for name in _SAME_WORK):
            continue
        costs = _costs_of(cell, tables)
        if costs is not None:
            distance = len(differences(trained, cell))
            by_distance.setdefault(distance, []).append((cell, costs))
    return by_distance[min(by_distance)] if by_distance else []


def _costs_of(cell: Cell, tables: Tables) -> Costs | None:
    stall = samples.median(samples.saves(cell, tables, "stall_seconds"))
    durable = samples.median(samples.saves(cell, tables, "durable_seconds"))
    load = samples.median(samples.saves(cell, tables, "load_seconds"))
    if stall is None or not durable or not load:
        return None
    whole_cost = samples.median(samples.saves(cell, tables, "cost_seconds"))
    if whole_cost is not None:
        return Costs(whole_cost, durable, load)
    # Where that is unknown, estimate how much the write slows the steps beside it.
    step_while_saving = samples.median(samples.column(cell, "saving_step_seconds"))
    usual_step = samples.median(samples.column(cell, "step_seconds_mean"))
    lost_share = 0.0
    if step_while_saving and usual_step:
        lost_share = max(0.0, 1 - usual_step / step_while_saving)
    return Costs(stall + lost_share * max(0, durable - stall), durable, load)


def differences(trained: Cell, saved: Cell) -> list[str]:
    """The placement settings in which the save differs from the training, as `name=value`."""
    different = []
    for name in _PLACEMENT:
        value = saved.key[name]
        if value is not None and value != trained.key[name]:
            different.append(f"{name}={value}")
    return different
