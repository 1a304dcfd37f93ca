"""Traffic and times at probed rates, from which each engine's spec adds up its step.

docs/answers.md has the method. The constants are from the reference runs at 24 x 2048.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shardbench.settings.common import Settings
from shardbench.specs import costs, memory
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.architectures.interface import OWN_BLOCK_CALLS
from shardbench.specs.memory import Machine

FUSED_ADAM_RATE = 2.2e8
"""Parameters that one core updates in a second with torch's fused AdamW, if no probe tells."""
HOST_STATE_BYTES = 1 << 28
"""The most state that a probe updates. Less may fit a cache, and then overstates the rate."""
HOST_UPDATE_BYTES = 28
"""For each parameter, four values of fp32 are read and three are written."""
_MOST_CORES = 16  # beyond these, the host's memory sets the pace
# Shares of the probed matrix product.
_COMPILED, _TUNED, _STOCK = 0.81, 0.74, 0.70
# A GPU's memory traffic for one parameter.
_TUNED_UPDATE_BYTES, _STOCK_UPDATE_BYTES = 73, 137
_PASS_BYTES = 23  # to gather a weight and add up its gradient
_FROZEN_PASS_BYTES = 4
_SCORE_CROSSINGS = 6  # unfused scores, their softmax and its gradient are written and read
_NOT_HIDDEN = 1 / 3  # of the copies between host and device
# Python's time for one block and micro-batch, from a model too small to compute anything.
_OWN_BLOCK_SECONDS = 1.6e-3
_OPERATOR_SECONDS = 2.4e-5  # for each further operator and its backward pass; from Qwen3
_LAUNCHING = 2.05  # times that, with a GPU's kernels to launch; from the run of gpt2-medium


@dataclass(frozen=True, kw_only=True)
class Rates:
    """One rank's FLOP/s and bytes/s. A rate is None if no probe has measured it."""

    name: str
    machine: Machine
    cores: int
    matmul: float
    memory: float
    to_device: float | None
    to_host: float | None
    gather: float | None
    reduce: float | None
    disk_write: float | None
    disk_read: float | None
    host_update: float | None
    """Parameters a second, with torch's fused AdamW on all of the rank's cores."""


class Traffic(NamedTuple):
    """A rank's bytes in a step. Between ranks they are counted as for bus bandwidth."""

    gathered: float
    reduced: float
    to_device: float = 0
    to_host: float = 0
    between_nodes: float | None = None
    """The part of the first two that leaves the node. None if all ranks form one ring."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one rank does in a step."""

    traffic: Traffic
    passes: int
    """The micro-batches that it sees."""
    updated_share: float
    """Of the parameters."""
    host_update_rate: float
    """Its own optimizer's counterpart of `FUSED_ADAM_RATE`."""
    weight_share: float = 1
    """Of the weights, those that it touches in a pass."""
    block_share: float = 1
    """Of the blocks, those that it runs."""
    recomputed_share: float = 0
    """Of the blocks, those that the engine recomputes without being asked."""
    module_seconds: float = 0
    """Python's time in the engine's hooks, for each module of a block and each micro-batch."""
    bubble: float = 0
    """The time in which a pipeline's rank idles, as a share of that in which it computes."""
    hides_network: bool = False
    """Whether the collectives run beside the computation."""
    hides_host_update: bool = False
    """Whether the host updates beside the backward pass."""


class Transfers(NamedTuple):
    """In seconds."""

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
    ranks, passes, trained = (
        settings.ranks,
        settings.accumulation,
        costs.trained_parameters(settings),
    )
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


def transfer_seconds(settings: Settings, rates: Rates, traffic: Traffic) -> Transfers | None:
    swapped = memory.swap_bytes(settings)
    network = seconds_for((traffic.gathered, rates.gather), (traffic.reduced, rates.reduce))
    link = seconds_for((traffic.to_device, rates.to_device), (traffic.to_host, rates.to_host))
    disk = seconds_for((swapped, rates.disk_write), (swapped, rates.disk_read))
    if network is None or link is None or disk is None:
        return None
    return Transfers(network, link, disk)


def compute_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    """The time of the forward and backward passes, for a model whose FLOPs are known."""
    shape, on_gpu = settings.model, rates.machine.device == "cuda"
    if settings.compiles(on_gpu):
        efficiency = _COMPILED
    elif settings.tuned:
        efficiency = _TUNED
    else:
        efficiency = _STOCK

    recomputed = max(settings.recompute, work.recomputed_share)
    flops = costs.hardware_flops(settings, recomputed)
    assert flops is not None
    busy = flops * settings.tokens_per_step / settings.ranks / (efficiency * rates.matmul)
    trained = costs.trained_parameters(settings)
    moved = trained * _PASS_BYTES + (costs.parameters_of(settings) - trained) * _FROZEN_PASS_BYTES
    busy += work.passes * work.weight_share * moved / rates.memory

    blocks = work.passes * shape.layers * work.block_share
    scores = blocks * memory.score_bytes(settings) / settings.tensor_parallel
    busy += _SCORE_CROSSINGS * scores / rates.memory
    in_python = blocks * _python_seconds(settings, on_gpu, work)
    # A GPU computes while Python launches the next kernels. A CPU does one after the other.
    seconds = max(busy, _LAUNCHING * in_python) if on_gpu else busy + in_python
    return seconds * (1 + work.bubble)


def _python_seconds(settings: Settings, on_gpu: bool, work: Work) -> float:
    """For one block and micro-batch. Hooks on its modules keep a block from being one graph."""
    if settings.compiles(on_gpu) and not work.module_seconds:
        return 0
    calls = ARCHITECTURES[settings.model.arch].block_calls(settings.model)
    further_operators = max(0, calls.operators - OWN_BLOCK_CALLS.operators)
    in_hooks = calls.modules * work.module_seconds
    return _OWN_BLOCK_SECONDS + further_operators * _OPERATOR_SECONDS + in_hooks


def host_update_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    updated = work.updated_share * costs.trained_parameters(settings)
    fused_rate = rates.host_update or FUSED_ADAM_RATE * min(rates.cores, _MOST_CORES)
    return updated / (fused_rate * work.host_update_rate / FUSED_ADAM_RATE)


def device_update_seconds(settings: Settings, rates: Rates, work: Work) -> float:
    moved = _TUNED_UPDATE_BYTES if settings.tuned else _STOCK_UPDATE_BYTES
    return work.updated_share * costs.trained_parameters(settings) * moved / rates.memory


def step_seconds(settings: Settings, rates: Rates, work: Work) -> float | None:
    """The time of a step, for an engine that runs all its passes and then updates."""
    transfers = transfer_seconds(settings, rates, work.traffic)
    if transfers is None:
        return None
    network, link, disk = transfers
    compute = compute_seconds(settings, rates, work)
    on_host = host_update_seconds(settings, rates, work)
    if rates.machine.device == "cpu":
        return compute + network + on_host + disk

    passes = max(compute, network) if work.hides_network else compute + network
    passes = max(passes, link) + _NOT_HIDDEN * min(passes, link)
    if settings.offload_optimizer == "none":
        return passes + device_update_seconds(settings, rates, work)
    if work.hides_host_update:
        return max(passes, passes / 3 + on_host)  # the forward pass is a third
    return passes + on_host + disk
