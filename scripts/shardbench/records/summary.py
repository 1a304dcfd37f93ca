"""A run's row: its settings, and its speeds as they follow from its steps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardbench.errors import Status
from shardbench.experiment import costs
from shardbench.experiment.run import Run
from shardbench.experiment.settings import Settings


def base_row(run: Run, status: Status, reason: str | None) -> dict[str, Any]:
    """The columns that are known without measuring."""
    settings = run.settings
    row: dict[str, Any] = {"run_id": run.id, "job": run.job, "repeat": run.repeat}
    row |= {"status": status, "reason": reason} | settings.columns(run.job)
    if run.corpus:
        row["data_digest"] = run.corpus.digest
        row["parameters"] = costs.parameters(settings.model)
        row["flops_per_token"] = costs.flops_per_token(settings.model, settings.seq_len)
        row["tokens_per_step"] = settings.tokens_per_step
    return row


def speeds(
    settings: Settings, steps: Sequence[Mapping[str, Any]], peak_tflops: float | None
) -> dict[str, Any]:
    """A step lasts as long as its slowest rank. Warm-up and skipped updates do not count."""
    slowest: dict[int, float] = {}
    for row in steps:
        if not row["warmup"] and not row["skipped"]:
            slowest[row["step"]] = max(slowest.get(row["step"], 0.0), row["seconds"])
    summary = {
        "measured_steps": len(slowest),
        "final_loss": max(steps, key=lambda row: row["step"])["loss"],
    }
    if not slowest:
        return summary
    seconds = list(slowest.values())
    low, median, high = map(float, np.percentile(seconds, [25, 50, 75]))
    rate = settings.tokens_per_step / median
    flops = costs.flops_per_token(settings.model, settings.seq_len)
    summary |= {
        "step_seconds": median,
        "step_seconds_p25": low,
        "step_seconds_p75": high,
        "step_seconds_mean": float(np.mean(seconds)),
        "tokens_per_second": rate,
        "tflops_per_device": flops * rate / settings.ranks / 1e12,
    }
    if peak_tflops:
        done = costs.hardware_flops_per_token(settings.model, settings.seq_len, settings.recompute)
        summary["mfu"] = costs.utilisation(flops, rate, settings.ranks, peak_tflops * 1e12)
        summary["hfu"] = costs.utilisation(done, rate, settings.ranks, peak_tflops * 1e12)
    return summary
