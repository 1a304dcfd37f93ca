"""Files that release 0.1.0 read correctly keep their ids and tokens. Those it misread do not."""

import json
from pathlib import Path

import pytest

from shardbench.data import cache
from shardbench.system.files import digest_files
from support.data import save
from support.experiments import one_run, run_folder

FILES = {
    "prose.txt": "The café is open.\r\n\r\nIt is, isn't it?",
    "utf16.txt": "The 東京 café is open.\n".encode("utf-16"),
    "table.csv": 'A title\nid;Text\n1;"One; two"\n\n2;"A ""cell""\nof two lines"\n3;\n4\n',
    "spaced.csv": 'id, text\n1,   "One, two"\n2, " Three"\n3,Four\n',
    "unquoted.csv": 'text\nOne, "two", three\nHe said, "so" and left\nFour, five, six, and more\n',
    "unquoted.tsv": 'id\ttext\n1\t"One" two\n2\t "Three"\n3\t"Four" \n4\t"Five"\n5\t"Six\n',
    "keys.jsonl": '{"text": "One"}\n\n'
    '{"Content": "Two\\r\\n"}\n{"text": 3}\n{"text": ""}\nbroken\n',
    "alpaca.jsonl": '{"instruction": "Say", "output": "So", "text": "Say: So, so"}\n',
    "pairs.tsv": 'question1\tquestion2\tlabel\n"Open\tb\t1\nc\td\t0\n5"\te\tyes\n',
    "pairs.txt": "Pairs\nsentence1,sentence2,label\nIs it?,It is,1\n",
    "title.csv": "Content,\n\nid,text\n0,The first row\n1,The second\n2,The third\n",
    "rows.jsonlines": '{"text": "The first row"}\n',
    "export.txt": "id\ttext\n0\tThe first row\n1\tThe second\n",
    "nested.jsonl": '{"text": "[{\\"role\\": \\"assistant\\", \\"content\\": \\"So\\"}]"}\n',
}
# What that release gave: the run id, the key in the cache, and the digest of the tokens.
RELEASED = {
    "prose.txt": ("b9ae5dac44bebfc7", "ac452c1a5762b7f9", "abd02ffdd05c95c6"),
    "utf16.txt": ("55ed71da70b8c620", "888eab16e118903b", "116cd9b6694147f2"),
    "table.csv": ("3ad459dc8dcc3741", "b5484917e7e69e0a", "a3b0ebbbf8887923"),
    "spaced.csv": ("98e73213b50207a9", "7752d7253775890b", "4e0cfbeab0dce4e0"),
    "unquoted.csv": ("5f718b02d889b5fd", "60166fa791cfd30f", "a9599d60e696275c"),
    "unquoted.tsv": ("f76e4b9828c57e84", "5d6aba5ff8321acc", "2f61fc4ccc85c8eb"),
    "keys.jsonl": ("e3b16eeb2c3b1e67", "79a30bc9796a19dc", "de87da2f22125b81"),
    "alpaca.jsonl": ("bbe1f4f1c7484277", "4edd81fa659146c0", "1d677ea219f1494f"),
    "pairs.tsv": ("df7dc8ef53f8b9ae", "7dfac530cdede213", "570c32b2aed0b8c1"),
    "pairs.txt": ("ea053ceec284eb3e", "46fe1bd7ddc37c58", "cf497bab9a37e1a4"),
    "title.csv": ("6a5e8c7a2754aa8a", "b7a4a8ad3ae6661f", "dcbe4cbf8aa28fb4"),
    "rows.jsonlines": ("d27490918991d423", "b527d67657c6ad03", "3fd84c426de694bb"),
    "export.txt": ("0464581c8154fc7f", "be80f0feaf528d4f", "f577712badb6fefd"),
    "nested.jsonl": ("b688558ef9033279", "694e1224ef1c0dee", "5f198ca232c623a7"),
}
MISREAD = ("title.csv", "rows.jsonlines", "export.txt", "nested.jsonl")


def outcome(name, **settings):
    task = "qqp" if name.startswith("pairs") else "lm"
    run = one_run(data=str(save(name, FILES[name])), task=task, seq_len=4, **settings)
    cache.build(run.corpus, Path("c.tokens"))
    return run.id, run.corpus.key, digest_files([Path("c.tokens")])


@pytest.mark.parametrize("name", [name for name in FILES if name not in MISREAD])
def test_a_file_that_was_read_correctly_keeps_its_id_and_its_tokens(here, name):
    assert outcome(name) == RELEASED[name]


@pytest.mark.parametrize("name", MISREAD)
def test_a_file_that_was_misread_finds_neither_its_old_run_nor_its_old_tokens(here, name):
    assert set(outcome(name)).isdisjoint(RELEASED[name])


def test_a_table_that_is_meant_as_text_gets_its_old_id_back(here):
    assert outcome("export.txt", data_as_text=True) == RELEASED["export.txt"]


@pytest.mark.parametrize("name", ["prose.txt", "table.csv", "pairs.tsv", "pairs.txt"])
def test_a_settings_file_of_that_release_keeps_its_id(here, name):
    """It did not say what the files hold."""
    task = "qqp" if name.startswith("pairs") else "lm"
    folder = run_folder(one_run(data=str(save(name, FILES[name])), task=task, seq_len=4))
    stored = json.loads(folder.settings.read_text())
    del stored["corpus"]["layout"]
    folder.settings.write_text(json.dumps(stored))
    assert folder.read_run().id == RELEASED[name][0]
