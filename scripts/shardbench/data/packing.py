"""Packs whole records, such as chats, into samples. Only a record longer than a sample is cut."""

from bisect import bisect_left, insort

import numpy as np

from shardbench.data.lengths import Lengths
from shardbench.data.sampling import IGNORED, Array, Arrays, MaskedSamples, Samples
from shardbench.data.tokenizers import PROMPT, Tokens
from shardbench.system.errors import InputError


class RecordSamples(Samples):
    """`position_ids` start again with each record, and once more for the padding at the end.

    `tokens` are the records one after another, and `lengths` their lengths. `one_per_sample` is for
    padded batches, and for a model that cannot keep the records of a sample apart. `answer_tokens`
    are those that are no prompt's, if there are others.
    """

    def __init__(
        self,
        tokens: Tokens,
        lengths: Tokens,
        seq_len: int,
        seed: int,
        one_per_sample: bool = False,
        answer_tokens: int | None = None,
    ) -> None:
        super().__init__(tokens, seq_len, seed)
        # A long record is cut into pieces of `seq_len`. Any other is its only piece.
        ends = np.cumsum(lengths, dtype=np.int64)  # (records,)
        counts = -(-lengths.astype(np.int64) // seq_len)
        record = np.repeat(np.arange(len(lengths)), counts)  # (pieces,), as all below
        number_in_record = np.arange(len(record)) - (np.cumsum(counts) - counts)[record]
        starts = (ends - lengths)[record] + number_in_record * seq_len
        record_ends = ends[record]

        # A piece without a label would be computed for nothing, since no other attends to it.
        has_next = starts + 1 < record_ends
        starts, record_ends = starts[has_next], record_ends[has_next]
        if len(starts) and counts.max() > 1:  # only then can a piece be all prompt
            # `reduceat` goes from each bound to the next, so every other result is a piece's.
            label_ends = np.minimum(starts + 1 + seq_len, record_ends)
            bounds = np.stack([starts + 1, label_ends], axis=1).ravel()
            has_label = np.minimum.reduceat(tokens[: bounds[-1]], bounds[:-1])[::2] < PROMPT
            starts, record_ends = starts[has_label], record_ends[has_label]
        if not len(starts):
            raise InputError("no record has a token to predict")

        sizes = np.minimum(record_ends - starts, seq_len)
        sample_of = np.arange(len(sizes)) if one_per_sample else best_fit_decreasing(sizes, seq_len)
        by_sample = np.argsort(sample_of, kind="stable")
        self._starts, self._record_ends = starts[by_sample], record_ends[by_sample]
        self._first_piece = np.concatenate([[0], np.cumsum(np.bincount(sample_of))])
        self._sizes = np.add.reduceat(sizes[by_sample], self._first_piece[:-1])
        total = int(sizes.sum())
        self.lengths = Lengths(
            tokens=total / (self.per_epoch * seq_len),
            context=np.average(sizes, weights=sizes) / seq_len,
            labelled=min(1, (answer_tokens or total) / total),
        )

    @property
    def per_epoch(self) -> int:
        return len(self._first_piece) - 1

    def _pieces(self, index: int) -> list[Tokens]:
        """Each with its record's next token, if it has one, which is the piece's last label."""
        pieces = []
        for piece in range(self._first_piece[index], self._first_piece[index + 1]):
            start = self._starts[piece]
            end = min(start + self._seq_len + 1, self._record_ends[piece])
            pieces.append(self._tokens[start:end])
        return pieces

    def _sample(self, index: int, seeds: list[int]) -> Arrays:
        input_ids, position_ids, is_token = np.zeros((3, self._seq_len), np.int64)
        labels = np.full(self._seq_len, IGNORED, np.int64)
        at = 0
        for piece in self._pieces(index):
            size = min(len(piece), self._seq_len)
            following = piece[1:].astype(np.int64)
            input_ids[at : at + size] = piece[:size] & ~PROMPT
            labels[at : at + len(following)] = np.where(following < PROMPT, following, IGNORED)
            position_ids[at : at + size] = np.arange(size)
            at += size
        position_ids[at:] = np.arange(self._seq_len - at)
        is_token[:at] = 1
        return {
            "input_ids": input_ids,
            "labels": labels,
            "position_ids": position_ids,
            "is_token": is_token,
        }

    def _label_count(self, index: int) -> int:
        return sum(int(np.count_nonzero(piece[1:] < PROMPT)) for piece in self._pieces(index))

    def _token_count(self, index: int) -> int:
        return int(self._sizes[index])


class MaskedRecordSamples(MaskedSamples, RecordSamples):
    """The task mlm on records."""


def best_fit_decreasing(sizes: Array, seq_len: int) -> Array:
    """Each piece's sample. The longest piece goes first, into the fullest sample that has room.

    Pieces of one size, and samples with the same room, are handled together. So the number of
    rounds grows with `seq_len`, and not with the number of pieces.
    """
    order = np.argsort(-sizes, kind="stable")
    sample_of = np.empty(len(sizes), np.int64)
    done = 0
    # Runs of samples, in order of their room: (room, the first sample, how many).
    runs = [(seq_len, 0, len(sizes))]
    distinct, counts = np.unique(sizes, return_counts=True)
    for size, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        left = count
        while left:
            room, first, samples = runs.pop(bisect_left(runs, (size,)))
            # A sample that has taken a piece is the best fit again, as long as another has room.
            each = min(room // size, left)
            filled = min(samples, left // each)
            taken = filled * each
            sample_of[order[done : done + taken]] = np.arange(first, first + filled).repeat(each)
            insort(runs, (room - each * size, first, filled))
            if filled < samples:
                insort(runs, (room, first + filled, samples - filled))
            done, left = done + taken, left - taken
    return sample_of
