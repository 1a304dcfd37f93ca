"""Cross-entropy that never holds the logits in fp32, nor more than a rank's share of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.training.tuning.compiling import Compiled
from shardbench.training.tuning.fallbacks import Fallbacks

CHUNK_ELEMENTS = 1 << 24
IGNORED = -100  # the label that torch and transformers leave out of the loss


# The kernels ask for themselves whether they are being compiled, since a failure of the compiler or
# `torch.compiler.set_stance` can make a compiled function run as Python.
def _normalisers(logits: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return logits.float().logsumexp(-1)
    return torch.cat([logits[rows].float().logsumexp(-1) for rows in _chunks(logits)])


def _of_rows(logits: Tensor, normalisers: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The softmax minus the one-hot target, times the gradient of each row's loss."""
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    probabilities = (logits.float() - normalisers[:, None]).exp()
    return ((probabilities - is_target.float()) * weights[:, None]).to(logits.dtype)


def _gradients(logits: Tensor, *by_row: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return _of_rows(logits, *by_row)
    return _write_chunks(torch.empty_like(logits), logits, *by_row)


def _gradients_in_place(logits: Tensor, *by_row: Tensor) -> None:
    if torch.compiler.is_compiling():
        logits.copy_(_of_rows(logits, *by_row))
    else:
        _write_chunks(logits, logits, *by_row)


def _write_chunks(result: Tensor, logits: Tensor, *by_row: Tensor) -> Tensor:
    for rows in _chunks(logits):
        result[rows] = _of_rows(logits[rows], *(tensor[rows] for tensor in by_row))
    return result


class VocabularyShard(NamedTuple):
    """Under tensor parallelism a rank has the logits of consecutive tokens, from `start` on."""

    group: Any
    start: int

    def of_all_ranks(self, tensor: Tensor) -> Tensor:
        """(rank, *tensor.shape)"""
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(parts, tensor, group=self.group)
        return torch.stack(parts)


class ChunkedLoss:
    """For the backward pass it keeps only the logits as they are, and each row's logsumexp.

    Compiled, the casts to fp32 stay in registers. Otherwise rows go through a chunk at a time.
    With `in_place` the logits become their own gradient, so nothing else may use them.
    """

    def __init__(self, compiled: bool, fallbacks: Fallbacks, in_place: bool = False) -> None:
        self.shard: VocabularyShard | None = None
        self._in_place = in_place
        self.normalisers: Callable[[Tensor], Tensor] = _normalisers
        self._gradients: Callable[..., Any] = _gradients_in_place if in_place else _gradients
        if compiled:
            self.normalisers = Compiled(_normalisers, "loss", fallbacks)
            self._gradients = Compiled(self._gradients, "loss", fallbacks)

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
        return self.shard.of_all_ranks(choice + self.shard.start).gather(0, best_rank)[0]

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
        if shift_labels is None:  # each position predicts the next label, and the last has none
            shift_labels = labels.roll(-1, -1)
            shift_labels[..., -1] = ignore_index
        targets = shift_labels.flatten().to(logits.device)
        total = self.per_token(logits.reshape(-1, vocab_size), targets, ignore_index).sum()
        if num_items_in_batch is None:
            return total / (targets != ignore_index).sum()
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(total.device)
        return total / num_items_in_batch

    def gradients(self, logits: Tensor, *by_row: Tensor) -> Tensor:
        gradients: Tensor = self._gradients(logits, *by_row)
        return logits if self._in_place else gradients


def _chunks(logits: Tensor) -> list[slice]:
    rows = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, kernels: ChunkedLoss) -> Tensor:
        normalisers = kernels.normalisers(logits.detach())
        if kernels.shard is None:
            at_target = logits.gather(1, targets[:, None]).squeeze(1).float()
        else:  # the ranks exchange two numbers for each token
            targets = targets - kernels.shard.start
            is_own = (targets >= 0) & (targets < logits.shape[1])
            own = logits.gather(1, (targets * is_own)[:, None]).squeeze(1).float().where(is_own, 0)
            by_rank = kernels.shard.of_all_ranks(torch.stack([normalisers, own]))
            normalisers, at_target = by_rank[:, 0].logsumexp(0), by_rank[:, 1].sum(0)
        ctx.save_for_backward(logits, normalisers, targets)
        ctx.kernels = kernels
        return normalisers - at_target

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, normalisers, targets = ctx.saved_tensors
        weights = gradients[0].contiguous()
        if torch.is_grad_enabled():  # for a second derivative, which the normalisers are part of
            return _of_rows(logits, logits.float().logsumexp(-1), targets, weights), None, None
        return ctx.kernels.gradients(logits.detach(), normalisers, targets, weights), None, None
