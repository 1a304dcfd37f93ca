"""Cross-entropy of logits that exist, or of a rank's share of them, without a copy in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training.parallel.layers import VocabularyShard
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.passes import IGNORED
from shardbench.training.tuning.softmax import SoftmaxKernels

__all__ = ["IGNORED", "ChunkedLoss", "averaged"]


class ChunkedLoss:
    """For the backward pass it keeps only the logits as they are, and each row's logsumexp.

    With `in_place` the logits become their own gradient, so nothing else may use them.
    """

    def __init__(self, compiled: bool, fallbacks: Fallbacks, in_place: bool = False) -> None:
        self.shard: VocabularyShard | None = None
        self.in_place = in_place
        self.kernels = SoftmaxKernels(compiled, fallbacks)

    def per_token(self, logits: Tensor, labels: Tensor, ignore_index: int = IGNORED) -> Tensor:
        """From (token, vocab) and (token). The loss is 0 where there is no label."""
        if len(logits) != len(labels):
            raise ValueError(f"there are {len(logits)} rows of logits for {len(labels)} labels")
        is_counted = labels != ignore_index
        losses: Tensor = _CrossEntropy.apply(logits, labels.where(is_counted, 0), self)
        return losses.where(is_counted, 0)

    def predictions(self, logits: Tensor) -> Tensor:
        highest, choice = logits.max(-1)
        if self.shard is None:
            return choice
        best_rank = self.shard.of_all_ranks(highest).argmax(0, keepdim=True)
        return self.shard.of_all_ranks(choice + self.shard.tokens.start).gather(0, best_rank)[0]

    def for_causal_lm(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_others: object,
    ) -> Tensor:
        """Takes and returns what transformers' `ForCausalLMLoss` does."""
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        targets = shift_labels.flatten().to(logits.device)
        total = self.per_token(logits.reshape(-1, vocab_size), targets, ignore_index).sum()
        return averaged(total, num_items_in_batch, (targets != ignore_index).sum())


def averaged(
    total: Tensor, num_items_in_batch: Tensor | int | None, labels: Tensor | int
) -> Tensor:
    """Over the labels of the whole step, if Trainer has counted them, or else this batch's."""
    count = labels if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, loss: ChunkedLoss) -> Tensor:
        normalisers = loss.kernels.statistics(logits, targets)["normalisers"]
        if loss.shard is None:
            at_target = logits.gather(1, targets[:, None]).squeeze(1).float()
        else:
            columns, is_own = loss.shard.own_targets(targets)
            own = logits.gather(1, columns[:, None]).squeeze(1).float()
            normalisers, at_target = loss.shard.combined(normalisers, own, is_own)
            targets = targets - loss.shard.tokens.start
        ctx.save_for_backward(logits, normalisers, targets)
        ctx.loss = loss
        return normalisers - at_target

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, normalisers, targets = ctx.saved_tensors
        by_row = normalisers, targets, gradients[0]
        return ctx.loss.kernels.gradients(logits, by_row, in_place=ctx.loss.in_place), None, None
