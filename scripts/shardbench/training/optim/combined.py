"""Several optimizers as one, since an engine, a Trainer and a checkpoint take one; and the usual
pair of Muon and AdamW."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardbench.system.errors import TuningError
from shardbench.system.patching import replaced
from shardbench.training.contract import structure
from shardbench.training.optim import adam, muon

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
_MEMBER = "member"
"""The key of a group that says whose it is. Engines drop, copy and reload groups."""
# Their parameters have two dimensions or three, and are no linear maps.
_NO_MATRIX = re.compile(r"^Conv(Transpose)?\dd|Embedding|Norm|bias|A_log")


class Combined(torch.optim.Optimizer):
    """Has the groups and the state of all its members. A scheduler may be made for it or them."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        if not members or not all(isinstance(own, torch.optim.Optimizer) for own in members):
            raise TuningError(f"expected torch optimizers, not {members!r}")
        self.members: list[torch.optim.Optimizer] = []
        for own in members:
            self.members += own.members if isinstance(own, Combined) else [own]
        groups = [group for own in self.members for group in own.param_groups]
        parameters = [parameter for group in groups for parameter in group["params"]]
        if len(set(parameters)) < len(parameters):
            raise TuningError("a parameter is in two of the optimizers, and would be updated twice")
        for index, own in enumerate(self.members):
            for group in own.param_groups:
                group[_MEMBER] = index
        super().__init__(groups, {})
        self.defaults = {"lr": self.members[0].defaults.get("lr")}
        for own in self.members:
            self.state.update(own.state)
        self._hand_out()
        muon.shard(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"members": self.members}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls it after a load, and for a copy."""
        super().__setstate__(state)
        self._hand_out()
        if "members" in state:
            muon.shard(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if _MEMBER not in param_group:
            raise TuningError(f'say whose the group is, as in "{_MEMBER}": 0')
        for name, value in self.members[param_group[_MEMBER]].defaults.items():
            param_group.setdefault(name, value)
        super().add_param_group(param_group)
        of_member = self.members[param_group[_MEMBER]].param_groups
        if not any(own is param_group for own in of_member):
            of_member.append(param_group)

    def _hand_out(self) -> None:
        for index, member in enumerate(self.members):
            member.param_groups = [own for own in self.param_groups if own[_MEMBER] == index]
            member.state = self.state

    def follow(self, engine: Any) -> None:
        """After `deepspeed.initialize`, whose ZeRO flattens the matrices that Muon needs."""
        from shardbench.training.optim import zero_muon

        zero_muon.follow(engine)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for index, member in enumerate(self.members):
            groups = [own for own in self.param_groups if own[_MEMBER] == index]
            has_shards = any(isinstance(p, DTensor) for group in groups for p in group["params"])
            member.state = self.state
            # ZeRO-1 and ZeRO-2 step one group at a time, and a member's scheduler needs all.
            with replaced(member, "param_groups", groups):
                if has_shards and adam.can_step_shards(member):
                    adam.step_shards(member, None)
                    member.param_groups = []  # a scheduler must still see its step called
                member.step()
        return loss


def as_one(optimizer: Any) -> Any:
    return Combined(optimizer) if isinstance(optimizer, list | tuple) else optimizer


class Muon(Combined):
    """torch's Muon for the matrices in the model's blocks, and AdamW for its other parameters.

    Each of stacked experts is a matrix. Muon's update has the size of AdamW's, so that the two
    share a learning rate and a decay.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TuningError("tuned.Muon takes the model, in which it finds the blocks' matrices")
        blocks = structure.find_blocks(model)
        if not blocks:
            raise TuningError(f"Muon is for the blocks' matrices, and {structure.NO_BLOCKS}")
        holders, matrices = structure.holders(model, blocks), []
        for module in nn.ModuleList(blocks).modules():
            for name, own in module.named_parameters(recurse=False):
                shape = structure.shape_in_passes(own)
                is_matrix = len(shape) in (2, 3) and min(shape[-2:]) > 1
                is_inside = all(holder in blocks for holder in holders[own])
                if is_matrix and is_inside and not _NO_MATRIX.search(type(module).__name__ + name):
                    matrices.append(own)
        for_muon, trained = set(matrices), [p for p in model.parameters() if p.requires_grad]
        others = [{"params": [p for p in trained if p not in for_muon]}]
        adamw = torch.optim.AdamW(others, lr, betas, eps, weight_decay, fused=True)
        orthogonal = torch.optim.Muon(
            [{"params": []}], lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"
        )
        # Its constructor takes neither a stack nor what ZeRO-3 has emptied.
        orthogonal.param_groups[0]["params"] = [p for p in trained if p in for_muon]
        super().__init__([adamw, orthogonal])
