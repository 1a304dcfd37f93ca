"""What one rank holds of a model: its pipeline stages, as the mesh's inner axes divide them.

The mesh's axes are `stage`, `replica`, `shard`, and then the inner ones, such as `tensor`. The
groups of `context` and `expert` are no axes of it: they are neighbours within `shard`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardbench.training import unit_sizes
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.state import Cut, Unit
from shardbench.training.contract import structure
from shardbench.training.optim.master import local
from shardbench.training.parallel import collectives, placement
from shardbench.training.parallel.expert_parallel import ExpertGroups
from shardbench.training.parallel.placement import Placement
from shardbench.training.parallel.stages import PipelineStage
from shardbench.training.tuning import fallbacks

_ATTRIBUTE = "_shardbench_partition"


class Division(NamedTuple):
    """What an inner axis means for the parameters. Its ranks hold the others whole, and get the
    same gradients for them."""

    cuts: dict[nn.Parameter, Cut]
    partial_gradients: set[nn.Parameter]
    """Each rank holds all of these, and computes a part of their gradient."""
    apply: Callable[[], None] = lambda: None
    """Changes what the model computes, so that every rank of the axis ends with the whole loss."""
    wrap_blocks: Callable[[nn.Module, list[nn.Module]], object] | None = None
    """Gets the model or a stage, and its blocks, once all else has wrapped those."""
    group: Any = None
    """This rank's, if the axis lies within `shard`. Its ranks then hold shards of every parameter,
    and the mean of their gradients is the model's, as if they had different samples."""


class Partition:
    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        divisions: Mapping[str, Division],
        stages: Sequence[PipelineStage] = (),
        expert_parallel: int = 1,
    ) -> None:
        """`divisions` are by axis. The model does not change until `apply`."""
        self.model, self.mesh, self.stages = model, mesh, stages
        self._divisions = dict(divisions)
        self._wrappers = [own.wrap_blocks for own in divisions.values() if own.wrap_blocks]
        self.roots: dict[nn.Module, list[nn.Module]] = {stage: stage.blocks for stage in stages}
        """What this rank runs, each with its blocks."""
        self.roots = self.roots or {model: structure.find_blocks(model)}
        self.experts = ExpertGroups(model, mesh, expert_parallel) if expert_parallel > 1 else None
        self.splits_model = bool(divisions or stages or self.experts)
        self.data_mesh = mesh["replica", "shard"] if mesh["replica"].size() > 1 else mesh["shard"]
        self.groups: dict[str, Any] = {
            axis: own.group or mesh.get_group(axis) for axis, own in divisions.items()
        }
        """Of the axes that have a division."""
        self.sharing = self.groups.get("tensor", self.groups.get("context"))
        """The group of a stage's ranks that run each pass together, if there are several."""
        if {"tensor", "context"} <= self.groups.keys():
            self.sharing = neighbours(mesh, self.degree("context"), with_inner_axes=True)
        self.holder = model
        """The module whose parameters, by the model's names, are those that this rank holds."""
        self.cuts: dict[str, Cut] = {}
        """Of the whole model, by name."""
        self.group_of: dict[str, int] = {}
        """For each parameter of the whole model, the optimizer's group."""
        self.placements: dict[nn.Parameter, Placement] = {}
        """From `finish` on."""
        self._by_path: list[tuple[nn.Module, str, Placement]] = []
        if stages:
            first_and_last = mesh.mesh[[0, -1]].flatten(1).T.tolist()
            self._ends, _ = dist.new_subgroups_by_enumeration(first_and_last)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def degree(self, axis: str) -> int:
        if axis in (self.mesh.mesh_dim_names or ()):
            return self.mesh[axis].size()
        if axis == "expert" and self.experts:
            return dist.get_world_size(self.experts.group)
        return dist.get_world_size(self.groups[axis]) if axis in self.groups else 1

    def apply(
        self,
        is_sharded: bool,
        optimizer: torch.optim.Optimizer | None = None,
        is_tuned: bool = True,
    ) -> None:
        """Divides the model's computation, and tells each parameter what is to be kept of it.

        The optimizer loses the parameters of other ranks' stages.
        """
        model, divisions, self._divisions = self.model, self._divisions, {}
        vars(model)[_ATTRIBUTE] = self
        names = {p: state.unwrapped_name(name) for name, p in model.named_parameters()}
        for division in divisions.values():
            division.apply()
            self.cuts |= {names[parameter]: cut for parameter, cut in division.cuts.items()}
        if self.experts:
            self.experts.apply(model)
        for root, blocks in self.roots.items():
            fallbacks.attach(root, fallbacks.attach(model))
            stacks = structure.stacks_of(blocks) if is_tuned else set()
            for path, parameter in root.named_parameters():
                own = self._place(parameter, names[parameter], root, divisions, is_sharded)
                if is_sharded and parameter.dim():
                    own = self._place_shard(parameter, own, parameter in stacks)
                self._by_path.append((root, path, own))
                vars(parameter)[placement.ATTRIBUTE] = own
                if own.cut:
                    vars(parameter)[structure.PART_SHAPE] = own.shape
                elif own.experts is not None:
                    vars(parameter)[structure.PART_SHAPE] = len(own.experts), *own.shape[1:]

        if self.experts:
            self.experts.weights.clear()  # they are about to be replaced by their shards

        for index, group in enumerate(optimizer.param_groups if optimizer and self.stages else ()):
            assert optimizer is not None
            self.group_of |= dict.fromkeys(map(names.__getitem__, group["params"]), index)
            is_held = [placement.of(parameter) is not None for parameter in group["params"]]
            for parameter, held in zip(group["params"], is_held, strict=True):
                if not held:
                    optimizer.state.pop(parameter, None)
            for key in {"params", "param_names"} & group.keys():
                group[key] = [own for own, held in zip(group[key], is_held, strict=True) if held]

    def _place(
        self,
        parameter: nn.Parameter,
        name: str,
        root: nn.Module,
        divisions: Mapping[str, Division],
        is_sharded: bool,
    ) -> Placement:
        mesh, cut, part, shape = self.mesh, None, 0, parameter.shape
        copied_over = ["replica"] if is_sharded and shape else ["replica", "shard"]
        for axis, division in divisions.items():
            if parameter in division.cuts:
                cut, part = division.cuts[parameter], mesh.get_local_rank(axis)
                shape = cut.take(torch.empty(shape, device="meta"), part).shape
            elif division.group is None:
                copied_over.append(axis)
        index, count = self.place_among(copied_over)
        is_tied = False
        if isinstance(root, PipelineStage) and parameter in root.at_both_ends:
            index, count, is_tied = 2 * index + root.is_last, 2 * count, True
        summed = [axis for axis, own in divisions.items() if parameter in own.partial_gradients]
        return Placement(name, cut, part, shape, (index, count), tuple(summed), is_tied)

    def _place_shard(self, parameter: nn.Parameter, own: Placement, is_a_stack: bool) -> Placement:
        shards, index = self.mesh["shard"].size(), self.mesh.get_local_rank("shard")
        held: Sequence[int] = range(own.shape[0])
        if (experts := self.experts) and parameter in experts.weights:
            shards, index, is_a_stack = experts.shards, experts.shard_index, True
            held = experts.by_rank(len(parameter))[experts.index].tolist()
            own = own._replace(experts=held)
        size = math.prod(own.shape[1:])
        if is_a_stack and unit_sizes.is_sharded_by_rows(len(held), own.shape[1], shards):
            return own._replace(shard_dim=1, start=held[0] * size + index * size // shards)
        first = index * math.ceil(len(held) / shards)  # as torch.chunk splits
        return own._replace(start=held[first] * size if first < len(held) else 0)

    def place_among(self, axes: Sequence[str]) -> tuple[int, int]:
        """This rank's index among those that differ from it only in these axes, and their count."""
        index, count = 0, 1
        for axis in axes:
            size = self.mesh[axis].size()
            index, count = index * size + self.mesh.get_local_rank(axis), count * size
        return index, count

    def finish(self) -> None:
        """Once this rank's parameters have their values. Of the others only the shapes stay."""
        # Sharding has replaced the parameters, which keep their paths.
        held = self.placements = {
            root.get_parameter(path): own for root, path, own in self._by_path
        }
        blanks: dict[nn.Parameter, nn.Parameter] = {}
        for module in self.model.modules():
            for name, own in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if own not in held:
                    blank = nn.Parameter(own.detach().to("meta"), own.requires_grad)
                    setattr(module, name, blanks.setdefault(own, blank))
        for stage in self.stages:
            stage.at_both_ends.clear()

    def wrap_blocks(self) -> None:
        """Once they are compiled and tuned."""
        for wrap in self._wrappers:
            for root, blocks in self.roots.items():
                wrap(root, blocks)

    @torch.no_grad()
    def sum_gradients(self, over_inner_axes: bool) -> None:
        """Some are whole only once they are summed over further ranks. After a step's passes.

        Our own sharding sums over the inner axes as it reduces, and FSDP2's does not.
        """
        tied: list[torch.Tensor] = []
        partial: dict[str, list[torch.Tensor]] = {axis: [] for axis in self.groups}
        for parameter, own in self.placements.items():
            sums = [partial[axis] for axis in own.summed_over if over_inner_axes]
            for gradients in [*sums, *[tied] * own.is_at_both_ends] * parameter.requires_grad:
                if parameter.grad is None:  # the other ranks may have one
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(local(parameter.grad))
        for axis, gradients in partial.items():
            collectives.sum_in_place(gradients, self.groups[axis])
        if self.experts and over_inner_axes:  # FSDP2 has taken the mean over too few ranks
            for parameter, own in self.placements.items():
                if own.experts is not None and parameter.grad is not None:
                    local(parameter.grad).div_(self.experts.size)
        for gradient in tied:
            dist.all_reduce(gradient, group=self._ends)

    def buffer_units(self) -> Iterator[Unit]:
        """Only its own ranks update a stage's buffers, so they save them."""
        copy = self.place_among([a for a in self.mesh.mesh_dim_names or () if a != "stage"])
        for stage in self.stages:
            for name in stage.buffer_names:
                unit = state.unsharded(state.unwrapped_name(name), self.model.get_buffer(name))
                yield unit._replace(copy=copy, is_buffer=True)

    def header(self) -> dict[str, Any]:
        """What a checkpoint needs to join the parts again."""
        return {"cuts": {name: cut._asdict() for name, cut in self.cuts.items()}}

    def show_through(self, holder: nn.Module) -> None:
        self.holder, vars(holder)[_ATTRIBUTE] = holder, self


def neighbours(mesh: DeviceMesh, count: int, with_inner_axes: bool = False) -> Any:
    """This rank's group of so many that follow each other in `shard`. All ranks must call it."""
    runs = mesh.mesh.flatten(3).unflatten(2, (-1, count))  # (stage, replica, run, count, inner)
    by_group = runs.flatten(3) if with_inner_axes else runs.transpose(3, 4)
    return dist.new_subgroups_by_enumeration(by_group.flatten(0, -2).tolist())[0]


def find(model: nn.Module) -> Partition | None:
    """That of the model, or of a model that it wraps."""
    return next(filter(None, (vars(module).get(_ATTRIBUTE) for module in model.modules())), None)
