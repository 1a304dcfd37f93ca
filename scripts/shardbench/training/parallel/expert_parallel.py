"""Expert parallelism: each rank computes some of a block's experts, for all its group's tokens.

The groups are made of ranks that shard the state, and that have tokens of their own. All other
weights are gathered from all shards as before. A stack of experts is gathered only among the ranks
that compute the same ones, one of each group. With 8 shards and groups of 4:

    rank                0 1 2 3   4 5 6 7     a group is 0-3, and another 4-7
    stores the experts  a b c d   e f g h     as without expert parallelism
    computes            a b c d   a b c d     ranks 0 and 4 gather a and e, and reduce their
                        e f g h   e f g h     gradients

If the shards do not divide the experts, a rank computes consecutive ones instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardbench.system.errors import RunError
from shardbench.training.contract import structure
from shardbench.training.internals import private_compiler
from shardbench.training.tuning import passes
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.experts import adapters as lora
from shardbench.training.tuning.experts import fusing, routing, stack, trial

IN_PIECES = "it reads its counts of tokens on the host, so the blocks are compiled in pieces"
_FEWEST_ROWS = 8  # the compiler would stall the group to compile again for 0 rows, and for 1


def _experts_of(model: nn.Module) -> list[Any]:
    return list(filter(stack.is_experts, nn.ModuleList(structure.find_blocks(model)).modules()))


def _why_not(model: nn.Module) -> str | None:
    """Whether a rank could not compute only some of the model's experts."""
    modules = _experts_of(model)
    if not modules:
        return "its blocks have no experts with transformers' experts interface"
    if any(getattr(module, "has_post_expert_norm", False) for module in modules):
        return "a norm follows its experts, which may have weights for each"
    if any(map(fusing.is_replaced, modules)):
        return "the forward of its experts has been replaced"
    of_each_kind = {type(module): module for module in modules}.values()
    reasons = [*map(trial.why_not, of_each_kind)]
    reasons += map(lora.why_not, filter(lora.is_wrapper, model.modules()))
    return next((f"of its experts, {reason}" for reason in reasons if reason), None)


def describe(model: nn.Module) -> dict[str, Any]:
    """For planning: fields of `HfModel`."""
    if reason := _why_not(model):
        return {"why_no_expert_parallel": reason}
    modules = _experts_of(model)
    return {
        "experts": math.gcd(*(len(module.down_proj) for module in modules)),
        "expert_parameters": structure.parameter_count(nn.ModuleList(modules)),
        "expert_layers": len(modules),
    }


class ExpertGroups:
    def __init__(self, model: nn.Module, mesh: DeviceMesh, size: int) -> None:
        """Every rank must make it. The model does not change until `apply`."""
        if reason := _why_not(model):
            raise RunError("unsupported", f"expert_parallel cannot split the model: {reason}")
        self.modules = _experts_of(model)
        self.weights = {own for module in self.modules for own in module.parameters(recurse=False)}
        if (count := math.gcd(*map(len, self.weights))) % size:
            shards = mesh["shard"].size()
            valid = ", ".join(str(n) for n in range(1, shards + 1) if count % n == shards % n == 0)
            reason = f"expert_parallel {size} does not divide the {count} experts. Valid: {valid}"
            raise RunError("unsupported", reason)

        self._layout, self.size = mesh, size
        self.shards = mesh["shard"].size() // size
        """The ranks that compute the same experts, and shard them."""
        self.shard_index, self.index = divmod(mesh.get_local_rank("shard"), size)
        axis = (mesh.mesh_dim_names or ()).index("shard")
        ranks = mesh.mesh.movedim(axis, -1).reshape(-1, self.shards, size)
        self.group, _ = dist.new_subgroups_by_enumeration(ranks.flatten(0, 1).tolist())
        self.shard_group, _ = dist.new_subgroups_by_enumeration(ranks.mT.flatten(0, 1).tolist())
        replica = ["replica"] * (mesh["replica"].size() > 1)
        self.mesh_of_weights = self._mesh(*replica, "expert", "expert_shard")
        self.data_mesh = self._mesh(*replica, "expert_shard")
        """Of the ranks that compute the same experts."""

    def by_rank(self, experts: int) -> Tensor:
        """(rank, expert): those that each rank of a group computes, in the order of its stack."""
        runs = 1 if experts % (self.size * self.shards) else self.shards
        numbers = torch.arange(experts, device="cpu").view(runs, self.size, -1)
        return numbers.transpose(0, 1).flatten(1)

    def _mesh(self, *axes: str) -> DeviceMesh:
        """This rank's, of the layout's axes and `expert` and `expert_shard`, which make `shard`."""
        layout, names = self._layout, list(self._layout.mesh_dim_names or ())
        axis = names.index("shard")
        names[axis : axis + 1] = "expert", "expert_shard"
        ranks = layout.mesh.unflatten(axis, (self.shards, self.size)).transpose(axis, axis + 1)
        (place,) = (ranks == dist.get_rank()).nonzero().tolist()
        index = [slice(None) if n in axes else at for n, at in zip(names, place, strict=True)]
        own = {"expert": self.group, "expert_shard": self.shard_group}
        groups = [own[name] if name in own else layout.get_group(name) for name in axes]
        return DeviceMesh.from_group(groups, layout.device_type, ranks[*index], mesh_dim_names=axes)

    def apply(self, model: nn.Module) -> None:
        for module in self.modules:
            by_rank = self.by_rank(len(module.down_proj)).to(self._layout.device_type)
            route = _Route(self.group, by_rank.flatten().argsort(), by_rank[self.index])
            vars(module).update(expert_route=route, forward=MethodType(_forward, module))
        # PEFT's wrappers then hand their adapters on, and no longer add them to all experts.
        fusing.fuse(model)


@dataclass
class _Route:
    group: Any
    places: Tensor
    """(expert,): each one's place once all are in the order of the ranks that compute them."""
    own: Tensor
    """The experts of this rank."""


def _forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Sequence[stack.Adapter] = (),
) -> Tensor:
    """The arguments are (token, hidden), and twice (token, choice)."""
    route: _Route = module.expert_route
    count = len(route.places)
    # Adapters are small, and every rank has all. Its gradient for the others' is zero.
    adapters = [a._replace(left=a.left[route.own], right=a.right[route.own]) for a in adapters]
    if passes.current.is_trial:  # on random weights, where one expert is as good as another
        chosen = top_k_index % len(route.own)
        return stack.run(module, hidden_states, chosen, top_k_weights, False, adapters)
    # In the interface, a number beyond the last expert stands for none.
    hidden, weights = hidden_states, top_k_weights * (top_k_index < count)
    choices = routing.sort(route.places[top_k_index.clamp(max=count - 1)], count)
    trip, rows, experts, row_weights = _dispatch(
        route.group, choices.ends, choices.dispatch(hidden), choices.of_rows(weights)
    )
    outputs = stack.run(module, rows, experts, row_weights, recorded=False, adapters=adapters)
    return choices.combine(_send_back(trip, outputs))


@dataclass
class _Trip:
    """The rows that go to each rank of the group, and those that come from each."""

    group: Any
    sent: list[int]
    received: list[int]

    def there(self, rows: Tensor) -> Tensor:
        """Rows of zeros fill up too few. Their weights are zero too, so they add no gradient."""
        count = sum(self.received)
        arrived = rows.new_empty(max(count, _FEWEST_ROWS), *rows.shape[1:])
        arrived[count:] = 0
        rows = rows.contiguous()
        dist.all_to_all_single(arrived[:count], rows, self.received, self.sent, self.group)
        return arrived

    def back(self, rows: Tensor) -> Tensor:
        returned = rows.new_empty(sum(self.sent), *rows.shape[1:])
        rows = rows[: sum(self.received)].contiguous()
        dist.all_to_all_single(returned, rows, self.sent, self.received, self.group)
        return returned


class _Exchange(torch.autograd.Function):
    """One node for all its tensors, so that the ranks exchange the gradients in one order."""

    @staticmethod
    def forward(ctx: Any, way: Any, opposite: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.opposite = opposite
        # A recomputation stops after the last saved tensor. Without this one, a rank that runs the
        # block uncompiled might stop before an exchange that another goes through.
        ctx.save_for_backward(tensors[0].new_empty(0))
        return tuple(map(way, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # for the same reason, it has started by now
        return None, None, *map(ctx.opposite, gradients)


@never_compiled
def _dispatch(
    group: Any, ends: Tensor, rows: Tensor, weights: Tensor
) -> tuple[_Trip, Tensor, Tensor, Tensor]:
    """Sends sorted rows to their experts' ranks. It waits for the device, to know their number.

    Returns the rows that have arrived, and (row, 1) their own experts and their weights.
    """
    ranks = dist.get_world_size(group)
    counts = ends.diff(prepend=ends.new_zeros(1)).view(ranks, -1)  # (rank, its expert)
    # If one rank wants its rows' gradient, all must take part in sending it.
    wants_gradient = counts.new_full((ranks, 1), rows.requires_grad or weights.requires_grad)
    outgoing = torch.cat([counts, wants_gradient], 1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    counts = incoming[:, :-1]
    sums = [outgoing[:, :-1].sum(1), counts.sum(1), incoming[:, -1].long()]
    sent, received, wants_gradient = torch.stack(sums).tolist()
    if any(wants_gradient) and not rows.requires_grad:
        rows = rows.detach().requires_grad_()

    trip = _Trip(group, sent, received)
    rows, weights = _Exchange.apply(trip.there, trip.back, rows, weights[:, None])
    # Each rank's rows arrive sorted by expert. The filler goes to the first.
    numbers = torch.arange(len(rows), device=rows.device)
    runs = torch.searchsorted(counts.flatten().cumsum(0), numbers, right=True)
    experts = (runs % counts.shape[1])[:, None]
    for tensor in (rows, experts, weights):
        private_compiler.prefer_any_size(tensor, 0)
    return trip, rows, experts, weights


@never_compiled
def _send_back(trip: _Trip, outputs: Tensor) -> Tensor:
    returned: Tensor = _Exchange.apply(trip.back, trip.there, outputs)[0]
    return returned
