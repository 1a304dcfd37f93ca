"""Data files, and the way to read and tokenise them."""

import runpy
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from shardbench.data import columns
from shardbench.data.chat_template import ChatTemplate, Rendered, Renderer
from shardbench.data.columns import Wanted
from shardbench.data.contents import CorpusReader
from shardbench.data.reading import DataSummary
from shardbench.data.tokenizers import Encoder, Tokenizer
from shardbench.system.files import digest_files, digest_value

# Stored run ids depend on this list, so it never changes.
_FIRST_TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")

PACKED, RUNNING_CHATS = "whole records", "chats as running text"
"""The `corrections` of a corpus of chats: one or the other."""

Content = Literal["prose", "texts", "chats", "pairs"]
"""Plain text, or what a table's rows hold."""


def has_table_suffix(file: Path) -> bool:
    return Path(file.name.lower().removesuffix(".gz")).suffix in _FIRST_TABLE_SUFFIXES


class DataLayout(BaseModel, frozen=True):
    """What planning found in the files."""

    content: Content
    named_columns: tuple[str, ...] = ()
    """Those of `data_column`, if they are what is read."""
    below_title: bool = False

    @property
    def wanted(self) -> Wanted:
        names = self.named_columns
        if self.content == "pairs":
            return (columns.named(columns.PAIRS, names) if names else columns.PAIRS,)
        if names:
            return (columns.named(columns.TEXT if len(names) == 1 else columns.PROMPT, names),)
        return (*columns.CHATS, columns.TEXT) if self.content == "chats" else (columns.TEXT,)


class Corpus(BaseModel, frozen=True):
    file: Path
    later_files: tuple[Path, ...] = ()
    """The shards after the first."""
    builtin: bool
    digest: str
    layout: DataLayout
    encoding: str | None = None
    tokenizer: Tokenizer
    vocab: int
    pair_length: int | None = None
    """For labelled pairs, the tokens to which each is cut or padded. None for running text."""
    empty_row: str = "\n"
    chat_template: ChatTemplate | None = None
    answers_only: bool = False
    corrections: tuple[str, ...] = ()
    """Sets its id apart from those under which earlier releases read the same files otherwise."""
    words_from: "Corpus | None" = None
    """The training data, where that decides the tokenizer's vocabulary."""

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.file, *self.later_files)

    @property
    def name(self) -> str:
        """For messages."""
        more = f" and {len(self.later_files):,} more file(s)" if self.later_files else ""
        return f"{self.file}{more}"

    @property
    def content(self) -> Content:
        return self.layout.content

    @property
    def is_packed(self) -> bool:
        """Whether its samples hold whole records, and not windows of a running text."""
        return PACKED in self.corrections

    @property
    def identity(self) -> list[object]:
        """What, beside the settings, decides the tokens.

        It is part of run ids. So it stays what it was for any file that gives the tokens it gave,
        and must differ for one that is now read in another way.
        """
        parts: list[object] = [self.digest, self.tokenizer.digest]
        if self.content == "texts" or (self.content == "pairs" and has_table_suffix(self.file)):
            parts.append(self.empty_row)
        if self.content == "chats":
            parts += ["chats", self.chat_template and self.chat_template.model_dump()]
        if self.layout.named_columns:
            parts.append(self.layout.named_columns)
        if self.layout.below_title:
            parts.append("below a title")
        if self.encoding not in (None, "utf-8", "cp1252"):  # ids have always stood for these two
            parts.append(self.encoding)
        return [*parts, *self.corrections]

    @property
    def key(self) -> str:
        """Names the tokens in the cache."""
        parts = [*self.identity, self.vocab]
        if self.pair_length:
            parts.append(self.pair_length)
        if self.words_from:
            parts.append(self.words_from.key)
        if self.answers_only:
            parts.append("answers only")
        return digest_value(parts)

    def contents(self, reading: DataSummary) -> CorpusReader:
        return CorpusReader(self.files, self.layout.wanted, reading, self.encoding)

    def chats(self, reading: DataSummary) -> Iterator[Rendered]:
        return self.contents(reading).chats(Renderer(self.chat_template, self.answers_only))

    def read(self, reading: DataSummary | None = None) -> Iterable[str]:
        """All its text, in pieces."""
        reading = reading or DataSummary()
        if self.builtin:
            whole = builtin_text(self.file)
            reading.met_format("built-in text")
            reading.met_text(whole)
            reading.rows = whole.count("\n")
            return [whole]
        if self.content == "pairs":
            return (f"{pair.first}\n{pair.second}\n" for pair in self.contents(reading).pairs())
        if self.content == "chats":
            return (chat.text for chat in self.chats(reading))
        if self.content == "texts":
            return self.contents(reading).texts(self.empty_row)
        return self.contents(reading).prose()

    def encoder(self) -> Encoder:
        source = self.words_from or self
        return Encoder(self.tokenizer, self.vocab, source.read, source.is_packed)


def builtin_file() -> Path:
    """A job may run under another Python, with another text, so the plan names this one's file."""
    from pydoc_data import topics

    return Path(topics.__file__)


def builtin_text(file: Path) -> str:
    """Python's language reference, without the paragraphs that its topics repeat."""
    topics: dict[str, str] = runpy.run_path(str(file))["topics"]
    paragraphs = []
    for name in sorted(topics):
        for paragraph in topics[name].split("\n\n"):
            if paragraph.strip():
                paragraphs.append(paragraph.strip("\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def digest_text(files: Sequence[Path], builtin: bool = False) -> str:
    if builtin:
        return digest_value(builtin_text(files[0]))
    digests = [digest_files([file]) for file in files]
    return digests[0] if len(digests) == 1 else digest_value(digests)
