"""Times at the hardware's rates, from which each engine's spec adds up its step.

docs/answers.md has the method.
"""

from shardbench.settings.common import Settings
from shardbench.specs import communication, compute, costs, memory
from shardbench.specs.communication import Interconnect
from shardbench.specs.constants import FITTED
from shardbench.specs.work import Rates, Traffic, Work

HOST_STATE_BYTES = 1 << 30
"""The most state that a probe updates. Much of less fits a server's cache, and runs too fast."""
HOST_UPDATE_BYTES = 28
"""For each parameter, four values of fp32 are read and three are written."""
# Beyond these, the host's memory sets the pace. The second is a guess for two sockets.
_MOST_CORES, _MOST_CORES_OF_A_NODE = 16, 48


def seconds_for(*transfers: tuple[float, float | None]) -> float | None:
    """The time for these (amount, rate) pairs. None if a rate that is needed is unknown."""
    total = 0.0
    for amount, rate in transfers:
        if rate:
            total += amount / rate
        elif amount:
            return None
    return total


def link_seconds(rates: Rates, traffic: Traffic) -> float | None:
    """For the copies between host and device. The link carries both directions at once."""
    up = seconds_for((traffic.to_device, rates.to_device))
    down = seconds_for((traffic.to_host, rates.to_host))
    return None if up is None or down is None else max(up, down)


def with_collectives(passes: float, traffic: Traffic, interconnect: Interconnect) -> float | None:
    """Passes of so many seconds on the slowest rank, with the collectives that run beside them."""
    timeline = []
    for own in traffic.beside:
        timeline.append(own._replace(issued=own.issued * passes, needed=own.needed * passes))
    return communication.step_seconds(passes, timeline, interconnect)


def pass_seconds(settings: Settings, rates: Rates, work: Work) -> float | None:
    """A step's forward and backward passes, with all waiting for other ranks."""
    blocked = communication.waiting_seconds(work.traffic.within, rates.interconnect)
    if blocked is None:
        return None
    passes = compute.seconds(settings, rates, work, blocked)
    return with_collectives(passes, work.traffic, rates.interconnect)


def host_update_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    updated = work.updated_share * costs.trained_parameters(settings)
    cores = min(rates.cores, _MOST_CORES, _MOST_CORES_OF_A_NODE / settings.ranks_per_node)
    if rates.host_update:  # as many usual cores as the probe's rate amounts to
        cores = rates.host_update / FITTED.fused_adam_rate
    return updated / (cores * work.host_update_rate)


def device_update_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    moved = FITTED.stock_update_bytes
    if settings.tuned:
        moved = FITTED.fused_update_bytes if settings.compiles(True) else FITTED.tuned_update_bytes
    return work.updated_share * costs.trained_parameters(settings) * moved / rates.memory


def step_seconds(settings: Settings, rates: Rates, work: Work) -> float | None:
    """The time of a step, for an engine that runs all its passes and then updates."""
    passes, link = pass_seconds(settings, rates, work), link_seconds(rates, work.traffic)
    swapped = memory.swap_bytes(settings)
    disk = seconds_for((swapped, rates.disk_write), (swapped, rates.disk_read))
    if passes is None or link is None or disk is None:
        return None
    on_host = host_update_seconds(settings, rates, work)
    orthogonalising = costs.orthogonalising_flops(settings) / settings.ranks / rates.matmul
    if rates.machine.device == "cpu":
        return passes + orthogonalising + on_host + disk

    passes = max(passes, link) + FITTED.copies_not_hidden * min(passes, link) + orthogonalising
    if settings.offload_optimizer == "none":
        return passes + device_update_seconds(settings, rates, work)
    if work.hides_host_update:
        return max(passes, passes / 3 + on_host)  # the forward pass is a third
    return passes + on_host + disk
