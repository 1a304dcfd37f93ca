"""The order of samples. It depends on the seed alone, not on ranks or accumulation."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardbench.data.tokenizers import Tokens
from shardbench.errors import InputError

Array = NDArray[np.int64]


def require_a_sample(tokens: int, seq_len: int) -> None:
    if tokens <= seq_len:
        raise InputError(f"the data has {tokens} tokens, and seq_len {seq_len} needs {seq_len + 1}")


class Samples:
    """An endless stream of windows of `seq_len` tokens. Each epoch holds every window once."""

    def __init__(self, tokens: Tokens, seq_len: int, seed: int) -> None:
        self._tokens = tokens
        self._seq_len = seq_len
        self._seed = seed
        self.per_epoch = (len(tokens) - 1) // seq_len
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> Array:
        # RandomState's stream is frozen across NumPy releases; Generator's is not.
        return np.random.RandomState([self._seed, epoch]).permutation(self.per_epoch)

    def take(self, start: int, count: int) -> tuple[Array, Array]:
        """Inputs and next-token targets of `count` samples from position `start` of the stream."""
        windows = np.empty((count, self._seq_len + 1), np.int64)
        for row in range(count):
            epoch, position = divmod(start + row, self.per_epoch)
            first = self._order(epoch)[position] * self._seq_len
            windows[row] = self._tokens[first : first + self._seq_len + 1]
        return windows[:, :-1], windows[:, 1:]
