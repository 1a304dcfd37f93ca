"""torch's Muon on matrices that ranks hold in pieces, and on stacks of them, such as experts.

Its momentum and its decay go element by element, so each rank does those for its own pieces. Only
the orthogonalisation needs whole matrices, and owners.py gives each to one rank. The optimizer
stays torch's, with its options, its state and its hooks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardbench.system.errors import TuningError
from shardbench.training.internals import private_torch
from shardbench.training.optim import owners
from shardbench.training.optim.master import local
from shardbench.training.optim.owners import Holders


class Held(NamedTuple):
    """A stack of which a tensor of the optimizer has this rank's pieces."""

    holders: Holders
    offset: int
    """Where they begin in that tensor."""
    device: torch.device
    """Where the ranks compute and meet. The tensor may be offloaded."""


Locate = Callable[[Tensor], Sequence[Held]]


def held_in(tensor: Tensor) -> list[Held]:
    """For an optimizer that has the model's own parameters, sharded or not."""
    if tensor.dim() not in (2, 3):
        raise TuningError(
            f"Muon has been given a tensor of the shape {tuple(tensor.shape)}. Under DeepSpeed, "
            "use tuned.initialize, or call the optimizer's `follow` with the engine"
        )
    device = tensor.device
    if isinstance(tensor, DTensor) and tensor.device_mesh.device_type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return [Held(owners.holders_of(tensor), 0, device)]


def members_of(optimizer: Any) -> list[Any]:
    """Those that it combines, or else itself."""
    members: list[Any] = getattr(optimizer, "__dict__", {}).get("members", [optimizer])
    return members


def among(optimizer: object) -> list[torch.optim.Optimizer]:
    """The Muons that it is, or that it combines."""
    return [member for member in members_of(optimizer) if type(member) is torch.optim.Muon]


def shard(optimizer: object, locate: Locate = held_in) -> None:
    """Gives any Muon in it our update. All ranks that share a matrix must then step together."""
    for member in among(optimizer):
        private_torch.update_muon_groups_with(member, partial(_update, locate))


def _update(locate: Locate, group: dict[str, Any], state: dict[Tensor, Any]) -> None:
    held: list[Held] = []
    vectors = []  # for each stack: the weights, the gradients and the momentum
    for master in group["params"]:
        gradient = master.grad
        if gradient is None:
            continue
        if isinstance(gradient, DTensor) and gradient.placements != master.placements:
            gradient = gradient.redistribute(placements=master.placements)
        if not state[master]:
            state[master]["momentum_buffer"] = torch.zeros_like(master)
        weights, momentum = local(master).view(-1), local(state[master]["momentum_buffer"]).view(-1)
        for own in locate(master):
            held.append(own)
            flat = weights, local(gradient).reshape(-1), momentum
            vectors.append([vector[own.offset :] for vector in flat])
    if not held:
        return
    lr, beta = float(group["lr"]), group["momentum"]

    def direction(index: int, part: slice) -> Tensor:
        _, gradient, momentum = (vector[part] for vector in vectors[index])
        momentum.lerp_(gradient, 1 - beta)
        return gradient.lerp(momentum, beta) if group["nesterov"] else momentum

    options = {name: group[name] for name in ("ns_coefficients", "ns_steps", "eps")}
    stacks, function = [own.holders for own in held], partial(orthogonalise, **options)
    for index, part, update in owners.apply(function, stacks, direction, held[0].device):
        _, rows, columns = stacks[index].shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        weights = vectors[index][0][part]
        weights.mul_(1 - lr * group["weight_decay"])
        weights.add_(update.to(weights.device), alpha=-lr * gain)


def orthogonalise(
    stack: Tensor, ns_coefficients: Sequence[float], ns_steps: int, eps: float
) -> Tensor:
    """Takes the singular values of each (matrix, row, column) towards 1, by Newton and Schulz."""
    linear, cubic, quintic = ns_coefficients
    # A lone matrix gets the kernels that torch gives it, and so its rounding.
    x, add_matmul = (stack[0], torch.addmm) if len(stack) == 1 else (stack, torch.baddbmm)
    is_tall = x.shape[-2] > x.shape[-1]
    x = x.mT if is_tall else x  # the Gram matrix of the shorter side is the smaller one
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=eps)
    for _ in range(ns_steps):
        gram = x @ x.mT
        x = add_matmul(x, add_matmul(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x).reshape(stack.shape)
