"""The norm of gradients, without copies of them."""

import torch
from torch import Tensor

from shardbench.training.internals import private_torch

_ROW = 1 << 10
_CHUNK = 1 << 22  # bounds the fp32 copy that a CPU makes of 16-bit values


def squared_norms(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        norms = private_torch.foreach_norm(tensors, 2, dtype=torch.float32)
        return torch.stack(norms).double().square()
    return torch.stack([_on_host(tensor.reshape(-1)) for tensor in tensors])


def _on_host(vector: Tensor) -> Tensor:
    """A CPU takes one long norm on one thread. It loses digits in fp32, and is slow in fp64.

    Short rows keep their digits in fp32, and are shared out among the threads.
    """
    in_rows = len(vector) // _ROW * _ROW
    total: Tensor = torch.linalg.vector_norm(vector[in_rows:], dtype=torch.float64).square()
    for chunk in vector[:in_rows].split(_CHUNK):
        rows = torch.linalg.vector_norm(chunk.view(-1, _ROW), dim=1, dtype=torch.float32)
        total += rows.double().square().sum()
    return total
