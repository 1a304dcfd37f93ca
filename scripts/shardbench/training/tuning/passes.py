"""What the parts of the tuning tell each other about the pass that is under way.

It is one state for the process, since autograd recomputes blocks in a thread of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from shardbench.training.internals import private_torch

if TYPE_CHECKING:
    from shardbench.training.tuning.fallbacks import Fallbacks
    from shardbench.training.tuning.padding import FlatRow

IGNORED = -100  # the label that torch and transformers leave out of the loss
_TILE = 128


class Reader(Enum):
    """What reads the decoder's outputs. readers.py says what follows from that."""

    LOSS = "a loss that looks only where there is a label"
    HEAD = "a head of transformers"
    PROGRAM = "any code"


@dataclass
class _State:
    row: "FlatRow | None" = None
    """The real tokens that the decoder runs as one row. None if it runs the batch as it came."""
    compiles: bool = True
    """False for a rare kind of pass, which would not repay its compilation."""
    stands_for_sdpa: bool = False
    """Whether our attention runs in place of transformers' `sdpa`."""
    fallbacks: "Fallbacks | None" = None
    """Of the decoder that is running, for a kernel that has to say that it is slow."""
    replays: bool = True
    """Whether CUDA graphs may serve it."""
    is_trial: bool = False
    """It runs on stand-ins for the weights, and must need no other rank."""
    targets: "Targets | None" = None
    """The labels that the model around the decoder was given."""
    is_loss_only: bool = False
    """The model's caller has said that it takes nothing but the loss."""
    reader: Reader = Reader.PROGRAM
    logit_bytes: int = 0
    """The memory that the head and the caller's loss may take, for each position of the batch."""


current = _State()


@contextmanager
def changed(**values: Any) -> Iterator[None]:
    previous = {name: getattr(current, name) for name in values}
    vars(current).update(values)
    try:
        yield
    finally:
        vars(current).update(previous)


def is_traced() -> bool:
    """By `torch.export` or `torch.func`, whose tensors have no values to decide by."""
    return torch.compiler.is_compiling() or private_torch.in_function_transform()


class HostCopy:
    """Starts to copy a tensor from the device now, so that reading it later stalls nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._done = (
            torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        )

    def read(self) -> np.ndarray:
        if self._done:
            self._done.synchronize()
        return self._copy.numpy()


def to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the work that the device has queued."""
    if device.type != "cuda":
        return torch.tensor(values, device=device)
    pinned = torch.empty(values.shape, dtype=torch.from_numpy(values).dtype, pin_memory=True)
    pinned.numpy()[...] = values
    return pinned.to(device, non_blocking=True)


def filler_for(rows: int, device: torch.device) -> int:
    """cuBLAS takes milliseconds to choose a kernel for a new shape, and works in tiles anyway."""
    return -rows % _TILE if device.type == "cuda" else 0


class Targets:
    """For each position of a batch, the token that it is to predict."""

    def __init__(
        self, labels: Tensor, shift_labels: Tensor | None = None, ignore_index: int = IGNORED
    ) -> None:
        self.given = labels if shift_labels is None else shift_labels
        self.ignore_index = ignore_index
        self._is_shifted = shift_labels is not None
        self._host = HostCopy(self.given)

    def on_host(self) -> np.ndarray:
        labels = self._host.read()
        if not self._is_shifted:  # each position predicts the next label, and the last has none
            labels = np.roll(labels, -1, -1)
            labels[..., -1] = self.ignore_index
        return labels
