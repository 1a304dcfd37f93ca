"""From the token cache to micro-batches on the device."""

import torch

from shardbench.data.corpus import Corpus
from shardbench.data.sampling import Arrays
from shardbench.jobs import memory_meter
from shardbench.jobs.rank import Rank
from shardbench.models import packing
from shardbench.training.step import Arguments, Step


def choose_packing(rank: Rank) -> None:
    """Records share a sample only if a trial shows that the model keeps them apart."""
    if not any(corpus.is_packed for corpus in rank.run.corpora):
        return
    reasons = rank.gather(packing.why_not_packed(rank.settings, rank.device))
    memory_meter.reset_peaks(rank)  # the trial is no part of the run
    if reason := next(filter(None, reasons), None):
        rank.folder.write_note("unpacked", str(rank.index), {"reason": reason})
        rank.say(f"each sample holds one record, since {reason}")


def padding_share(rank: Rank) -> float:
    """Of the training data's samples."""
    assert rank.run.corpus is not None
    return rank.folder.samples(rank.settings, rank.run.corpus).padding_share


class Feed:
    def __init__(self, rank: Rank, corpus: Corpus) -> None:
        self.samples = rank.folder.samples(rank.settings, corpus)
        self._rank, self._is_unpacked = rank, bool(rank.folder.why_not_packed())
        self._shares, self._own_share = rank.layout.data, rank.layout.data_index(rank.index)

    def share(self, done: int) -> range:
        """This rank's places in the stream of samples, for the step that follows `done` steps."""
        size = self._rank.settings.global_batch
        count = size // self._shares
        start = done * size + self._own_share * count
        return range(start, start + count)

    def shuffled(self, done: int) -> Step:
        settings, share = self._rank.settings, self.share(done)
        batch = range(done * settings.global_batch, (done + 1) * settings.global_batch)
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

    def _micro_batches(self, arrays: Arrays) -> list[Arguments]:
        device, parts = self._rank.device, {}
        if self._is_unpacked:  # the model may not take them, and never looks ahead to the padding
            arrays.pop("position_ids", None)
        for name, array in arrays.items():
            tensor = torch.from_numpy(array)
            if device.type == "cuda":  # from pinned memory, the host need not wait for the copy
                tensor = tensor.pin_memory().to(device, non_blocking=True)
            parts[name] = tensor.split(self._rank.settings.micro_batch)
        return [dict(zip(parts, own, strict=True)) for own in zip(*parts.values(), strict=True)]
