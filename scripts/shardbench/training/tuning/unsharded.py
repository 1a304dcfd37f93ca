"""The tuning for one device or DDP, where every weight stays whole and in its own dtype."""

from typing import TypeVar

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from shardbench.system.errors import TuningError
from shardbench.training import self_checks, versions
from shardbench.training.contract import structure
from shardbench.training.optim import muon
from shardbench.training.optim.combined import Optimizers
from shardbench.training.tuning import causal_lm, checks, fallbacks, patches
from shardbench.training.tuning.model import (
    Parts,
    Recompute,
    Unpad,
    check_switches,
    tune_blocks,
    tune_head,
)

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=Optimizers | None)


def prepare(
    model: _Model,
    optimizer: _Optimizer,
    *,
    compile: bool | None = None,
    unpad: Unpad = True,
    fuse_head: bool = True,
    auto_recompute: Recompute = True,
    fuse_update: bool = True,
) -> tuple[_Model, _Optimizer]:
    """Tunes the model in place, inside DDP or before it, and returns both as they were given.

    Put the model on its device first. `compile` defaults to compiling on a GPU only. A model that
    is not trained takes None for its optimizer, and several go in a list.
    Raises `TuningError`, before anything is changed,
    for what cannot be tuned safely.
    """
    check_switches(unpad, auto_recompute)
    several = optimizer if isinstance(optimizer, list | tuple) else muon.members_of(optimizer)
    optimizers = [own for own in several if own is not None]
    device = _check(model, optimizers)
    module = model.module if isinstance(model, DistributedDataParallel) else model
    of_transformers = bool(causal_lm.pretrained_models(module))
    why_stock = versions.why_fall_back(
        ["torch", *["transformers"] * of_transformers],
        *(self_checks.unsharded, prepare, of_transformers, device),
        ranks=[0],  # it holds no collective, so each rank decides for itself
    )
    patches.remove_from(module)  # those of an earlier call
    model_fallbacks = fallbacks.attach(module)
    model_fallbacks.reasons.clear()
    if why_stock:
        model_fallbacks.add("all", why_stock)
        return model, optimizer
    for own in optimizers if fuse_update else []:
        _use_fused_kernel(own)
    compiled = device.type == "cuda" if compile is None else compile
    parts = Parts(compiled, False, unpad, fuse_head, auto_recompute, merge=True)
    tune_head(module, parts)
    if blocks := structure.find_blocks(module):
        tune_blocks(module, blocks, parts)
    else:
        model_fallbacks.add("blocks", structure.NO_BLOCKS)
    return model, optimizer


def _check(model: nn.Module, optimizers: list[object]) -> torch.device:
    checks.check_model(model)
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TuningError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    if isinstance(model, nn.DataParallel):
        raise TuningError(
            "DataParallel copies the model in every pass. Start one process for each GPU"
        )
    devices = set()
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor) or hasattr(parameter, "ds_id"):
            raise TuningError(f"{name} is sharded. Use tuned.initialize or tuned.fully_shard")
        devices.add(parameter.device)
    if len(devices) != 1 or not all(device.type in ("cpu", "cuda") for device in devices):
        places = " and ".join(sorted(map(str, devices))) or "no device"
        raise TuningError(f"the weights must be on one GPU or on the CPU, and are on {places}")
    return devices.pop()


def _use_fused_kernel(optimizer: torch.optim.Optimizer) -> None:
    """torch's default takes a dozen passes over the state, where its own fused kernel takes one."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or optimizer.state:
        return  # the two keep their count of steps on different devices
    for group in optimizer.param_groups:
        is_left_open = group["fused"] is None and group["foreach"] is None
        is_plain = all(
            type(p) is nn.Parameter and p.is_cuda and p.is_floating_point() for p in group["params"]
        )
        if is_left_open and is_plain and not group["differentiable"]:
            group["fused"] = True
