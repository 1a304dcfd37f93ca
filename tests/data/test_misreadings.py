"""Files that look like something else. Each gives the clean file's text, or names the cause."""

import gzip
import json

import pytest

from shardbench.system.errors import InputError
from support.data import corpus, json_lines, save, text_of, tokenised

pytestmark = pytest.mark.usefixtures("here")

ROWS = "1,One fish.\n2,Two fish.\n"
RECORDS = [{"text": "One fish."}, {"text": "Two fish."}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("title.csv", f"Document,Reviews export\n\nid,text\n{ROWS}"),
        ("comment.csv", f"# columns: id, text\nid,text\n{ROWS}"),
        ("joined.csv", "\ufeffid,text\n1,One fish.\n\ufeffid,text\n2,Two fish.\n"),
        ("quoted.csv", '\ufeff"text"\nOne fish.\n\ufeff"text"\nTwo fish.\n'),
        ("joined.jsonl", "".join(f"\ufeff{json.dumps(record)}\n" for record in RECORDS)),
        ("twice.jsonl", json_lines(map(json.dumps, RECORDS))),
    ],
)
def test_it_gives_the_clean_text(name, content):
    assert text_of(save(name, content)) == "One fish.\nTwo fish.\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("joined.csv", f"id,text\n{ROWS}text,id\nRed fish.,3\n", "line 4 is a second header"),
        ("quotes.csv", 'id,text\n1,"He said "no" twice"\n', "line 2: a quote is not closed"),
        ("r.tsv", '"text"\n"1"\t"One."\n"2"\t"Two."\n"3"\t"Red."\n', "row.names = FALSE"),
        ("table.md", "| id | text |\n|---|---|\n| 1 | One. |\n| 2 | Two. |\n", "Markdown table"),
        ("hive.txt", "1\x01One fish, and two.\n" * 4, "control character"),
        ("names.csv", "document,body\na_1.pdf,One.\nhttps://b.example/2,Two.\n", "file names"),
        ("title.csv", "Content,Reviews export,\nid,review,score\n" + "1,Fine.,5\n" * 9, "numbers"),
        ("pandas.json", '{"text": {"0": "One.", "1": "Two."}}', 'orient="records"'),
    ],
)
def test_it_names_the_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        text_of(save(name, content))


@pytest.mark.parametrize(
    ("stray", "content"), [("a.txt.gz", gzip.compress(b"One.", mtime=0)), ("fetch.sh", b"set -e")]
)
def test_a_stray_file_in_a_folder_is_named(stray, content):
    save("books/a.txt", "One.")
    save("books/metadata.json", '{"content": "some books"}')
    assert text_of("books") == "One."
    save(f"books/{stray}", content)
    with pytest.raises(InputError, match=stray):
        text_of("books")


def test_what_pyarrows_and_pandas_readers_would_change_in_silence_stays():
    assert text_of(save("a.tsv", 'id\ttext\n1\t"No," he said.\n')) == '"No," he said.\n'
    calls = [{"name": "f", "arguments": {"n": n, "day": "2024-05-01"}} for n in (1, 2.5)]
    records = [{"messages": [{"role": "assistant", "tool_calls": [call]}]} for call in calls]
    lines = text_of(save("a.jsonl", json_lines(records))).splitlines()
    assert lines == [f"assistant: {json.dumps(call)}" for call in calls]


def test_an_empty_shard_is_noted(capsys):
    save("books/a.txt", "One.")
    save("books/b.txt", "")
    assert text_of("books") == "One."
    assert "1 empty file(s)" in capsys.readouterr().err


@pytest.mark.parametrize("keys", [("prompt", "response"), ("instruction", "output")])
def test_no_part_of_a_prompts_record_is_dropped(keys):
    record = dict(zip(keys, ("Why?", "So."), strict=True))
    record |= {"system_prompt": "Be brief.", "context": "Rain.", "history": [["Hi.", "Hello."]]}
    lines = text_of(save("a.jsonl", json_lines([record]))).split("\n")
    assert list(filter(None, lines)) == [
        *("system: Be brief.", "user: Hi.", "assistant: Hello."),
        *("user: Why?", "Rain.", "assistant: So."),
    ]


def test_a_chat_with_a_role_that_the_template_drops_is_left_out():
    save("chat/vocab.txt", "[UNK]\nwhy\nso\n")
    template = "{% for m in messages if m.role != 'judge' %}{{ m.content }} {% endfor %}"
    save("chat/chat_template.jinja", template)
    records = []
    for asker in ("prompter", "user", "judge"):
        turns = [{"role": asker, "content": "why"}, {"role": "ai", "content": "so"}]
        records.append({"messages": turns})
    tokens, reading = tokenised(corpus(save("a.jsonl", json_lines(records)), "hf:chat"))
    assert tokens == [1, 2, 1, 2]
    assert reading.examples == ["line 3: the chat template drops the role 'judge'"]
