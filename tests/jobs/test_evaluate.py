"""The three tasks, trained and evaluated under every engine."""

import math

import pytest
import torch.nn.functional as F

from support import data, plain
from support.ranks import measure

pytestmark = pytest.mark.ranks

COUNT = 29  # fills neither the ranks, nor the micro-batches, nor the steps


def task_settings(task):
    if task == "qqp":
        return {"data": data.pairs("train.tsv", 50), "eval_data": data.pairs("dev.tsv", COUNT)}
    return {"eval_data": data.text("test.txt", COUNT)}


def logits_and_labels(run, network):
    """Of all samples at once, where there is a label."""
    samples = plain.samples(run, run.eval_corpus)
    batch, logits = plain.tensors(samples.in_order(range(samples.per_epoch))), []
    network.head.logits.register_forward_hook(lambda *io: logits.append(io[-1]))
    network(**batch)
    has_label = batch["labels"] != -100
    return logits[0][has_label], batch["labels"][has_label]


def expected(run, network):
    logits, labels = logits_and_labels(run, network)
    loss, guesses = F.cross_entropy(logits, labels).item(), logits.argmax(1)
    found = {"eval_loss": loss, "eval_accuracy": (guesses == labels).float().mean().item()}
    if run.settings.task != "qqp":
        return found | {"eval_perplexity": math.exp(loss)}
    f1 = (2 * (guesses * labels).sum() / (guesses.sum() + labels.sum())).item()
    return found | {"eval_f1": f1}


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("lm", {"ranks_per_node": 3}),
        ("lm", {"engine": "tensor", "model.vocab": 257, "model.arch": "gptj"}),
        ("lm", {"engine": "pipeline", "steps": 0}),
        ("mlm", {"recompute": True}),
        ("mlm", {"engine": "fsdp2", "tuned": False}),
        ("mlm", {"engine": "pipeline"}),
        ("mlm", {"engine": "tensor", "tokenizer": "words", "model.vocab": 301}),
        ("qqp", {"tuned": False, "zero_stage": 1}),
        ("qqp", {"engine": "fsdp2", "epochs": 1.5}),
        ("qqp", {"engine": "pipeline", "pipeline_schedule": "gpipe"}),
        ("qqp", {"engine": "tensor"}),
    ],
    ids=str,
)
def test_losses_and_metrics_are_those_of_plain_pytorch(here, task, settings):
    files = task_settings(task)
    if settings.get("tokenizer") == "words":
        (here / "test.txt").write_text("the if a class " * (4 * COUNT + 1))
    batch = {"ranks_per_node": 2, "micro_batch": 2, "global_batch": 12}
    result = measure(task=task, **batch | files | settings)
    run, row = result.folder.read_run(), result.row
    assert row["status"] == "ok", row["reason"]
    losses, network = plain.train(run)
    assert result.losses == pytest.approx(losses, abs=1e-5)
    assert row["steps"] == (7 if "epochs" in settings else settings.get("steps", 6))
    metrics = expected(run, network)
    assert row["eval_perplexity" if task == "qqp" else "eval_f1"] is None
    assert {name: row[name] for name in metrics} == pytest.approx(metrics, rel=2e-5)
    steps = result.table("steps").query("phase == 'eval'")
    assert steps.query("rank == 0")["samples"].tolist() == [12, 12, 5]
    assert row["eval_samples"] == COUNT
    assert row["eval_unusable_rows"] == (task == "qqp")
    tokens = 12 * 16 * (1 - row["eval_padding_share"])
    assert (tokens < 12 * 16) == (task == "qqp")
    rate = (tokens / steps.query("step < 3").groupby("step")["seconds"].max()).median()
    assert row["eval_tokens_per_second"] == pytest.approx(rate)
    flops = row["flops_per_token"] / 3 / run.settings.ranks
    assert row["eval_tflops_per_device"] == pytest.approx(rate * flops / 1e12)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"engine": "fsdp2", "tuned": False},
        {"engine": "tensor"},
        {"engine": "pipeline"},
        {"engine": "mobius"},
    ],
    ids=str,
)
def test_the_loss_on_answers_does_not_depend_on_how_the_batch_is_split(here, settings):
    files = {"data": data.chats("train.jsonl", 30), "eval_data": data.chats("dev.jsonl", 9)}
    batch = {"ranks_per_node": 2, "micro_batch": 2, "global_batch": 12, "steps": 3}
    result = measure(answers_only=True, **batch | files | settings)
    run = result.folder.read_run()
    losses, network = plain.train(run)
    assert result.losses == pytest.approx(losses, abs=1e-5)
    logits, labels = logits_and_labels(run, network)
    assert result.row["eval_loss"] == pytest.approx(
        F.cross_entropy(logits, labels).item(), rel=2e-5
    )
    assert result.row["eval_accuracy"] == pytest.approx((logits.argmax(1) == labels).float().mean())


def test_a_classifier_learns(here):
    row = measure(task="qqp", epochs=12, micro_batch=10, **task_settings("qqp")).row
    assert (row["steps"], row["eval_accuracy"], row["eval_f1"]) == (60, 1, 1)
    # Each line holds the bytes of a pair, and two more for its label. A step is a fifth of them.
    lines = (here / "train.tsv").read_text().splitlines(keepends=True)[1:-1]
    assert row["tokens_per_step"] == round(sum(len(line) - 2 for line in lines) / 5)
    assert row["tokens_per_second"] == pytest.approx(row["tokens_per_step"] / row["step_seconds"])


def test_too_few_epochs_for_the_warm_up_are_named(here):
    row = measure(data=data.text("a.txt", 9), epochs=1, warmup_steps=3).row
    assert row["status"] == "failed"
    assert "none of the 3 steps" in row["reason"]


@pytest.mark.needs("data")
def test_the_masked_lm_loss_falls_on_wikitext(here, real_data):
    file = str(real_data / "wikitext-2/valid.txt")
    losses = measure(task="mlm", data=file, seq_len=64, micro_batch=16, steps=30, lr=0.003).losses
    assert max(losses[-5:]) < losses[0] - 1.5
