"""Turns what the ranks of a script job have seen into its steps and its columns."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from shardbench.records import summary
from shardbench.settings.common import Settings
from shardbench.specs import costs
from shardbench.system.errors import RunError

Seen = Mapping[str, Any]
"""One rank's note, as `watch/main.py` writes it."""
_NO_INPUTS = "no model was seen to be trained on token ids"
_NO_PADDING = "its model's inputs do not show which positions are tokens"
_NO_LAYOUT = "several ranks got the same ids, and may or may not have shared the work on them"


def steps_of(ranks: Sequence[Seen], settings: Settings) -> list[dict[str, Any]]:
    """The rows of the table of steps. Each has the tokens and the loss of all ranks."""
    count = min(len(seen["steps"]) for seen in ranks)
    if count <= settings.warmup_steps:
        raise RunError("failed", _why_too_few(ranks, count, settings.warmup_steps))
    tokens, _ = _tokens(ranks, count)
    rows = []
    for index in range(count):
        own = [seen["steps"][index] for seen in ranks]
        losses = [fmean(s["stated"]["loss"]) for s in own if "loss" in s["stated"]]
        shared = {
            "step": index + 1,
            "phase": "train",
            "warmup": index < settings.warmup_steps,
            "skipped": any(step["skipped"] for step in own),
            "saving": False,
            "loss": sum(losses) / len(losses) if losses else None,
            "tokens": tokens[index] if tokens else None,
        }
        rows += [shared | {"rank": rank, "seconds": s["seconds"]} for rank, s in enumerate(own)]
    return rows


def _why_too_few(ranks: Sequence[Seen], count: int, warmup_steps: int) -> str:
    if count:
        return f"the script ended after {count} step(s), and warmup_steps is {warmup_steps}"
    idle = [seen["rank"] for seen in ranks if not seen["steps"]]
    where = f" on rank {idle[0]}" if len(idle) < len(ranks) else ""
    return (
        f"the script ended without a step{where}: no optimizer of torch or DeepSpeed updated after "
        "a backward pass, and it stated none (docs/scripts.md)"
    )


def _stated(ranks: Sequence[Seen], name: str, count: int) -> list[float]:
    """For each step, the sum over all calls and ranks."""
    return [
        sum(sum(seen["steps"][index]["stated"].get(name, ())) for seen in ranks)
        for index in range(count)
    ]


def _tokens(ranks: Sequence[Seen], count: int) -> tuple[list[int], str | None]:
    """Each step's, or why they are unknown. They are known for all steps or for none."""
    stated = _stated(ranks, "tokens", count)
    if any(stated):
        if all(0 < tokens < math.inf for tokens in stated):
            return [round(tokens) for tokens in stated], None
        return [], "the script stated tokens for only some of its steps"

    # Ranks that share samples get the same ids. A pipeline's later stages get none.
    alike = defaultdict(list)
    for seen in ranks:
        given = tuple((step["tokens"], step["checksum"]) for step in seen["steps"][:count])
        if any(tokens is None for tokens, _ in given):
            return [], _NO_PADDING
        if any(tokens for tokens, _ in given):
            alike[given].append(seen["sharing"])
    totals = [0] * count
    for given, sharings in alike.items():
        # Replicas get the same ids too, where a script gives all of them one seed.
        sharing = sharings[0] if len(sharings) > 1 else 1
        if not sharing or len(sharings) % sharing:
            return [], _NO_LAYOUT
        for index, (tokens, _) in enumerate(given):
            totals[index] += tokens * len(sharings) // sharing
    return (totals, None) if all(totals) else ([], _NO_INPUTS)


def platform_of(ranks: Sequence[Seen]) -> dict[str, Any]:
    """The script's own software and hardware, and the highest peaks of any rank."""
    platforms = [seen["platform"] for seen in ranks]
    columns = {name: value for name, value in platforms[0].items() if name not in ("host", "gpu")}
    columns["hosts"] = list(dict.fromkeys(own["host"] for own in platforms))
    if gpus := [(own["host"], own["gpu"]) for own in platforms if own["gpu"]]:
        columns["shared_device"] = len(set(gpus)) < len(gpus)
        names = {own["device_name"] for own in platforms if own["gpu"]}
        columns["device_name"] = " + ".join(sorted(names))
    for name in ranks[0]["peaks"]:
        columns[name] = max(seen["peaks"].get(name) or 0 for seen in ranks) or None
    return columns


def speeds(
    ranks: Sequence[Seen], steps: Sequence[summary.Step], settings: Settings
) -> dict[str, Any]:
    count = steps[-1]["step"]
    timed = summary.timed_rows(steps)
    if not timed:
        raise RunError("diverged", "the gradients overflowed in every step after warm-up")
    for row in steps:
        if row["loss"] is not None and not math.isfinite(row["loss"]) and not row["skipped"]:
            raise RunError("diverged", f"the loss is {row['loss']} at step {row['step']}")

    tokens, why_no_tokens = _tokens(ranks, count)
    per_step = round(fmean(row["tokens"] for row in timed)) if tokens else None
    columns = summary.timing(steps, 1, per_step, count)
    columns |= {"tokens_per_step": per_step, "why_no_tokens": why_no_tokens}
    if tokens:
        seconds = sum(row["seconds"] for row in timed)
        columns["sustained_tokens_per_second"] = sum(row["tokens"] for row in timed) / seconds
    columns["startup_seconds"] = max(
        seen["setup_seconds"] + seen["steps"][0]["seconds"] for seen in ranks
    )

    stated = _stated(ranks, "flops", count)
    flops = [stated[row["step"] - 1] for row in timed]
    if not all(0 < own < math.inf for own in flops):
        return columns
    if per_step:
        per_token = sum(flops) / sum(row["tokens"] for row in timed)
        columns["flops_per_token"] = round(per_token)
        work, rate = per_token, columns["tokens_per_second"]
    else:
        work, rate = fmean(flops), 1 / columns["step_seconds"]
    columns["tflops_per_device"] = work * rate / settings.ranks / 1e12
    if peak := settings.device_peak_tflops:
        columns["peak_tflops"] = peak
        columns["mfu"] = costs.utilisation(work, rate, settings.ranks, peak * 1e12)
    return columns
