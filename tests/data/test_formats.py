"""Every format gives the plain file's tokens, and what is not prose is never taken for it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from functools import partial
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbench.data import text
from shardbench.system.errors import InputError
from support.data import corpus, json_lines, save, text_of, tokenised
from support.experiments import one_run

LINES = [f"Row {n} tells of a small café, where the ferry stops {n + 2} times." for n in range(6)]
PLAIN = "".join(f"{line}\n" for line in LINES)
RECORDS = [{"id": number, "text": line} for number, line in enumerate(LINES)]
ROWS = list(enumerate(LINES))
JSONL = json_lines(RECORDS)


def table(header=("id", "text"), rows=ROWS, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *rows])
    return out.getvalue()


def arrow(open_writer, records=RECORDS):
    sink, rows = io.BytesIO(), pa.Table.from_pylist(records)
    with open_writer(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


def zipped(*names):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        for name in names:
            archive.writestr(name, PLAIN)
    return sink.getvalue()


def tarred():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return sink.getvalue()


COMPRESSIONS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": partial(pa.compress, codec="zstd", asbytes=True),
    "lz4": partial(pa.compress, codec="lz4", asbytes=True),
}
FORMS = {
    "title.csv": "Content,\n\n" + table(),
    "bare title.csv": "Document\nExported today\n" + table(delimiter=";"),
    "title of one column.csv": "Content\n\n" + table(["text"], [[line] for line in LINES]),
    "windows.csv": table(delimiter=";").encode("utf-8-sig"),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('",', '"  ,').replace('"\r', '" \r'),
    "rows.jsonlines": JSONL,
    "lines.txt": JSONL,
    "lines.csv": JSONL,
    "no suffix": table(),
    "export.txt": ("A title\n" + table(delimiter="\t")).encode("utf-16"),
    "one column.dat": table(["Text"], [[line] for line in LINES]),
    "table.csv.bak": table(delimiter="|"),
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "array.txt": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(LINES),
    "from jq.json": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
    "part-00000": arrow(pq.ParquetWriter),
    "a [1]*?.jsonl": JSONL,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_plain_files_text(here, name):
    assert text_of(save(name, FORMS[name])) == PLAIN


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_a_compressed_file_is_read_whole_or_refused(here, suffix):
    compress = COMPRESSIONS[suffix]
    content = compress(JSONL.encode())
    assert text_of(save(f"a.jsonl.{suffix}", content)) == PLAIN
    assert text_of(save("joined.txt", compress(PLAIN.encode()) * 2)) == 2 * PLAIN
    with pytest.raises(InputError, match="cannot read"):
        text_of(save(f"cut.jsonl.{suffix}", content[:-12]))


def test_a_table_that_is_cut_short_far_from_its_start_is_refused(here):
    content = gzip.compress((JSONL * 3000).encode(), compresslevel=0)
    with pytest.raises(InputError, match=r"cannot read .* ended before"):
        text_of(save("a.jsonl.gz", content[:-99]))
    assert not (here / "c.tokens").exists()


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a21\nsize 12345\n"
NOT_PROSE = {
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "annexed.csv": ("/annex/objects/SHA256E-s1--4d7a.csv\n", "git-annex pointer"),
    "book.xlsx": (zipped("[Content_Types].xml", "xl/workbook.xml"), r"spreadsheet \(xlsx\)"),
    "files.zip": (zipped("a.txt"), "zip archive"),
    "files.tar.gz": (tarred(), "tar archive"),
    "picture.txt": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "image/png"),
    "paper.txt": ("%PDF-1.4\n1 0 obj\n", "PDF"),
    "letter.txt": (r"{\rtf1\ansi Dear all}", "RTF"),
    "download.jsonl": ("\n<!DOCTYPE html>\n<title>Sign in</title>", "web page"),
    "dump.txt": ('<?xml version="1.0"?><text>a</text>', "XML"),
    "ids.txt": ("464 3290 318\n922 13\n", "only numbers"),
    "ids.csv": ("text,body\n0,First\n1,Second\n", "'text' holds numbers"),
    "titled ids.csv": ("Content,\n\n" + table(["id", "body"]), "has 'id', 'body'"),
    "titled.csv": ("Content\n" + table(["id", "body"]), "has 'id', 'body'"),
    "a row as header.csv": ("kind,body\ntext,Hello\nimage,A cat\n", "has 'kind', 'body'"),
    "other columns.txt": (table(["id", "body"], delimiter="\t"), "has 'id', 'body'"),
    "no header.txt": (table([9, "Some words"]), "needs the column"),
    "printed.txt": ("".join(f"{record}\n" for record in RECORDS), "no JSON object"),
    "fenced.txt": (f"```json\n{FORMS['indented.json']}\n```", "no JSON object"),
    "wrapped.json": (json.dumps({"data": RECORDS}), "has 'data'"),
    "both.jsonl": ('{"text": "a", "content": "b"}', "could each be .*`data_column`"),
    "stray quotes.tsv": ('id\ttext\n1\t"Open\n2\tb\n3\t5"\n', "line 2: a quote is not closed"),
}


@pytest.mark.parametrize("name", NOT_PROSE)
def test_what_is_not_prose_gets_a_message_that_names_it(here, name):
    content, message = NOT_PROSE[name]
    with pytest.raises(InputError, match=message):
        text_of(save(name, content))


@pytest.mark.parametrize(
    "prose",
    [
        PLAIN,
        "Content\n\nOne, two.\n",
        "BMW and MZ are makes. PAR1 is a gene.\n",
        "[1] A note.\n[2] Another.\n",
        "{Braces} open it.\n",
        '"Yes," she said.\n"No," he said.\n"Why," she said.\n',
        "\tAn indented line.\n" * 4,
        "Text, content and form.\nAre three things, really.\nOr one.\n",
    ],
)
def test_prose_that_resembles_something_else_stays_prose(here, prose):
    assert text_of(save("a.txt", prose)) == prose


@pytest.mark.parametrize("name", ["ids.txt", "dump.txt", "other columns.txt", "ids.csv"])
def test_any_text_file_can_be_read_as_it_is(here, name):
    content = NOT_PROSE[name][0].replace("\r", "")
    run = one_run(data=str(save(name, content)), data_as_text=True, seq_len=4)
    assert bytes(tokenised(run.corpus)[0]).decode() == content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "WORDS"}\n'),
        ("a.json", '[{"text": "WORDS"}]'),
        ("a.csv", 'id,text\n1,"WORDS"\n'),
        ("b.csv", "WORDS"),
        ("a.tsv", "id\ttext\n1\tWORDS\n"),
        ("a.txt", "LETTERS"),
    ],
)
def test_a_line_over_the_limit_is_refused_while_planning(here, name, content):
    content = content.replace("WORDS", "word " * 4_000_000).replace("LETTERS", "a" * 20_000_000)
    with (
        mock.patch.object(text, "LONGEST_LINE", 1 << 20),
        pytest.raises(InputError, match="longer than the limit of 1 MiB"),
    ):
        one_run(data=str(save(name, content)))


def test_prose_and_arrays_may_be_one_line_of_any_length(here):
    with mock.patch.object(text, "LONGEST_LINE", 1 << 19):
        assert text_of(save("text8", "some words " * 99_000)) == "some words " * 99_000
        assert text_of(save("a.json", json.dumps(RECORDS * 2000))) == PLAIN * 2000


def test_a_setting_names_the_column(here):
    save("a.csv", table(["text", "Body, cleaned"], [["other", line] for line in LINES]))
    save("dev.jsonl", JSONL)
    save("dev.txt", PLAIN)
    usual = one_run(data="a.csv", seq_len=8)
    for eval_data in ("a.csv", "dev.jsonl", "dev.txt"):
        run = one_run(data="a.csv", eval_data=eval_data, data_column="body, cleaned", seq_len=8)
        assert [bytes(tokenised(part)[0]).decode() for part in run.corpora] == [PLAIN, PLAIN]
    assert one_run(data="a.csv", data_column="body, cleaned", seq_len=8).id != usual.id
    with pytest.raises(InputError, match="names 'bdy', and the file has 'text', 'Body, cleaned'"):
        one_run(data="a.csv", data_column="bdy")
    with pytest.raises(InputError, match="has no columns"):
        one_run(data_column="body")


def test_a_setting_names_the_columns_of_pairs(here):
    save("a.csv", "same,b,a\n1,Two,One\n")
    run = one_run(task="qqp", data="a.csv", data_column=["a", "b", "same"], seq_len=8)
    assert tokenised(run.corpus)[0] == [1, 7, *b"One\nTwo\n"]
    with pytest.raises(InputError, match="two questions and their label"):
        one_run(task="qqp", data="a.csv", data_column="a")


WRITERS = {
    "a.csv": lambda texts: table(rows=[(f"n{n}", text) for n, text in enumerate(texts)]),
    "a.tsv": lambda texts: table(["text"], [[text] for text in texts], delimiter="\t"),
    "b.csv": lambda texts: table(["text"], [[text] for text in texts], quoting=csv.QUOTE_ALL),
    "a.jsonl": lambda texts: json_lines({"text": text} for text in texts),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], ensure_ascii=False),
}


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text('a ,;|"\\\t\n\u2028é東').map("q{}.".format), min_size=1, max_size=5),
    st.sampled_from(sorted(WRITERS)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, *COMPRESSIONS.values()]),
    st.sampled_from([8, 20, 9999]),
)
def test_what_a_writer_wrote_is_read_back(here, texts, name, encoding, compress, block):
    path = save(name, compress(WRITERS[name](texts).encode(encoding)))
    # With tiny blocks, a cut between them falls inside cells too.
    with mock.patch.object(text, "_BLOCK", block):
        assert list(corpus(path).read()) == [f"{line}\n" for line in texts]


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["title.csv", "rows.jsonlines", "indented.json", "stream.arrow"]), st.data())
def test_a_file_cut_anywhere_gives_a_start_of_its_text_or_a_message(here, name, data):
    content = save(name, FORMS[name]).read_bytes()
    save(name, content[: data.draw(st.integers(20, len(content)))])
    try:
        outcome = text_of(name).removesuffix("\n")
    except InputError as error:
        outcome = str(error)
    assert PLAIN.startswith(outcome) or name in outcome
