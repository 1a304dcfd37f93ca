"""Chats, prompts with completions and Alpaca records, and the loss on their answers."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest

from shardbench.data.tokenizers import PROMPT
from shardbench.system.errors import InputError
from support.data import corpus, json_lines, save, text_of, tokenised
from support.experiments import one_run
from support.templates import decoded, tokenizer

QUESTION, ANSWER = "Name it.\n\nA café", "It is the Harbour."
MESSAGES = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
LONGER = [{"role": "system", "content": "Be brief."}, *MESSAGES, *MESSAGES]
RECORDS = {
    "messages": {"id": 1, "messages": MESSAGES},
    "sharegpt": {
        "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]
    },
    "parts": {
        "messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]
    },
    "prompt": {"Prompt": QUESTION, "Completion": ANSWER},
    "prompt of messages": {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    "alpaca": {"instruction": "Name it.", "input": "A café", "output": ANSWER},
    "alpaca without input": {"instruction": QUESTION, "input": "", "output": ANSWER},
    "dolly": {"instruction": "Name it.", "context": "A café", "response": ANSWER},
    "text of messages": {"text": MESSAGES},
}


@pytest.mark.parametrize("name", RECORDS)
def test_every_kind_of_record_gives_the_same_chat_in_every_format(here, name):
    records = [RECORDS[name]] * 2
    frame, sink = pd.DataFrame(records), io.BytesIO()
    frame.to_parquet(sink)
    files = {"a.json": json.dumps(records), "a.csv": frame.to_csv(), "a.parquet": sink.getvalue()}
    for file, content in files.items():
        assert text_of(save(file, content)) == f"user: {QUESTION}\nassistant: {ANSWER}\n" * 2


def test_a_setting_names_the_columns_of_a_chat(here):
    save("a.jsonl", json_lines([{"q": QUESTION, "a": ANSWER, "chosen": MESSAGES}]))
    for column in (["q", "a"], "chosen"):
        run = one_run(data="a.jsonl", data_column=column, seq_len=4)
        assert "".join(run.corpus.read()) == f"user: {QUESTION}\nassistant: {ANSWER}\n"


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_chats_go_through_the_template_and_answers_end_with_their_mark(here, file):
    path = save("a.jsonl", json_lines([{"messages": LONGER}, RECORDS["alpaca"]]))
    turns = f"<user>{QUESTION}</s><assistant>{ANSWER}</s>"
    whole = f"<s><system>Be brief.</s>{turns}{turns}<s>{turns}"
    assert decoded(corpus(path, tokenizer(file=file))) == [whole, whole]
    assert decoded(corpus(path, "hf:chat", answers_only=True)) == [whole, f"{ANSWER}</s>" * 3]


def test_answers_are_found_where_only_the_last_turn_has_a_thought(here):
    name = tokenizer("{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}")
    source = corpus(save("a.json", json.dumps([LONGER])), name, answers_only=True)
    assert decoded(source)[1] == f"{ANSWER}</s><think></think>{ANSWER}</s>"


def test_the_template_and_answers_only_bear_on_the_id_and_the_date_does_not(here):
    save("a.jsonl", json_lines([RECORDS["messages"]]))
    run = {"data": "a.jsonl", "seq_len": 4}
    runs = [one_run(**run, tokenizer=tokenizer(), answers_only=on) for on in (False, True)]
    runs.append(one_run(**run, tokenizer=tokenizer("{{ strftime_now('%Y') }}")))
    assert len({run.id for run in runs}) == len({run.corpus.key for run in runs}) == 3
    assert decoded(runs[2].corpus)[0].startswith("<s><user>2025Name")


def test_unusable_chats_are_counted_with_their_causes(here):
    image = {"role": "user", "content": [{"type": "image_url"}]}
    bad = [MESSAGES[:1], [{"role": "user"}], [image, MESSAGES[1]], "words"]
    bad.append([{"role": "robot", "content": "a"}, *MESSAGES])
    path = save("a.jsonl", json_lines({"messages": chat} for chat in [MESSAGES] * 5 + bad))
    _, reading = tokenised(corpus(path, tokenizer()))
    assert (reading.rows, reading.left_out) == (5, 5)
    causes = ("no answer", "without content", "an image", "no list", "no robots")
    assert all(cause in example for cause, example in zip(causes, reading.examples, strict=True))


def test_a_text_column_wins_unless_answers_are_asked_for(here):
    path = save("a.jsonl", json_lines([RECORDS["alpaca"] | {"text": "Laid out already."}]))
    assert text_of(path) == "Laid out already.\n"
    tokens, reading = tokenised(corpus(path, answers_only=True))
    assert bytes(token for token in tokens if token < PROMPT).decode() == f" {ANSWER}\n"
    assert reading.answer_tokens == len(ANSWER) + 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"data": "a.txt"}, "has only text"), ({}, "no answers"), ({"task": "mlm"}, "the task lm")],
)
def test_answers_only_is_refused_where_there_are_none(here, settings, message):
    save("a.txt", "Some prose. " * 9)
    with pytest.raises(InputError, match=message):
        one_run(answers_only=True, **settings)


@pytest.mark.needs("hub")
def test_a_real_template_gives_the_tokens_of_transformers(here):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    save("a.jsonl", json_lines([{"messages": LONGER}, {"messages": MESSAGES}]))
    expected = theirs.apply_chat_template([LONGER, MESSAGES], return_dict=True)["input_ids"]
    assert tokenised(corpus(Path("a.jsonl"), f"hf:{name}"))[0] == expected[0] + expected[1]
    answers = decoded(corpus("a.jsonl", f"hf:{name}", answers_only=True))[1]
    assert answers == f"{ANSWER}<|im_end|>\n" * 3
