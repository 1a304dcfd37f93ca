"""From layers and a memory limit to a plan that all ranks share, or to why there is none."""

import math
import os
import socket
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations, permutations
from pathlib import Path
from typing import Any

import psutil
import torch
from humanfriendly import format_size
from torch import nn

from shardbench.system import host, topology
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.contract import structure
from shardbench.training.internals import private_torch
from shardbench.training.mobius import schedule, search
from shardbench.training.mobius.budget import MOST_STAGING_BYTES, USABLE_SHARE, WORKSPACE_BYTES
from shardbench.training.mobius.profile import Outputs, Profile
from shardbench.training.mobius.schedule import Problem, StagePlan
from shardbench.training.mobius.slabs import Group, sums_in_fp32
from shardbench.training.mobius.updates import SlabOptimizer

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_MOST_DEVICES_FOR_ALL_ORDERS = 8


@dataclass(frozen=True)
class StageLayout:
    """A plan, with the ranks that its stages run on. It is the same on every rank."""

    problem: Problem
    plan: StagePlan
    order: list[int]
    """The ranks, in the order in which they take the stages, round-robin."""
    outputs: Outputs
    staging: int
    """The bytes that each device sets aside for its share of the updates."""

    @cached_property
    def share(self) -> float:
        """The device's share of each update of a layer that lives on the host."""
        return schedule.predict(self.problem, self.plan).share

    @cached_property
    def late_moments(self) -> tuple[int, ...]:
        """The stages whose moments the host stores during the next backward pass."""
        return schedule.predict(self.problem, self.plan).late_moments

    @cached_property
    def stages(self) -> list[range]:
        return self.plan.stages(len(self.problem.layers))

    def rank_of(self, stage: int) -> int:
        return self.order[stage % len(self.order)]

    def stages_of(self, group: Group) -> list[int]:
        return sorted({bisect(self.plan.cuts, layer) for layer in group.layers})

    def ranks_of(self, group: Group) -> list[int]:
        return sorted({self.rank_of(stage) for stage in self.stages_of(group)})

    def offloaded_input_bytes(self, stage: int) -> int:
        """The host memory of the stage's inputs. torch rounds pinned sizes up to a power of two."""
        layers, numbers = self.problem.layers, self.stages[stage]
        if not self.plan.offloads_inputs or stage == 0 or self.plan.keeps(numbers, len(layers)):
            return 0
        return self.problem.micro_batches << (layers[numbers.start - 1].output - 1).bit_length()


def avoid_fragmentation(device: torch.device) -> None:
    """A plan fills the device with tensors of many sizes, so it cannot afford gaps between them.

    Call this before anything is put on the device. An earlier segment keeps its fixed size, and one
    small tensor in it, such as a library's workspace, holds all of it.
    """
    configured = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if device.type == "cuda" and not configured:
        private_torch.use_expandable_segments()
        torch.cuda.empty_cache()


def _device_memory(device: torch.device, limit: int | None) -> float:
    """The bytes that a plan may use. Negative if the limit does not even cover the workspace."""
    if device.type != "cuda":
        return limit or math.inf
    free, _ = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    usable = USABLE_SHARE * min(limit or available, available)
    return usable - torch.cuda.memory_allocated(device) - WORKSPACE_BYTES


def _shortage(needed: float, memory: float) -> str:
    needed_text = format_size(needed, binary=True)
    memory_text = format_size(max(0, memory), binary=True)
    return f"{needed_text}, and a device has {memory_text} to use"


def _advice(trained: Iterable[bool], remedies: list[str]) -> str:
    lora = ["LoRA"] if all(trained) else []
    return f"Try {' or '.join(remedies + lora)}"


def _host_advice(trained: Iterable[bool], is_compact: bool) -> str:
    compact = [] if is_compact else ["the optimizer_state compact"]
    return _advice(trained, [*compact, "more nodes"])


def make(
    groups: list[Group],
    dtype: torch.dtype,
    device: torch.device,
    peers: Peers,
    optimizer: SlabOptimizer,
    measure: Callable[[], Profile],
    *,
    micro_batches: int,
    memory_limit: int | None,
    waits_for_norm: bool,
    uniform: bool,
    cross: bool,
    may_keep: bool,
) -> StageLayout:
    """Every rank calls this, and all get the same.

    `uniform` allows only stages of even length. `cross` puts neighbouring stages under different
    PCIe root complexes. With `may_keep`, stages may save their activations and not recompute them.
    """
    root_complex = None
    if device.type == "cuda":
        root_complex = complex_at(topology.pci_address(torch.cuda.get_device_properties(device)))
    devices: list[Any] = peers.gather([_device_memory(device, memory_limit), root_complex])
    memories, complexes = zip(*devices, strict=True)
    memory = min(memories)
    # Checked before the profile, which puts each layer and its gradient on the device.
    largest = max(group.size * (1 + group.trained) for group in groups) * dtype.itemsize
    if largest > memory:
        halved = ["bf16"] if dtype == torch.float32 else []
        raise RunError(
            "out_of_memory",
            f"the largest layer and its gradient take {_shortage(largest, memory)}. "
            f"{_advice((group.trained for group in groups), ['a higher memory limit', *halved])}",
        )

    layers, outputs, bandwidth = measure()
    # The device's share of the updates has been tuned for the full state only.
    shares_updates = device.type == "cuda" and not optimizer.is_compact
    staging = int(min(MOST_STAGING_BYTES, memory / 32)) if shares_updates else 0
    problem = Problem(
        layers,
        peers.count,
        micro_batches,
        memory - staging,
        bandwidth,
        waits_for_norm,
        device_updates=bool(staging),
        # A CPU rank's host runs the passes too, so it has no idle time to fill.
        splits_updates=shares_updates and optimizer.has_kernel(dtype),
        sums_in_fp32=sums_in_fp32(dtype, micro_batches),
    )
    plan = search.best_plan(problem, uniform, may_keep)
    if plan is None:
        leanest = StagePlan(search.finest_cuts(problem), offloads_inputs=True)
        missing = -min(visit.free_bytes for visit in schedule.visits(problem, leanest))
        raise RunError(
            "out_of_memory",
            f"even one layer at a time takes {_shortage(memory + missing, memory)}. "
            "Try a smaller micro-batch"
            + (", or 8 at most in a step" if problem.sums_in_fp32 else ""),
        )

    order = list(range(peers.count))
    if cross:
        order = cross_order(complexes, stages=len(plan.cuts) + 1)
    return StageLayout(problem, plan, order, outputs, staging)


def require_room(
    model: nn.Module,
    optimizer: SlabOptimizer,
    dtype: torch.dtype,
    device: torch.device,
    limit: int | None,
) -> None:
    """Raises on every rank if no plan could hold the blocks' state, in all hosts and devices.

    It comes before the model is split and profiled, which takes minutes for a large one.
    """
    parameters = list(nn.ModuleList(structure.find_blocks(model)).parameters())
    needed = sum(
        p.numel() * (dtype.itemsize + p.requires_grad * optimizer.state_bytes(dtype))
        for p in parameters
    )
    on_device = max(0, _device_memory(device, limit)) if device.type == "cuda" else 0
    everyone: list[Any] = Peers().gather([host.name(), host.memory(), on_device])
    of_hosts = sum({node: size for node, size, _ in everyone}.values())
    needed -= sum(size for _, _, size in everyone)
    if needed > of_hosts:
        advice = _host_advice((p.requires_grad for p in parameters), optimizer.is_compact)
        raise RunError(
            "out_of_memory",
            f"the state takes at least {format_size(needed, binary=True)} of host memory, and the "
            f"job has {format_size(of_hosts, binary=True)}. {advice}",
        )


def require_host_memory(needed: int, peers: Peers, groups: list[Group], is_compact: bool) -> None:
    """Raises on every rank if any node cannot hold what its ranks have `needed` together."""
    available = min(psutil.virtual_memory().available, host.memory())
    everyone: list[Any] = peers.gather([host.name(), needed, available])
    for node, _, free in everyone:
        total = sum(size for other, size, _ in everyone if other == node)
        if total > free:
            advice = _host_advice((group.trained for group in groups), is_compact)
            raise RunError(
                "out_of_memory",
                f"the state takes {format_size(total, binary=True)} of host memory, and {node} "
                f"has {format_size(free, binary=True)}. {advice}",
            )


def describe(layout: StageLayout) -> dict[str, Any]:
    updates = {"device_share": layout.share, "late_moments": layout.late_moments}
    return asdict(layout.plan) | {"order": layout.order} | updates


# The order of the ranks: neighbouring stages should not upload through one PCIe root complex.


def complex_at(address: str) -> str | None:
    """Names the root complex of the device at a PCI address, if sysfs knows it."""
    # The symlink leads to a path such as /sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0.
    for part in (_PCI_DEVICES / address).resolve().parts:
        if part.startswith("pci") and ":" in part:
            return f"{socket.gethostname()}/{part}"
    return None


def contention(complexes: Sequence[str | None], stages: int) -> float:
    """The paper's measure, for devices with these complexes that take the stages round-robin.

    Each pair of stages under one complex adds that complex's devices over the pair's distance.
    """
    sizes = Counter(complexes)
    of_stage = [complexes[stage % len(complexes)] for stage in range(stages)]
    return sum(
        sizes[of_stage[i]] / (j - i)
        for i, j in combinations(range(stages), 2)
        if of_stage[i] and of_stage[i] == of_stage[j]
    )


def cross_order(complexes: Sequence[str | None], stages: int) -> list[int]:
    """The order of ranks with the least contention.

    For a few ranks it tries every order. For more, it swaps pairs for as long as that helps.
    """
    known: dict[tuple[str | None, ...], float] = {}

    def cost(order: Sequence[int]) -> float:
        key = tuple(complexes[rank] for rank in order)
        if key not in known:
            known[key] = round(contention(key, stages), 9)  # so float error breaks no ties
        return known[key]

    order = list(range(len(complexes)))
    if len(order) <= _MOST_DEVICES_FOR_ALL_ORDERS:
        return list(min(permutations(order), key=cost))
    while True:
        swaps = []  # each order in which two ranks have changed places
        for i, j in combinations(range(len(order)), 2):
            swaps.append(list(order))
            swaps[-1][i], swaps[-1][j] = order[j], order[i]
        best = min(swaps, key=cost)
        if cost(best) >= cost(order):
            return order
        order = best
