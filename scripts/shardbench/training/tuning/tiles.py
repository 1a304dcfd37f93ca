"""Runs a block's MLP on a few tokens at a time, and each tile again in the backward pass.

The MLP's activations are most of a block's. In tiles it saves only its input, and holds one tile's.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardbench.system.patching import replaced
from shardbench.training import unit_sizes
from shardbench.training.contract import replay, structure
from shardbench.training.tuning import patches
from shardbench.training.tuning.fallbacks import Fallbacks

_TRIAL_TOKENS = 16


def mlps_of(block: nn.Module) -> list[nn.Module]:
    """Its parts of several matrices that take one tensor. Only a trial shows that they are MLPs.

    Experts are not among them, since their router reports on all tokens at once. Nor is what tensor
    parallelism has cut, where a rank's tokens may be a share of all that the MLP is given.
    """
    found = []
    for part in block.children():
        parameters = list(part.parameters())
        dimensions = [len(structure.shape_in_passes(own)) for own in parameters]
        has_experts = any(isinstance(own, nn.ModuleList) for own in part.modules())
        is_cut = any(hasattr(own, structure.PART_SHAPE) for own in parameters)
        if dimensions.count(2) < 2 or max(dimensions) > 2 or has_experts or is_cut:
            continue
        if len(inspect.signature(part.forward).parameters) == 1:
            found.append(part)
    return found


def values_spared(block: nn.Module) -> int:
    """About how many fewer a block holds for each token: one for each matrix's wide side."""
    values = 0
    for mlp in mlps_of(block):
        shapes = [structure.shape_in_passes(own) for own in mlp.parameters()]
        # An adapter's two narrow matrices lie beside a wide one, whose activations they share.
        widest = max(shape.numel() for shape in shapes)
        values += sum(max(shape) for shape in shapes if 4 * shape.numel() > widest)
    return values - values // unit_sizes.MLP_TILES


def tileable(block: nn.Module, hidden: Tensor, fallbacks: Fallbacks) -> list[nn.Module]:
    """Those of its MLPs that give the same values in tiles, as the block is now."""
    found = []
    for mlp in mlps_of(block):
        is_stock = patches.is_library_code(mlp.forward)
        if not (is_stock and all(map(patches.runs_library_code, structure.descendants(mlp)))):
            fallbacks.add("tiles", "your own code or hooks in the MLP would see parts of the batch")
        elif not _goes_by_token(mlp, hidden):
            fallbacks.add("tiles", f"{type(mlp).__name__} has dropout, or mixes tokens")
        else:
            found.append(mlp)
    return found


@torch.no_grad()
def _goes_by_token(mlp: nn.Module, like: Tensor) -> bool:
    """Whether every second token keeps its output exactly when those between them change."""
    shape, generator = (1, _TRIAL_TOKENS, like.shape[-1]), torch.Generator().manual_seed(0)
    first = torch.randn(shape, generator=generator, device="cpu").to(like)
    second = first.clone()
    second[:, 1::2] *= -4
    with replay.drawing_from(replay.random_state(like.device)):
        try:
            one, other = mlp.forward(first), mlp.forward(second)
        except (RuntimeError, ValueError):  # it does not take the block's hidden states
            return False
    if not isinstance(one, Tensor) or one.shape != shape:
        return False
    return torch.allclose(one[:, ::2], other[:, ::2], rtol=0, atol=0, equal_nan=True)


@contextmanager
def tiled(mlps: Sequence[nn.Module]) -> Iterator[None]:
    """A compiled block is compiled once more, with the tiles in its graph."""
    with ExitStack() as stack:
        for mlp in mlps:
            vars(mlp)["untiled_forward"] = mlp.forward
            stack.callback(vars(mlp).pop, "untiled_forward")
            # The compiler knows a method by its code. A `partial` would be new to it each time.
            stack.enter_context(replaced(mlp, "forward", MethodType(_in_tiles, mlp)))
        yield


def _in_tiles(mlp: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    (hidden,) = *args, *kwargs.values()
    row = hidden.reshape(1, -1, hidden.shape[-1])  # (1, token, width)
    # `chunk` would compile again for each remainder.
    sizes = [row.shape[1] // unit_sizes.MLP_TILES] * (unit_sizes.MLP_TILES - 1)
    tiles = row.split([*sizes, row.shape[1] - sum(sizes)], 1)
    outputs = [checkpoint(mlp.untiled_forward, tile, use_reentrant=False) for tile in tiles]
    return torch.cat(outputs, 1).view(hidden.shape)
