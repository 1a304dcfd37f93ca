"""`shardbench compare`: two sets of results side by side."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from shardbench.analysis import noise, samples
from shardbench.analysis.cells import HARDWARE, Cell, FrozenKey, cells, label_by_run, without
from shardbench.analysis.labels import number, size
from shardbench.analysis.samples import Samples
from shardbench.analysis.tables import Row, Tables, run_key
from shardbench.system.errors import InputError

HEADINGS = ("configuration", "measure", "A", "B", "B/A", "interval", "verdict")
REGRESSION = "REGRESSION"
# The peak changes only MFU, which is not compared.
_NEVER_MATCHED = (*HARDWARE, "device_peak_tflops")
# What may differ between two clusters that run one experiment.
_SITE_COLUMNS = ("label", "checkpoint_dir", "nvme_dir", "data", "eval_data", "tokenizer")
# A difference in one of these may explain a change, so it gets a remark.
_CONTEXT_COLUMNS = (
    "device_name cpu_name threads_per_rank filesystem label commit torch_version deepspeed_version "
    "transformers_version cuda_version nccl_version driver_version data_digest"
)
_MAX_UNPAIRED_NAMED = 5

Pair = tuple[Cell, Cell]


class Measure(NamedTuple):
    samples: Samples
    higher_is_better: bool = False
    exact: bool = False
    """Whether a repeat would give the same value."""


@dataclass(frozen=True)
class Comparison:
    rows: list[tuple[str, ...]]
    """Each has the columns of `HEADINGS`."""
    remarks: list[str]

    @property
    def regressions(self) -> int:
        return sum(row[-1] == REGRESSION for row in self.rows)


def compare(first: Tables, second: Tables, tolerance: float) -> Comparison:
    before, after = cells(first.runs), cells(second.runs)
    pairs = _pair_up(before, after)
    if not pairs:
        raise InputError("the two sets have no configuration in common")
    measures = []  # for each pair, those that both sides have
    for a, b in pairs:
        of_a, of_b = _measures(a, first), _measures(b, second)
        measures.append([(name, of_a[name], of_b[name]) for name in of_a if name in of_b])

    # Bonferroni's correction, so that all intervals hold together with 95% confidence.
    intervals = sum(not old.exact for _, old, _ in chain.from_iterable(measures))
    confidence = 1 - 0.05 / max(1, intervals)

    labels = label_by_run({study: cells(runs) for study, runs in first.studies().items()})
    rows: list[tuple[str, ...]] = []
    for (a, b), shared in zip(pairs, measures, strict=True):
        label = f"{a.example['study']}: {labels[run_key(a.example)]}"
        if a.faults or b.faults:
            verdict = ""
            if change := len(b.ok) / len(b.runs) - len(a.ok) / len(a.runs):  # of the finished share
                verdict = "better" if change > 0 else REGRESSION
            rows.append((label, "status", a.faults or "ok", b.faults or "ok", "", "", verdict))
        for name, old, new in shared:
            ratio = noise.ratio(new.samples, old.samples, confidence)
            if ratio is not None:
                rows.append((label, name, *_judge(old, new, ratio, tolerance)))

    remarks = []
    for column in _CONTEXT_COLUMNS.split():
        in_a, in_b = _list_values(first.runs, column), _list_values(second.runs, column)
        if in_a != in_b:
            remarks.append(f"{column}: {in_a or 'none'} in A, {in_b or 'none'} in B")
    for side_name, side in (("A", before), ("B", after)):
        if alone := [cell.label for cell in _unpaired(side, pairs)]:
            remarks.append(f"Only in {side_name}: {'; '.join(alone[:_MAX_UNPAIRED_NAMED])}")
            if len(alone) > _MAX_UNPAIRED_NAMED:
                remarks[-1] += f" and {len(alone) - _MAX_UNPAIRED_NAMED:,} more"
    if any(len(cell.ok) == 1 for cell in chain.from_iterable(pairs)):
        remarks.append("Without repeats, the noise between runs is guessed from that within a run")
    return Comparison(rows, remarks)


def _pair_up(before: list[Cell], after: list[Cell]) -> list[Pair]:
    """Pairs cells by a run's id, or else by settings that match just one cell on each side."""
    after_by_run = {run_key(run): cell for cell in after for run in cell.runs}
    pairs = []
    for cell in before:
        shared_ids = [key for key in map(run_key, cell.runs) if key in after_by_run]
        if shared_ids:
            pairs.append((cell, after_by_run[shared_ids[0]]))

    # The stricter match goes first, so that the looser one takes only what is left.
    for ignored in (_NEVER_MATCHED, _NEVER_MATCHED + _SITE_COLUMNS):
        left = _by_unique_key(_unpaired(before, pairs), ignored)
        right = _by_unique_key(_unpaired(after, pairs), ignored)
        pairs += [(cell, right[key]) for key, cell in left.items() if key in right]
    return pairs


def _unpaired(side: list[Cell], pairs: list[Pair]) -> list[Cell]:
    paired = {id(cell) for cell in chain.from_iterable(pairs)}  # a cell cannot be hashed
    return [cell for cell in side if id(cell) not in paired]


def _by_unique_key(side: list[Cell], ignored: tuple[str, ...]) -> dict[FrozenKey, Cell]:
    """The cells whose key, without the ignored columns, no other cell has."""
    keys = [without(cell.key, ignored) for cell in side]
    counts = Counter(keys)
    return {key: cell for key, cell in zip(keys, side, strict=True) if counts[key] == 1}


def _measures(cell: Cell, tables: Tables) -> dict[str, Measure]:
    measures = {
        "step, s": Measure(samples.step_seconds(cell, tables)),
        "evaluation, tokens/s": Measure(samples.eval_rates(cell, tables), higher_is_better=True),
        "GPU memory, GiB": Measure(samples.column(cell, "peak_device_bytes", 2**30), exact=True),
    }
    for kind in ("stall", "cost", "durable", "load"):
        measures[f"{kind}, s"] = Measure(samples.saves(cell, tables, f"{kind}_seconds"))
    for link, by_size in samples.links(cell, tables).items():
        unit, factor = samples.unit_of(link)
        largest = max(by_size)
        rates = samples.scaled(by_size[largest], factor)
        measures[f"{link} of {size(largest)}, {unit}"] = Measure(rates, higher_is_better=True)
    return {name: measure for name, measure in measures.items() if any(measure.samples)}


def _judge(old: Measure, new: Measure, ratio: noise.Ratio, tolerance: float) -> tuple[str, ...]:
    """The columns from "A" to "verdict"."""
    interval = ""
    if old.exact:
        ratio = noise.Ratio(ratio.value, low=ratio.value, high=ratio.value)
    elif ratio.known:
        interval = f"{ratio.low:.3g} to {ratio.high:.3g}"

    if ratio.beyond(tolerance):
        improved = (ratio.value > 1) == old.higher_is_better
        verdict = "better" if improved else REGRESSION
    elif ratio.beyond() or old.exact:
        verdict = "within tolerance"
    elif ratio.known:
        verdict = "within noise"
    else:
        verdict = "noise unknown"

    old_median = number(samples.median(old.samples) or 0)
    new_median = number(samples.median(new.samples) or 0)
    return old_median, new_median, f"{ratio.value:.3f}", interval, verdict


def _list_values(runs: list[Row], column: str) -> str:
    return ", ".join(sorted({str(run[column]) for run in runs if run[column]}))
