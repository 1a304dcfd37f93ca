"""How much memory a block saves for its backward pass, and how much a device has free."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn

from shardbench.system import host
from shardbench.training.contract import structure

_MARGIN = 0.08  # of the memory, for the allocator's rounding and for libraries with their own


def free_memory(device: torch.device) -> int:
    """What this process may still take without risk, in bytes."""
    if device.type != "cuda":
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        within_limit = host.memory() - ranks * psutil.Process().memory_info().rss
        return int(min(psutil.virtual_memory().available, within_limit)) // (2 * ranks)
    unused, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated, fragments = (
        stats[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "allocated", "inactive_split")
    )
    limit = min(unused + reserved, torch.cuda.get_per_process_memory_fraction(device) * total)
    return int(limit * (1 - _MARGIN) - allocated - fragments)


def margin(device: torch.device) -> int:
    """About what `free_memory` leaves aside."""
    if device.type != "cuda":
        return 0
    total = torch.cuda.get_device_properties(device).total_memory
    return int(_MARGIN * torch.cuda.get_per_process_memory_fraction(device) * total)


def free_host_memory(device: torch.device, pinned: float) -> float:
    """What a GPU may offload: half of the host's room, with what it has `pinned` and will reuse."""
    return free_memory(torch.device("cpu")) + pinned / 2 if device.type == "cuda" else 0


def allocated(device: torch.device) -> tuple[int, int]:
    """Now, and at the process's peak, which is the user's to reset. A CPU does not say."""
    if device.type != "cuda":
        return 0, 0
    counts = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    return counts["current"], counts["peak"]


@dataclass
class SavedBytes:
    """The most that a kind of block has saved for its backward pass."""

    fixed: int = 0
    """Copies of weights, as under autocast."""
    per_token: float = 0.0
    widest: int = 1

    def bytes_for(self, tokens: int, width: int) -> float:
        # A mask or eager attention grows with the width for each token.
        return self.fixed + self.per_token * tokens * max(1, width / self.widest)

    def learn(
        self, saved: Sequence[Tensor], weights: Sequence[Tensor], tokens: int, width: int
    ) -> None:
        """From the tensors that one pass has saved."""
        if self.per_token and any(tokens in weight.shape for weight in weights):
            return  # a weight's copy would be taken for activations
        counted = {_address(weight) for weight in weights}
        weight_sizes = {weight.numel() for weight in weights}
        fixed = by_token = 0
        for tensor in saved:
            if tensor.layout != torch.strided or _address(tensor) in counted:
                continue
            counted.add(_address(tensor))
            is_plain = type(tensor.data) is Tensor
            size = tensor.untyped_storage().nbytes() if is_plain else tensor.nbytes
            if tensor.dim() == 2 and tensor.numel() in weight_sizes and tokens not in tensor.shape:
                fixed += size
            else:
                by_token += size
        self.fixed, self.widest = max(self.fixed, fixed), max(self.widest, width)
        self.per_token = max(self.per_token, by_token / tokens)


def itemsize(hidden: Tensor) -> int:
    """Of the values inside a block that gets such hidden states."""
    device = hidden.device.type
    is_cast = torch.is_autocast_enabled(device)
    return (torch.get_autocast_dtype(device) if is_cast else hidden.dtype).itemsize


def guess(block: nn.Module, hidden: Tensor) -> SavedBytes:
    """Before any measurement: an input and an output for each matrix, but for narrow adapters."""
    values = 0
    for parameter in block.parameters():
        sides = structure.shape_in_passes(parameter)[-2:]
        if len(sides) == 2 and 8 * min(sides) >= hidden.shape[-1]:
            values += sum(sides)
    return SavedBytes(per_token=values * itemsize(hidden), widest=sys.maxsize)


def _address(tensor: Tensor) -> int:
    """A subclass, such as DTensor, has no storage to ask."""
    return tensor.untyped_storage().data_ptr() if type(tensor.data) is Tensor else id(tensor)
