"""Refuses what cannot be tuned safely. Nothing here changes the model or the optimizer."""

import inspect
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from shardbench.system.errors import TuningError
from shardbench.training.internals import private_compiler


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TuningError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise TuningError("this model is sharded already. Build it anew for another engine")
    for name, module in model.named_modules():
        if private_compiler.is_compiled(module):
            raise TuningError(
                f"{name or 'the model'} is compiled already, so the compiler would trace the "
                "gathering of its weights. Leave torch.compile out: the tuning compiles the blocks"
            )


def check_parameters(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    in_model = set(model.parameters())
    for index, group in enumerate(optimizer.param_groups):
        if not in_model.issuperset(group["params"]):
            raise TuningError(
                f"group {index} of the optimizer has a parameter that is not part of the model"
            )


def refuse_matrix_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """One whose update of a weight depends on the matrix around it, as Adafactor's does.

    ZeRO's shards are pieces of vectors, so it would train otherwise than it is meant to. To find
    out, a new optimizer of its kind updates a small matrix, whole and in two pieces.
    """
    first = next((p for group in optimizer.param_groups for p in group["params"]), torch.empty(0))
    values = torch.linspace(-1, 2, 24, device="cpu" if first.is_meta else first.device)
    for group in optimizer.param_groups:
        try:
            whole = _after_two_steps(optimizer, group, [values.view(4, 6)])
        except Exception:  # an optimizer of any kind may raise anything, and then we cannot tell
            return
        with suppress(Exception):
            in_pieces = _after_two_steps(optimizer, group, values.split([8, 16]))
            if torch.allclose(whole, in_pieces, rtol=1e-4, atol=1e-6, equal_nan=True):
                continue
        raise TuningError(
            f"{type(optimizer).__name__} updates each matrix as a whole, and would be given pieces "
            "of flattened ones. Use an optimizer that updates each weight by itself, such as AdamW"
        )


def _after_two_steps(
    optimizer: torch.optim.Optimizer, group: dict[str, object], values: Sequence[Tensor]
) -> Tensor:
    weights = [nn.Parameter(value.clone()) for value in values]
    accepted = inspect.signature(type(optimizer)).parameters
    options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    settings = {key: value for key, value in group.items() if key != "param_names"}
    # A warm-up starts at a learning rate of 0, which would hide every difference.
    trial = type(optimizer)([settings | {"params": weights, "lr": 0.01}], **options)
    for _ in range(2):
        for weight in weights:
            weight.grad = weight.detach() ** 3 + 0.5
        trial.step()
    return torch.cat([weight.detach().flatten() for weight in weights])
