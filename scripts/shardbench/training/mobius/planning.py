"""From layers and a memory limit to a plan that all ranks share, or to why there is none."""

import math
import os
from bisect import bisect
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import psutil
import torch
from humanfriendly import format_size
from torch import nn

from shardbench.system import host
from shardbench.system.errors import RunError
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.contract import structure
from shardbench.training.internals import private_torch
from shardbench.training.mobius import background, mapping, schedule, search, step_time
from shardbench.training.mobius.budget import USABLE_SHARE, WORKSPACE_BYTES
from shardbench.training.mobius.profile import Profile
from shardbench.training.mobius.schedule import Layer, Problem, StagePlan
from shardbench.training.mobius.slabs import Group, sums_in_fp32
from shardbench.training.mobius.updates import SlabOptimizer


@dataclass(frozen=True)
class StageLayout:
    """A plan, with the ranks that its stages run on. It is the same on every rank."""

    problem: Problem
    plan: StagePlan
    order: list[int]
    """The ranks, in the order in which they take the stages, round-robin."""
    outputs: list[tuple[list[int], str]]
    """The shape and type of each layer's output."""
    staging: int
    """The bytes that each device sets aside for its share of the updates."""

    @cached_property
    def share(self) -> float:
        """The device's share of each update of a layer that lives on the host."""
        return step_time.predict(self.problem, self.plan).share

    @cached_property
    def late_moments(self) -> tuple[int, ...]:
        """The stages whose moments the host stores during the next backward pass."""
        return step_time.predict(self.problem, self.plan).late_moments

    def leaves_moments(self, group: Group) -> bool:
        return not group.is_tied and self.stages_of(group)[0] in self.late_moments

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

    def is_resident(self, group: Group) -> bool:
        return not group.is_tied and group.layers[0] < self.plan.resident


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
    measure: Callable[[], Profile | None],
    *,
    micro_batches: int,
    memory_limit: int | None,
    waits_for_norm: bool,
    uniform: bool,
    cross: bool,
    may_keep: bool,
) -> StageLayout:
    """Every rank calls this. All take rank 0's profile, so that they find the same plan.

    `uniform` allows only stages of even length. `cross` puts neighbouring stages under different
    PCIe root complexes. With `may_keep`, stages may save their activations and not recompute them.
    """
    devices: list[Any] = peers.gather(
        [_device_memory(device, memory_limit), mapping.root_complex(device)]
    )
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

    profile = peers.gather(measure())[0]
    assert profile is not None
    layers, outputs, bandwidth = profile  # `gather` goes through JSON, which drops field names
    # The device's share of the updates has been tuned for the full state only.
    shares_updates = device.type == "cuda" and not optimizer.is_compact
    staging = background.staging_bytes(memory) if shares_updates else 0
    problem = Problem(
        [Layer(*layer) for layer in layers],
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
        order = mapping.cross_order(complexes, stages=len(plan.cuts) + 1)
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
