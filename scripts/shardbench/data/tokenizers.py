"""The tokenizers: bytes, words, and any of Hugging Face's, from a folder or the hub."""

import heapq
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from shardbench.data import hub
from shardbench.data.chat_template import ChatTemplate, Rendered
from shardbench.data.hub import Locate
from shardbench.data.text import InputFile
from shardbench.system.errors import InputError
from shardbench.system.files import digest_files, digest_value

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
_NEVER_IN_UTF8 = 0xFF  # so this byte is free to be the mask token
_BERTS_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
# Some templates write today's date, which would change the tokens from day to day.
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)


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


def find(name: str, locate: Locate) -> Tokenizer:
    """The tokenizer that the setting names. A model's is its tokenizer.json, or else vocab.txt."""
    if name == "bytes":
        return Tokenizer(kind="bytes", digest=name, vocab=256, mask=_NEVER_IN_UTF8)
    if name == "words":
        return Tokenizer(kind="words", digest=name, vocab=None)
    source = name.removeprefix("hf:")
    file = locate(source)
    if file is None and source.lower().endswith((".txt", ".json")):
        raise InputError(f"tokenizer: no file {source!r} here or beside the experiment")
    if file is None or file.is_dir():
        file = _file(source, locate, "tokenizer.json") or _file(source, locate, "vocab.txt")
    if file is None:
        raise InputError(
            f"{source} has no tokenizer.json and no vocab.txt. Set `tokenizer:` to hf:<a model "
            "that has one>, or to bytes"
        )

    digest, lowercase = digest_files([file]), False
    if file.suffix.lower() == ".txt":
        words = (token for token in _vocabulary(file) if token[0] not in "[<")
        has_capitals = any(re.search("[A-Z]", word) for word in words)
        config = _config(source, locate, "tokenizer_config.json")
        lowercase = bool(config.get("do_lower_case", not has_capitals))
        digest = digest_value([digest, lowercase])
    ids = load(file, lowercase).get_vocab()
    vocab, mask = max(ids.values()) + 1, ids.get("[MASK]", ids.get("<mask>"))
    return Tokenizer(
        kind="hf", digest=digest, lowercase=lowercase, vocab=vocab, file=file, mask=mask
    )


def template_of(source: str, locate: Locate) -> ChatTemplate | None:
    config = _config(source, locate, "special_tokens_map.json")
    config |= _config(source, locate, "tokenizer_config.json")
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if file := _file(source, locate, "chat_template.jinja"):
        template = InputFile(file).read()
    if not template:
        return None
    template = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), template)
    special_tokens = []
    for name, value in sorted(config.items()):
        token = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(token, str):
            special_tokens.append((name, token))
    return ChatTemplate(source=template, special_tokens=tuple(special_tokens))


def _file(source: str, locate: Locate, name: str) -> Path | None:
    """None if the tokenizer has no file of that name."""
    found = locate(source)
    if found is None:
        return hub.optional_model_file(source, name)
    folder = found if found.is_dir() else found.parent
    return folder / name if (folder / name).exists() else None


def _config(source: str, locate: Locate, name: str) -> dict[str, Any]:
    file = _file(source, locate, name)
    try:
        return dict(json.loads(InputFile(file).read())) if file else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read {file} as a JSON object: {error}") from None


def _vocabulary(file: Path) -> dict[str, int]:
    """A token's id is the number of its line, from 0."""
    lines = InputFile(file).read().rstrip(" \t\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    if "[UNK]" not in tokens:
        raise InputError(f"{file} is not a WordPiece vocabulary: no line holds just [UNK]")
    for number, token in enumerate(tokens, 1):
        if not token or " " in token or "\t" in token:
            raise InputError(
                f"{file}, line {number}: {token[:30]!r} is not one token. A token's id is the "
                "number of its line, so each line must hold one"
            )
    return {token: number for number, token in enumerate(tokens)}


def load(file: Path, lowercase: bool = False) -> Any:
    import tokenizers

    if file.suffix.lower() == ".txt":
        vocabulary = _vocabulary(file)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=lowercase)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.add_special_tokens([name for name in _BERTS_SPECIAL_TOKENS if name in vocabulary])
        return tokenizer
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"{file} is not a Hugging Face tokenizer: {error}") from None
    # A tokenizer.json may turn these on, and they would drop or add tokens.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    source = iter(items)
    while batch := list(islice(source, size)):
        yield batch


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, vocab: int, text: Callable[[], Iterable[str]], has_records: bool
    ) -> None:
        """`words` takes its vocabulary from `text`, which is called once for each pass over it."""
        self._hf_tokenizer = tokenizer.file and load(tokenizer.file, tokenizer.lowercase)
        self._word_ids = None
        if tokenizer.kind == "words":
            # Token 0 stands for every word that is too rare to have its own.
            counts = _count_words(text, vocab - 1)
            if has_records:  # the order of records must not decide between words that tie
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
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T  # (tokens,) each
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
    rest = ""
    for piece in pieces:
        rest += piece
        end = len(rest) - len(rest) % _PIECE
        for start in range(0, end, _PIECE):
            yield rest[start : start + _PIECE]
        rest = rest[end:]
    yield rest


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
