"""Tells what a file is, from its name and its start, so that only prose is read as prose."""

import re
from collections.abc import Iterator
from typing import Literal

from shardbench.data import columns, delimited, table_files, text
from shardbench.data.columns import Row, Wanted
from shardbench.data.reading import DataSummary
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError

Format = Literal["plain text", "CSV", "JSON", "Parquet", "Arrow"]

BY_SUFFIX: dict[str, Format] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson", ".jsonlines"), "JSON"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
PROSE_SUFFIXES = (".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_ANY_COLUMNS = (columns.TEXT, columns.PAIRS, *columns.CHATS)
_POINTERS = {
    "version https://git-lfs.github.com/spec/": "a Git LFS pointer, not the data: `git lfs pull`",
    "/annex/objects/": "a git-annex pointer, not the data: `git annex get`",
}
_DOCUMENTS = {
    "a web page (HTML)": r"<!doctype\s+html|<html[\s>]",
    "XML": r"<\?xml\s",
    "a PDF document": r"%pdf-\d",
    "an RTF document": r"\{\\rtf\d",
    "a PostScript document": r"%!ps",
}
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_JSON_START = re.compile(rf"(\[\s*)*\{{\s*{_STRING}\s*:|(\[\s*)+{_STRING}\s*,\s*[\"\[{{]")
# A whole record, as JSON or as Python prints it, or a line of an indented one.
_JSON_LINE = re.compile(rf"""\s*(\{{\s*["'].*\}},?|{_STRING}\s*:.*|[]\[{{}}],?)\s*""")
_LETTER = re.compile(r"[^\W\d_]")
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_SEPARATOR = re.compile(r"[\x01\x1f]")  # Hive's, and ASCII's own
_AS_TEXT = "To train on it as it is, set `data_as_text: true`"


def rows(file: InputFile, wanted: Wanted, reading: DataSummary) -> Iterator[Row]:
    """A table's, whatever its format."""
    file_format = detect(file, wanted)
    if file_format == "CSV":
        return delimited.read(file, wanted, reading)
    if file_format == "JSON":
        return table_files.json_rows(file, wanted, reading)
    return table_files.arrow_rows(file, file_format, wanted, reading)


def detect(file: InputFile, wanted: Wanted, as_text: bool = False) -> Format:
    """The file's format, or an InputError that names what it is instead."""
    if file.start.startswith(b"PAR1\x15"):
        return "Parquet"
    if file.start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "Arrow"
    try:
        head = file.head
    except InputError:
        _refuse_binary(file)
        raise

    content = head.lstrip()
    for signature, meaning in _POINTERS.items():
        if content.startswith(signature):
            raise InputError(f"{file} is {meaning} fetches that")
    if as_text:
        return "plain text"
    for meaning, signature in _DOCUMENTS.items():
        if re.match(signature, content, re.IGNORECASE):
            raise InputError(f"{file} is {meaning}, not plain text or a table. {_AS_TEXT}")
    if _JSON_START.match(content):
        return "JSON"
    if text.suffix(file.path) in BY_SUFFIX:
        return BY_SUFFIX[text.suffix(file.path)]

    # The suffix says nothing, so the first lines decide.
    lines = head.split("\n")
    filled_lines = [line for line in lines[:100] if line.strip()]
    if sum(bool(_JSON_LINE.fullmatch(line)) for line in filled_lines) > len(filled_lines) / 2:
        return "JSON"
    if wanted[0].is_named or wanted[0].are_pairs or _has_header(file):
        return "CSV"
    if delimited.regular_rows(lines):  # its reader will say which columns it lacks
        return "CSV"
    if len(filled_lines) > 2 and all(_SEPARATOR.search(line) for line in filled_lines[:-1]):
        raise InputError(f"{file} separates its cells with a control character. Save it as CSV")
    if len(_CONTROL.findall(head)) > len(head) / 20:
        raise InputError(f"{file} is full of control characters, so it is not text. {_AS_TEXT}")
    if filled_lines and not has_words(head):
        raise InputError(f"{file} holds only numbers and signs, not words. {_AS_TEXT}")
    return "plain text"


def _refuse_binary(file: InputFile) -> None:
    """Names the format of a file that cannot be decoded, if it is a known one."""
    import filetype

    by_name = BY_SUFFIX.get(text.suffix(file.path))
    if by_name in ("Parquet", "Arrow"):
        raise InputError(f"cannot read {file} as {by_name}: its start is damaged")
    # Some signatures are two letters, so they are asked only of what is not text.
    is_binary = b"\0" in file.start or file.start.startswith(b"%PDF")
    kind = filetype.guess(file.start) if is_binary else None
    if kind is None:
        return
    name, suffix = kind.extension, file.path.suffix.lower().removeprefix(".")
    if suffix in ("xlsx", "xlsm", "xls", "ods") or name in ("xlsx", "xls", "ods"):
        raise InputError(f"{file} is a spreadsheet ({suffix or name}). Save its sheet as CSV")
    if name in ("zip", "tar", "7z", "rar"):
        raise InputError(f"{file} is a {name} archive. Unpack it, and name the folder")
    raise InputError(
        f"{file} is a file of the format {name} ({kind.mime}). Valid: plain text, CSV, TSV, JSON, "
        "Parquet and Arrow"
    )


def _has_header(file: InputFile) -> bool:
    try:
        found = delimited.find_header(file, _ANY_COLUMNS)
    except InputError:  # two columns for one purpose, or a sentence such as "Text, content, form"
        return False
    if found is None:
        return False
    if delimited.filled(found.headings) > 1:
        return delimited.has_rows(found, file.head.split("\n"))
    # A book may begin with the line "Content", but a table of one column says "text".
    if text.suffix(file.path) in (*PROSE_SUFFIXES, ""):
        return found.line == 1 and found.match.headings == ["text"]
    return found.line == 1


def has_words(sample: str) -> bool:
    return bool(_LETTER.search(sample))
