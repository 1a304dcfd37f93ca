"""NVML's answers are made up here. tests/engines/test_gpu.py reads a real GPU."""

import itertools
import threading
from types import SimpleNamespace

import pynvml
import pytest

from shardbench.records import summary
from shardbench.system import energy_meter
from shardbench.system.energy_meter import EnergyMeter, GpuState

HOT = pynvml.nvmlClocksEventReasonSwThermalSlowdown
CAPPED = pynvml.nvmlClocksEventReasonSwPowerCap


def refuse(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def read(monkeypatch, seconds=2, energy=(5_000, 805_000), masks=(CAPPED, HOT)):
    """Of a GPU that takes 800 J. The meter gets two samples, and then errors."""
    sampled = threading.Event()

    def answers(values):
        left = iter(values)
        return lambda *_: next(left, None) or (sampled.set(), refuse())

    monkeypatch.setattr(energy_meter, "_INTERVAL", 0.001)
    clock = SimpleNamespace(monotonic=itertools.count(step=seconds).__next__)
    monkeypatch.setattr(energy_meter, "time", clock)
    joules = answers(energy) if energy else refuse
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", joules)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", answers([1000, 1400]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda *_: 2000)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", answers(masks))
    meter = EnergyMeter(handle="a GPU")
    meter.start()
    assert sampled.wait(10)
    return meter.stop()


def test_the_power_cap_is_noted_and_does_not_count_as_throttling(monkeypatch):
    assert read(monkeypatch) == (400, 1200, 2000, 0.5, ["power cap", "temperature"])


def test_what_cannot_be_read_is_none(monkeypatch):
    assert read(monkeypatch, energy=None)[:2] == (None, 1200)
    assert read(monkeypatch, seconds=0.5) == GpuState()
    without_a_gpu = EnergyMeter(handle=None)
    without_a_gpu.start()
    assert without_a_gpu.stop() == GpuState()


def test_a_run_has_the_power_of_all_gpus_and_the_state_of_the_worst():
    healthy, hot = GpuState(600, 1500, 2000, 0.0), GpuState(400, 1600, 2000, 0.5, ["temperature"])
    row = energy_meter.columns([healthy, hot])
    assert (row["gpu_watts"], row["throttled_rank"], row["gpu_clock_mhz"]) == (1000, 1, 1600)
    assert energy_meter.columns([healthy])["throttled_rank"] is None
    assert "gpu_watts" not in energy_meter.columns([healthy, GpuState()])

    row |= {"step_seconds": 2.0, "step_seconds_mean": 2.5, "tokens_per_step": 10_000}
    found = summary.shares_of_the_step(row)
    assert found == pytest.approx({"gpu_joules_per_step": 2500, "tokens_per_joule": 4})
