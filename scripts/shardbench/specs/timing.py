"""Traffic and times at probed rates, from which each engine's spec adds up its step.

docs/answers.md has the method. The constants are from the stored GPU runs.
"""

from typing import NamedTuple

from shardbench.settings.common import Settings
from shardbench.specs import compute, costs, memory
from shardbench.specs.memory import Machine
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


class TransferSeconds(NamedTuple):
    network: float
    link: float
    disk: float


def in_one_ring(traffic: Traffic, settings: Settings, all_reduces: bool = False) -> Traffic:
    """With the part that leaves a node, where one rank of each has its neighbour on the next.

    With `all_reduces`, each reduce-scatter is done as an all-reduce, which sends twice as much.
    """
    sent = traffic.gathered + traffic.reduced * (2 if all_reduces else 1)
    return traffic._replace(between_nodes=sent / settings.ranks_per_node)


def bytes_between_nodes(settings: Settings, traffic: Traffic) -> float:
    """What all nodes together send to other nodes in a step."""
    if settings.nodes == 1:
        return 0
    if traffic.between_nodes is None:
        traffic = in_one_ring(traffic, settings)
    assert traffic.between_nodes is not None
    return traffic.between_nodes * settings.ranks


def zero_traffic(settings: Settings, machine: Machine, stage: int) -> Traffic:
    """As the ZeRO paper counts, with each micro-batch gathered and reduced by itself."""
    ranks, passes = settings.ranks, settings.accumulation
    trained = costs.trained_parameters(settings)
    model = costs.parameters_of(settings) * costs.weight_bytes(settings)
    gradients = trained * costs.weight_bytes(settings)
    # Below stage 3 only what was updated is gathered.
    gathered = 2 * passes * model if stage == 3 else gradients
    reduced = passes * gradients if stage >= 2 else gradients
    to_device = to_host = 0.0
    if machine.device != "cpu" and settings.offload_optimizer != "none":
        to_device, to_host = gradients / ranks, 4 * trained / ranks
    if machine.device != "cpu" and settings.offload_param != "none":
        to_device = 2 * passes * model / ranks
    of_the_others = (ranks - 1) / ranks
    return Traffic(gathered * of_the_others, reduced * of_the_others, to_device, to_host)


def seconds_for(*transfers: tuple[float, float | None]) -> float | None:
    """The time for these (amount, rate) pairs. None if a rate that is needed is unknown."""
    total = 0.0
    for amount, rate in transfers:
        if rate:
            total += amount / rate
        elif amount:
            return None
    return total


def transfer_seconds(settings: Settings, rates: Rates, traffic: Traffic) -> TransferSeconds | None:
    swapped = memory.swap_bytes(settings)
    network = seconds_for((traffic.gathered, rates.gather), (traffic.reduced, rates.reduce))
    up = seconds_for((traffic.to_device, rates.to_device))
    down = seconds_for((traffic.to_host, rates.to_host))
    disk = seconds_for((swapped, rates.disk_write), (swapped, rates.disk_read))
    if network is None or up is None or down is None or disk is None:
        return None
    return TransferSeconds(network, max(up, down), disk)  # the link carries both at once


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
    transfers = transfer_seconds(settings, rates, work.traffic)
    if transfers is None:
        return None
    network, link, disk = transfers
    in_passes = compute.seconds(settings, rates, work)
    on_host = host_update_seconds(settings, rates, work)
    if rates.machine.device == "cpu":
        return in_passes + network + on_host + disk

    passes = max(in_passes, network) if work.hides_network else in_passes + network
    passes = max(passes, link) + _NOT_HIDDEN * min(passes, link)
    if settings.offload_optimizer == "none":
        return passes + device_update_seconds(settings, rates, work)
    if work.hides_host_update:
        return max(passes, passes / 3 + on_host)  # the forward pass is a third
    return passes + on_host + disk
