"""Opens a user's file, compressed or not, and turns its bytes into text, a piece at a time.

No code page is guessed. Nearly any bytes are valid in each of them, so a wrong guess would garble
the text without an error.
"""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from io import IncrementalNewlineDecoder
from itertools import chain
from pathlib import Path
from typing import IO, Any

from shardbench.system.errors import InputError

LONGEST_LINE = 1 << 26
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_BLOCK = 1 << 18
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # begins like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_ADVICE = (
    "Save it as UTF-8. For a data file you may instead set `encoding` to the one that it has, "
    "such as cp1252 for Western Windows"
)


def decode(blocks: Iterator[bytes], path: Path, encoding: str | None = None) -> Iterator[str]:
    """The one place where a user's bytes become text, with every line ending as \\n."""
    first = next(blocks, b"")
    encoding = _encoding_of(first, encoding)
    newlines = IncrementalNewlineDecoder(None, translate=True)
    line = 1
    try:
        for piece in codecs.iterdecode(chain([first], blocks), encoding):
            text = newlines.decode(piece)
            if "\0" in text:
                line += text[: text.index("\0")].count("\n")
                raise InputError(
                    f"{path}, line {line}: a NUL byte. The file is not text, or is UTF-16 "
                    f"without a byte-order mark. {_ADVICE}"
                )
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].count(b"\n")
            cause = f"byte 0x{error.object[error.start]:02x}"
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"{path}, line {line}: not {name} text ({cause}). {_ADVICE}") from None
    yield newlines.decode("", final=True)


def _encoding_of(start: bytes, setting: str | None) -> str:
    """A byte-order mark says more about its file than a setting for all files does."""
    for bom, encoding in _BOMS.items():
        if start.startswith(bom):
            return encoding
    return setting or "utf-8"


def _open_with_arrow(codec: str, path: Path) -> Any:
    import pyarrow as pa

    return pa.input_stream(path.open("rb"), compression=codec)


# No one library has them all: pyarrow lacks xz, and fsspec needs further packages for the last two.
_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    "gz": ("gzip", gzip.open),
    "bz2": ("bzip2", bz2.open),
    "xz": ("xz", lzma.open),
    "zst": ("Zstandard", partial(_open_with_arrow, "zstd")),
    "lz4": ("LZ4", partial(_open_with_arrow, "lz4")),
}


class InputFile:
    """Its first bytes tell its compression, since names can lie. `encoding` is the setting."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        import filetype

        self.path = path
        self.compression: str | None = None
        self._open: Callable[[Path], Any] = partial(open, mode="rb")
        with self.opened() as file:
            kind = filetype.archive_match(file.read(8192))
        if kind and kind.extension in _COMPRESSIONS:
            self.compression, self._open = _COMPRESSIONS[kind.extension]
        with self.opened() as file:
            self.start = file.read(8192)
        self.encoding = _encoding_of(self.start, encoding)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        """The uncompressed bytes. A file that is damaged or cut short raises an InputError."""
        try:
            with self._open(self.path) as file:
                yield file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"cannot read {self}: {error}") from None

    def pieces(self) -> Iterator[str]:
        with self.opened() as file:
            yield from decode(iter(partial(file.read, _BLOCK), b""), self.path, self.encoding)

    def read(self) -> str:
        return "".join(self.pieces())

    @cached_property
    def head(self) -> str:
        """The start of the text, enough to tell what it is."""
        head = ""
        for piece in self.pieces():
            head += piece
            if len(head) >= 1 << 16:
                break
        return head

    def lines(self) -> Iterator[str]:
        """Without their ends. Other breaks than \\n, such as U+2028, are part of a line."""
        for piece in self.pieces_ending_at("\n", "a line"):
            yield from piece.removesuffix("\n").split("\n")

    def pieces_ending_at(self, breaks: str, unit: str) -> Iterator[str]:
        """The text, cut only after one of `breaks`. `unit` names what lies between two."""
        unfinished: list[str] = []
        length = 0
        for piece in self.pieces():
            end = 1 + max(map(piece.rfind, breaks))
            if end:
                yield "".join([*unfinished, piece[:end]])
                unfinished, length = [], 0
            unfinished.append(piece[end:])
            length += len(piece) - end
            if length > LONGEST_LINE:
                raise self.too_long(unit)
        if length:
            yield "".join(unfinished)

    def too_long(self, unit: str) -> InputError:
        return InputError(
            f"{self} has {unit} that is longer than the limit of {LONGEST_LINE >> 20} MiB. "
            "Split it into several"
        )

    def refuse_wrong_encoding(self) -> None:
        """`encoding` holds for all data files of a run, and would garble one that is UTF-8."""
        if self.encoding.startswith("utf"):
            return
        try:
            other_than_ascii = sum(not piece.isascii() for piece in InputFile(self.path).pieces())
        except InputError:
            return
        if other_than_ascii:
            raise InputError(
                f"{self} is UTF-8, which `encoding: {self.encoding}` would garble. Save all data "
                "files as UTF-8, and leave that setting out"
            )


def suffix(path: Path) -> str:
    """The suffix before a compression's, in lower case."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


def is_unicode(value: str) -> bool:
    """False for half of a surrogate pair, which JSON can spell and UTF-8 cannot encode."""
    try:
        value.encode()
    except UnicodeEncodeError:
        return False
    return True
