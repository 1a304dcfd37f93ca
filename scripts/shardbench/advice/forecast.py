"""Predicts planned runs from probes or a described cluster, corrected by measured runs."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from shardbench.advice import calibration
from shardbench.advice.calibration import Calibration, Estimate, Measured
from shardbench.analysis import health, tables
from shardbench.analysis.rows import machine_of, rates_of
from shardbench.analysis.tables import Row, Tables
from shardbench.experiment.sections import Predictions
from shardbench.records.layout import RESULTS
from shardbench.runs import catalog, footprint
from shardbench.runs.rehearsal import rehearsed_ranks
from shardbench.runs.run import Run
from shardbench.runs.variants import micro_batch_choices
from shardbench.settings.common import Settings
from shardbench.settings.declaration import TRAINING_JOBS, Job
from shardbench.specs import communication, timing
from shardbench.specs.cluster import Cluster
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import GIB, Machine
from shardbench.specs.work import Rates
from shardbench.system.errors import InputError

_PLACEMENT = ("precision", "label", "nodes", "ranks_per_node", "checkpoint_dir")
_START_SECONDS = 40
_USABLE_DEVICE_SHARE = 0.92  # the rest goes to the allocator's gaps
_PROBE_DISK_SAMPLES = 3  # as in jobs/probe.py
_OVERHEAD_BLOCKS = 8  # jobs/steplog.py times so many blocks of `overhead_steps`

# The margins of a request to Slurm.
_MEMORY_MARGIN = 1.5
_MAX_NODE_SHARE = 0.9
_TIME_MARGIN = 2
_MINUTES_TO_BUILD = 15
# Requests are rounded up to these, since only runs with equal resources can share a job array.
_MEMORY_GRAIN = 2 * 2**30
_MINUTES_GRAIN = 10


def from_reports(
    options: Predictions, reports: Sequence[Path] | None = None, cluster: Cluster | None = None
) -> "Forecast":
    """With the probes and the measured runs of these reports, or of all under ./results."""
    probes = probes_in(reports)
    measured = calibration.measured_in(reports or _all_reports()) if probes else []
    return Forecast(options, probes, measured, cluster)


def _all_reports() -> list[Path]:
    return sorted(path.parent for path in RESULTS.glob("reports/*/runs.parquet"))


def probes_in(reports: Sequence[Path] | None = None) -> Tables | None:
    """Joins the finished probes of these reports, or of every readable one under ./results."""
    sources = []
    for report in reports or _all_reports():
        try:
            sources.append(tables.read(report, "probe"))
        except InputError as error:
            if reports:  # an unreadable report is an error only if the user named it
                raise
            print(f"note: no probes from {report}: {error}", file=sys.stderr)
    runs, frames = [], []
    for index, source in enumerate(sources):
        if not source.probe_runs:
            continue
        suffix = str(index)  # the same id may have been measured on two machines
        for run in source.probe_runs:
            if outliers := health.outliers(run, source):
                warning = f"{outliers[0].text}. Times that are predicted from it may be too long"
                print(f"note: in the probe {run['run_id']}: {warning}", file=sys.stderr)
            runs.append(run | {"run_id": run["run_id"] + suffix, "serves": _also_serves(run)})
        frames.append(source.probes.assign(run_id=source.probes["run_id"] + suffix))
    if not runs:
        return None
    return dataclasses.replace(sources[0], runs=runs, probes=pd.concat(frames, ignore_index=True))


def _also_serves(probe: Row) -> str | None:
    """Returns "auto" if the probe shows what `device: auto` would find.

    A probe that was told to use the CPU, as the smoke experiment's is, does not show that.
    """
    # The row holds the device in force, but the id was computed from the requested one.
    settings = catalog.from_columns(probe)
    as_in_force = Run(job="probe", repeat=probe["repeat"], settings=settings, corpus=None)
    if probe["device"] == "cpu" and as_in_force.id == probe["run_id"]:
        return None
    return "auto"


class Forecast:
    """Predicts a run's memory, traffic and time, on the probed hardware or on a described one."""

    def __init__(
        self,
        options: Predictions,
        probes: Tables | None,
        measured: Sequence[Measured] = (),
        cluster: Cluster | None = None,
    ) -> None:
        self._options, self._probes, self._cluster = options, probes, cluster or Cluster()
        self._cached_rates: dict[tuple[object, ...], Rates | None] = {}
        # What has been measured did not run on the described cluster.
        at_hand = Forecast(options, probes).rates if measured else self.rates
        self._calibration = Calibration(measured, at_hand)

    def _best_probe(self, settings: Settings) -> Row | None:
        """Of the probes on the run's kind of device, the latest with the closest placement."""
        if self._probes is None:
            return None

        def preference(probe: Row) -> tuple[bool, list[bool], str]:
            same_placement = [probe[name] == getattr(settings, name) for name in _PLACEMENT]
            return probe["device"] == "cuda", same_placement, probe["started_at"]

        usable = [p for p in self._probes.runs if settings.device in (p["device"], p["serves"])]
        if settings.device != "cpu":
            usable = [probe for probe in usable if self._cluster.has_gpu(probe["device_name"])]
        return max(usable, key=preference, default=None)

    def machine(self, settings: Settings) -> Machine:
        """The probed or described machine. Memory sizes that the experiment gives come first.

        `device: auto` is taken for a GPU unless a probe looked for one and found none.
        """
        probe, on_cpu = self._best_probe(settings), settings.device == "cpu"
        sheet = None if on_cpu else self._cluster.datasheet()
        known = Machine("cpu" if on_cpu else "cuda", sheet.device_bytes if sheet else None, None)
        if probe:
            known = machine_of(probe)
            if sheet and probe["ranks_per_node"] != settings.ranks_per_node:
                known = known._replace(host_bytes=None)  # the same GPU, in another kind of node
        device_bytes = self._options.device_memory or self._cluster.device_memory
        return Machine(
            "cuda" if device_bytes and not on_cpu else known.device,
            device_bytes or known.device_bytes,
            self._options.host_memory or self._cluster.host_memory or known.host_bytes,
        )

    def rates(self, settings: Settings) -> Rates | None:
        placement = {name: getattr(settings, name) for name in _PLACEMENT}
        key = (settings.device, *placement.values())
        if key not in self._cached_rates:
            probe, machine, rates = self._best_probe(settings), self.machine(settings), None
            if self._probes and probe and probe["device"] == machine.device:
                rates = rates_of(self._probes, probe | placement, self._cluster)
            if not rates and machine.device == "cuda":
                rates = self._cluster.rates(settings, machine)
            self._cached_rates[key] = rates and dataclasses.replace(rates, machine=machine)
        return self._cached_rates[key]

    @property
    def machine_names(self) -> list[str]:
        """The machines for which times have been predicted so far."""
        return list(dict.fromkeys(rates.name for rates in self._cached_rates.values() if rates))

    def cannot_fit(self, run: Run) -> str | None:
        """The reason why the run surely exceeds the memory, even at its smallest micro-batch."""
        return footprint.why_run_cannot_fit(run, self.machine(run.settings))

    def peak_flops(self, settings: Settings) -> float | None:
        """A device's, in the run's precision, for MFU."""
        probe = self._best_probe(settings)
        sheet = self._cluster.datasheet(probe["device_name"] if probe else None)
        if sheet and not settings.device_peak_tflops and self.machine(settings).device == "cuda":
            tflops = sheet.peak_tflops.get(settings.precision)
        else:
            tflops = settings.device_peak_tflops
        return tflops and tflops * 1e12

    def of(self, run: Run) -> dict[str, Any]:
        """The run's `predicted_*` values, with None where there is no prediction."""
        machine, rates = self.machine(run.settings), self.rates(run.settings)
        settings = _with_likely_micro_batch(run.settings, machine)
        step = Estimate(None)
        if run.job in TRAINING_JOBS and not run.unsupported:
            step = self._calibration.estimate(settings, rates)
        predicted = _training_costs(run.job, settings, machine, step)
        if run.job not in TRAINING_JOBS:
            predicted = dict.fromkeys(predicted)
        if run.job == "storage":
            predicted["host_bytes"] = footprint.host_bytes(run.job, settings, machine)
        if run.job == "probe":
            predicted["disk_bytes"] = settings.probe_bytes
        else:
            predicted["disk_bytes"] = footprint.disk_bytes(run.job, settings)
        seconds = rates and _run_seconds(run.job, settings, rates, step.seconds)
        predicted["device_hours"] = seconds and seconds * run.as_launched.ranks / 3600
        predicted["excess"] = _excess(predicted, settings, machine)
        if run.unsupported or run.job == "script":
            predicted = dict.fromkeys(predicted)
        return {f"predicted_{name}": value for name, value in predicted.items()}

    def request(self, run: Run) -> dict[str, int]:
        """The resources to ask Slurm for. A value of 0 keeps the profile's."""
        predicted, settings = self.of(run), run.as_launched
        rank_bytes = predicted["predicted_host_bytes"] or 0
        node_bytes = _MEMORY_MARGIN * rank_bytes * settings.most_ranks_per_node
        node_limit = _MAX_NODE_SHARE * (self.machine(run.settings).host_bytes or math.inf)
        memory = min(_round_up(node_bytes, _MEMORY_GRAIN), node_limit)

        minutes = 60 * (predicted["predicted_device_hours"] or 0) / settings.ranks
        runtime = 0
        if minutes:
            runtime = _round_up(_TIME_MARGIN * minutes + _MINUTES_TO_BUILD, _MINUTES_GRAIN)
        return {"sized_mem_mb": int(memory / 2**20), "sized_runtime": runtime}


def _round_up(value: float, grain: int) -> int:
    return math.ceil(value / grain) * grain


def _with_likely_micro_batch(settings: Settings, machine: Machine) -> Settings:
    """Resolves `micro_batch: max` to the size that the search will probably find."""
    capacity = machine.usable_device_bytes(settings) or math.inf
    largest_first = micro_batch_choices(settings)
    if len(largest_first) == 1 or ENGINES[settings.engine].fits_itself:
        return largest_first[0]
    for choice in largest_first:
        if footprint.device_bytes(choice, machine) <= _USABLE_DEVICE_SHARE * capacity:
            return choice
    return largest_first[-1]


def _training_costs(
    job: Job, settings: Settings, machine: Machine, step: Estimate
) -> dict[str, Any]:
    traffic = ENGINES[settings.engine].traffic(settings, machine)
    sent = communication.sent_bytes(traffic.collectives)
    leaving = communication.bytes_between_nodes(traffic.collectives, settings.ranks_per_node)
    on_gpu = machine.device == "cuda"
    return {
        "micro_batch": settings.micro_batch,
        "device_bytes": footprint.device_bytes(settings, machine) if on_gpu else None,
        "host_bytes": footprint.host_bytes(job, settings, machine),
        "network_bytes_per_step": round(sent * settings.ranks),
        "internode_bytes_per_step": round(leaving * settings.ranks),
        "link_bytes_per_step": int((traffic.to_device + traffic.to_host) * settings.ranks),
        "step_seconds": step.seconds,
        "step_seconds_low": step.low,
        "step_seconds_high": step.high,
        "from_runs": step.runs,
    }


def _excess(predicted: Row, settings: Settings, machine: Machine) -> str | None:
    """Which predicted peak is larger than the memory, if any."""
    on_a_node = (predicted["host_bytes"] or 0) * settings.most_ranks_per_node
    for place, needed, size in (
        ("GPU", predicted["device_bytes"] or 0, machine.usable_device_bytes(settings)),
        ("node", on_a_node, machine.host_bytes),
    ):
        if size and needed > size:
            return f"{needed / GIB:.3g} GiB on a {place} of {size / GIB:.3g} GiB"
    return None


def _run_seconds(
    job: Job, settings: Settings, rates: Rates, step_seconds: float | None
) -> float | None:
    """The time from a run's start to its record, without building operators or evaluating."""

    def on_disk(written: int, read: int) -> float | None:
        return timing.seconds_for((written, rates.disk_write), (read, rates.disk_read))

    if job == "probe":
        size = _PROBE_DISK_SAMPLES * settings.probe_bytes
        return _START_SECONDS + (on_disk(size, size) or 0)
    if job == "storage":
        # One more save is warm-up, and each of the others is read twice: timed, and compared.
        size, training = footprint.checkpoint_bytes(settings), 0.0
        disk_seconds = on_disk((settings.saves + 1) * size, 2 * settings.saves * size)
    else:
        # With `epochs`, the number of steps is unknown until the data is tokenised.
        if step_seconds is None or settings.epochs:
            return None
        steps = settings.steps + _OVERHEAD_BLOCKS * settings.overhead_steps + settings.profile_steps
        if job == "train":
            return _START_SECONDS + steps * step_seconds
        if job == "rehearsal":  # it records one more step, and each stage starts anew
            return len(rehearsed_ranks(settings)) * (_START_SECONDS + (steps + 1) * step_seconds)
        if job == "resume":  # the steps after the save run twice
            steps += settings.steps - settings.resume_step
        size, training = footprint.disk_bytes(job, settings), steps * step_seconds
        disk_seconds = on_disk(size, size)
    if disk_seconds is None:
        return None
    # The ranks start twice, since new processes load the checkpoint.
    return 2 * _START_SECONDS + training + disk_seconds
