"""Folders, patterns and lists of files."""

import gzip
import json
from pathlib import Path

import pytest

from shardbench.data import cache
from shardbench.runs import catalog
from shardbench.runs.run import Run
from shardbench.system.errors import InputError
from support.data import corpus, json_lines, save, text_of, tokenised
from support.experiments import load, one_run

WHOLE = "Shard 1.\nShard 2.\nShard 10.\n"


@pytest.fixture
def shards(here):
    save("books/part-1.jsonl", json_lines([{"text": "Shard 1."}]))
    save("books/part-2.jsonl.gz", gzip.compress(b'{"text": "Shard 2."}'))
    save("books/part-3.jsonl", "")
    save("books/part-10.csv", "id,text\n1,Shard 10.\n2\n")
    for name in ("README.md", "LICENSE", "_SUCCESS", ".DS_Store", ".git/HEAD", "state.json"):
        save(f"books/{name}", "not data")


def test_a_folder_a_pattern_and_a_list_are_one_corpus(shards):
    listed = ["books/part-1.jsonl", "books/*.gz", "books/part-10.csv"]
    runs = [one_run(data=data, seq_len=4) for data in ("books", "books/*", "**/part-*", listed)]
    assert len({run.id for run in runs}) == 1
    tokens, reading = tokenised(runs[0].corpus)
    assert bytes(tokens).decode() == WHOLE
    assert (reading.rows, reading.formats) == (3, ["JSON Lines", "gzip", "CSV"])
    assert reading.examples == ["part-10.csv, line 3: 1 cell(s) under 2 headings"]
    assert json.loads(catalog.as_columns(runs[3].settings, "train")["data"]) == listed
    assert Run.model_validate_json(runs[3].model_dump_json()).id == runs[3].id
    assert one_run(data=listed[::-1], seq_len=4).id != runs[3].id


def test_under_grid_a_list_is_still_an_axis(shards):
    grid = "{data: [books/part-1.jsonl, [books/part-1.jsonl, books/part-10.csv]]}"
    runs = load(f"studies: {{a: {{set: {{seq_len: 4}}, grid: {grid}}}}}").runs.values()
    assert [len(run.corpus.files) for run in runs] == [1, 2]


def test_each_plain_file_starts_a_line_and_a_lone_one_keeps_its_id(here):
    save("one/a.txt", "First words.")
    assert one_run(data="one", seq_len=4).id == one_run(data="one/a.txt", seq_len=4).id
    save("one/deeper/b.txt", "Second.\n")
    assert text_of("one") == "First words.\nSecond.\n"


def test_an_edit_to_any_shard_is_noticed(shards):
    before = corpus("books")
    save("books/part-10.csv", "text\nAnother.\n")
    assert corpus("books").key != before.key
    with pytest.raises(InputError, match=r"2 more file.* has changed"):
        cache.build(before, Path("c.tokens"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "Some notes.", "notes.txt is plain text, and .*part-1.jsonl is a table"),
        ("part-4.jsonl", "version https://git-lfs.github.com/spec/v1\n", "part-4.jsonl is a Git"),
        ("part-4.jsonl", '{"body": "a"}', "part-4.jsonl: this task needs"),
        ("part-4.jsonl", '{"text": 4}', "part-4.jsonl: 1 row.* only 0 can"),
    ],
)
def test_a_shard_that_does_not_fit_is_named(shards, name, content, message):
    save(f"books/{name}", content)
    with pytest.raises(InputError, match=message):
        text_of("books")


def test_a_folder_is_not_trained_on_with_its_test_data(here):
    save("set/train-00000.txt", "To train.\n")
    save("set/test/a.txt", "To test.\n")
    with pytest.raises(InputError, match=r"test data \(test/a.txt\) and training data"):
        text_of("set")
    assert text_of("set/**") == "To test.\nTo train.\n"


def folder_of(names):
    for number, name in enumerate(names.split(",")):
        rows = {"csv": f"text\nRow {number}.\n", "txt": f"Row {number}.\n"}
        save(f"set/{name}", rows.get(name[-3:], json_lines([{"text": f"Row {number}."}])))
    return "set"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("data.jsonl,test.jsonl", "and test data"),
        ("part-1.jsonl,part-2.jsonl,held_out.jsonl", "test data .* and other data"),
        ("reviews.csv,reviewsEval.csv", "and validation data"),
        ("a.txt,dev/b.txt", "and validation data"),
        ("dev_train.jsonl,dev_test.jsonl", "test data .* and training data"),
        ("my_big_test_file.txt,my_big_train_file.txt", "test data .* and training data"),
        ("all.jsonl,train.jsonl", "unsplit data .* and training data"),
        ("train.csv,train.jsonl", "train.csv and train.jsonl, which seem to be the same"),
        ("csv/a.csv,json/a.jsonl", "the same data"),
        ("a.jsonl,a.jsonl.bak", "the same data"),
        ("a.csv,a - Copy (2).csv", "the same data"),
    ],
)
def test_a_folder_of_splits_or_copies_is_refused(here, names, message):
    with pytest.raises(InputError, match=message):
        text_of(folder_of(names))
    assert text_of("set/**").count("Row") == len(names.split(","))


@pytest.mark.parametrize(
    "names",
    [
        "train-1.jsonl,train-2.csv,more.jsonl",
        "test-1.jsonl,test-2.jsonl",
        "2023/part-0.jsonl,2024/part-0.jsonl",
        "A test of courage.txt,The latest news.txt",
        "data.jsonl,data2.jsonl",
    ],
)
def test_a_folder_of_one_splits_shards_is_read_whole(here, names):
    assert text_of(folder_of(names)).count("Row") == len(names.split(","))


def test_equal_files_are_refused_unless_they_are_few(here):
    folder_of("a.txt")
    save("set/b.txt", "Row 0.\n")
    with pytest.raises(InputError, match=r"a\.txt and b\.txt"):
        text_of("set")
    save("set/c.txt", "A long text. " * 20)
    assert text_of("set").count("Row") == 2


def test_a_pattern_or_a_folder_without_files_is_refused(here):
    Path("empty").mkdir()
    with pytest.raises(InputError, match="holds no data file"):
        text_of("empty")
    with pytest.raises(InputError, match=r"no file 'empty/\*.txt'"):
        text_of("empty/*.txt")
