"""Corrects predicted step times by how far off they were for runs that have been measured."""

import dataclasses
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from shardbench.analysis import rows, tables
from shardbench.analysis.cells import hardware
from shardbench.records.layout import RunFolder
from shardbench.runs import catalog, footprint
from shardbench.settings.common import Settings
from shardbench.specs import costs
from shardbench.specs.work import Rates
from shardbench.system.errors import InputError

# Runs that share these meet the same overheads, and so have errors of the same kind.
_KIND = (
    "engine",
    "zero_stage",
    "tuned",
    "offload_param",
    "offload_optimizer",
    "offload_method",
    "optimizer_state",
    "precision",
    "attention",
    "batching",
    "tensor_parallel",
    "context_parallel",
    "expert_parallel",
    "pipeline_parallel",
)
_MOST_RUNS = 300  # the latest
_NEAREST = 3
_SAME_SIZE = 0.01
_NOISE = 1.05  # between repeats of one run
# Without measured runs. They are judged from the errors on held-out shapes on one GPU.
_FASTER, _SLOWER = 1.15, 1.3
_UNPROBED = 1.1  # a datasheet does not tell what this very machine sustains
_SLOW_LINKS = 2  # congestion, and collectives that overlap less than they could

Size = tuple[float, ...]


class Measured(NamedTuple):
    settings: Settings
    hardware: str
    step_seconds: float


class Estimate(NamedTuple):
    seconds: float | None
    low: float | None = None
    high: float | None = None
    runs: int = 0
    """The measured runs that it was corrected by."""


def measured_in(reports: Sequence[Path]) -> list[Measured]:
    """The latest train runs with a speed and no slow rank. An unreadable report has none."""
    found = {}
    for report in reports:
        try:
            runs = tables.read(report, "train").runs
        except InputError:
            continue
        for run in runs:
            is_sound = run["status"] == "ok" and run["straggler_rank"] is None
            if is_sound and run["step_seconds"]:
                found[run["run_id"], run["started_at"]] = run["started_at"] or "", run, report
    measured = []
    unusable: Counter[Path] = Counter()
    for _, run, report in sorted(found.values(), key=itemgetter(0))[-_MOST_RUNS:]:
        settings = rows.settings_of(run)
        if not settings:  # an `hf:` model's counts are only in the run's folder, which may be gone
            try:
                stored = RunFolder.of(report.parent.parent, run["run_id"]).read_run()
            except InputError:
                unusable[report] += 1
                continue
            counted = {"model": stored.settings.model, "lengths": stored.settings.lengths}
            settings = catalog.from_columns(run).model_copy(update=counted)
        measured.append(Measured(settings, hardware([run]), run["step_seconds"]))
    for report, count in unusable.items():
        print(
            f"note: {count:,} run(s) of hf: or py: models in {report} correct no prediction. "
            "That needs their settings.json too, so keep results/runs beside results/reports",
            file=sys.stderr,
        )
    return measured


def formula_seconds(settings: Settings, rates: Rates | None) -> float | None:
    if rates is None or costs.flops_per_token(settings.model, settings.seq_len) is None:
        return None
    return footprint.step_seconds(settings, rates)


class Calibration:
    def __init__(
        self, measured: Sequence[Measured], rates_for: Callable[[Settings], Rates | None]
    ) -> None:
        # An error is a run's size, and the ratio of its measured time to the formula's.
        self._by_kind: dict[tuple[object, ...], list[tuple[Size, float]]] = defaultdict(list)
        self._by_hardware: dict[str, list[float]] = defaultdict(list)
        for run in measured:
            rates = rates_for(run.settings)
            predicted = formula_seconds(run.settings, rates)
            if rates and predicted and rates.name == run.hardware:
                ratio = run.step_seconds / predicted
                self._by_kind[_kind(run.settings, rates)].append((_size(run.settings), ratio))
                self._by_hardware[rates.name].append(ratio)

    def estimate(self, settings: Settings, rates: Rates | None) -> Estimate:
        seconds = formula_seconds(settings, rates)
        if not seconds or not rates:
            return Estimate(seconds)
        doubted = _doubted_ratios(settings, rates, seconds)
        similar = self._by_kind.get(_kind(settings, rates))
        if not similar:  # nothing to correct by, but other kinds show how wrong the formulas get
            others = self._by_hardware.get(rates.name, [])
            return Estimate(seconds, *_interval(seconds, [*doubted, *others]))

        size = _size(settings)
        by_distance = sorted((math.dist(size, other), ratio) for other, ratio in similar)
        ratios = [ratio for distance, ratio in by_distance if distance < _SAME_SIZE]
        if ratios:
            return Estimate(seconds * median(ratios), *_interval(seconds, ratios), len(ratios))

        nearest = by_distance[:_NEAREST]
        # The weights keep distant runs from outvoting one that is almost the same.
        factor = fmean([ratio for _, ratio in nearest], [distance**-2 for distance, _ in nearest])
        possible = [*doubted, *(ratio for _, ratio in similar)]  # here the formula may be right
        return Estimate(seconds * factor, *_interval(seconds, possible), len(nearest))


def _doubted_ratios(settings: Settings, rates: Rates, seconds: float) -> list[float]:
    """The least and the most to expect of the true time over the formula's.

    A layout that leans on its links is less certain than one that hides its traffic.
    """
    congested = dataclasses.replace(rates, interconnect=rates.interconnect.slowed(_SLOW_LINKS))
    doubt = 1 if rates.is_probed else _UNPROBED
    slowest = footprint.step_seconds(settings, congested) or seconds
    return [_NOISE / _FASTER / doubt, _SLOWER / _NOISE * doubt * slowest / seconds]


def _interval(seconds: float, ratios: Sequence[float]) -> tuple[float, float]:
    return seconds * min(ratios) / _NOISE, seconds * max(ratios) * _NOISE


def _kind(settings: Settings, rates: Rates) -> tuple[object, ...]:
    compiles = settings.compiles(rates.machine.device == "cuda")
    hf = settings.model.hf
    code = hf and (hf.digest if hf.function else hf.family)
    traits = compiles, code, bool(settings.lora_rank), settings.nodes > 1
    policy = settings.recompute if isinstance(settings.recompute, str) else None
    return rates.name, *traits, policy, *(getattr(settings, name) for name in _KIND)


def _size(settings: Settings) -> Size:
    """In logarithms, so that a distance is a factor."""
    counts = [costs.parameters_of(settings), settings.model.layers, settings.ranks]
    counts += [settings.seq_len, settings.micro_batch, settings.global_batch]
    return tuple(map(math.log, [*counts, 1 + bool(settings.recompute)]))
