"""Page-aligned host memory that a GPU can reach. torch's pinning rounds up to a power of two."""

import contextlib
import mmap
from typing import Any

import torch

_CUDA: Any = torch.cuda  # `cudart` has no types
_PORTABLE = 1  # cudaHostRegisterPortable: the memory is pinned for every CUDA context


def allocate(size: int, device: torch.device) -> tuple[memoryview, torch.Tensor]:
    """Two views of `size` zero bytes. With a GPU, call `release` before dropping them."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with contextlib.suppress(OSError):  # a kernel may lack huge pages, for one
            memory.madvise(advice)
    tensor = torch.frombuffer(memory, dtype=torch.uint8).zero_()
    if device.type == "cuda":
        status = _CUDA.cudart().cudaHostRegister(tensor.data_ptr(), size, _PORTABLE)
        torch.cuda.check_error(int(status))
    return memoryview(memory), tensor


def zeros(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    _, raw = allocate(max(1, size) * dtype.itemsize, device)  # mmap refuses a length of 0
    return raw.view(dtype)[:size]


def release(tensor: torch.Tensor, device: torch.device) -> None:
    if device.type == "cuda":
        _CUDA.cudart().cudaHostUnregister(tensor.data_ptr())
