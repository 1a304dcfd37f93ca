"""Each task's samples and their order. They depend on the seed alone, not on ranks or batches."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardbench.data.lengths import Lengths
from shardbench.data.tokenizers import Tokens
from shardbench.system.errors import InputError

Array = NDArray[np.int64]
Arrays = dict[str, Array]
"""A model's arguments: `input_ids`, and `labels` for what each position predicts.

With `label_positions` only those positions have a label. `position_ids` start again with each
record, and `is_token` is 0 on padding. So is `attention_mask`, which only padded batches have.
"""
Task = Literal["lm", "mlm", "qqp"]
IGNORED = -100
"""In place of a label, as in torch and transformers."""


def require_a_sample(tokens: int, seq_len: int) -> None:
    if tokens <= seq_len:
        raise InputError(f"the data has {tokens} tokens, and seq_len {seq_len} needs {seq_len + 1}")


def predictions_per_sample(task: Task, seq_len: int) -> int:
    """The positions that get logits."""
    return {"lm": seq_len, "mlm": max(1, round(0.15 * seq_len)), "qqp": 1}[task]


class Samples:
    """Windows of `seq_len` tokens, with the next token as each position's label."""

    lengths = Lengths()
    """Over an epoch, with every sample padded to `seq_len`."""

    def __init__(self, tokens: Tokens, seq_len: int, seed: int) -> None:
        self._tokens = tokens
        self._seq_len = seq_len
        self._seed = seed
        self._order = lru_cache(maxsize=2)(self._shuffle)  # a batch may straddle two epochs

    @property
    def per_epoch(self) -> int:
        return (len(self._tokens) - 1) // self._seq_len

    @property
    def longest(self) -> int:
        """The most tokens that a sample has."""
        return int(self.token_counts(range(self.per_epoch)).max())

    def _shuffle(self, epoch: int) -> Array:
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        return np.random.RandomState([self._seed, epoch]).permutation(self.per_epoch)

    def _places(self, numbers: range) -> Iterator[tuple[int, int]]:
        """The epoch and the index of these samples of the stream."""
        for number in numbers:
            epoch, position = divmod(number, self.per_epoch)
            yield epoch, self._order(epoch)[position]

    def take(self, start: int, count: int) -> Arrays:
        """From an endless stream, in which each epoch has every sample once."""
        samples = []
        for epoch, index in self._places(range(start, start + count)):
            samples.append(self._sample(index, seeds=[self._seed, epoch]))
        return _stacked(samples)

    def labelled_tokens(self, numbers: range) -> int:
        """In these samples of the stream."""
        return sum(map(self._label_count, self.indices(numbers)))

    def indices(self, numbers: range) -> Iterator[int]:
        """The places in the file of these samples of the stream."""
        return (index for _, index in self._places(numbers))

    def token_counts(self, indices: Iterable[int]) -> Array:
        return np.fromiter(map(self._token_count, indices), np.int64)

    def in_order(self, indices: Sequence[int]) -> Arrays:
        """Samples by their place in the file, the same under every seed."""
        return _stacked([self._sample(index, seeds=[]) for index in indices])

    def _sample(self, index: int, seeds: list[int]) -> Arrays:
        """`seeds` and `index` decide any random choice in it."""
        first = index * self._seq_len
        window = self._tokens[first : first + self._seq_len + 1].astype(np.int64)
        return {"input_ids": window[:-1], "labels": window[1:]}

    def _label_count(self, index: int) -> int:
        return self._seq_len

    def _token_count(self, index: int) -> int:
        """Those before its padding."""
        return self._seq_len


def _stacked(samples: list[Arrays]) -> Arrays:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


class MaskedSamples(Samples):
    """BERT's recipe. Of the chosen positions, 80% are masked, 10% get a random token, 10% stay."""

    def __init__(self, *source: Any, vocab: int, mask: int, **options: Any) -> None:
        super().__init__(*source, **options)
        self._vocab = vocab
        self._mask = mask
        self._random = np.random.RandomState()

    def _sample(self, index: int, seeds: list[int]) -> Arrays:
        sample = super()._sample(index, seeds)
        inputs, count = sample["input_ids"], self._label_count(index)
        # Seeding for each sample makes its mask the same whichever rank or batch takes it.
        self._random.seed([*seeds, index])
        positions = np.sort(self._random.permutation(self._token_count(index))[:count])
        uniform = self._random.random_sample(count)
        random_tokens = self._random.randint(self._vocab, size=count)

        labels = inputs[positions]
        if_not_masked = np.where(uniform < 0.9, random_tokens, labels)
        inputs[positions] = np.where(uniform < 0.8, self._mask, if_not_masked)
        unused = 0, predictions_per_sample("mlm", self._seq_len) - count  # if it has padding
        labels = np.pad(labels, unused, constant_values=IGNORED)
        return sample | {"labels": labels, "label_positions": np.pad(positions, unused)}

    def _label_count(self, index: int) -> int:
        return predictions_per_sample("mlm", self._token_count(index))


class PairSamples(Samples):
    """The label is read at the last token, so a causal model never sees the padding after it."""

    @property
    def per_epoch(self) -> int:
        return len(self._tokens) // (2 + self._seq_len)

    def _sample(self, index: int, seeds: list[int]) -> Arrays:
        row = self._tokens.reshape(self.per_epoch, -1)[index].astype(np.int64)
        label, last_position, inputs = row[:1], row[1:2], row[2:]  # as cache.py writes them
        return {
            "input_ids": inputs,
            "labels": label,
            "label_positions": last_position,
            "is_token": (np.arange(self._seq_len) <= last_position).astype(np.int64),
        }

    def _label_count(self, index: int) -> int:
        return 1

    def _token_count(self, index: int) -> int:
        return 1 + int(self._tokens[index * (2 + self._seq_len) + 1])
