"""Fits the predictions' constants to the GPU runs in results/reference: `make refit`.

It writes specs/fitted.json, and prints each constant with the number of runs that it rests on.
The train runs of `blind` are left out, since the predictions are scored on them.
"""

import contextlib
import dataclasses
import json
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardbench.analysis import ceilings, rows, tables
from shardbench.analysis.tables import Row, Tables
from shardbench.data.sources import Sources
from shardbench.experiment import describer, document
from shardbench.experiment.overlays import read_overlay
from shardbench.experiment.resolve import resolve
from shardbench.runs import catalog, footprint
from shardbench.settings.common import Settings
from shardbench.specs import memory
from shardbench.specs.constants import FITTED, FITTED_FILE, Constants
from shardbench.specs.work import Rates
from shardbench.system import datasheets

ROOT = Path(__file__).parent.parent
HELD_OUT = "blind"
# The error to expect of each measure, and the distance to expect of a constant from its start.
_NOISE = {"step_seconds": 0.05, "peak_device_bytes": 0.02, "peak_host_bytes": 0.2}
_DOUBT = 0.3
_BEARS_ON = 0.05
"""A run bears on a constant if a change of that moves the prediction by this share as much."""
_ROUNDS, _NUDGE = 8, 0.01

Vector = NDArray[np.float64]


class Sample(NamedTuple):
    run: Row
    settings: Settings
    rates: Rates
    column: str

    def error(self) -> float:
        """The logarithm of the prediction over the measurement."""
        machine, predicted = self.rates.machine, footprint.step_seconds(self.settings, self.rates)
        if self.column == "peak_device_bytes":
            predicted = footprint.device_bytes(self.settings, machine)
        elif self.column == "peak_host_bytes":
            predicted = footprint.host_bytes("train", self.settings, machine)
        return float(np.log(predicted / self.run[self.column]))


def _settings(run: Row) -> Settings:
    """A row does not hold an `hf:` model's counts, so the model is examined again."""
    if settings := rows.settings_of(run):
        return settings
    name, is_resized, _ = run["model"].partition(",")
    keys = ["seq_len", *["model.layers", "model.vocab"] * bool(is_resized)]
    text = json.dumps({"model": name} | {key: run[key] for key in keys})
    with contextlib.chdir(ROOT):
        shape = resolve(read_overlay(document.parse(text, "a run")), "train", Sources(ROOT)).model
    return catalog.from_columns(run).model_copy(update={"model": shape})


def _started(run: Row) -> datetime:
    return datetime.fromisoformat(run["started_at"])


def _samples(reports: list[Tables]) -> list[Sample]:
    """A run takes the probe of its GPU that is nearest in time, which is its own if it has one."""
    probes = [(report, probe) for report in reports for probe in report.probe_runs]
    samples = []
    for report in reports:
        for run in report.runs:
            if (run["job"], run["status"], run["device"]) != ("train", "ok", "cuda"):
                continue
            alike = [pair for pair in probes if pair[1]["device_name"] == run["device_name"]]
            nearest, _ = min(alike, key=lambda pair: abs(_started(pair[1]) - _started(run)))
            rates = rows.rates_of(nearest, run)
            assert rates is not None
            settings = _settings(run)
            columns = [column for column in _NOISE if run[column]]
            if memory.replays_blocks(settings, rates.machine):  # some rows lack the graphs' pool
                columns.remove("peak_device_bytes")
            samples += [Sample(run, settings, rates, column) for column in columns]
    describer.stop()
    return samples


def _of_the_probes(reports: list[Tables]) -> dict[str, tuple[float, int]]:
    by_gpu: dict[str, list[float]] = defaultdict(list)
    copies: list[float] = []
    launches: list[float] = []
    for report in reports:
        for probe in [own for own in report.probe_runs if own["device"] == "cuda"][:1]:
            sheet, matmul = datasheets.find(probe["device_name"]), ceilings.matmul(report, probe)
            copy = ceilings.copy(report, probe, "host_to_device")
            if sheet and sheet.achieved and sheet.host_bandwidth and matmul and copy:
                best = sheet.achieved * sheet.peak_tflops[probe["precision"]] * 1e12
                by_gpu[sheet.name].append(matmul / best)
                copies.append(copy / sheet.host_bandwidth)
            launches += filter(None, [ceilings.launch(report, probe)])
    sustained = [share for shares in by_gpu.values() for share in shares]
    commonest = max(by_gpu.values(), key=len)
    return {
        "sustained": (fmean(sustained), len(sustained)),
        "host_copies": (median(copies), len(copies)),
        "launch_seconds": (median(launches), len(launches)),
        "spread": (stdev(commonest) / fmean(commonest), len(commonest)),
    }


def fit() -> dict[str, dict[str, float]]:
    """Least squares on the logarithms, in which a run far off counts less (Huber's loss)."""
    reports = {path.name: tables.read(path) for path in sorted(ROOT.glob("results/reference/*"))}
    of_probes = _of_the_probes(list(reports.values()))
    samples = _samples([report for name, report in reports.items() if name != HELD_OUT])
    starts = dataclasses.asdict(Constants()) | {name: own[0] for name, own in of_probes.items()}
    names = [name for name in starts if name not in of_probes]
    noise = np.array([_NOISE[sample.column] for sample in samples])
    before = dataclasses.asdict(FITTED)

    def errors(moves: Vector) -> Vector:
        moved = {name: starts[name] * np.exp(move) for name, move in zip(names, moves, strict=True)}
        vars(FITTED).update(starts | moved)
        return np.array([sample.error() for sample in samples])

    moves, prior = np.zeros(len(names)), np.eye(len(names)) / _DOUBT
    for _ in range(_ROUNDS):
        now = errors(moves)
        slopes = np.stack([errors(moves + _NUDGE * one) - now for one in np.eye(len(names))], 1)
        slopes /= _NUDGE
        weights = 1 / noise / np.sqrt(np.maximum(1, np.abs(now) / noise))
        system = np.concatenate([slopes * weights[:, None], prior])
        moves -= np.linalg.lstsq(system, np.concatenate([now * weights, prior @ moves]))[0]
    vars(FITTED).update(before)

    found = {}
    for name, move, column in zip(names, moves, slopes.T, strict=True):
        bearing = [own.run for own, s in zip(samples, column, strict=True) if abs(s) > _BEARS_ON]
        runs = len({(run["run_id"], run["started_at"]) for run in bearing})
        found[name] = (starts[name] * np.exp(move) if runs else starts[name], runs)
    return {
        name: {"value": float(f"{value:.3g}"), "runs": runs}
        for name, (value, runs) in (found | of_probes).items()
    }


if __name__ == "__main__":
    fitted = fit()
    lines = [f"  {json.dumps(name)}: {json.dumps(own)}" for name, own in fitted.items()]
    FITTED_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    remarks = {0: "no stored run: it keeps its starting value", 1: "a single run"}
    for name, own in fitted.items():
        basis = remarks.get(int(own["runs"]), f"{own['runs']} runs")
        print(f"{name}: {own['value']:g}, from {getattr(Constants, name):.3g}. It rests on {basis}")
