"""Work that a GPU does beside the blocks' computation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SideStream:
    """On a CPU, the work is done at once."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._in_use: list[object] = []

    @contextmanager
    def running(self, *tensors: object) -> Iterator[None]:
        """The work inside follows all that was asked of the current stream so far.

        `tensors` are those of the current stream that it uses. They are held until `join`, or the
        allocator would hand out their memory again while the work still needs it.
        """
        if self._stream is None:
            yield
            return
        self._in_use += tensors
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """The current stream waits for the work."""
        if self._stream is not None and self._in_use:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._in_use = []

    def synchronize(self) -> None:
        """The host waits for the work."""
        if self._stream is not None:
            self._stream.synchronize()
            self._in_use = []
