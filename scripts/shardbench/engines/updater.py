"""The optimizer of the engines that torch provides."""

import json
import pkgutil
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.engines.protocol import HeldTensors, Setup
from shardbench.models.factory import DTYPES, compiles
from shardbench.settings.common import Settings
from shardbench.settings.optimizers import OPTIMIZERS
from shardbench.training.optim import muon
from shardbench.training.optim.master import MasterOptimizer, local
from shardbench.training.step import Update
from shardbench.training.tuning.fallbacks import Fallbacks


def torch_optimizer(
    model: nn.Module, settings: Settings, held: Collection[nn.Parameter] | None = None
) -> torch.optim.Optimizer:
    """For the model's trained parameters, or those of them that this rank has `held`."""
    spec, own = settings.optimizer_spec, model.parameters() if held is None else held
    trained = [parameter for parameter in own if parameter.requires_grad]
    constructor = pkgutil.resolve_name(spec.constructor)
    given = model if spec.matrix_moments else trained
    optimizer: torch.optim.Optimizer = constructor(given, **settings.optimizer_arguments)
    for group in optimizer.param_groups if held is not None else ():
        group["params"] = [parameter for parameter in group["params"] if parameter in (held or ())]
    return optimizer


def optimizer_in_force(optimizer: torch.optim.Optimizer) -> dict[str, object]:
    """Columns of the run's row, read back from the optimizer that the engine really has."""
    kind, first = type(optimizer), muon.members_of(optimizer)[0]
    # Under LoRA the AdamW beside Muon has no parameters, and DeepSpeed drops its group.
    group = next(iter(first.param_groups), first.defaults)
    is_deepspeeds_adam = kind.__module__.startswith("deepspeed.") and "Adam" in kind.__name__
    matches = {}  # entries may share a class, as SGD with and without momentum would
    for name, spec in OPTIMIZERS.items():
        if kind.__name__ == spec.class_name or (is_deepspeeds_adam and spec.is_adam):
            matches[name] = sum(group.get(key) == value for key, value in spec.options.items())
    name = max(matches, key=matches.__getitem__)
    columns: dict[str, Any] = {"optimizer": name, "optimizer_class": kind.__name__}
    columns |= {key: group[key] for key in OPTIMIZERS[name].settings}
    if "betas" in columns:
        columns["betas"] = json.dumps(list(columns["betas"]))
    return columns


class Updater:
    """A `MasterOptimizer`, with what the `Engine` protocol asks about its steps and its state."""

    def __init__(self, optimizer: MasterOptimizer, copies: Mapping[nn.Parameter, int]) -> None:
        """`copies` says of each of this rank's parameters how many ranks hold the same values."""
        self.optimizer = optimizer
        self._copies = copies
        self.before_update: list[Callable[[], None]] = []

    @classmethod
    def of(
        cls,
        setup: Setup[Settings],
        model: nn.Module,
        copies: Mapping[nn.Parameter, int],
        fallbacks: Fallbacks,
    ) -> Self:
        settings, device = setup.settings, setup.device
        inner, dtype = torch_optimizer(model, settings, copies), DTYPES[settings.precision]
        optimizer = MasterOptimizer(inner, device, dtype, settings.clip, copies)
        parameter_of = {master: parameter for parameter, master, _ in optimizer.masters()}
        muon.shard(inner, lambda master: muon.held_in(parameter_of[master]))
        if settings.tuned and compiles(settings, device):
            optimizer.fuse(fallbacks)
        return cls(optimizer, copies)

    def in_force(self) -> dict[str, object]:
        own = [0.0, 0.0]  # trained, and frozen
        for parameter, copies in self._copies.items():
            own[not parameter.requires_grad] += local(parameter).numel() / copies
        counts = torch.tensor(own, dtype=torch.float64, device=self.optimizer.device)
        dist.all_reduce(counts)
        return {
            "parameters": round(counts.sum().item()),
            "trained_parameters": round(counts[0].item()),
        } | optimizer_in_force(self.optimizer.inner)

    def held_tensors(self) -> HeldTensors:
        parameters, masters, _ = zip(*self.optimizer.masters(), strict=True)
        moments = []
        for master in masters:
            state = self.optimizer.state.get(master, {})
            moments += [state[key] for key in sorted(state)]
        return HeldTensors(
            model=[*parameters, *(p for p in self._copies if not p.requires_grad)],
            gradient=[p.grad for p in parameters if p.grad is not None],
            optimizer=[*masters, *moments],
        )

    def step(self, loss: Tensor, lr: float) -> Update:
        for function in self.before_update:
            function()
        optimizer = self.optimizer
        for group in optimizer.param_groups:
            group["lr"] = lr
        scale = optimizer.loss_scale.value  # before the step, which may change it
        optimizer.step()
        optimizer.zero_grad()
        return Update(loss=loss, lr=group["lr"], skipped=optimizer.skipped, loss_scale=scale)
