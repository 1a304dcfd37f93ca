"""One pass over `eval_data`, in which every sample counts once."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardbench.engines.protocol import Engine
from shardbench.jobs import memory_meter
from shardbench.jobs.feed import Feed
from shardbench.jobs.rank import Rank
from shardbench.jobs.steplog import Clock
from shardbench.system.errors import RunError

Scores = NDArray[np.float64]
"""(sample, 4): its summed loss, its labels that were predicted, its labels, and the first one."""


def evaluate(rank: Rank, engine: Engine) -> list[dict[str, Any]]:
    """Reports the metrics, and returns this rank's rows for the table of steps."""
    assert rank.run.eval_corpus is not None
    feed = Feed(rank, rank.run.eval_corpus)
    samples, batch_size = feed.samples.per_epoch, rank.settings.global_batch
    host_is_reset = memory_meter.reset_peaks(rank)
    scores, times = _score_samples(rank, engine, feed, math.ceil(samples / batch_size))
    memory_meter.report_peaks(rank, "eval_", host=host_is_reset)
    scores = scores[:samples]  # without the copies that filled the last step
    columns = metrics(rank.settings.task, scores)
    rank.say("  ".join(f"{name} {value:.6g}" for name, value in columns.items()))
    if not math.isfinite(columns["eval_loss"]):
        raise RunError("diverged", f"the evaluation's loss is {columns['eval_loss']}")
    rank.report("evaluation", columns)

    rows = []
    for done, (data_seconds, forward_seconds) in enumerate(times):
        step_scores = scores[done * batch_size : (done + 1) * batch_size]
        summed_loss, _, labels, _ = step_scores.sum(0)
        rows.append(
            {
                "step": done + 1,
                "rank": rank.index,
                "phase": "eval",
                "warmup": False,
                "skipped": False,
                "loss": float(summed_loss / labels) if labels else None,
                "samples": len(step_scores),
                "tokens": feed.tokens_in_order(done),
                "seconds": data_seconds + forward_seconds,
                "data_seconds": data_seconds,
                "forward_seconds": forward_seconds,
            }
        )
    return rows


@torch.no_grad()
def _score_samples(
    rank: Rank, engine: Engine, feed: Feed, steps: int
) -> tuple[Scores, list[tuple[float, float]]]:
    """Returns all ranks' scores, and each step's seconds for its data and its forward pass."""
    engine.network.eval()
    engine.evaluate(feed.in_order(0))  # compiles and warms up
    clock = Clock(rank.device)
    stamps, own_scores = [], []
    rank.barrier()
    start = clock.now()
    for done in range(steps):
        batches = feed.in_order(done)
        fed = clock.now()
        own_scores.append(engine.evaluate(batches))
        end = clock.now()
        stamps.append((start, fed, end))
        start = end
        rank.say(f"eval {done + 1}/{steps}")
    rank.synchronize()
    engine.network.train()

    all_ranks = rank.gather(torch.stack(own_scores).double().cpu().numpy())
    # The last stage has the scores, and ranks that share its samples have the same ones.
    layout = rank.layout
    shares = all_ranks[-layout.data * layout.sharing :: layout.sharing]
    scores = np.concatenate(shares, axis=1)  # within each step, which keeps the samples in order
    times = [(clock.between(start, fed), clock.between(fed, end)) for start, fed, end in stamps]
    return scores.reshape(-1, 4), times


def metrics(task: str, scores: Scores) -> dict[str, float]:
    """Every label counts alike, whichever sample it is in."""
    losses, correct, labels, label = scores.T
    loss = float(losses.sum() / labels.sum())
    columns = {
        "eval_samples": len(scores),
        "eval_loss": loss,
        "eval_accuracy": float(correct.sum() / labels.sum()),
    }
    if task == "qqp":
        # F1 = 2 TP / (2 TP + FP + FN), and each wrong answer is an FP or an FN.
        twice_true_positives = 2 * correct @ label
        denominator = twice_true_positives + (1 - correct).sum()
        if denominator:
            columns["eval_f1"] = float(twice_true_positives / denominator)
    else:
        with np.errstate(over="ignore"):
            columns["eval_perplexity"] = float(np.exp(loss))
    return columns
