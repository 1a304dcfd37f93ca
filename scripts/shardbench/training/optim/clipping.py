"""Clipping by the global norm, and the dynamic loss scale of fp16.

Neither changes a gradient. Both end in one factor, which the update applies as it reads them.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.training.internals import private_torch

_FIRST_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000
_ROW = 1 << 10
_CHUNK = 1 << 22  # bounds the fp32 copy that a CPU makes of 16-bit values


def squared_norms(tensors: list[Tensor]) -> Tensor:
    """(len(tensors),) in fp64, without copies of the tensors."""
    if tensors[0].is_cuda:
        norms = private_torch.foreach_norm(tensors, 2, dtype=torch.float32)
        return torch.stack(norms).double().square()
    # A CPU takes one long norm on one thread. It loses digits in fp32, and is slow in fp64.
    # Short rows keep their digits in fp32, and are shared out among the threads.
    squares = []
    for tensor in tensors:
        vector = tensor.reshape(-1)
        in_rows = len(vector) // _ROW * _ROW
        total = torch.linalg.vector_norm(vector[in_rows:], dtype=torch.float64).square()
        for chunk in vector[:in_rows].split(_CHUNK):
            rows = torch.linalg.vector_norm(chunk.view(-1, _ROW), dim=1, dtype=torch.float32)
            total += rows.double().square().sum()
        squares.append(total)
    return torch.stack(squares)


def global_norm(squares: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """From this rank's sum of squares, in which a value that n ranks hold counts 1/n times."""
    if dist.is_initialized() and dist.get_world_size(group) > 1:
        dist.all_reduce(squares, group=group)
    return squares.sqrt()


class LossScale:
    def __init__(self, dtype: torch.dtype) -> None:
        """`dtype` is that of the passes. Outside fp16 the scale stays 1."""
        self.dynamic = dtype == torch.float16
        self.value = _FIRST_SCALE if self.dynamic else 1.0
        self.good_steps = 0

    @property
    def state(self) -> tuple[float, int]:
        return self.value, self.good_steps

    def restore(self, state: tuple[float, int] | None) -> None:
        if self.dynamic and state:
            self.value, self.good_steps = state


def gradient_factor(norm: Tensor, clip: float, scale: LossScale) -> Tensor | None:
    """What unscales the gradients and cuts their norm down to `clip`, unless that is 0.

    `norm` is that of the scaled gradients. None means that they overflowed, and that the step must
    be skipped. It adapts the loss scale, and only for that waits for the device.
    """
    used = scale.value
    if scale.dynamic:
        if not norm.isfinite():
            scale.value, scale.good_steps = max(1.0, used / 2), 0
            return None
        scale.good_steps += 1
        if scale.good_steps % _STEPS_BEFORE_DOUBLING == 0:
            scale.value *= 2
    if not clip:
        return torch.ones_like(norm) / used
    return (clip / (norm / used + 1e-6)).clamp(max=1) / used  # as in torch's clip_grad_norm_
