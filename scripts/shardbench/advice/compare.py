"""`shardbench compare`: whether B is as good as A. docs/answers.md has the rules."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from shardbench.advice import agreement
from shardbench.analysis import changes, measures, noise
from shardbench.analysis.cells import Cell, FrozenKey, cells, label_by_run, without
from shardbench.analysis.measures import Measure
from shardbench.analysis.tables import Row, Tables, run_key
from shardbench.data.hub import split_revision
from shardbench.records import staleness
from shardbench.system.errors import ANSWERS, InputError

REGRESSION, WRONG, MISSING, STALE, FAILED = "REGRESSION", "WRONG", "MISSING", "STALE", "FAILED"
NOISE_UNKNOWN, LEFT_OUT = "noise unknown", "left out"
# What may differ between two clusters that run one experiment.
_SITE_COLUMNS = ("label", "checkpoint_dir", "nvme_dir", "data", "eval_data", "tokenizer", "python")
_SECRET_OR_FOLDER = re.compile(r"<hidden \w+>|[^\s=']*[A-Za-z][^\s=']*/")  # in a script's arguments
_MAX_UNPAIRED_NAMED = 5
_MORE_SKIPPED_STEPS = 2  # a loss scale finds its level a step or two sooner or later

Pair = tuple[Cell, Cell]


@dataclass(frozen=True)
class Check:
    study: str
    configuration: str
    measure: str
    a: float | str | None
    b: float | str | None
    verdict: str
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    why: str = ""

    @property
    def fails(self) -> bool:
        return self.verdict in (REGRESSION, WRONG, MISSING, STALE, FAILED)


@dataclass(frozen=True)
class Comparison:
    checks: list[Check]
    remarks: list[str]

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.fails]


@dataclass(frozen=True)
class Rules:
    tolerance: float
    loss_tolerance: float | None = None
    """None chooses by the precision."""
    allow_missing: bool = False


def compare(first: Tables, second: Tables, rules: Rules, outdated: Mapping[str, str]) -> Comparison:
    """`outdated` says, by their `run_key`, why runs of B are not the ones to judge."""
    before, after = cells(first.runs), cells(second.runs)
    pairs = _pair_up(before, after)
    if not pairs:
        raise InputError("the two sets have no configuration in common")
    measured = [(measures.of_cell(a, first), measures.of_cell(b, second)) for a, b in pairs]

    # Bonferroni's correction, so that the medians' intervals hold together with 95% confidence.
    shared = [own for old, new in measured for name, own in old.items() if name in new]
    confidence = 1 - 0.05 / max(1, sum(not (own.exact or own.allowance) for own in shared))

    labels = _labels(first)
    checks: list[Check] = []
    remarks = []
    for (a, b), (old, new) in zip(pairs, measured, strict=True):
        place = a.example["study"], labels[run_key(a.example)]
        reasons = [outdated[key] for key in map(run_key, b.runs) if key in outdated]
        if _measurements(a, first) & _measurements(b, second):
            reasons.append("A and B hold the same measurement. Use `shardbench run --fresh`")
        if reasons:
            starts = a.example["started_at"], b.example["started_at"]
            checks.append(Check(*place, "started", *starts, STALE, why=reasons[0]))
        if a.faults or b.faults:
            checks.append(_status(place, a, b))
        if not (a.ok and b.ok):
            continue
        checks += _updates(place, (a, b), (first, second), rules)
        for name, measure in old.items():
            if name in new:
                checks.append(_judge(place, name, measure, new[name], rules.tolerance, confidence))
            elif name in (measures.STEP, measures.COMPUTE, measures.EVALUATION, "tokens/s"):
                checks.append(_missing(place, name, measure.value, rules))
        if measures.STEP in old and not agreement.curves(a, first):
            remarks.append(f"{': '.join(place)} has no loss in A, so a wrong one would pass")
        elif agreement.should_agree(a, b):
            checks += _losses(place, (a, b), (first, second), rules)
        elif a.values("final_loss"):
            remarks.append("Losses are not compared where the data, model or release differs")
    for cell in _unpaired(before, pairs):
        place = cell.example["study"], labels[run_key(cell.example)]
        checks.append(_missing(place, "status", cell.faults or "ok", rules))

    new_cells, labels = _unpaired(after, pairs), _labels(second)
    for cell in new_cells:
        if _is_broken(cell):
            place = cell.example["study"], labels[run_key(cell.example)]
            checks.append(Check(*place, "status", None, cell.faults, FAILED))
    if not any(a.ok and b.ok for a, b in pairs):
        finished = (f"{sum(len(cell.ok) for cell in side):,} ok" for side in (before, after))
        why = "no configuration was measured on both sides"
        checks.append(Check("all", "all", "runs", next(finished), next(finished), MISSING, why=why))
    remarks += _remarks(first.runs, second.runs, pairs, new_cells)
    return Comparison(checks, list(dict.fromkeys(remarks)))


def _labels(tables: Tables) -> dict[str, str]:
    return label_by_run({study: cells(runs) for study, runs in tables.studies().items()})


def _remarks(a: list[Row], b: list[Row], pairs: list[Pair], new_cells: list[Cell]) -> Iterator[str]:
    for change in changes.between(a, b):
        yield f"{change.name}: {change.before} in A, {change.after} in B"
    if new_cells:
        named = "; ".join(cell.label for cell in new_cells[:_MAX_UNPAIRED_NAMED])
        more = len(new_cells) - _MAX_UNPAIRED_NAMED
        yield f"Only in B: {named}" + (f" and {more:,} more" if more > 0 else "")
    for line in staleness.remarks({run["run_id"]: run["stale"] for run in b if run["stale"]}, b):
        yield f"In B, {line}"
    if any(len(cell.ok) == 1 for cell in chain.from_iterable(pairs)):
        yield "Without repeats, the noise between runs is guessed from that within a run"
    yield "The medians' intervals hold together with 95% confidence"


def _pair_up(before: list[Cell], after: list[Cell]) -> list[Pair]:
    """Pairs cells by a run's id, or else by settings that match just one cell on each side."""
    after_by_run = {run_key(run): cell for cell in after for run in cell.runs}
    pairs = []
    for cell in before:
        # B has several cells for it if some repeats met another driver, and each is judged.
        others = [after_by_run[key] for key in map(run_key, cell.runs) if key in after_by_run]
        pairs += [(cell, other) for other in {id(other): other for other in others}.values()]

    # The stricter match goes first, so that the looser one takes only what is left.
    for key_of in (_at_one_site, _at_any_site, _as_reproduced):
        left = _by_unique_key(_unpaired(before, pairs), key_of)
        right = _by_unique_key(_unpaired(after, pairs), key_of)
        pairs += [(cell, right[key]) for key, cell in left.items() if key in right]
    return pairs


def _unpaired(side: list[Cell], pairs: list[Pair]) -> list[Cell]:
    paired = {id(cell) for cell in chain.from_iterable(pairs)}  # a cell cannot be hashed
    return [cell for cell in side if id(cell) not in paired]


def _at_one_site(key: Row) -> FrozenKey:
    return without(key, measures.CIRCUMSTANCES)


def _at_any_site(key: Row) -> FrozenKey:
    return without(key, measures.CIRCUMSTANCES + _SITE_COLUMNS)


def _as_reproduced(key: Row) -> FrozenKey:
    """A reproduction pins the model, and has its user's own secrets and folders."""
    variables = json.loads(key["env"] or "{}").items()
    shown = tuple(item for item in variables if not item[1].startswith("<hidden"))
    model, _ = split_revision(key["model"] or "")
    arguments = _SECRET_OR_FOLDER.sub("", key["arguments"] or "")
    return _at_any_site(key | {"model": model, "env": shown, "arguments": arguments})


def _by_unique_key(side: list[Cell], key_of: Callable[[Row], FrozenKey]) -> dict[FrozenKey, Cell]:
    """The cells whose key no other cell has."""
    keys = [key_of(cell.key) for cell in side]
    counts = Counter(keys)
    return {key: cell for key, cell in zip(keys, side, strict=True) if counts[key] == 1}


def _measurements(cell: Cell, tables: Tables) -> set[tuple[object, ...]]:
    """An id is the same every night. A start and all of a run's times are not."""
    found = set()
    for run in cell.ok:
        times = [row["seconds"] for row in tables.of(run, "steps")]
        times += [row["durable_seconds"] for row in tables.of(run, "checkpoints")]
        times += [row["bytes_per_second"] for row in tables.of(run, "probes")]
        columns = ("run_id", "started_at", "wall_seconds", *staleness.PLATFORM)
        found.add((*(run[name] for name in columns), *times))
    return found


def _is_broken(cell: Cell) -> bool:
    return any(run["status"] not in ANSWERS for run in cell.runs)


def _status(place: tuple[str, str], a: Cell, b: Cell) -> Check:
    change = len(b.ok) / len(b.runs) - len(a.ok) / len(a.runs)  # of the finished share
    if change < 0:
        verdict = REGRESSION
    elif _is_broken(b):  # or a fault would pass from its second night on
        verdict = FAILED
    else:
        verdict = "better" if change else "as before"
    why = next((run["reason"] for run in b.runs if run["reason"]), "")
    return Check(*place, "status", a.faults or "ok", b.faults or "ok", verdict, why=why)


def _missing(place: tuple[str, str], name: str, in_a: float | str | None, rules: Rules) -> Check:
    verdict = LEFT_OUT if rules.allow_missing else MISSING
    return Check(*place, name, in_a, None, verdict, why="only A has it. See --allow-missing")


def _updates(
    place: tuple[str, str], pair: Pair, tables: tuple[Tables, Tables], rules: Rules
) -> Iterator[Check]:
    """A script may end early, and a loss scale may skip updates. The other steps look healthy."""
    taken = []
    for cell, own in zip(pair, tables, strict=True):
        taken.append(min(len({row["step"] for row in own.of(run, "steps")}) for run in cell.ok))
    if pair[0].key["job"] == "script" and taken[1] < taken[0]:
        verdict = LEFT_OUT if rules.allow_missing else MISSING
        yield Check(*place, "steps", taken[0], taken[1], verdict, why="the script ended earlier")
    old, new = (max(run["skipped_steps"] or 0 for run in cell.ok) for cell in pair)
    if new > old + max(_MORE_SKIPPED_STEPS, taken[0] / 10):
        yield Check(*place, "skipped steps", old, new, WRONG, why="its gradients overflow")


def _judge(
    place: tuple[str, str],
    name: str,
    old: Measure,
    new: Measure,
    tolerance: float,
    confidence: float,
) -> Check:
    value = new.value / old.value
    if old.exact:
        ratio = noise.Ratio(value, value, value)
    elif old.allowance:
        # Stalls make B noisy, and must not excuse themselves by that. So only A's noise counts.
        usual = noise.interval_of_repeating(old.samples, confidence)
        ratio = noise.Ratio(value, value * usual.low, value * usual.high)
    else:
        between = noise.ratio(new.samples, old.samples, confidence)
        assert between is not None
        ratio = between

    if ratio.beyond(tolerance + old.allowance):
        verdict = "better" if (value > 1) == old.higher_is_better else REGRESSION
    elif not (ratio.known or old.higher_is_better) and new.value > 2 * old.value + 1:
        verdict = REGRESSION  # a single time has no interval, but this is no noise
    elif ratio.beyond() or old.exact:
        verdict = "within tolerance"
    else:
        verdict = "within noise" if ratio.known else NOISE_UNKNOWN
    interval = (ratio.low, ratio.high) if ratio.known and not old.exact else (None, None)
    return Check(*place, name, old.value, new.value, verdict, value, *interval)


def _losses(
    place: tuple[str, str], pair: Pair, tables: tuple[Tables, Tables], rules: Rules
) -> Iterator[Check]:
    old, new = map(agreement.curves, pair, tables)
    tolerance = rules.loss_tolerance
    if tolerance is None:
        tolerance = agreement.tolerance_of(*pair)
    for name, curves in old.items():
        gap = agreement.worst_gap(curves, new.get(name, []), tolerance)
        if gap is None:
            yield _missing(place, name, None, rules)
            continue
        verdict = WRONG if gap.share > gap.allowed else "agrees"
        why = f"they differ by {gap.share:.2%}, and may by {gap.allowed:.2%}"
        if verdict == WRONG and pair[0].key["job"] == "script":
            why += ". A script that sets no seed needs repeats, or --loss-tolerance"
        yield Check(*place, name, gap.a, gap.b, verdict, gap.b / gap.a if gap.a else None, why=why)
