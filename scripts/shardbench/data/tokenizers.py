"""The tokenizers: bytes, words and any from Hugging Face."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from shardbench.data import tokenizer_files
from shardbench.data.chat_template import Rendered

T = TypeVar("T")
Tokens = NDArray[np.uint32]
PROMPT = np.uint32(1 << 31)
"""The bit that marks a token on which no loss is taken."""
_WORD = re.compile(r"\n|\S+")
_UP_TO_LAST_WORD = re.compile(r".*\w(?= \w)", re.DOTALL)
_PIECE = 1 << 16
_LONGEST_PIECE = 1 << 22
_PIECES_AT_ONCE = 16
_MOST_WORDS_COUNTED = 1_000_000


class Tokenizer(BaseModel, frozen=True):
    kind: Literal["bytes", "words", "hf"]
    digest: str
    vocab: int | None
    """None for `words`, which keeps as many as the model has room for."""
    file: Path | None = None
    mask: int | None = None
    """The token for a masked position. If None, the first id after the vocabulary is used."""
    lowercase: bool = False
    """Only for a WordPiece vocabulary, which does not say so itself."""


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while batch := list(islice(source, size)):
        yield batch


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, vocab: int, text: Callable[[], Iterable[str]], is_packed: bool
    ) -> None:
        """`words` takes its vocabulary from `text`, which is called once for each pass over it."""
        self._hf_tokenizer = None
        if tokenizer.file:
            self._hf_tokenizer = tokenizer_files.load(tokenizer.file, tokenizer.lowercase)
        self._word_ids = None
        if tokenizer.kind == "words":
            # Token 0 stands for every word that is too rare to have its own.
            counts = _count_words(text, vocab - 1)
            if is_packed:  # the order of records must not decide between words that tie
                counts = Counter(dict(sorted(counts.items())))
            ranked = enumerate(counts.most_common(vocab - 1), 1)
            self._word_ids = {word: token for token, (word, _) in ranked}

    def each(self, texts: list[str]) -> list[Tokens]:
        """The tokens of each text by itself."""
        if self._hf_tokenizer:
            encodings = self._hf_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return [np.array(encoding.ids, np.uint32) for encoding in encodings]
        if self._word_ids is not None:
            ids = ([self._word_ids.get(word, 0) for word in _WORD.findall(text)] for text in texts)
            return [np.array(own, np.uint32) for own in ids]
        return [np.frombuffer(text.encode(), np.uint8).astype(np.uint32) for text in texts]

    def chats(self, chats: list[Rendered]) -> list[Tokens]:
        """The tokens of each chat. Those that are not trained on have the bit `PROMPT` set."""
        texts = [chat.text for chat in chats]
        if not any(chat.is_masked for chat in chats):
            return self.each(texts)  # which is faster, without the tokens' offsets
        if not self._hf_tokenizer:
            return [self._by_parts(chat) for chat in chats]
        # A subword may span an answer's edge, so the text is encoded whole.
        encodings = self._hf_tokenizer.encode_batch(texts, add_special_tokens=False)
        marked = []
        for chat, encoding in zip(chats, encodings, strict=True):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            # A tokenizer may trim a space's offsets to nothing, at the space's end.
            starts = np.minimum(starts, ends - 1)
            is_prompt = np.full(len(starts), chat.is_masked)
            for start, end in chat.trained:
                is_prompt[(ends > start) & (starts < end)] = False
            marked.append(np.array(encoding.ids, np.uint32) | is_prompt * PROMPT)
        return marked

    def _by_parts(self, chat: Rendered) -> Tokens:
        parts, done = [], 0
        for start, end in chat.trained:
            prompt, answer = self.each([chat.text[done:start], chat.text[start:end]])
            parts += [prompt | PROMPT, answer]
            done = end
        (rest,) = self.each([chat.text[done:]])
        return np.concatenate([*parts, rest | PROMPT])

    def running(self, text: Iterable[str]) -> Iterator[Tokens]:
        """The tokens of one text that comes in pieces."""
        if not self._hf_tokenizer and self._word_ids is None:  # bytes may be cut anywhere
            for piece in _equal_pieces(text):
                yield from self.each([piece])
            return
        pieces = _between_words(text)
        # Some tokenizers, such as Llama's, put a space before every text, and so each piece.
        whole, first, spaced, bare = map(list, self.each(["a a", "a", " a", "a"]))
        if whole != first + spaced and whole == first + bare:
            pieces = chain(islice(pieces, 1), (piece.removeprefix(" ") for piece in pieces))
        for batch in batches(pieces, _PIECES_AT_ONCE):
            yield np.concatenate(self.each(batch))


def _count_words(text: Callable[[], Iterable[str]], count: int) -> Counter[str]:
    """At least the `count` most frequent. To bound memory, a first pass may only find them."""
    limit = max(_MOST_WORDS_COUNTED, 8 * count)
    counts: Counter[str] = Counter()
    pruned = False
    for piece in _between_words(text()):
        counts.update(_WORD.findall(piece))
        if len(counts) > limit:
            # The summary of Misra and Gries: lower all counts alike, and drop those that reach 0.
            floor = heapq.nlargest(limit // 2, counts.values())[-1]
            counts = Counter({word: n - floor for word, n in counts.items() if n > floor})
            pruned = True
    if pruned:  # the lowered counts are not exact, so the candidates are counted again
        candidates = counts
        counts = Counter()
        for piece in _between_words(text()):
            counts.update(word for word in _WORD.findall(piece) if word in candidates)
    return counts


def _equal_pieces(pieces: Iterable[str]) -> Iterator[str]:
    """The same text in pieces of one length, so that no cut depends on how it was stored."""
    pending: list[str] = []
    length = 0
    for piece in pieces:
        pending.append(piece)
        length += len(piece)
        if length >= _PIECE:
            text = "".join(pending)
            end = length - length % _PIECE
            for start in range(0, end, _PIECE):
                yield text[start : start + _PIECE]
            pending = [text[end:]]
            length -= end
    yield "".join(pending)


def _between_words(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut only before a space between two words, where no token spans the cut."""
    rest = ""
    for piece in _equal_pieces(pieces):
        match = _UP_TO_LAST_WORD.match(piece)
        cut = len(rest) + match.end() if match else 0
        rest += piece
        if not cut and len(rest) > _LONGEST_PIECE:  # a script without spaces
            cut = rest.rfind("\n") + 1 if "\n" in rest else len(rest)
        if cut:
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest
