"""Saves a sharded model of transformers or PEFT as its own `save_pretrained` would."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.system import model_folder
from shardbench.system.errors import CheckpointError
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE


def save_pretrained(model: nn.Module, folder: str | PathLike[str], **options: Any) -> None:
    """Call it on every rank, with the model or its engine. Only rank 0 holds the whole weights."""
    module: Any = model
    # On the type, since DeepSpeed's engine passes unknown attributes on to its module.
    if not hasattr(type(module), "save_pretrained") and hasattr(module, "module"):
        module = module.module
    if not hasattr(module, "save_pretrained"):
        raise TypeError(f"{type(module).__name__} has no save_pretrained")
    _on_rank_0(lambda: model_folder.check(folder))
    weights = _whole_weights(module)
    if options.get("push_to_hub"):  # transformers would name it after the folder that it is given
        options.setdefault("repo_id", Path(folder).name)

    def save() -> None:
        with model_folder.replacing(folder) as staged, _reporting_the_given_dtype(module):
            module.save_pretrained(staged, state_dict=weights, **options)

    _on_rank_0(save)


def _reporting_the_given_dtype(model: nn.Module) -> AbstractContextManager[object]:
    """transformers writes the model's `dtype` into its configuration, and loads in that."""
    first = next((p for p in model.parameters() if p.is_floating_point()), None)
    if not hasattr(first, GIVEN_DTYPE) or not hasattr(type(model), "dtype"):
        return nullcontext()
    return mock.patch.object(type(model), "dtype", getattr(first, GIVEN_DTYPE))


def _on_rank_0(work: Callable[[], object]) -> None:
    """The other ranks wait for it, and raise if it does."""
    failure: list[str | None] = [None]
    try:
        if dist.get_rank() == 0:
            work()
    except BaseException as error:
        failure = [f"{type(error).__name__}: {error}"]
        raise
    finally:
        dist.broadcast_object_list(failure)
    if failure[0]:
        raise CheckpointError(f"rank 0 could not save the model: {failure[0]}")


def _is_zero3(model: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in model.parameters())


def _whole_weights(model: nn.Module) -> dict[str, Tensor]:
    """The state dict in rank 0's host memory. It is empty on the other ranks."""
    gathered = _gathered_by_zero3 if _is_zero3(model) else _gathered_by_fsdp
    state = model.state_dict(keep_vars=True)
    copies = {}
    for tensor in dict.fromkeys(state.values()):  # a tied weight stays one tensor
        with gathered(tensor) as whole:
            if dist.get_rank() == 0:
                dtype = getattr(tensor, GIVEN_DTYPE, whole.dtype)
                copies[tensor] = whole.detach().to("cpu", dtype, copy=True)
    return {name: copies[tensor] for name, tensor in state.items() if tensor in copies}


@contextmanager
def _gathered_by_zero3(tensor: Tensor) -> Iterator[Tensor]:
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor]):
        yield tensor


@contextmanager
def _gathered_by_fsdp(tensor: Tensor) -> Iterator[Tensor]:
    if isinstance(tensor, DTensor):
        # An offloaded one is on the CPU.
        on_device = tensor.detach().to(tensor.device_mesh.device_type)
        tensor = cast(DTensor, on_device).full_tensor()
    yield tensor
