"""The program's device: its clock, its memory and its name. Only `wait` waits for it."""

from __future__ import annotations

import os
import platform
import socket
import sys
import time
from typing import Any, NamedTuple

from .notes import host_peak


class Stamp(NamedTuple):
    host: float
    event: Any
    """On a GPU, an event on the stream that the program computes on."""

    def has_passed(self) -> bool:
        return self.event is None or bool(self.event.query())

    def since(self, before: Stamp) -> float:
        if self.event is None or before.event is None:
            return self.host - before.host
        return float(before.event.elapsed_time(self.event) / 1e3)


def to_host(value: Any) -> Any:
    """A number, or a tensor that `float` may read once a later stamp has passed."""
    if not hasattr(value, "detach"):
        return float(value)
    value = value.detach()
    if hasattr(value, "to_local"):  # a DTensor
        value = value.to_local()
    return value.reshape(()).to("cpu", non_blocking=value.is_cuda, copy=True)


class Device:
    def __init__(self) -> None:
        self._gpu: Any = None
        self._peaks: dict[str, int] = {}

    def notice(self, tensor: Any) -> None:
        """A program need not make its GPU the current one, so its tensors say which it is."""
        if self._gpu is None and getattr(tensor, "is_cuda", False):
            self._gpu = tensor.device

    @property
    def _cuda(self) -> Any:
        return sys.modules["torch"].cuda

    def now(self) -> Stamp:
        event = None
        if self._gpu is not None:
            event = self._cuda.Event(enable_timing=True)
            event.record(self._cuda.current_stream(self._gpu))
        return Stamp(time.perf_counter(), event)

    def is_capturing(self) -> bool:
        """Work that is being recorded as a CUDA graph is not being done."""
        return self._gpu is not None and bool(self._cuda.is_current_stream_capturing())

    def wait(self) -> None:
        if self._gpu is not None:
            self._cuda.synchronize(self._gpu)

    def keep_peaks(self) -> None:
        """Call it before the program resets torch's."""
        if self._gpu is None:
            return
        for name, size in (
            ("peak_device_bytes", self._cuda.max_memory_allocated(self._gpu)),
            ("peak_device_reserved_bytes", self._cuda.max_memory_reserved(self._gpu)),
        ):
            self._peaks[name] = max(size, self._peaks.get(name, 0))

    def peaks(self) -> dict[str, int | None]:
        self.keep_peaks()
        return {**self._peaks, "peak_host_bytes": host_peak()}

    def uuid(self) -> str | None:
        if self._gpu is None:
            return None
        return str(getattr(self._cuda.get_device_properties(self._gpu), "uuid", "")) or None

    def describe(self) -> dict[str, object]:
        """Columns of the run's row, but for `host` and `gpu`, which tell the ranks apart."""
        found: dict[str, object] = {
            "host": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            "gpu": self._gpu and (self.uuid() or str(self._gpu)),
            "python_version": platform.python_version(),
            "backend": "none",
        }
        for name in ("torch", "deepspeed", "transformers"):
            found[f"{name}_version"] = getattr(sys.modules.get(name), "__version__", None)
        torch = sys.modules.get("torch")
        if torch is None:
            return found
        found["threads_per_rank"] = torch.get_num_threads()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            backend = str(torch.distributed.get_backend())
            # So it is where the program has left the choice to torch.
            is_open = backend == "undefined"
            found["backend"] = torch.distributed.get_backend_config() if is_open else backend
        if self._gpu is None:
            return {**found, "device": "cpu"}
        properties = self._cuda.get_device_properties(self._gpu)
        return {
            **found,
            "device": "cuda",
            "device_name": properties.name,
            "device_bytes": properties.total_memory,
            "cuda_version": torch.version.cuda,
            "nccl_version": ".".join(map(str, self._cuda.nccl.version())),
        }
