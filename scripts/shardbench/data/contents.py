"""Files' contents as the tasks need them: running text, chats, or labelled pairs of questions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from shardbench.data import chats, columns, delimited, formats, table_files, text
from shardbench.data.chat_template import Rendered, Renderer
from shardbench.data.columns import Row, Wanted
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

_ROWS_JUDGED = 100
_FEW_ROWS = 5
_FILE_OR_LINK = re.compile(r"\w+://\S+|[\w/.-]+\.[a-z]{2,4}", re.ASCII)


class Pair(NamedTuple):
    first: str
    second: str
    label: int


@dataclass(frozen=True)
class CorpusReader:
    files: tuple[Path, ...]
    wanted: Wanted
    reading: DataSummary
    encoding: str | None = None

    def prose(self) -> Iterator[str]:
        """Plain files' text. Each file starts a new line."""
        reading = self.reading
        reading.met_format("plain text")
        last = "\n"
        for path in self.files:
            file = InputFile(path, self.encoding)
            self._note_storage(file, is_text=True)
            if not last.endswith("\n"):
                last = "\n"
                reading.rows += 1
                yield last
            # Prose may be one line of any length, as text8 is.
            for last in file.pieces_ending_at(" \n", "a line without a space"):
                reading.rows += last.count("\n")
                reading.met_prose(last)
                yield last
        reading.rows += not last.endswith("\n")

    def texts(self, empty_row: str = "\n") -> Iterator[str]:
        """Tables' text, with each row on a new line."""
        reading = self.reading
        for path, rows in self._tables():
            unjudged = ""  # a file's first cells, until one has a word
            has_words = False
            for where, _, (value,) in rows:
                if not isinstance(value, str):
                    reading.leave_out(where, _why_no_text(value))
                    continue
                reading.rows += 1
                if not value:
                    yield empty_row
                    continue
                if "\r" in value:
                    value = value.replace("\r\n", "\n").replace("\r", "\n")  # noqa: PLW2901
                if not has_words:
                    # The first cell may be a heading, under a title that was taken for the header.
                    may_be_heading = not unjudged and value.isidentifier()
                    # A column such as `document` may only say where the text came from.
                    is_link = not self.wanted[0].is_named and _FILE_OR_LINK.fullmatch(value)
                    has_words = formats.has_words(value) and not may_be_heading and not is_link
                    unjudged += value.strip()[:20] + "\n" if value.strip() else ""
                    reading.met_text(value)
                    if unjudged.count("\n") > _ROWS_JUDGED and not has_words:
                        break
                yield value if value.endswith("\n") else value + "\n"
            if unjudged and not has_words:
                self._refuse_column(path, unjudged.split("\n")[:-1])

    def _refuse_column(self, path: Path, cells: list[str]) -> None:
        """None of `cells` is prose, unless the first is one word above only a few others."""
        if cells[0].isidentifier() and len(cells) <= _FEW_ROWS:
            return
        held = "file names or links" if formats.has_words(cells[-1]) else "numbers"
        raise InputError(
            f"{path}: the column {self.reading.columns[-1]!r} holds {held}, not text "
            f"({', '.join(map(repr, cells[:3]))}). Name the right one with `data_column`"
        )

    def chats(self, renderer: Renderer) -> Iterator[Rendered]:
        for _, rows in self._tables():
            for row in rows:
                try:
                    rendered = renderer.render(chats.of_row(row))
                    if not text.is_unicode(rendered.text):
                        raise chats.UnusableError("no text")
                except chats.UnusableError as error:
                    self.reading.leave_out(row.where, str(error))
                    continue
                self.reading.rows += 1
                self.reading.met_text(rendered.text)
                yield rendered

    def pairs(self) -> Iterator[Pair]:
        """Tables' usable pairs. Each question becomes one line, with single spaces."""
        reading = self.reading
        for path, rows in self._tables():
            for where, _, (*questions, value) in rows:
                first, second = map(_question, questions)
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
                    if not reading.first_sample:
                        reading.met_text(f"{first}\n{second}\nlabel {label:.0f}")
                    yield Pair(first, second, int(label))

    def first_rows(self, count: int) -> list[Row]:
        """The first file's, unchecked."""
        _, rows = next(self._tables())
        return list(islice(rows, count))

    def _tables(self) -> Iterator[tuple[Path, Iterator[Row]]]:
        """Each file's rows. Once they are read, the file is refused if most were left out."""
        total = self.reading
        for path in self.files:
            used, left_out, shown = total.rows, total.left_out, len(total.examples)
            file = InputFile(path, self.encoding)
            file_format = formats.detect(file, self.wanted)
            if file_format == "CSV":
                yield path, delimited.read(file, self.wanted, total)
            elif file_format == "JSON":
                yield path, table_files.json_rows(file, self.wanted, total)
            else:
                yield path, table_files.arrow_rows(file, file_format, self.wanted, total)
            self._note_storage(file, is_text=file_format in ("CSV", "JSON"))
            if len(self.files) > 1:
                total.examples[shown:] = [f"{path.name}, {why}" for why in total.examples[shown:]]
            if total.left_out - left_out > total.rows - used:
                own = DataSummary(
                    left_out=total.left_out - left_out, examples=total.examples[shown:]
                )
                raise InputError(
                    f"{path}: {own.why_left_out()}, and only {total.rows - used:,} can. "
                    "Check its columns"
                )

    def _note_storage(self, file: InputFile, is_text: bool) -> None:
        if is_text and not file.encoding_in_force.startswith("utf-8"):
            self.reading.met_format(file.encoding_in_force)
        if file.compression:
            self.reading.met_format(file.compression)


def _why_no_text(value: object) -> str:
    if isinstance(value, list | dict):
        return 'a list or an object, not text; pandas writes rows with orient="records"'
    return "bytes, not text" if isinstance(value, bytes) else "no text"


def _question(value: object) -> str:
    """The cell's text on one line. It is empty if the cell holds no usable text."""
    if not isinstance(value, str | int):
        return ""
    return " ".join(str(value).split())
