"""Our tuning for your own training loop, on one device, DDP, ZeRO or FSDP2. See docs/tuned.md.

from shardbench import tuned
model, optimizer = tuned.prepare(model, optimizer)
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError, TuningError
from shardbench.training import export
from shardbench.training.selective import recompute_selectively
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fallbacks import TuningWarning
from shardbench.training.tuning.fsdp.sharding import fully_shard
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE
from shardbench.training.tuning.unsharded import prepare
from shardbench.training.tuning.zero.initialize import initialize

__all__ = [
    "TuningError",
    "TuningWarning",
    "fully_shard",
    "initialize",
    "not_tuned",
    "prepare",
    "recompute_selectively",
    "save_pretrained",
]


def not_tuned(model: nn.Module) -> dict[str, str]:
    """For a tuned model or its engine: each part that has run without its tuning, and why."""
    model_fallbacks = fallbacks.find(model)
    if model_fallbacks is None:
        raise ValueError("this model has not been through prepare, initialize or fully_shard")
    return dict(model_fallbacks.reasons)


def save_pretrained(model: nn.Module, folder: str | PathLike[str], **options: Any) -> None:
    """Call it on every rank, with the model or its engine. Only rank 0 holds all weights."""
    module: Any = model
    # On the type, since DeepSpeed's engine passes unknown attributes on to its module.
    if not hasattr(type(module), "save_pretrained") and hasattr(module, "module"):
        module = module.module
    if not hasattr(module, "save_pretrained"):
        raise TypeError(f"{type(module).__name__} has no save_pretrained")
    _on_rank_0(lambda: model_folder.check(folder))
    state, values = module.state_dict(keep_vars=True), {}
    for tensor in dict.fromkeys(state.values()):  # a tied weight stays one tensor
        with _unsharded(tensor) as unsharded:
            if _is_rank_0():
                dtype = getattr(tensor, GIVEN_DTYPE, unsharded.dtype)
                values[tensor] = unsharded.detach().to("cpu", dtype, copy=True)
    weights = {name: values[tensor] for name, tensor in state.items() if tensor in values}
    first = next(p for p in module.parameters() if p.is_floating_point())
    dtype = getattr(first, GIVEN_DTYPE, first.dtype)
    _on_rank_0(lambda: export.save_pretrained(module, weights, dtype, folder, **options))


def _is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _on_rank_0(work: Callable[[], object]) -> None:
    """The other ranks wait for it, and raise if it does."""
    failure: list[str | None] = [None]
    try:
        if _is_rank_0():
            work()
    except BaseException as error:
        failure = [f"{type(error).__name__}: {error}"]
        raise
    finally:
        if dist.is_initialized():
            dist.broadcast_object_list(failure)
    if failure[0]:
        raise CheckpointError(f"rank 0 could not save the model: {failure[0]}")


@contextmanager
def _unsharded(tensor: Tensor) -> Iterator[Tensor]:
    if isinstance(tensor, DTensor):
        on_device = tensor.detach().to(tensor.device_mesh.device_type)  # it may be offloaded
        yield cast(DTensor, on_device).full_tensor()
    elif hasattr(tensor, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters([tensor]):
            yield tensor
    else:
        yield tensor
