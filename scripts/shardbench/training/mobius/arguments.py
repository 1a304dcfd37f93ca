"""Checks the arguments that a person gives to `Mobius`, before anything changes."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training.checkpointing.peers import Peers
from shardbench.training.contract import structure
from shardbench.training.mobius.compact import OPTIMIZER_STATES
from shardbench.training.mobius.updates import Overrides

START_ANEW = "Close this engine, and make a new one"


def check_options(
    optimizer_state: str, dtype: torch.dtype, betas: tuple[float, float], keep: int | None
) -> None:
    if keep is not None and (not isinstance(keep, int) or keep < 1):
        raise ValueError(f"keep is {keep!r}. Valid: 1 or more, or None for all")
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas are {betas!r}, and must be two numbers from 0 to below 1")
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype is {dtype!r}. Give one of torch's, such as torch.bfloat16")
    if optimizer_state not in OPTIMIZER_STATES:
        valid = ", ".join(OPTIMIZER_STATES)
        raise ValueError(f"optimizer_state is {optimizer_state!r}. Valid: {valid}")
    if optimizer_state == "compact" and dtype == torch.float16:
        raise ValueError("the optimizer_state compact needs bf16 or fp32")


def check_numbers(**values: Any) -> None:
    for name, value in values.items():
        if name == "clip" and value is None:  # as 0, it turns clipping off
            continue
        if not isinstance(value, Real | Tensor) or not float(value) >= 0:
            raise ValueError(f"{name} is {value!r}, and must be a number of 0 or more")


def check_weights(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device. Load the model into host memory")
        # bitsandbytes can pack its codes into a floating-point type, which only its class shows.
        is_plain = type(parameter) is nn.Parameter and parameter.is_floating_point()
        if not is_plain or parameter.itemsize < 2:
            raise ValueError(
                f"{name} is quantised, or is otherwise no plain weight: it is a "
                f"{type(parameter).__name__} of {parameter.dtype}. Load the model without "
                "quantisation: frozen weights stay in host memory"
            )
    if reason := structure.why_flattening_unties(model):
        raise ValueError(reason)


def check_same_parameters(model: nn.Module, planned: Mapping[str, Tensor]) -> None:
    """As after a merge, a new adapter or new embeddings, which the layers would not follow."""
    present = dict(model.named_parameters(remove_duplicate=False))
    for name in (*planned, *present):
        if planned.get(name) is not present.get(name):
            raise ValueError(f"{name} has been added, removed or replaced. {START_ANEW}")


def check_same_on_all(batches: Sequence[Any], peers: Peers) -> None:
    """Ranks form a pipeline, so otherwise one rank's tokens would meet another's labels."""
    if peers.count == 1:
        return
    digests = []
    for batch in batches:
        tensors = (
            (batch.get("input_ids"), batch.get("labels")) if isinstance(batch, Mapping) else batch
        )
        for tensor in tensors:
            if tensor is not None:
                values = tensor.detach().cpu().contiguous().ravel().view(torch.uint8)
                digests.append(zlib.crc32(values.numpy().data))
    if any(theirs != digests for theirs in peers.gather(digests)):
        raise ValueError(
            "the ranks got different batches. Each runs its own layers on all samples, so give "
            "all the same ones, without a DistributedSampler"
        )


def overrides(model: nn.Module, groups: Iterable[Mapping[str, Any]]) -> dict[Tensor, Overrides]:
    """Reads groups of parameters in the form that torch's optimizers take."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    found: dict[Tensor, Overrides] = {}
    for group in groups:
        settings = dict(group)
        members = settings.pop("params", [])
        if unknown := settings.keys() - set(Overrides._fields):
            raise ValueError(
                f"a group of parameters cannot set {min(unknown)}. Valid: params, weight_decay, "
                "and lr_scale, which multiplies each step's lr"
            )
        check_numbers(**settings)
        for parameter in [members] if isinstance(members, Tensor) else members:
            if parameter not in names:
                raise ValueError("a group holds something that is not a parameter of the model")
            if parameter in found:
                raise ValueError(f"{names[parameter]} is in two groups")
            found[parameter] = Overrides(**settings)
    for parameter, name in names.items():
        if parameter.requires_grad and parameter not in found:
            raise ValueError(f"{name} is in no group. Add it to one, or freeze it")
    return found
