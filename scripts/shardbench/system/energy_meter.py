"""Reads a GPU's energy, clock and throttling through NVML while it trains.

A thread does that four times a second, so that the training loop never waits for the driver.
"""

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pynvml

_INTERVAL = 0.25
_SHORTEST_SECONDS = 1.0  # the driver updates its count of energy only about ten times a second
_REASONS = {
    "power cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "temperature": pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "hardware slowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_ROUTINE = _REASONS["power cap"]  # any GPU reaches it under large matmuls


class GpuState(NamedTuple):
    """One GPU's, over the timed steps. What NVML would not tell is None."""

    watts: float | None = None
    clock: float | None = None
    highest_clock: float | None = None
    throttled_share: float | None = None
    reasons: Sequence[str] = ()


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def handle_of(uuid: object) -> Any:
    """By UUID, since NVML numbers all of a node's GPUs, and torch only the job's."""
    _ask(pynvml.nvmlInit)
    return _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")


def driver_version() -> str | None:
    _ask(pynvml.nvmlInit)
    version: str | None = _ask(pynvml.nvmlSystemGetDriverVersion)
    return version


class EnergyMeter:
    def __init__(self, handle: Any) -> None:
        """Without a handle it reads nothing."""
        self._handle = handle
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._state = GpuState()

    def start(self) -> None:
        """Only the first call counts."""
        if self._handle and not self._thread:
            self._thread = threading.Thread(target=self._watch, name="energy", daemon=True)
            self._thread.start()

    def stop(self) -> GpuState:
        self._stopped.set()
        if self._thread:
            self._thread.join()
        return self._state

    def _watch(self) -> None:
        handle, clocks, masks = self._handle, [], []
        start, first = time.monotonic(), _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        while not self._stopped.wait(_INTERVAL):
            clocks.append(_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM))
            masks.append(_ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle))
        end, last = time.monotonic(), _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        if end - start < _SHORTEST_SECONDS:
            return

        clocks = [clock for clock in clocks if clock is not None]
        masks = [mask for mask in masks if mask is not None]
        faults = sum(_REASONS.values()) & ~_ROUTINE
        has_energy = first is not None and last is not None and last > first
        self._state = GpuState(
            watts=(last - first) / 1e3 / (end - start) if has_energy else None,  # from millijoules
            clock=statistics.fmean(clocks) if clocks else None,
            highest_clock=_ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
            throttled_share=statistics.fmean(bool(m & faults) for m in masks) if masks else None,
            reasons=[name for name, bits in _REASONS.items() if any(m & bits for m in masks)],
        )


def columns(states: Sequence[GpuState]) -> dict[str, object]:
    """From all ranks' states: the power of all GPUs, and the state of the worst one."""
    found: dict[str, object] = {}
    watts = [state.watts for state in states if state.watts]
    if len(watts) == len(states):
        found["gpu_watts"] = sum(watts)

    def badness(index: int) -> tuple[float, float]:
        return states[index].throttled_share or 0, -(states[index].clock or float("inf"))

    index = max(range(len(states)), key=badness)
    worst = states[index]
    found |= {"gpu_clock_mhz": worst.clock, "gpu_highest_clock_mhz": worst.highest_clock}
    found["throttled_share"] = worst.throttled_share
    found["throttle_reasons"] = ", ".join(worst.reasons) or None
    found["throttled_rank"] = index if worst.throttled_share else None
    return found
