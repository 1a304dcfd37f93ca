"""Lets a job see the tensors that autograd keeps for the backward pass.

An engine that keeps a tensor by itself, outside autograd, passes it through `keep`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

_watchers: list[Callable[[Tensor], None]] = []


def keep(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:  # a sparse one has no storage to count
        for watcher in _watchers:
            watcher(tensor)
    return tensor.detach()


@contextmanager
def watched(watcher: Callable[[Tensor], None]) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        with saved_tensors_hooks(keep, lambda tensor: tensor):
            yield
    finally:
        _watchers.remove(watcher)
