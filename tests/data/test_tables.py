"""Tables as people save them."""

import csv
import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbench.data import cache, hub, tokenizers
from shardbench.data.corpus import Corpus, DataLayout
from shardbench.data.reading import DataSummary
from shardbench.data.sources import Sources
from shardbench.system.errors import InputError
from support.data import corpus, save, text_of, tokenised
from support.experiments import one_run

HEADER = ["id", "question1", "question2", "is_duplicate"]
ROWS = [
    [0, 'What is a "café", really?', "Why; and how?", 1],
    [1, '"Quoted" at the start?', "東京 or not?", 0],
    [2, "NA", "null", 0],
]
PAIRS = [tuple(row[1:]) for row in ROWS]


def delimited(rows=ROWS, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows=ROWS, header=HEADER):
    return "".join(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)


def parquet(rows=ROWS, header=HEADER):
    sink = io.BytesIO()
    pq.write_table(pa.table(dict(zip(header, zip(*rows, strict=True), strict=True))), sink)
    return sink.getvalue()


def tokens(name, tokenizer="bytes", pair_length=None):
    return tokenised(corpus(name, tokenizer, pair_length))[0]


def pairs(path, reading=None):
    """Without the plan's checks."""
    unchecked = Corpus.model_construct(file=path, layout=DataLayout(content="pairs"))
    return list(unchecked.pairs(reading or DataSummary()))


FORMS = {
    "tabs.tsv": delimited(delimiter="\t"),
    "unquoted.tsv": "".join("\t".join(map(str, row)) + "\n" for row in [HEADER, *ROWS]),
    "commas.csv": delimited(),
    "commas.tsv": delimited(),
    "semicolons.CSV": "sep=;\n" + delimited(delimiter=";"),
    "all quoted.csv": delimited(quoting=csv.QUOTE_ALL, lineterminator="\r\n").encode("utf-8-sig"),
    "spreadsheet.txt": delimited(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "zipped.csv.gz": gzip.compress(delimited().encode(), mtime=0),
    "titled.csv": "Question pairs, 2024,,\n\n" + delimited().replace("1\n", "1\n,,,\n\n", 2),
    "headings.csv": delimited([r[::-1] for r in ROWS], [" Label", "QUESTION 2", "Question_1", ""]),
    "newline.tsv": delimited(delimiter="\t").replace(", really", ",\r\nreally"),
    "joined.csv": delimited(ROWS[:1]) + delimited(ROWS[1:]).rstrip(),
    "labels.csv": delimited(
        [[*r[:3], v] for r, v in zip(ROWS, ["TRUE", "0.0", " no"], strict=True)]
    ),
    "lines.jsonl": "\n" + json_lines(),
    "lines.json.gz": gzip.compress(json_lines().encode("utf-16"), mtime=0),
    "array.json": json.dumps([dict(zip(HEADER, row, strict=True)) for row in ROWS], indent=2),
    "table.parquet": parquet(header=["idx", "question1", "question2", "label"]),
    "table.parquet.gz": gzip.compress(parquet(), mtime=0),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(here, name):
    reading = DataSummary()
    assert pairs(save(name, FORMS[name]), reading) == PAIRS
    assert (reading.rows, reading.left_out) == (3, 0)
    assert tokens(name, "words", 32) == tokens(save("clean.csv", delimited()), "words", 32)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(*[st.text('a ,;"\n\u2028').map("q{}".format)] * 2, st.integers(0, 1))),
    st.sampled_from(",;\t"),
)
def test_what_a_csv_writer_wrote_is_read_back(here, rows, delimiter):
    path = save("a.csv", delimited(rows, HEADER[1:], delimiter=delimiter))
    expected = [(" ".join(a.split()), " ".join(b.split()), label) for a, b, label in rows]
    assert pairs(path) == expected


def test_stray_quotes_in_an_unquoted_file_swallow_no_row(here):
    path = save("a.tsv", 'question1\tquestion2\tlabel\n"Open\tb\t1\nc\td\t0\n5"\te\t1\n')
    assert pairs(path) == [
        ('"Open', "b", 1),
        ("c", "d", 0),
        ('5"', "e", 1),
    ]


def test_rows_that_cannot_be_used_are_counted_with_their_lines(here):
    bad = "3,,empty,0\n4,too few\n5,one,too,many,1\n6,a,b,\n7,a,b,maybe\n"
    path = save("a.csv", delimited(ROWS * 2) + bad)
    assert tokens(path, pair_length=8) == tokens(save("b.csv", delimited(ROWS * 2)), pair_length=8)
    _, reading = tokenised(corpus(path, pair_length=8))
    assert (reading.rows, reading.left_out) == (6, 5)
    assert re.findall(r"line (\d+)", reading.why_left_out) == ["8", "9", "10", "11", "12"]


def test_blank_lines_and_cells_of_several_lines_shift_no_line_number(here):
    save("a.csv", 'id,text\n\n\n1,"one\n\ntwo"\n2\n3,three\n')
    save("a.jsonl", '\n{"text": "one"}\n \n\n{"text": 2}\n{"text": "three"\n{"text": "four"}')
    assert tokenised(corpus("a.csv"))[1].examples == ["line 7: 1 cell(s) under 2 headings"]
    assert tokenised(corpus("a.jsonl"))[1].examples == [
        "line 5: no text",
        "line 6: not a JSON object",
    ]


def test_half_of_a_surrogate_pair_costs_its_row(here):
    save("a.jsonl", '{"text": "One"}\n{"text": "Cut \\ud83d"}\n{"text": "\\ud83d\\ude00"}')
    assert text_of("a.jsonl") == "One\n\N{GRINNING FACE}\n"


def test_rows_after_a_late_surprise_are_read_once_each(here):
    texts = [f"row {number}" for number in range(9000)]
    texts[5000], texts[7000] = "a\tb" * 30, '"Open, and never closed'
    texts[8000] = '"Quoted" words'
    whole = "".join(f"{text}\n" for text in texts)
    assert text_of(save("a.tsv", "text\n" + whole)) == whole


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", delimited() + '3,"open,b,1\n4,c,d,0\n', "line 5: a quote is not closed"),
        ("a.csv", delimited() + '3,"a,b,1\n4,c,d,0\n5,e",f,0\n', "line 5: a quote is not closed"),
        ("a.csv", delimited() + "3,a,b,2\n", "line 5: the label '2' is neither"),
        ("a.parquet", parquet([[0, "a", "b", -1]]), "row 1: .* test split has no labels"),
        ("a.csv", delimited(header=["label", *HEADER[1:]]), "line 1: 'label' and 'is_duplicate'"),
        ("a.csv", delimited(header=["id", "q", "r", "label"]), "question1 .* has 'id', 'q', 'r'"),
        ("a.csv", delimited([]), "is empty"),
        ("a.csv", delimited(ROWS[:1]) + "x\ny\n", "2 row.* only 1 can"),
        ("a.csv", delimited() + '"3,open,b,1\n4,c,d,0\n', "line 5: a quote is not closed"),
        ("a.csv", delimited() + '3,"a\nb",c,1\n\n4,"d"e,f,0\n', "line 8: a quote is not closed"),
        ("a.json", json.dumps([{"question1": "a"}], indent=1), "has 'question1'"),
        ("a.json", FORMS["array.json"][:-30], "not valid JSON, or is cut short"),
        ("a.jsonl", '{"text": "a"}', "has 'text'"),
        ("a.parquet", parquet()[:-9], "cannot read .* as Parquet"),
    ],
    ids=lambda value: value if len(value) < 45 else "",
)
def test_what_is_ambiguous_or_unreadable_is_refused(here, name, content, message):
    with pytest.raises(InputError, match=message):
        tokens(save(name, content), pair_length=8)
    assert [path.name for path in here.iterdir()] == [name]


LINES = [["One, two."], ['A "second"\nline.'], ["Last"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited(LINES, ["Text"])),
        ("a.csv", delimited(LINES, ["text"]).replace('"One, two."', "One, two.")),
        ("a.tsv", delimited([[n, *r] for n, r in enumerate(LINES)], ["", "text"], delimiter="\t")),
        ("a.csv", 'id, text\n0, "One, two."\n1, "A ""second""\nline."\n2, Last'),
        ("a.jsonl", json_lines([[f"{text}\r\n"] for (text,) in LINES], ["content"])),
        ("a.parquet", parquet([*LINES, [None]], ["text"])),
    ],
    ids=range(6),
)
def test_a_tables_text_is_that_of_the_plain_file(here, name, content):
    assert bytes(tokens(save(name, content))) == b'One, two.\nA "second"\nline.\nLast\n'


def test_a_long_pair_loses_the_end_of_its_longer_question(here):
    path = save("a.csv", delimited([["ab", "c", 0], ["abcdefghij", "xy", 1]], HEADER[1:]))
    assert tokens(path, pair_length=8) == [0, 4, *b"ab\nc\n", 0, 0, 0, 1, 7, *b"abcd\nxy\n"]


def test_evaluation_data_gets_the_training_datas_words(here):
    save("train.txt", "a a a b b c " * 9)
    save("test.txt", "c c c z a " * 9)
    run = one_run(data="train.txt", eval_data="test.txt", tokenizer="words", seq_len=4)
    cache.build(run.eval_corpus, Path("c.tokens"))
    assert cache.load(Path("c.tokens"), 1)[:5].tolist() == [3, 3, 3, 0, 1]


def test_a_data_set_comes_from_the_hub_or_from_where_the_message_says(here):
    file = save("blob/train.parquet", parquet([[""], [" = Title = \n"]] * 9, ["text"]))
    with (
        mock.patch.object(hub, "cached", return_value=None),
        mock.patch("huggingface_hub.hf_hub_download", return_value=str(file)) as download,
    ):
        downloaded = one_run(data="wikitext-2", eval_data="WikiText-2:test")
        assert [(*call.args, call.kwargs["repo_type"]) for call in download.call_args_list] == [
            ("Salesforce/wikitext", f"wikitext-2-v1/{split}-00000-of-00001.parquet", "dataset")
            for split in ("train", "test")
        ]
        assert bytes(tokens("wikitext-2")) == b" \n = Title = \n" * 9
        download.side_effect = ConnectionError
        with pytest.raises(InputError, match="datasets/nyu-mll/glue/resolve/main/qqp/train-"):
            one_run(task="qqp")
        with pytest.raises(InputError, match="save it as") as refusal:
            one_run(data="wikitext-2")
        save(str(refusal.value).partition("save it as ")[2], file.read_bytes())
        assert one_run(data="wikitext-2").corpus.key == downloaded.corpus.key


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_memory_does_not_grow_with_the_corpus(here, monkeypatch, name):
    """Every word but two is new."""
    monkeypatch.setattr(tokenizers, "_MOST_WORDS_COUNTED", 1000)
    monkeypatch.setattr(tokenizers, "_PIECES_AT_ONCE", 1)
    peaks = []
    for count in (400, 1600):
        rows = [
            ["the end " + " ".join(f"{n}-{m}".zfill(99) for m in range(20))] for n in range(count)
        ]
        content = (json_lines if "json" in name else delimited)(rows, ["text"])
        save(name, f"[{','.join(content.splitlines())}]" if name == "a.json" else content)
        source = Sources(Path()).corpus(name, "words", 4)
        tracemalloc.start()
        known = sum((piece > 0).sum() for piece in cache.encode(source, DataSummary()))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert known >= 3 * count
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.needs("data")
def test_the_real_pairs(real_data):
    for name, count in (("train", 8999), ("dev", 1000), ("glue-sample", 32)):
        reading, path = DataSummary(), real_data / f"qqp/{name}.tsv"
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        found = pairs(path, reading)
        assert (len(found), reading.left_out) == (count, 0)
        assert [second.split() for _, second, _ in found] == [r["question2"].split() for r in rows]
