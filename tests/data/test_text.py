"""Text files as people save them."""

import gzip
from pathlib import Path
from pydoc_data import topics
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.data import cache, corpus, text, tokenizers
from shardbench.data.sampling import Samples
from shardbench.data.sources import Sources
from shardbench.system.errors import InputError
from support.data import save, text_of, tokenised
from support.experiments import one_run

TEXT = "The café is open.\n\nThe 東京 café is not.\n"


def tokens_of(content, tokenizer="bytes", vocab=256, name="text.txt"):
    Path(name).write_bytes(content)
    cache.build(Sources(Path()).corpus(name, tokenizer, vocab), Path("tokens"))
    return cache.load(Path("tokens"), 1).tolist()


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16"), mtime=0),
    ],
    ids=["plain", "bom", "utf-16", "utf-16-be", "utf-32", "crlf", "cr", "gzip"],
)
@pytest.mark.parametrize("block", [5, 1000])
def test_every_form_gives_the_same_tokens(here, content, block):
    with mock.patch.object(text, "_BLOCK", block):
        assert tokens_of(content) == list(TEXT.encode())


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("Zoë in Köln\n".encode() + b"caf\xe9\n", "a.txt", "line 2: not UTF-8 text"),
        ("Привет, как дела? Это тест.\n".encode("cp1251"), "a.txt", "line 1: not UTF-8 text"),
        ("これは日本語のテキストです。\n".encode("shift_jis"), "a.txt", "line 1: not UTF-8 text"),
        ("no mark".encode("utf-16-le"), "a.txt", "line 1: a NUL byte"),
        (b" \n", "a.txt", "is empty"),
        (gzip.compress(b"cut short" * 99, mtime=0)[:-12], "a.txt.gz", "cannot read"),
    ],
)
def test_what_cannot_be_read_is_refused(here, content, name, message):
    with pytest.raises(InputError, match=message):
        tokens_of(content, name=name)
    assert [path.name for path in here.iterdir()] == [name]


@pytest.mark.parametrize(
    ("sentence", "encoding"),
    [
        ("Öğrenciler güneşli bir günde şehrin eski köprüsünden geçti.", "cp1254"),
        ("Dobrý večer", "Windows-1250"),
        ("Номер был чистый.", "cp1251"),
        ("Größe: 5 €", "windows-1252"),
        ("Perché è così? Non lo so più.", "latin1"),
        ("これは日本語のテキストです。", "Shift_JIS"),
    ],
)
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_a_code_page_is_read_if_it_is_named_and_never_guessed(here, sentence, encoding, name):
    lines = ["Plain words."] * 30 + [sentence]
    whole = "".join(f"{line}\n" for line in lines)
    forms = {"a.txt": whole, "a.csv": f"text\n{whole}"}
    forms["a.jsonl"] = "".join(f'{{"text": "{line}"}}\n' for line in lines)
    save(name, forms[name].encode(encoding))
    with mock.patch.object(text, "_BLOCK", 33):
        run = one_run(data=name, encoding=encoding, seq_len=4)
        assert bytes(tokenised(run.corpus)[0]).decode() == whole
        with pytest.raises(InputError, match=r"line 3[12]: not UTF-8 text .*`encoding`"):
            text_of(name)


def test_each_reading_of_a_file_has_its_own_id_and_tokens(here):
    save("a.txt", "Dobrý večer".encode("cp1250"))
    names = ("cp1250", "Windows-1250", "cp1252", "cp1251")
    runs = [one_run(data="a.txt", encoding=name, seq_len=4) for name in names]
    assert runs[0].id == runs[1].id
    assert len({run.id for run in runs}) == len({run.corpus.key for run in runs}) == 3
    with pytest.raises(InputError, match="expected an encoding"):
        one_run(data="a.txt", encoding="base64")


def test_a_code_page_garbles_no_unicode_file_beside_the_one_that_it_is_meant_for(here):
    settings = {"data": str(save("a.txt", "Un café".encode("cp1252"))), "encoding": "cp1252"}
    for content in ("Un café".encode("utf-16"), "Un café".encode("utf-8-sig")):
        run = one_run(**settings, eval_data=str(save("b.txt", content)), seq_len=4)
        assert [bytes(tokenised(part)[0]).decode() for part in run.corpora] == ["Un café"] * 2
    with pytest.raises(InputError, match=r"b\.txt is UTF-8, which `encoding: cp1252` would garble"):
        one_run(**settings, eval_data=str(save("b.txt", "Un café")), seq_len=4)


def test_words_are_numbered_by_frequency_and_the_rarest_share_zero(here):
    assert tokens_of(b"b a a c a b d", "words", vocab=3) == [2, 1, 1, 0, 1, 2, 0]


def test_a_file_edited_after_planning_is_not_cached_under_its_old_digest(here):
    Path("a.txt").write_text("before")
    corpus = Sources(Path()).corpus("a.txt", "bytes", 256)
    Path("a.txt").write_text("after")
    with pytest.raises(InputError, match="has changed"):
        cache.build(corpus, Path("tokens"))
    assert not Path("tokens").exists()


def test_a_path_may_start_at_the_experiment_unless_that_is_ambiguous(here):
    Path("study").mkdir()
    Path("study/a.txt").write_text("beside")
    assert Sources(Path("study")).corpus("a.txt", "bytes", 256).file == here / "study/a.txt"
    Path("a.txt").write_text("here")
    with pytest.raises(InputError, match="Give the full path"):
        Sources(Path("study")).corpus("a.txt", "bytes", 256)


def test_the_builtin_text_repeats_no_paragraph():
    paragraphs = corpus.builtin_text(Path(topics.__file__)).strip().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_the_builtin_text_is_that_of_the_python_that_planned(here):
    Path("topics.py").write_text("topics = {'b': 'two\\n\\none', 'a': 'one'}")
    with mock.patch.object(topics, "__file__", "topics.py"):
        corpus = Sources(Path()).corpus("builtin", "bytes", 256)
    cache.build(corpus, Path("tokens"))
    assert bytes(cache.load(Path("tokens"), 1).tolist()) == b"one\n\ntwo\n"


@given(st.lists(st.text("ab \n.", max_size=8)))
def test_cutting_between_words_loses_and_splits_nothing(pieces):
    with mock.patch.object(tokenizers, "_PIECE", 5):
        cut = list(tokenizers._between_words(pieces))
        assert cut == list(tokenizers._between_words(["".join(pieces)]))
    assert "".join(cut) == "".join(pieces)
    assert [word for piece in cut for word in piece.split()] == "".join(pieces).split()


@pytest.mark.needs("data")
@pytest.mark.needs("hub")
def test_wikitext_in_pieces_has_the_tokens_of_the_whole(here, real_data):
    file, name = real_data / "wikitext-2/valid.txt", "hf:openai-community/gpt2"
    corpus = Sources(Path()).corpus(str(file), name, 0)
    whole = tokenizers.load(corpus.tokenizer.file).encode(file.read_text()).ids
    assert corpus.vocab == 50257
    assert tokens_of(file.read_bytes(), name) == whole


@given(st.integers(1, 9), st.integers(1, 20), st.integers(0, 99), st.data())
def test_an_epoch_holds_every_window_once_however_it_is_taken(seq_len, windows, seed, data):
    samples = Samples(np.arange(windows * seq_len + 1, dtype=np.uint32), seq_len, seed)
    inputs, targets = samples.take(0, 2 * windows).values()
    assert (targets == inputs + 1).all()
    for epoch in np.split(inputs, 2):
        assert sorted(epoch.flatten()) == list(range(windows * seq_len))
    start = data.draw(st.integers(0, 2 * windows - 1))
    assert (samples.take(start, 1)["input_ids"] == inputs[start]).all()
