"""`batching: padded`: what a record is, and that only real tokens count."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from shardbench.advice import listing
from shardbench.advice.forecast import Forecast
from shardbench.analysis import samples, tables
from shardbench.analysis.cells import cells
from shardbench.data import cache
from shardbench.data.lengths import Lengths
from shardbench.data.padding import Collator
from shardbench.specs import costs
from support.data import json_lines, save
from support.experiments import load, one_run
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here")
LENGTHS = [4, 30, 9, 9, 17, 5, 12, 26]


def lines():
    return str(save("a.txt", "".join("x" * (length - 1) + "\n" for length in LENGTHS)))


def samples_of(name, seq_len=64):
    corpus = one_run(data=str(name), batching="padded").corpus
    cache.build(corpus, Path("c.tokens"))
    return cache.samples(corpus, Path("c.tokens"), "lm", seq_len, 0, one_per_sample=True)


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.txt", "One line.\n\n  \nAnd the last", ["One line.\n", "And the last\n"]),
        ("a.csv", 'text\n"Two\nlines"\n""\nOne\n', ["Two\nlines\n", "One\n"]),
        ("a.jsonl", json_lines([{"prompt": "a", "completion": "b"}]), ["user: a\nassistant: b\n"]),
    ],
)
def test_a_record_is_a_line_a_row_or_a_chat(name, content, records):
    found = samples_of(save(name, content))
    batch = Collator(64, 1).collate(found.in_order(range(found.per_epoch)))
    assert batch.keys() == {"input_ids", "labels", "attention_mask", "is_token"}
    assert {array.shape for array in batch.values()} == {(len(records), max(map(len, records)))}
    for row, text in enumerate(records):
        assert (
            bytes(batch["input_ids"][row][batch["attention_mask"][row] == 1].tolist())
            == text.encode()
        )
        assert bytes(batch["labels"][row][batch["labels"][row] >= 0].tolist()) == text[1:].encode()


def test_a_width_is_rounded_up_and_never_exceeds_seq_len():
    assert Collator(40, 16).width(np.array([1, 16, 17, 33, 40])).tolist() == [16, 16, 32, 40, 40]
    assert not Collator(40, 40).varies


def test_the_expected_width_is_the_mean_over_all_draws():
    expected = Collator(64, 1).expected(samples_of(lines()))
    widths = [max(draw) for draw in itertools.product(LENGTHS, repeat=3)]
    assert 64 * expected.width(3) == pytest.approx(np.mean(widths))
    assert expected.padding_share(1) == pytest.approx(0)


def test_plan_counts_real_tokens_and_attention_within_records():
    save("a.jsonl", json_lines([{"prompt": "a" * 9, "completion": "b" * 4}] * 8))  # of 32 tokens
    plan = load(f"""
        defaults: {{data: {lines()}, seq_len: 128, batching: padded, ranks_per_node: 2}}
        studies:
          padded: {{grid: {{engine: [deepspeed, pipeline]}}, set: {{global_batch: 8}}}}
          chats: {{set: {{data: a.jsonl}}, grid: {{batching: [packed, padded]}}}}
          windows: {{set: {{batching: packed, seq_len: 32}}}}
    """)
    entries = listing.entries(plan, Forecast(plan.predictions, None)).values()
    varying, fixed, packed, padded, windows = entries
    assert varying["tokens_per_step"] == fixed["tokens_per_step"] == sum(LENGTHS)
    assert fixed["padding_share"] == 1 - np.mean(LENGTHS) / 128
    assert 0.3 < varying["padding_share"] < 0.5
    assert packed["flops_per_token"] == padded["flops_per_token"] == windows["flops_per_token"]
    assert (packed["tokens_per_step"], padded["tokens_per_step"]) == (8 * 128, 8 * 32)
    assert padded["predicted_device_bytes"] < packed["predicted_device_bytes"]


@pytest.mark.ranks
def test_a_row_counts_the_tokens_and_the_padding_of_its_timed_steps():
    settings = {"batching": "padded", "seq_len": 64, "micro_batch": 2, "global_batch": 6}
    result = measure(data=lines(), eval_data="a.txt", device_peak_tflops=1, **settings)
    row, steps = result.row, result.table("steps")
    lengths = samples_of("a.txt").take(0, 36)["is_token"].sum(1).reshape(6, 3, 2)
    assert list(steps["tokens"]) == [*lengths.sum((1, 2)), sum(LENGTHS[:6]), sum(LENGTHS[6:])]

    timed, lengths = steps.query("phase == 'train' and not warmup"), lengths[2:]
    assert row["tokens_per_second"] == pytest.approx(
        1 / (timed["seconds"] / timed["tokens"]).median()
    )
    assert row["tokens_per_step"] == round(lengths.sum() / 4)
    assert row["padding_share"] == pytest.approx(1 - lengths.mean() / lengths.max(2).mean())
    assert row["eval_padding_share"] == pytest.approx(1 - sum(LENGTHS) / (2 * (30 + 9 + 17 + 26)))

    whole = result.folder.read_run().settings.model_copy(update={"lengths": Lengths()})
    context = np.average(lengths, weights=lengths)
    attention = 3 * 4 * whole.model.layers * whole.model.hidden
    assert row["flops_per_token"] == round(costs.flops_of(whole) - attention * (64 - context))
    assert row["mfu"] == pytest.approx(row["flops_per_token"] * row["tokens_per_second"] / 1e12)
    computed = costs.flops_of(whole) - attention * (64 - lengths.max(2).mean())
    with_padding = row["tokens_per_second"] / (1 - row["padding_share"])
    assert row["hfu"] == pytest.approx(computed * with_padding / 1e12, rel=1e-4)

    report = save(
        "results/reports/a/plan.json", f'{{"studies": {{"a": ["{row["run_id"]}"]}}}}'
    ).parent
    tables.collect(report)
    read = tables.read(report)
    rates = samples.tokens_per_second(cells(read.runs)[0], read)
    assert samples.median(rates) == pytest.approx(row["tokens_per_second"])
