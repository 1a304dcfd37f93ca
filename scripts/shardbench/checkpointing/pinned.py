"""Page-aligned host memory that a GPU can reach. torch's pinning rounds up to a power of two."""

import contextlib
import mmap
from typing import Any

import torch


def allocate(size: int, device: torch.device) -> tuple[memoryview, torch.Tensor]:
    """Two views of `size` zero bytes. With a GPU, call `release` before dropping them."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    tensor = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    if device.type == "cuda":
        torch.cuda.check_error(int(_cudart().cudaHostRegister(tensor.data_ptr(), size, 1)))
    return memoryview(memory), tensor


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return allocate(max(1, size) * dtype.itemsize, device)[1].view(dtype)[:size]


def release(tensor: torch.Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        _cudart().cudaHostUnregister(tensor.data_ptr())


def _cudart() -> Any:
    return torch.cuda.cudart()
