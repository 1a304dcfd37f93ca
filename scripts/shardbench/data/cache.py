"""The token cache: a corpus tokenised once, into a flat file that ranks map into memory.

Running text is stored as its tokens. A pair of questions is stored as a row: its label, the
position of its last token, and its padded tokens. A note beside the file says what was read.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xxhash

from shardbench.data.corpus import Corpus, digest_text
from shardbench.data.reading import DataSummary
from shardbench.data.sampling import (
    AnswerSamples,
    MaskedSamples,
    PairSamples,
    Samples,
    Task,
    require_a_sample,
)
from shardbench.data.tokenizers import PROMPT, Tokens, batches
from shardbench.system.errors import InputError
from shardbench.system.files import atomic, digest_files, write_text

_PAIRS_AT_ONCE = 1024
_CHATS_AT_ONCE = 256


def build(corpus: Corpus, path: Path) -> DataSummary:
    reading = DataSummary()
    digest = xxhash.xxh3_64()
    with atomic(path) as temporary, temporary.open("wb") as file:
        for tokens in encode(corpus, reading):
            file.write(tokens.data)
            digest.update(tokens.data)
        # Checking after the read also notices an edit made during it.
        _require_unchanged(corpus)
        if corpus.words_from:
            _require_unchanged(corpus.words_from)
        reading.cache_bytes, reading.cache_digest = file.tell(), digest.hexdigest()
        write_text(path.with_suffix(".json"), json.dumps(asdict(reading)))
    return reading


def _require_unchanged(corpus: Corpus) -> None:
    if digest_text(corpus.files, corpus.builtin) != corpus.digest:
        raise InputError(f"{corpus.name} has changed since the experiment was planned")


def reading_of(path: Path) -> DataSummary | None:
    """What was read into the cache's file. None unless the file is as long as it was written."""
    try:
        reading = DataSummary(**json.loads(path.with_suffix(".json").read_bytes()))
        return reading if reading.cache_bytes == path.stat().st_size else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def checked_or_built(corpus: Corpus, path: Path) -> DataSummary:
    """It reads the whole file, since other tokens would give other losses without an error."""
    reading = reading_of(path)
    if reading and reading.cache_digest == digest_files([path]):
        return reading
    return build(corpus, path)


def encode(corpus: Corpus, reading: DataSummary) -> Iterator[Tokens]:
    if corpus.pair_length:
        yield from _encode_pairs(corpus, corpus.pair_length, reading)
        return
    if corpus.content == "chats":
        pieces = _encode_chats(corpus, reading)
    else:
        pieces = corpus.encoder().running(corpus.read(reading))
    for tokens in pieces:
        reading.tokens += len(tokens)
        yield tokens


def _encode_chats(corpus: Corpus, reading: DataSummary) -> Iterator[Tokens]:
    """Chats follow each other without padding. Each is encoded by itself, as a model sees it."""
    encoder = corpus.encoder()
    for chats in batches(corpus.chats(reading), _CHATS_AT_ONCE):
        if not corpus.is_masked:
            yield np.concatenate(encoder.each([chat.text for chat in chats]))
            continue
        tokens = np.concatenate(encoder.masked(chats))
        reading.answer_tokens = (reading.answer_tokens or 0) + int((tokens < PROMPT).sum())
        yield tokens
    reading.met_format("chat template" if corpus.chat_template else "chats without a template")


def _encode_pairs(corpus: Corpus, length: int, reading: DataSummary) -> Iterator[Tokens]:
    encoder = corpus.encoder()
    for pairs in batches(corpus.contents(reading).pairs(), _PAIRS_AT_ONCE):
        firsts = encoder.each([f"{pair.first}\n" for pair in pairs])
        seconds = encoder.each([f"{pair.second}\n" for pair in pairs])
        rows = np.zeros((len(pairs), 2 + length), np.uint32)
        for row, pair, first, second in zip(rows, pairs, firsts, seconds, strict=True):
            tokens = _join_pair(first, second, length)
            row[0] = pair.label
            row[1] = max(0, len(tokens) - 1)
            row[2 : 2 + len(tokens)] = tokens
            reading.tokens += len(tokens)
            reading.padding += length - len(tokens)
        yield rows.ravel()


def _join_pair(first: Tokens, second: Tokens, length: int) -> Tokens:
    """At most `length` tokens. Each question may fill its half, and what the other leaves free."""
    half = length // 2
    first_limit = max(half, length - len(second))
    second_limit = max(length - half, length - len(first))
    return np.concatenate([_truncate(first, first_limit), _truncate(second, second_limit)])


def _truncate(tokens: Tokens, limit: int) -> Tokens:
    """Cuts a question's end, but keeps its last token, which is the line's end."""
    if limit == 0:
        return tokens[:0]
    if len(tokens) <= limit:
        return tokens
    cut = tokens[:limit].copy()
    cut[-1] = tokens[-1]
    return cut


def load(path: Path, seq_len: int) -> Tokens:
    require_a_sample(path.stat().st_size // np.dtype(np.uint32).itemsize, seq_len)
    return np.memmap(path, np.uint32, mode="r")


def samples(corpus: Corpus, path: Path, task: Task, seq_len: int, seed: int) -> Samples:
    tokens = load(path, seq_len)
    if task == "mlm":
        mask = corpus.vocab if corpus.tokenizer.mask is None else corpus.tokenizer.mask
        return MaskedSamples(tokens, seq_len, seed, corpus.vocab, mask)
    if task == "qqp":
        return PairSamples(tokens, seq_len, seed)
    if corpus.is_masked:
        return AnswerSamples(tokens, seq_len, seed)
    return Samples(tokens, seq_len, seed)
