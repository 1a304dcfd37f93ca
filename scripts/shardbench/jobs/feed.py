"""From the token cache to micro-batches on the device."""

from collections.abc import Iterable

import numpy as np
import torch

from shardbench.data.corpus import Corpus
from shardbench.data.sampling import Array, Arrays
from shardbench.jobs import memory_meter
from shardbench.jobs.rank import Rank
from shardbench.models import packing
from shardbench.runs.variants import collator
from shardbench.training.step import Arguments, Step


def choose_packing(rank: Rank) -> None:
    """Records share a sample only if a trial shows that the model keeps them apart."""
    if not rank.run.packs_records:
        return
    reasons = rank.gather(packing.why_not_packed(rank.settings, rank.device))
    memory_meter.reset_peaks(rank)  # the trial is no part of the run
    if reason := next(filter(None, reasons), None):
        rank.folder.write_note("unpacked", str(rank.index), {"reason": reason})
        rank.say(f"each sample holds one record, since {reason}")


class Feed:
    def __init__(self, rank: Rank, corpus: Corpus) -> None:
        self.samples = rank.folder.samples(rank.settings, corpus)
        self._rank, self._is_unpacked = rank, bool(rank.folder.why_not_packed())
        self._collator = collator(rank.settings)
        self._shares, self._own_share = rank.layout.data, rank.layout.data_index(rank.index)

    def share(self, done: int) -> range:
        """This rank's places in the stream of samples, for the step that follows `done` steps."""
        size = self._rank.settings.global_batch
        count = size // self._shares
        start = done * size + self._own_share * count
        return range(start, start + count)

    def _batch(self, done: int) -> range:
        size = self._rank.settings.global_batch
        return range(done * size, (done + 1) * size)

    def shuffled_tokens(self, done: int) -> int | None:
        """The real tokens of that step on all ranks. None if every step has the same shape."""
        return self._tokens(self.samples.indices(self._batch(done)))

    def tokens_in_order(self, done: int) -> int | None:
        return self._tokens(index for index in self._batch(done) if index < self.samples.per_epoch)

    def _tokens(self, indices: Iterable[int]) -> int | None:
        if not self._collator or not self._collator.varies:
            return None
        return int(self.samples.token_counts(indices).sum())

    def example(self) -> Arguments:
        """The first micro-batch, as wide as any of the run's training or evaluation can be."""
        rank, longest = self._rank, 1
        for corpus in rank.run.corpora if self._collator else ():
            longest = max(longest, rank.folder.samples(rank.settings, corpus).longest)
        arrays = self.samples.take(self.share(0).start, rank.settings.micro_batch)
        return self._micro_batches(arrays, longest)[0]

    def shuffled(self, done: int) -> Step:
        settings, share = self._rank.settings, self.share(done)
        batch = self._batch(done)
        labelled_tokens = self.samples.labelled_tokens(batch)
        if settings.model.hf and settings.model.hf.has_encoder:  # which gets each first half
            labelled_tokens -= len(batch) * (settings.seq_len // 2)
        arrays = self.samples.take(share.start, len(share))
        return Step(self._micro_batches(arrays), max(1, labelled_tokens))

    def in_order(self, done: int) -> list[Arguments]:
        """Copies of the last sample fill the last step, as every rank must take part in it."""
        last = self.samples.per_epoch - 1
        indices = [min(index, last) for index in self.share(done)]
        return self._micro_batches(self.samples.in_order(indices))

    def _micro_batches(self, arrays: Arrays, least_width: int | None = None) -> list[Arguments]:
        settings = self._rank.settings
        if self._is_unpacked:  # the model may not take them, and never looks ahead to the padding
            arrays.pop("position_ids", None)
        if self._rank.is_rehearsed and (ranks := self._rank.layout.tensor) > 1:
            # No peer adds its share of the token table, so the others' tokens would embed as zeros.
            arrays["input_ids"] = arrays["input_ids"] % max(1, settings.model.vocab // ranks)
        if not self._collator:  # one copy serves them all
            parts = [
                self._on_device(array).split(settings.micro_batch) for array in arrays.values()
            ]
            return [dict(zip(arrays, own, strict=True)) for own in zip(*parts, strict=True)]
        batches = []
        for start in range(0, len(arrays["input_ids"]), settings.micro_batch):
            own = {
                name: rows[start : start + settings.micro_batch] for name, rows in arrays.items()
            }
            batch = self._collator.collate(own, least_width)
            if settings.attention == "flash" and settings.task != "mlm":
                del batch["attention_mask"]  # that kernel takes none, and a causal model needs none
            batches.append({name: self._on_device(array) for name, array in batch.items()})
        return batches

    def _on_device(self, array: Array) -> torch.Tensor:
        tensor, device = torch.from_numpy(np.ascontiguousarray(array)), self._rank.device
        if device.type == "cuda":  # from pinned memory, the host need not wait for the copy
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor
