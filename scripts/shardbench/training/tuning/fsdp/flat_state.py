"""Reads the optimizer state that was saved for each rank with `masters` and `place` in it.

In that format the blocks' weights lie end to end in flat vectors, which are split evenly among
the ranks. The file names no weight, so the rules of that layout are fixed here.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from shardbench.system.errors import CheckpointError
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp
from shardbench.training.tuning.fsdp.weight import Ranks, shard_like


class FlatState:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        optimizer: torch.optim.Optimizer,
        ranks: Ranks,
    ) -> None:
        """For a model that has just been sharded, since it matters what was frozen then."""
        self._optimizer, self._ranks = optimizer, ranks
        self._entries: list[tuple[bool, list[Any]]] = []
        """For each saved master: whether it is a flat vector, and the parameters in it."""
        holders = structure.holders(model, blocks)
        largest = max(map(structure.parameter_count, blocks), default=1)
        per_vector = max(1, min(4, len(blocks) // 8, 400_000_000 // max(1, largest)))
        for group in optimizer.param_groups:
            trained = {parameter for parameter in group["params"] if parameter.requires_grad}
            for first in range(0, len(blocks), per_vector):
                members = []
                for block in blocks[first : first + per_vector]:
                    members += [p for p in block.parameters() if holders[p] == [block]]
                members = [parameter for parameter in members if parameter in trained]
                if members:
                    self._entries.append((True, sorted(members, key=lambda p: p.numel() % 8 != 0)))
                trained.difference_update(members)
            self._entries += [(False, [p]) for p in model.parameters() if p in trained]

    def convert(self, saved: dict[str, Any]) -> dict[str, Any]:
        """The same state by parameter. Every rank must call it, each with its own file."""
        rank, shards = self._ranks.index, self._ranks.shards
        if tuple(saved["place"]) != (rank, shards):
            raise CheckpointError(
                f"this is rank {rank} of {shards}, and another rank saved the state"
            )
        shapes = []
        for is_flat, members in self._entries:
            total = sum(parameter.numel() for parameter in members)
            size = -(-total // shards)
            length = max(0, min(size, total - rank * size))
            shapes.append((length,) if is_flat else private_fsdp.shard_of(members[0]).shape)
        has_other_groups = len(saved["param_groups"]) != len(self._optimizer.param_groups)
        if has_other_groups or shapes != [master.shape for master in saved["masters"]]:
            raise CheckpointError("the state is of another model, or of other parameter groups")

        index_of: dict[Tensor, int] = {}
        groups = []
        for group, settings in zip(
            self._optimizer.param_groups, saved["param_groups"], strict=True
        ):
            indices = [index_of.setdefault(p, len(index_of)) for p in group["params"]]
            groups.append(settings | {"params": indices})
        weights: dict[int, Tensor] = {}
        state: dict[int, dict[str, Any]] = {}
        for number, (is_flat, members) in enumerate(self._entries):
            master, indices = saved["masters"][number], [index_of[p] for p in members]
            weights |= dict(zip(indices, self._split(master, is_flat, members), strict=True))
            for name, value in saved["state"].get(number, {}).items():
                if isinstance(value, Tensor) and value.shape == master.shape:
                    values = self._split(value, is_flat, members)
                else:  # such as the count of steps, which each parameter advances in place
                    values = [
                        value.clone() if isinstance(value, Tensor) else value for _ in members
                    ]
                for index, own in zip(indices, values, strict=True):
                    state.setdefault(index, {})[name] = own
        converted = {"state": state, "param_groups": groups, "weights": weights}
        return converted | {"loss_scale": saved["loss_scale"]}

    def _split(self, shard: Tensor, is_flat: bool, members: list[Any]) -> list[Tensor]:
        first, sizes = members[0], [parameter.numel() for parameter in members]
        shape, stride = ((sum(sizes),), (1,)) if is_flat else (first.shape, first.stride())
        placements = next((p.placements for p in members if p.dim()), first.placements)
        sharded = DTensor.from_local(
            shard.to(self._ranks.device),
            self._ranks.mesh,
            [Shard(0) if own.is_shard() else own for own in placements],
            shape=torch.Size(shape),
            stride=stride,
        )
        if not is_flat:
            return [sharded.to(first.device)]
        pieces = sharded.full_tensor().split(sizes)
        return [
            shard_like(p, piece.view(p.shape)) for p, piece in zip(members, pieces, strict=True)
        ]
