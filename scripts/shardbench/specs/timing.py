"""Times at the hardware's rates, from which each engine's spec adds up its step.

docs/answers.md has the method. The constants are from the stored GPU runs.
"""

from shardbench.settings.common import Settings
from shardbench.specs import communication, compute, costs, memory
from shardbench.specs.communication import Interconnect
from shardbench.specs.work import Rates, Traffic, Work

FUSED_ADAM_RATE = 2.8e8
"""Parameters that one core updates in a second with torch's fused AdamW, if no probe tells."""
HOST_STATE_BYTES = 1 << 30
"""The most state that a probe updates. Much of less fits a server's cache, and runs too fast."""
HOST_UPDATE_BYTES = 28
"""For each parameter, four values of fp32 are read and three are written."""
_MOST_CORES = 16  # beyond these, the host's memory sets the pace
# A GPU's memory traffic for one parameter.
_FUSED_UPDATE_BYTES, _TUNED_UPDATE_BYTES, _STOCK_UPDATE_BYTES = 38, 73, 137
_NOT_HIDDEN = 1 / 3  # of the copies between host and device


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
    fused_rate = rates.host_update or FUSED_ADAM_RATE * min(rates.cores, _MOST_CORES)
    return updated / (fused_rate * work.host_update_rate / FUSED_ADAM_RATE)


def device_update_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    moved = _STOCK_UPDATE_BYTES
    if settings.tuned:
        moved = _FUSED_UPDATE_BYTES if settings.compiles(True) else _TUNED_UPDATE_BYTES
    return work.updated_share * costs.trained_parameters(settings) * moved / rates.memory


def step_seconds(settings: Settings, rates: Rates, work: Work) -> float | None:
    """The time of a step, for an engine that runs all its passes and then updates."""
    passes, link = pass_seconds(settings, rates, work), link_seconds(rates, work.traffic)
    swapped = memory.swap_bytes(settings)
    disk = seconds_for((swapped, rates.disk_write), (swapped, rates.disk_read))
    if passes is None or link is None or disk is None:
        return None
    on_host = host_update_seconds(settings, rates, work)
    if rates.machine.device == "cpu":
        return passes + on_host + disk

    passes = max(passes, link) + _NOT_HIDDEN * min(passes, link)
    if settings.offload_optimizer == "none":
        return passes + device_update_seconds(settings, rates, work)
    if work.hides_host_update:
        return max(passes, passes / 3 + on_host)  # the forward pass is a third
    return passes + on_host + disk
