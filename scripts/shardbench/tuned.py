"""Our tuning for your own training loop, on one device, DDP, ZeRO or FSDP2. See docs/tuned.md.

from shardbench import tuned
model, optimizer = tuned.prepare(model, optimizer)
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError, TuningError
from shardbench.training import export
from shardbench.training.optim.combined import Combined, Muon
from shardbench.training.parallel import partition
from shardbench.training.parallel.layouts import data_share
from shardbench.training.parallel.pipeline import Pipeline, pipeline
from shardbench.training.selective import recompute_selectively
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fallbacks import TuningWarning
from shardbench.training.tuning.fsdp.sharding import fully_shard
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE, device_of
from shardbench.training.tuning.unsharded import prepare
from shardbench.training.tuning.zero.initialize import initialize

__all__ = [
    "Combined",
    "Muon",
    "Pipeline",
    "TuningError",
    "TuningWarning",
    "data_share",
    "fully_shard",
    "initialize",
    "not_tuned",
    "pipeline",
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
    """Call it on every rank, with the model, its engine or its pipeline. Rank 0 writes it."""
    own = partition.find(model)
    stages = own if own and own.stages else None
    module: Any = stages.model if stages else model
    # On the type, since DeepSpeed's engine passes unknown attributes on to its module.
    if not hasattr(type(module), "save_pretrained") and hasattr(module, "module"):
        module = module.module
    if not hasattr(module, "save_pretrained"):
        raise TypeError(f"{type(module).__name__} has no save_pretrained")
    _on_rank_0(lambda: model_folder.check(folder))
    holder = stages.holder if stages else module
    # Of each stage's ranks the first gets its weights.
    is_first = not any((stages.mesh.get_coordinate() or ())[1:]) if stages else _is_rank_0()
    state, values = holder.state_dict(keep_vars=True), {}
    for tensor in dict.fromkeys(state.values()):  # a tied weight stays one tensor
        with _unsharded(tensor) as unsharded:
            if is_first:
                dtype = getattr(tensor, GIVEN_DTYPE, unsharded.dtype)
                values[tensor] = unsharded.detach().to("cpu", dtype, copy=True)
    weights = {name: values[tensor] for name, tensor in state.items() if tensor in values}
    if stages and is_first:
        _collect(weights, stages.mesh)
    first = next(p for p in holder.parameters() if p.is_floating_point())
    dtype = getattr(first, GIVEN_DTYPE, first.dtype)
    _on_rank_0(lambda: export.save_pretrained(module, weights, dtype, folder, **options))


def _collect(weights: dict[str, Tensor], mesh: DeviceMesh) -> None:
    """The later stages of a pipeline send theirs to the first, a tensor at a time."""
    group, device = mesh.get_group("stage"), device_of(mesh)
    by_stage: list[Any] = [None] * mesh["stage"].size()
    dist.all_gather_object(by_stage, {n: (w.shape, w.dtype) for n, w in weights.items()}, group)
    for stage, entries in enumerate(by_stage[1:], 1):
        for name, (shape, dtype) in entries.items():
            if name in by_stage[0]:  # a tied weight
                continue
            if stage == dist.get_rank(group):
                dist.send(weights[name].to(device).contiguous(), group=group, group_dst=0)
            elif _is_rank_0():
                received = torch.empty(shape, dtype=dtype, device=device)
                dist.recv(received, group=group, group_src=stage)
                weights[name] = received.cpu()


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
