"""The token cache: a corpus tokenised once, into a flat file that ranks map into memory.

Running text is stored as its tokens. So are records, and their lengths follow the last one. A pair
of questions is stored as a row: its label, the position of its last token, and its padded tokens. A
note beside the file says what was read.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path

import numpy as np
import xxhash

from shardbench.data.chat_template import Rendered
from shardbench.data.corpus import Corpus, digest_text
from shardbench.data.lengths import Lengths
from shardbench.data.packing import MaskedRecordSamples, RecordSamples
from shardbench.data.reading import DataSummary
from shardbench.data.sampling import MaskedSamples, PairSamples, Samples, Task, require_a_sample
from shardbench.data.tokenizers import PROMPT, Encoder, Tokens, batches
from shardbench.system.errors import InputError, RunError
from shardbench.system.files import atomic, digest_files, write_text

_PAIRS_AT_ONCE = 1024
_RECORDS_AT_ONCE = 256
# How much of the data planning reads to estimate its lengths.
_RECORDS_ESTIMATED_FROM, _CHARACTERS_ESTIMATED_FROM = 2000, 4_000_000


def build(corpus: Corpus, path: Path) -> DataSummary:
    reading = DataSummary()
    digest = xxhash.xxh3_64()
    with atomic(path) as temporary, temporary.open("wb") as file:
        for tokens in encode(corpus, reading):
            file.write(tokens.data)
            digest.update(tokens.data)
        # Checking after the read also notices an edit made during it.
        for source in filter(None, (corpus, corpus.words_from)):
            if digest_text(source.files, source.builtin) != source.digest:
                raise InputError(f"{source.name} has changed since the experiment was planned")
        reading.cache_bytes, reading.cache_digest = file.tell(), digest.hexdigest()
        write_text(path.with_suffix(".json"), json.dumps(asdict(reading)))
    return reading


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
        yield from _encode_pairs(
            corpus.pairs(reading), corpus.encoder(), corpus.pair_length, reading
        )
    elif corpus.has_records or corpus.layout.content == "chats":
        yield from _encode_records(corpus, corpus.records(reading), corpus.encoder(), reading)
    else:
        for tokens in corpus.encoder().running(corpus.read(reading)):
            reading.tokens += len(tokens)
            yield tokens


def encode_the_start(corpus: Corpus) -> tuple[Tokens, DataSummary]:
    """What the cache would hold if the corpus ended after its first records or pairs."""
    reading = DataSummary()
    # A text has as many words whichever of them are in the vocabulary, so none are counted.
    encoder = Encoder(corpus.tokenizer, corpus.vocab, list, corpus.has_records)
    if corpus.pair_length:
        pairs = islice(corpus.pairs(reading), _RECORDS_ESTIMATED_FROM)
        parts = _encode_pairs(pairs, encoder, corpus.pair_length, reading)
    else:
        records, characters = [], 0
        for record in islice(corpus.records(reading), _RECORDS_ESTIMATED_FROM):
            records.append(record)
            characters += len(record.text)
            if characters >= _CHARACTERS_ESTIMATED_FROM:
                break
        parts = _encode_records(corpus, records, encoder, reading)
    return np.concatenate([np.empty(0, np.uint32), *parts]), reading


def _encode_records(
    corpus: Corpus, texts: Iterable[Rendered], encoder: Encoder, reading: DataSummary
) -> Iterator[Tokens]:
    """Each is encoded by itself, as a model sees it."""
    lengths = []
    trained = 0
    for batch in batches(texts, _RECORDS_AT_ONCE):
        records = encoder.chats(batch)
        lengths.append(np.array([len(record) for record in records], np.uint32))
        tokens = np.concatenate(records)
        reading.tokens += len(tokens)
        trained += int((tokens < PROMPT).sum())
        yield tokens
    if corpus.answers_only or trained < reading.tokens:
        reading.answer_tokens = trained
    if corpus.layout.content == "chats":
        reading.met_format("chat template" if corpus.chat_template else "chats without a template")
    if corpus.has_records:
        yield from lengths


def _encode_pairs(
    all_pairs: Iterable[tuple[str, str, int]], encoder: Encoder, length: int, reading: DataSummary
) -> Iterator[Tokens]:
    half = length // 2
    for pairs in batches(all_pairs, _PAIRS_AT_ONCE):
        firsts = encoder.each([f"{first}\n" for first, _, _ in pairs])
        seconds = encoder.each([f"{second}\n" for _, second, _ in pairs])
        rows = np.zeros((len(pairs), 2 + length), np.uint32)  # label, last position, tokens
        for row, (*_, label), first, second in zip(rows, pairs, firsts, seconds, strict=True):
            # Each question may fill its half, and what the other leaves free.
            limits = max(half, length - len(second)), max(length - half, length - len(first))
            parts = []
            for question, limit in zip((first, second), limits, strict=True):
                if limit:  # a question that is cut keeps its last token, which is the line's end
                    parts += [question[:-1][: limit - 1], question[-1:]]
            tokens = np.concatenate(parts)
            row[:2] = label, max(0, len(tokens) - 1)
            row[2 : 2 + len(tokens)] = tokens
            reading.tokens += len(tokens)
            reading.padding += length - len(tokens)
        yield rows.ravel()


def load(path: Path, seq_len: int) -> Tokens:
    require_a_sample(path.stat().st_size // np.dtype(np.uint32).itemsize, seq_len)
    return np.asarray(np.memmap(path, np.uint32, mode="r"))  # a plain array is faster to slice


def samples(
    corpus: Corpus, path: Path, task: Task, seq_len: int, seed: int, one_per_sample: bool = False
) -> Samples:
    reading = reading_of(path)
    if reading is None:
        raise RunError("failed", f"{path} was deleted or cut short after the run had started")
    stored = load(path, 0 if corpus.has_records else seq_len)
    return samples_of(corpus, stored, reading, task, seq_len, seed, one_per_sample)


def samples_of(
    corpus: Corpus,
    stored: Tokens,
    reading: DataSummary,
    task: Task,
    seq_len: int,
    seed: int,
    one_per_sample: bool,
) -> Samples:
    mask = corpus.vocab if corpus.tokenizer.mask is None else corpus.tokenizer.mask
    if corpus.has_records:
        tokens, lengths = np.split(stored, [reading.tokens])
        records = tokens, lengths, seq_len, seed, one_per_sample
        if task == "mlm":
            return MaskedRecordSamples(*records, vocab=corpus.vocab, mask=mask)
        return RecordSamples(*records, reading.answer_tokens)
    if task == "mlm":
        return MaskedSamples(stored, seq_len, seed, vocab=corpus.vocab, mask=mask)
    if task == "qqp":
        pairs = PairSamples(stored, seq_len, seed)
        pairs.lengths = Lengths(tokens=reading.tokens / (reading.tokens + reading.padding))
        return pairs
    return Samples(stored, seq_len, seed)
