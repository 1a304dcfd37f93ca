"""Records are packed whole, and every label counts once, whatever their order."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.data import cache
from shardbench.data.packing import RecordSamples, best_fit_decreasing
from shardbench.data.sampling import IGNORED
from shardbench.data.tokenizers import PROMPT
from shardbench.launch import tokens
from support.data import json_lines, save
from support.experiments import one_run, run_folder

# For each record, whether each of its tokens is a prompt's. The last is an answer's.
RECORDS = st.lists(
    st.lists(st.booleans(), min_size=1, max_size=20).map(lambda own: [*own, False]),
    min_size=1,
    max_size=12,
)


def labels_in_context(arrays):
    """Each label, with all tokens that its position may attend to."""
    found = []
    for inputs, labels, positions in zip(
        *(arrays[name].tolist() for name in ("input_ids", "labels", "position_ids")), strict=True
    ):
        for at, label in enumerate(labels):
            if label != IGNORED:
                found.append((tuple(inputs[at - positions[at] : at + 1]), label))
    return Counter(found)


@given(RECORDS, st.integers(1, 24), st.booleans())
def test_an_epoch_has_every_label_once_after_its_own_records_tokens(records, seq_len, alone):
    lengths = np.array([len(record) for record in records], np.uint32)
    is_prompt = np.concatenate(records)
    ids = np.arange(1, 1 + len(is_prompt), dtype=np.uint32)
    samples = RecordSamples(ids | is_prompt * PROMPT, lengths, seq_len, 0, one_per_sample=alone)

    expected = Counter()
    for record in np.split(ids, np.cumsum(lengths)[:-1]):
        for at, label in enumerate(record[1:].tolist()):
            if not is_prompt[label - 1]:
                expected[tuple(record[at - at % seq_len : at + 1].tolist()), label] += 1
    count = samples.per_epoch
    for arrays in (samples.in_order(range(count)), samples.take(count, count)):
        assert labels_in_context(arrays) == expected

    is_token, positions = arrays["is_token"], arrays["position_ids"]
    assert (is_token == (arrays["input_ids"] > 0)).all()
    assert samples.lengths.padding_share(1) == pytest.approx(1 - is_token.mean())
    for number, (own, real) in enumerate(zip(positions, is_token.sum(1), strict=True)):
        assert own[real:].tolist() == list(range(seq_len - real))
        assert not alone or own[:real].tolist() == list(range(real))
        labelled = samples.labelled_tokens(range(count + number, count + number + 1))
        assert labelled == (arrays["labels"][number] != IGNORED).sum() > 0


@given(st.lists(st.integers(1, 16), min_size=1, max_size=60))
def test_the_packer_fills_samples_as_best_fit_does_one_piece_at_a_time(sizes):
    filled = []
    for size in sorted(sizes, reverse=True):
        fullest = max((own for own in filled if own + size <= 16), default=0)
        if fullest:
            filled.remove(fullest)
        filled.append(fullest + size)
    assert sorted(np.bincount(best_fit_decreasing(np.array(sizes), 16), sizes)) == sorted(filled)


@pytest.mark.parametrize("answers_only", [False, True])
def test_the_order_of_a_files_records_changes_no_label_and_no_context(here, answers_only):
    draw = random.Random(0)
    records = [
        {"prompt": "why? " * draw.randint(1, 15), "completion": f"so {n}" * draw.randint(1, 9)}
        for n in range(40)
    ]
    found = []
    for _ in range(2):
        draw.shuffle(records)
        save("a.jsonl", json_lines(records))
        corpus = one_run(data="a.jsonl", answers_only=answers_only).corpus
        reading = cache.build(corpus, Path("c.tokens"))
        samples = cache.samples(corpus, Path("c.tokens"), "lm", 64, seed=0)
        found.append(labels_in_context(samples.in_order(range(samples.per_epoch))))
    assert found[0] == found[1]
    assert found[0].total() == (reading.answer_tokens if answers_only else reading.tokens - 40)


def test_a_file_smaller_than_a_sample_is_one_sample_whose_padding_is_no_token(here):
    save("a.jsonl", json_lines([{"prompt": "a", "completion": "b"}] * 2))
    real = 2 * len("user: a\nassistant: b\n")
    run = one_run(data="a.jsonl", eval_data="a.jsonl", seq_len=128, micro_batch=2, epochs=8)
    folder = run_folder(run)
    columns = tokens.prepare(folder, run) | tokens.of_samples(folder, run)
    assert columns["padding_share"] == columns["eval_padding_share"] == 1 - real / 128
    assert (columns["read_tokens"], columns["tokens_per_step"]) == (real, 2 * real)
    assert (columns["steps"], columns["answer_tokens"]) == (4, None)


def test_the_task_mlm_packs_chats_and_predicts_no_padding(here):
    save("a.jsonl", json_lines([{"prompt": "a", "completion": "b"}] * 2))
    corpus = one_run(data="a.jsonl", task="mlm", seq_len=64).corpus
    cache.build(corpus, Path("c.tokens"))
    samples = cache.samples(corpus, Path("c.tokens"), "mlm", 64, seed=0)
    sample = {name: rows[0] for name, rows in samples.take(0, 1).items()}
    text, has_label = b"user: a\nassistant: b\n" * 2, sample["labels"] != -100
    assert sample["position_ids"].tolist() == [*range(21), *range(21), *range(22)]
    assert has_label.sum() == samples.labelled_tokens(range(1)) == round(0.15 * len(text))
    assert sample["labels"][has_label].tolist() == [
        text[at] for at in sample["label_positions"][has_label]
    ]


def test_the_order_of_records_does_not_number_the_words(here):
    records = [{"prompt": "a b", "completion": "c"}, {"prompt": "x", "completion": "y z"}]
    found = []
    for ordered in (records, records[::-1]):
        corpus = one_run(data=str(save("a.jsonl", json_lines(ordered))), tokenizer="words").corpus
        found.append(corpus.encoder().each(["a b c x y z"])[0].tolist())
    assert found[0] == found[1]
