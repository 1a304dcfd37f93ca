"""A run's row: its settings, and its speeds as they follow from its steps."""

from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from shardbench.records import traces
from shardbench.runs import catalog
from shardbench.runs.run import Run
from shardbench.settings.common import Settings
from shardbench.settings.declaration import MODEL_JOBS
from shardbench.specs import costs, passes
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import Status

Step = Mapping[str, Any]
NOT_TOKENISED = "its data could not be tokenised"
LAST_LINES = ". Its last lines: "
"""In a reason, what a script itself has said follows."""


def base_row(run: Run, status: Status, reason: str | None) -> dict[str, Any]:
    """The columns that are known without measuring."""
    settings = run.settings
    row: dict[str, Any] = {"run_id": run.id, "job": run.job, "repeat": run.repeat}
    row |= {"status": status, "reason": reason} | catalog.as_columns(settings, run.job)
    if run.job in MODEL_JOBS:
        row["model_digest"] = settings.model.hf and settings.model.hf.digest
        row["model_revision"] = settings.model.hf and settings.model.hf.revision
        row["parameters"] = costs.parameters_of(settings)
        row["trained_parameters"] = costs.trained_parameters(settings)
        row["adapted_layers"] = ",".join(costs.adapted_widths(settings)) or None
    if run.program:
        row["script_digest"] = run.program.digest
    if run.corpus:
        row["exact"] = ENGINES[settings.engine].is_exact(settings)
        row["data_digest"] = run.corpus.digest
        row["eval_data_digest"] = run.eval_corpus and run.eval_corpus.digest
        row["flops_per_token"] = costs.flops_of(settings)
        row["why_no_flops"] = settings.model.hf and settings.model.hf.why_no_flops
        row["tokens_per_step"] = settings.tokens_per_step
    return row


def unmeasured_row(
    run: Run, why_it_cannot_fit: str | None, why_no_tokens: str | None
) -> dict[str, Any]:
    """The row of a run that left no record."""
    if why_it_cannot_fit:
        reason = f"predicted, and not run: {why_it_cannot_fit}"
        return base_row(run, "out_of_memory", reason) | {"predicted": True}
    if why_no_tokens:
        return base_row(run, "failed", f"{NOT_TOKENISED}: {why_no_tokens}")
    reason = "its job did not start or was stopped from outside; the same command tries it again"
    return base_row(run, "failed", reason)


def _slowest(rows: Iterable[Step]) -> dict[int, Step]:
    """The slowest rank's row for each step, in order. A step lasts as long as that rank takes."""
    slowest = {}
    for row in sorted(rows, key=itemgetter("step", "seconds")):
        slowest[row["step"]] = row  # a slower rank's row replaces a faster one's
    return slowest


def timed_rows(steps: Sequence[Step], saving: bool = False) -> list[Step]:
    """The slowest rank's row for each training step, without warm-up and skipped updates.

    `saving` chooses between the steps that ran beside a save, on any rank, and all the others.
    """
    rows = [row for row in steps if row["phase"] == "train"]
    rows = [row for row in rows if not row["warmup"] and not row["skipped"]]
    beside_a_save = {row["step"] for row in rows if row["saving"]}
    return [row for step, row in _slowest(rows).items() if (step in beside_a_save) == saving]


def step_samples(steps: Sequence[Step], cycle: int) -> list[float]:
    """The seconds of one run's timed steps. Warm-up, skipped updates and steps beside a save
    do not count.

    Where the work repeats only every `cycle` steps, a sample is the mean of so many in a row: a
    median of single steps would leave out the expensive ones.
    """
    return _means([row["seconds"] for row in timed_rows(steps)], cycle)


def _means(values: list[float], cycle: int) -> list[float]:
    starts = range(0, len(values) - cycle + 1, cycle)
    return [sum(values[start : start + cycle]) / cycle for start in starts]


def step_rates(steps: Sequence[Step], cycle: int, tokens_per_step: int | None) -> list[float]:
    """The tokens/s of those samples.

    A step of one shape takes as long whatever its padding, so it has no `tokens` and counts for the
    average. That gives the speed of an epoch, whichever samples the timed steps happened to draw.
    """
    if not tokens_per_step:  # a script's may be unknown
        return []
    tokens = [row.get("tokens") or tokens_per_step for row in timed_rows(steps)]
    pairs = zip(_means(tokens, cycle), step_samples(steps, cycle), strict=True)
    return [count / seconds for count, seconds in pairs]


def eval_rates(steps: Sequence[Step], seq_len: int, padding_share: float | None) -> list[float]:
    """Tokens/s of each evaluation step. A last, partly filled one counts only if it is alone."""
    tokens_per_sample = seq_len * (1 - (padding_share or 0))
    slowest = _slowest(row for row in steps if row["phase"] == "eval")
    rates = []
    for row in slowest.values():
        if row["samples"] == slowest[1]["samples"]:
            rates.append((row.get("tokens") or row["samples"] * tokens_per_sample) / row["seconds"])
    return rates


def evaluation_speeds(
    settings: Settings, steps: Sequence[Step], peak_tflops: float | None
) -> dict[str, Any]:
    """`settings` have the lengths of the evaluation's data."""
    rates = eval_rates(steps, settings.seq_len, settings.padding_share)
    if not rates:
        return {}
    rate = float(np.median(rates))
    summary: dict[str, Any] = {"eval_tokens_per_second": rate}
    if forward_flops := costs.forward_flops(settings):
        tflops = forward_flops * rate / settings.ranks / 1e12
        summary["eval_tflops_per_device"] = tflops
        summary["eval_mfu"] = tflops / peak_tflops if peak_tflops else None
    return summary


def shares_of_the_step(row: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that follow from the speed, together with the profile and the power."""
    step_seconds = row.get("step_seconds")
    profiled = row.get("python_seconds") is not None
    if not step_seconds:
        return dict.fromkeys(traces.PARTS)
    columns = traces.fitted(row, step_seconds, row["device"] == "cuda") if profiled else {}
    if watts := row.get("gpu_watts"):
        # The power is a mean over time, so it goes with the mean step.
        joules = watts * row["step_seconds_mean"]
        tokens = row["tokens_per_step"]
        columns |= {"gpu_joules_per_step": joules, "tokens_per_joule": tokens and tokens / joules}
    return columns


def timing(
    steps: Sequence[Step], cycle: int, tokens_per_step: int | None, last_step: int
) -> dict[str, Any]:
    """The columns that need nothing but the steps of training."""
    seconds = step_samples(steps, cycle)
    summary: dict[str, Any] = {
        "measured_steps": len(seconds) * cycle,
        "skipped_steps": len({row["step"] for row in steps if row["skipped"]}),
        "final_loss": next((row["loss"] for row in steps if row["step"] == last_step), None),
    }
    if saving := timed_rows(steps, saving=True):
        summary["saving_step_seconds"] = float(np.mean([row["seconds"] for row in saving]))
    if not seconds:
        return summary
    low, median, high = map(float, np.percentile(seconds, [25, 50, 75]))
    summary |= {
        "step_seconds": median,
        "step_seconds_p25": low,
        "step_seconds_p75": high,
        "step_seconds_mean": float(np.mean(seconds)),
    }
    if rates := step_rates(steps, cycle, tokens_per_step):
        summary["tokens_per_second"] = 1 / float(np.median(np.reciprocal(rates)))
    return summary


def speeds(
    settings: Settings,
    steps: Sequence[Step],
    peak_tflops: float | None,
    recomputed_share: float | None = None,
    kept_attention_share: float | None = None,
    tiled_share: float | None = None,
) -> dict[str, Any]:
    """The columns that follow from the steps of training.

    `settings` have the lengths that the run met. The shares are for a run that decides them.
    """
    steps = [row for row in steps if row["phase"] == "train"]
    cycle = ENGINES[settings.engine].cycle(settings)
    summary = timing(steps, cycle, settings.tokens_per_step, settings.steps)
    if not summary["measured_steps"]:
        return summary
    rate = summary["tokens_per_second"]
    summary["samples_per_second"] = settings.global_batch / summary["step_seconds"]
    flops = costs.flops_of(settings)
    if recomputed_share is None:
        recomputed_share = costs.recomputed_share(settings)
    hardware_flops = costs.hardware_flops(
        settings, recomputed_share, kept_attention_share, tiled_share
    )
    if flops is None or hardware_flops is None:
        return summary
    summary["tflops_per_device"] = flops * rate / settings.ranks / 1e12
    if peak_tflops:
        peak = peak_tflops * 1e12
        computed_rate = rate * passes.computed(settings).positions / settings.lengths.tokens
        summary["mfu"] = costs.utilisation(flops, rate, settings.ranks, peak)
        summary["hfu"] = costs.utilisation(hardware_flops, computed_rate, settings.ranks, peak)
    return summary
