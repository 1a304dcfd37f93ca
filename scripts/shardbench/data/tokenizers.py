"""The tokenizers: bytes, words and any from Hugging Face."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from shardbench.errors import InputError

Tokens = NDArray[np.uint32]
_WORD = re.compile(r"\n|\S+")
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_LONGEST_PIECE = 1 << 22


class Tokenizer(BaseModel, frozen=True):
    kind: Literal["bytes", "words", "hf"]
    digest: str
    vocab: int | None
    """None for `words`, which keeps as many as the model has room for."""
    file: Path | None = None


def load_hf(file: Path) -> Any:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode(tokenizer: Tokenizer, vocab: int, text: Callable[[], Iterable[str]]) -> Iterator[Tokens]:
    """The tokens of a text that comes in pieces. `text` is called once for each pass over it."""
    if tokenizer.kind == "bytes":
        for piece in text():
            yield np.frombuffer(piece.encode(), np.uint8).astype(np.uint32)
    elif tokenizer.file:
        model = load_hf(tokenizer.file)
        for piece in _between_words(text()):
            yield np.array(model.encode(piece, add_special_tokens=False).ids, np.uint32)
    else:
        counts: Counter[str] = Counter()
        for piece in _between_words(text()):
            counts.update(_WORD.findall(piece))
        # Token 0 stands for every word that is too rare to have its own.
        ids = {word: n for n, (word, _) in enumerate(counts.most_common(vocab - 1), 1)}
        for piece in _between_words(text()):
            yield np.array([ids.get(word, 0) for word in _WORD.findall(piece)], np.uint32)


def _between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only before a space between two words, where no token spans the cut."""
    rest = ""
    for piece in pieces:
        rest += piece
        match = _UP_TO_LAST_WORD.match(rest)
        cut = match.end() if match else 0
        if not cut and len(rest) > _LONGEST_PIECE:  # a script without spaces
            cut = rest.rfind("\n") + 1 or len(rest)
        if cut:
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
