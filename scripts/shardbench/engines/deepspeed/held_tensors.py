"""Finds the tensors of a live DeepSpeed engine."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from shardbench.engines.protocol import HeldTensors
from shardbench.training.internals import private_zero_state


def collect(engine: Any) -> HeldTensors:
    zero, parameters = engine.optimizer, list(engine.module.parameters())
    masters = list(_tensors(private_zero_state.master_weights(zero)))
    gradients = private_zero_state.gradient_buffers(zero)
    for tensor in (*parameters, *masters):
        gradients += private_zero_state.gradients_of(tensor)
    optimizers = engine.basic_optimizer, private_zero_state.selective_optimizer(zero)
    moments = [optimizer.state for optimizer in optimizers if optimizer is not None]
    return HeldTensors(
        # At stage 3, `ds_tensor` is this rank's shard of a parameter.
        model=[getattr(parameter, "ds_tensor", parameter) for parameter in parameters],
        gradient=list(_tensors(gradients)),
        optimizer=[*masters, *_tensors(moments)],
    )


def _tensors(value: object) -> Iterator[Tensor]:
    """All tensors in nested lists, tuples and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        for child in value.values():
            yield from _tensors(child)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from _tensors(child)
