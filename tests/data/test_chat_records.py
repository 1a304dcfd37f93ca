"""Tool calls, preferences, weights and parts are trained on as meant, or counted as left out."""

import importlib.util
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xxhash

from shardbench.data.tokenizers import PROMPT
from shardbench.system.errors import InputError
from support.data import corpus, json_lines, save, text_of, tokenised
from support.experiments import one_run
from support.ranks import measure
from support.templates import decoded, tokenizer

ASK, GOOD, BAD = "Which river?", "The Rhine.", "A lake."
USER, ANSWER = {"role": "user", "content": ASK}, {"role": "assistant", "content": GOOD}
WRONG = {"role": "assistant", "content": BAD}
PLAIN = f"user: {ASK}\nassistant: {GOOD}\n"
FUNCTION = {"name": "look_up", "arguments": '{"land": "Köln"}'}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": '{"river": "Rhine"}'}
WITH_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}"
WEIGHTED = [USER, WRONG | {"weight": 0}, USER, ANSWER | {"weight": 1}]


def shared(message):
    return {"from": {"user": "human"}.get(message["role"], "gpt"), "value": message["content"]}


def in_parts(part):
    return {"messages": [m | {"content": part(m["content"])} for m in (USER, ANSWER)]}


def in_every_format(record):
    frame, sink = pd.DataFrame([record]), io.BytesIO()
    frame.to_parquet(sink)
    files = {"a.jsonl": json.dumps(record), "a.csv": frame.to_csv(), "a.parquet": sink.getvalue()}
    return [save(name, content) for name, content in files.items()]


def trained_on(path, **options):
    return bytes(t for t in tokenised(corpus(path, **options))[0] if t < PROMPT).decode()


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": [shared(USER)], "chosen": shared(ANSWER), "rejected": shared(WRONG)},
        {"messages": [USER], "chosen": GOOD, "rejected": BAD},
        {"prompt": ASK, "chosen": GOOD, "rejected": BAD},
        {"question": ASK, "system": "", "chosen": GOOD, "rejected": BAD},
        {"prompt": [USER], "chosen": [ANSWER], "rejected": [WRONG]},
        {"prompt": ASK, "chosen": [USER, ANSWER], "rejected": [USER, WRONG]},
        {"prompt": ASK, "chosen": [USER, ANSWER], "messages": [USER, ANSWER]},
        {"chosen": [USER, ANSWER], "rejected": [USER, WRONG]},
        {"prompt": ASK, "completion": GOOD, "label": True},
        in_parts(lambda text: [{"type": "text", "value": text}]),
        in_parts(lambda text: [{"type": "Text", "content": text[:3]}, {"text": text[3:]}]),
        in_parts(lambda text: {"type": "text", "text": text}),
        in_parts(lambda text: [text]),
        {
            "messages": [
                {"role": m["role"], "parts": [{"text": m["content"]}]} for m in (USER, ANSWER)
            ]
        },
    ],
)
def test_the_chosen_answer_and_every_form_of_text_are_read(here, record):
    assert [text_of(path) for path in in_every_format(record)] == [PLAIN] * 3


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": ASK, "completion": BAD, "label": False}, "labelled as a bad one"),
        ({"messages": [USER, WRONG], "chosen": GOOD}, "beside another in `chosen`"),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, "neither 0 nor 1"),
        ({"messages": [USER, WRONG | {"weight": 0}]}, "every answer has the weight 0"),
        ({"messages": [USER, CALL | {"tool_calls": [{"id": "a"}]}]}, "without a function's name"),
        (in_parts(lambda text: [{"type": "image", "value": text}]), "an image"),
    ],
)
def test_what_cannot_be_trained_on_as_meant_is_left_out(here, record, cause):
    for path in in_every_format(record):
        with pytest.raises(InputError, match=cause):
            text_of(path)


@pytest.mark.parametrize(
    "call",
    [
        CALL,
        CALL | {"tool_calls": [{"id": "a", "arguments": {"land": "Köln"}, "name": "look_up"}]},
        {"role": "assistant", "content": None, "function_call": FUNCTION},
        CALL | {"tool_calls": json.dumps(CALL["tool_calls"])},
    ],
)
def test_without_a_template_tool_calls_are_written_out(here, call):
    written = ' {"name": "look_up", "arguments": {"land": "Köln"}}\n'
    record = {"messages": [USER, call, RESULT, ANSWER], "tools": [{"name": "look_up"}]}
    for path in in_every_format(record):
        assert text_of(path) == (
            f'tools: [{{"name": "look_up"}}]\nuser: {ASK}\nassistant:{written}'
            f"tool: {RESULT['content']}\nassistant: {GOOD}\n"
        )
        assert trained_on(path, answers_only=True) == f"{written} {GOOD}\n"


def test_sharegpts_tool_call_is_an_answer(here):
    call = {"from": "function_call", "value": "look_up()"}
    path = save("a.jsonl", json.dumps({"conversations": [shared(USER), call, shared(ANSWER)]}))
    assert trained_on(path, answers_only=True) == f" look_up()\n {GOOD}\n"


def test_a_chat_is_left_out_if_the_template_drops_a_part_of_it(here):
    calling = {"messages": [USER, CALL, RESULT, ANSWER]}
    path = save("a.jsonl", json_lines([{"messages": [USER, ANSWER]}, calling]))
    _, reading = tokenised(corpus(path, tokenizer()))
    assert reading.examples == ["line 2: the chat template drops tool calls"]
    with pytest.raises(InputError, match="the chat template drops tool calls"):
        corpus(save("b.jsonl", json.dumps(calling)), tokenizer())
    source = corpus("b.jsonl", tokenizer(WITH_CALLS), answers_only=True)
    assert decoded(source)[1] == f"look_up()</s>{GOOD}</s>"

    only_two_roles = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m }}{% endfor %}"
    save("chat/chat_template.jinja", only_two_roles)
    with pytest.raises(InputError, match="the chat template drops the role 'tool'"):
        corpus("b.jsonl", "hf:chat")


def test_no_loss_is_taken_on_a_message_of_weight_0(here):
    for path in in_every_format({"messages": WEIGHTED}):
        assert trained_on(path) == f"user: {ASK}\nassistant:{PLAIN}"
        assert trained_on(path, answers_only=True) == f" {GOOD}\n"
    path = save("b.jsonl", json.dumps({"messages": [USER | {"weight": 0.0}, *WEIGHTED[1:]]}))
    whole, trained = decoded(corpus(path, tokenizer()))
    assert whole == f"<s><user>{ASK}</s><assistant>{BAD}</s><user>{ASK}</s><assistant>{GOOD}</s>"
    assert trained == f"<s><user></s><assistant><user>{ASK}</s><assistant>{GOOD}</s>"
    assert decoded(corpus(path, "hf:chat", answers_only=True))[1] == f"{GOOD}</s>"
    with pytest.raises(InputError, match="needs a causal model and the task lm"):
        one_run(data="b.jsonl", task="mlm", seq_len=4)


@pytest.mark.parametrize("flag", [False, "false", 0])
def test_train_false_is_the_weight_0(here, flag):
    path = save("a.jsonl", json.dumps({"messages": [USER, WRONG | {"train": flag}, USER, ANSWER]}))
    assert trained_on(path) == f"user: {ASK}\nassistant:{PLAIN}"
    assert trained_on(path, answers_only=True) == f" {GOOD}\n"


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [USER, WRONG, USER], "chosen": [ANSWER], "system": "Be brief."},
        {"prompt": [USER, WRONG, USER], "chosen": [USER, WRONG, USER, ANSWER]},
        {"prompt": ASK + "?", "chosen": [USER, WRONG, USER, ANSWER]},
        {"prompt": ASK, "history": [[ASK, BAD]], "chosen": GOOD},
        {"messages": [USER, WRONG, USER], "chosen": GOOD},
        {"prompt": [USER, WRONG, USER], "completion": [ANSWER]},
    ],
)
def test_answers_in_a_prompt_are_only_context(here, record):
    path = save("a.jsonl", json.dumps(record))
    assert trained_on(path, answers_only=True) == f" {GOOD}\n"
    assert BAD in trained_on(path)


def with_trls_template(name, messages):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    chosen = tokenizer()
    save("chat/chat_template.jinja", (folder / f"{name}.jinja").read_text(encoding="utf-8"))
    return corpus(save("a.jsonl", json.dumps({"messages": messages})), chosen, answers_only=True)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm4_7", "gemma4", "gptoss", "olmo3_instruct"]
)
@pytest.mark.parametrize(
    "fields", [{"content": None}, {"content": "I look."}, {"reasoning_content": "Hm."}]
)
def test_real_templates_take_the_loss_on_calls_and_answers_alone(here, name, fields):
    function = {"name": "look_up", "arguments": {"land": "Baden"}}
    call = CALL | {"tool_calls": [{"type": "function", "function": function}]} | fields
    messages = [USER, call, RESULT | {"content": "Found."}, ANSWER, USER, WRONG]
    trained = decoded(with_trls_template(name, messages))[1]
    assert [trained.count(part) for part in ("look_up", "Baden", GOOD, BAD)] == [1] * 4
    assert "Found." not in trained
    assert ASK not in trained


def test_a_call_without_content_is_trained_on(here):
    messages = [USER, CALL, RESULT, ANSWER]
    source = with_trls_template("qwen3", messages)
    call = f'<tool_call>\n{{"name": "look_up", "arguments": {FUNCTION["arguments"]}}}\n</tool_call>'
    assert decoded(source)[1] == f"{call}<|im_end|>\n<think>\n\n</think>\n\n{GOOD}<|im_end|>\n"
    source = with_trls_template("deepseek_r1_distill", messages)
    assert "look_up" in decoded(source)[1]


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["deepspeed", "mobius"])
def test_a_run_on_weighted_chats_has_the_loss_of_torchs_ignore_index(here, engine):
    from support import plain

    save("a.jsonl", json_lines([{"messages": WEIGHTED}] * 9))
    result = measure(engine=engine, data="a.jsonl", steps=3)
    run = result.folder.read_run()
    assert result.losses == pytest.approx(plain.losses(run), abs=1e-5)
    samples = plain.samples(run, run.corpus)
    arrays = samples.in_order(range(samples.per_epoch))
    labels = arrays["labels"][arrays["labels"] >= 0]
    assert BAD.encode() in bytes(arrays["input_ids"].flatten().tolist())
    assert b"lake" not in bytes(labels.tolist())


# A last record after ordinary ones, the template's addition if there is one, and `answers_only`.
CASES = {
    "weight 1": ({"messages": [USER, ANSWER | {"weight": 1}]}, None, False),
    "user's weight": ({"messages": [USER | {"weight": 0}, ANSWER]}, None, True),
    "chosen alike": ({"messages": [USER, ANSWER], "chosen": [USER, ANSWER], "label": 0}, "", False),
    "calls kept": ({"messages": [USER, CALL, RESULT, ANSWER]}, WITH_CALLS, False),
    "image": (in_parts(lambda _: [{"type": "image_url"}]), None, False),
}


@pytest.mark.parametrize("name", CASES)
def test_packed_records_have_the_released_tokens_under_another_id(here, name):
    record, addition, answers_only = CASES[name]
    save("a.jsonl", json_lines([{"messages": [USER, ANSWER]}] * 2000 + [record]))
    chosen = "bytes" if addition is None else tokenizer(addition)
    run = one_run(data="a.jsonl", tokenizer=chosen, answers_only=answers_only)
    released = json.loads(Path(__file__).with_name("released_chats.json").read_text())
    run_id, key, digest = released[name]
    assert run.id != run_id
    assert run.corpus.key != key
    assert xxhash.xxh3_64_hexdigest(np.array(tokenised(run.corpus)[0], np.uint32)) == digest
