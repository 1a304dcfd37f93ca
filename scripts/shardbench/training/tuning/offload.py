"""Holds tensors in pinned host memory from a block's forward pass to its backward pass.

The copies run on a stream of their own. A block's tensors leave while the next block computes, and
return while that block's backward pass does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from shardbench.training.tuning import backward_hooks

# torch rounds pinned memory up to a power of two, and keeps each size apart for good. In pieces,
# little is lost, and batches of any length reuse them.
_PIECE_BYTES = 1 << 26


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill one range of memory, in any order of its dimensions."""
    filled = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != filled:
            return False
        filled *= size
    return type(tensor) is Tensor


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


class Offloaded:
    """A dense tensor that nothing writes to any more. It comes back with the same strides."""

    def __init__(self, tensor: Tensor) -> None:
        self._like, self._device = (tensor.shape, tensor.stride()), tensor.device
        self._on_device: Tensor | None = tensor
        self._copied: Any = None
        """The event behind the last copy, on a GPU."""
        pieces = _pieces(tensor)
        self._on_host = [
            torch.empty_like(piece, device="cpu", pin_memory=piece.is_cuda) for piece in pieces
        ]
        self._copy(self._on_host, pieces)

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        stream = _copy_stream(self._device) if self._device.type == "cuda" else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        if stream is not None:
            self._copied = stream.record_event()

    def prefetch(self) -> None:
        if self._on_device is None:
            dtype, device = self._on_host[0].dtype, self._device
            self._on_device = torch.empty_strided(*self._like, dtype=dtype, device=device)
            self._copy(_pieces(self._on_device), self._on_host)

    def leave_device(self) -> None:
        """The allocator may hand its memory out again, so later kernels wait for the copy.

        `record_stream` would hold that memory for as far as Python runs ahead of the GPU.
        """
        if self._on_device is not None and self._copied is not None:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
        self._on_device = None

    __del__ = leave_device  # a backward pass may end before the block that it has prefetched

    def fetch(self) -> Tensor:
        self.prefetch()
        tensor = self._on_device
        assert tensor is not None
        self.leave_device()
        return tensor


def _pieces(dense: Tensor) -> list[Tensor]:
    return list(dense.as_strided((dense.numel(),), (1,)).split(_PIECE_BYTES // dense.itemsize))


class BlockOffload:
    """What one run of a recomputed block has on the host."""

    def __init__(self, earlier: "BlockOffload | None") -> None:
        self._earlier = earlier
        self.held: list[Offloaded] = []

    def put(self, tensor: Tensor) -> Offloaded:
        self.held.append(Offloaded(tensor))
        return self.held[-1]

    @contextmanager
    def taking(self, hidden: Tensor) -> Iterator[None]:
        """Around a checkpoint, which saves its inputs. Of those, `hidden` goes to the host."""
        outer_pack, outer_unpack = backward_hooks.in_force()
        # The graph holds the hooks, so they must not hold the tensor.
        mark = (hidden.data_ptr(), hidden.shape) if type(hidden) is Tensor else None

        def pack(tensor: Tensor) -> tuple[Any, Offloaded | None]:
            if not is_dense(tensor) or (tensor.data_ptr(), tensor.shape) != mark:
                return outer_pack(tensor), None
            # A sharded model learns from its own hooks that it must gather the block's weights.
            # The copy on the device is safe from a block that writes to its input.
            return outer_pack(tensor.new_empty(0)), self.put(tensor.detach().clone())

        def unpack(packed: tuple[Any, Offloaded | None]) -> Tensor:
            tensor, offloaded = outer_unpack(packed[0]), packed[1]
            if offloaded is None:
                return tensor
            for own in self.held:
                own.prefetch()
            return offloaded.fetch()

        with saved_tensors_hooks(pack, unpack):
            yield

    def leave_device(self) -> None:
        for own in self.held:
            own.leave_device()

    def prefetch_earlier(self) -> None:
        """At the block's second run. Those who will fetch its own tensors hold them from now on."""
        self.held = []
        for own in self._earlier.held if self._earlier else []:
            own.prefetch()
