"""A run's data files: what identifies them, and their contents as text, chats or labelled pairs."""

import re
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from shardbench.data import chat_template, chats, columns, formats, text
from shardbench.data.chat_template import ChatTemplate, Rendered
from shardbench.data.columns import Row, Wanted
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.data.tokenizers import Encoder, Tokenizer
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files, digest_value

_ROWS_JUDGED = 100
_FEW_ROWS = 5
_FILE_OR_LINK = re.compile(r"\w+://\S+|[\w/.-]+\.[a-z]{2,4}", re.ASCII)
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
        if self.named_columns:
            return (columns.named(self.named_columns),)
        if self.content == "pairs":
            return (columns.PAIRS,)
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
    is_cut_into_records: bool = False
    """For padded batches of a text, which otherwise runs on. See `records`."""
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
    def has_records(self) -> bool:
        """Whether its samples hold whole records, and not windows of a running text."""
        return PACKED in self.corrections or self.is_cut_into_records

    @property
    def identity(self) -> list[object]:
        """What, beside the settings, decides the tokens.

        It is part of run ids. So it stays what it was for any file that gives the tokens it gave,
        and must differ for one that is now read in another way.
        """
        parts: list[object] = [self.digest, self.tokenizer.digest]
        content = self.layout.content
        if content == "texts" or (content == "pairs" and has_table_suffix(self.file)):
            parts.append(self.empty_row)
        if content == "chats":
            parts += ["chats", self.chat_template and self.chat_template.model_dump()]
        if self.layout.named_columns:
            parts.append(self.layout.named_columns)
        if self.layout.below_title:
            parts.append("below a title")
        if self.encoding not in (None, "utf-8", "cp1252"):  # ids have always stood for these two
            parts.append(self.encoding)
        if self.is_cut_into_records:
            parts.append("cut into records")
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

    def encoder(self) -> Encoder:
        source = self.words_from or self
        return Encoder(self.tokenizer, self.vocab, source.read, source.has_records)

    def read(self, reading: DataSummary | None = None) -> Iterator[str]:
        """All its text, in pieces."""
        reading = reading or DataSummary()
        if self.builtin:
            whole = builtin_text(self.file)
            reading.met_format("built-in text")
            reading.met_text(whole)
            reading.rows = whole.count("\n")
            return iter([whole])
        match self.layout.content:
            case "prose":
                return self._prose(reading)
            case "texts":
                return self._texts(reading)
            case "chats":
                return (chat.text for chat in self.chats(reading))
            case "pairs":
                return (f"{first}\n{second}\n" for first, second, _ in self.pairs(reading))

    def records(self, reading: DataSummary) -> Iterator[Rendered]:
        """Chats, a table's rows, the built-in text's paragraphs, or a plain file's lines."""
        if self.layout.content == "chats":
            return self.chats(reading)
        if self.builtin:
            texts = (part for whole in self.read(reading) for part in whole.split("\n\n"))
        elif self.layout.content == "prose":
            pieces = self._prose(reading, in_whole_lines=True)
            texts = (line for piece in pieces for line in piece.split("\n"))
        else:
            texts = (row for row in self._texts(reading))
        return (Rendered.unmasked(own.removesuffix("\n") + "\n") for own in texts if own.strip())

    def _prose(self, reading: DataSummary, in_whole_lines: bool = False) -> Iterator[str]:
        """Plain files' text. Each file starts a new line."""
        last = "\n"
        # Running prose may be one line of any length, as text8 is.
        breaks = ("\n", "a line") if in_whole_lines else (" \n", "a line without a space")
        for path in self.files:
            file = InputFile(path, self.encoding)
            reading.met_file(file, "plain text")
            if not last.endswith("\n"):
                last = "\n"
                reading.rows += 1
                yield last
            for last in file.pieces_ending_at(*breaks):
                reading.rows += last.count("\n")
                reading.met_text(last, continues=True)
                yield last
        reading.rows += not last.endswith("\n")

    def _texts(self, reading: DataSummary) -> Iterator[str]:
        """Tables' text, with each row on a new line."""
        for path, rows in self._tables(reading):
            first_cells: list[str] = []  # until one has a word
            has_words = False
            for where, cells in rows:
                value = cells["text"]
                if isinstance(value, list | dict):
                    why = 'a list or an object, not text; pandas writes rows with orient="records"'
                    reading.leave_out(where, why)
                    continue
                if not isinstance(value, str):
                    why = "bytes, not text" if isinstance(value, bytes) else "no text"
                    reading.leave_out(where, why)
                    continue
                reading.rows += 1
                cell = value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
                if not has_words and cell.strip():
                    # The first cell may be a heading, under a title that was taken for the header.
                    may_be_heading = not first_cells and cell.isidentifier()
                    # A column such as `document` may only say where the text came from.
                    is_link = not self.layout.named_columns and _FILE_OR_LINK.fullmatch(cell)
                    has_words = formats.has_words(cell) and not may_be_heading and not is_link
                    first_cells.append(cell.strip()[:20])
                    reading.met_text(cell)
                    if len(first_cells) > _ROWS_JUDGED and not has_words:
                        break
                yield cell.removesuffix("\n") + "\n" if cell else self.empty_row

            if has_words or not first_cells:
                continue
            # One word above only a few other cells may be text after all.
            if len(first_cells) > _FEW_ROWS or not first_cells[0].isidentifier():
                held = "file names or links" if formats.has_words(first_cells[-1]) else "numbers"
                examples = ", ".join(map(repr, first_cells[:3]))
                raise InputError(
                    f"{path}: the column {reading.columns[-1]!r} holds {held}, not text "
                    f"({examples}). Name the right one with `data_column`"
                )

    def chats(self, reading: DataSummary) -> Iterator[Rendered]:
        for _, rows in self._tables(reading):
            for where, cells in rows:
                try:
                    chat = chats.of_row(cells)
                    rendered = chat_template.render(chat, self.chat_template, self.answers_only)
                    if not text.is_unicode(rendered.text):
                        raise chats.UnusableError("no text")
                except chats.UnusableError as error:
                    reading.leave_out(where, str(error))
                    continue
                reading.rows += 1
                reading.met_text(rendered.text)
                yield rendered

    def pairs(self, reading: DataSummary) -> Iterator[tuple[str, str, int]]:
        """Two questions and their label. Each question becomes one line, with single spaces."""
        for path, rows in self._tables(reading):
            for where, cells in rows:
                *questions, value = cells.values()
                questions = [str(own) if isinstance(own, str | int) else "" for own in questions]
                first, second = (" ".join(question.split()) for question in questions)
                label = columns.number(value)
                if label is None:
                    why = f"the label is {str(value)[:20]!r}" if value else "no label"
                    reading.leave_out(where, why)
                elif label not in (0, 1):
                    message = f"{path}, {where}: the label {value!r} is neither 0 nor 1"
                    if label == -1:
                        message += ". GLUE's test split has no labels; use its validation split"
                    raise InputError(message)
                elif not first or not second:
                    reading.leave_out(where, "an empty question")
                else:
                    reading.rows += 1
                    reading.met_text(f"{first}\n{second}\nlabel {label:.0f}")
                    yield first, second, int(label)

    def _tables(self, reading: DataSummary) -> Iterator[tuple[Path, Iterator[Row]]]:
        """Each file's rows. Once they are read, the file is refused if most were left out."""
        for path in self.files:
            used, left_out, shown = reading.rows, reading.left_out, len(reading.examples)
            yield path, formats.rows(InputFile(path, self.encoding), self.layout.wanted, reading)
            used, left_out = reading.rows - used, reading.left_out - left_out
            if self.later_files:
                reading.examples[shown:] = [f"{path.name}, {x}" for x in reading.examples[shown:]]
            if left_out > used:
                why = DataSummary(left_out=left_out, examples=reading.examples[shown:]).why_left_out
                raise InputError(f"{path}: {why}, and only {used:,} can. Check its columns")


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
