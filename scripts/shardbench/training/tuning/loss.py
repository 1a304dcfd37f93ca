"""Cross-entropy that never holds the logits in fp32."""

from collections.abc import Callable
from typing import Any

import torch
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


class LeanLoss:
    """For the backward pass it keeps only the logits as they are, and each row's logsumexp.

    Compiled, the casts to fp32 stay in registers. Otherwise rows go through a chunk at a time.
    With `in_place` the logits become their own gradient, so nothing else may use them.
    """

    def __init__(self, compiled: bool, fallbacks: Fallbacks, in_place: bool = False) -> None:
        self._in_place = in_place
        self.normalisers: Callable[[Tensor], Tensor] = _normalisers
        self._gradients: Callable[..., Any] = _gradients_in_place if in_place else _gradients
        if compiled:
            self.normalisers = Compiled(_normalisers, "loss", fallbacks)
            self._gradients = Compiled(self._gradients, "loss", fallbacks)

    def __call__(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        losses = self.per_token(logits.flatten(0, -2), targets.flatten())
        return losses.mean() if weights is None else (losses * weights.flatten()).mean()

    def per_token(self, logits: Tensor, targets: Tensor) -> Tensor:
        if len(logits) != len(targets):
            raise ValueError(f"there are {len(logits)} rows of logits for {len(targets)} labels")
        losses: Tensor = _LeanFunction.apply(logits, targets, self)
        return losses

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
        is_counted = targets != ignore_index
        losses = self.per_token(logits.reshape(-1, vocab_size), targets.where(is_counted, 0))
        total = losses.where(is_counted, 0).sum()
        if num_items_in_batch is None:
            return total / is_counted.sum()
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(total.device)
        return total / num_items_in_batch

    def gradients(self, logits: Tensor, *by_row: Tensor) -> Tensor:
        gradients: Tensor = self._gradients(logits, *by_row)
        return logits if self._in_place else gradients


def _chunks(logits: Tensor) -> list[slice]:
    rows = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _LeanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, kernels: LeanLoss) -> Tensor:
        normalisers = kernels.normalisers(logits.detach())
        ctx.save_for_backward(logits, normalisers, targets)
        ctx.kernels = kernels
        return normalisers - logits.gather(1, targets[:, None]).squeeze(1).float()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, normalisers, targets = ctx.saved_tensors
        weights = gradients[0].contiguous()
        if torch.is_grad_enabled():  # for a second derivative, which the normalisers are part of
            return _of_rows(logits, logits.float().logsumexp(-1), targets, weights), None, None
        return ctx.kernels.gradients(logits.detach(), normalisers, targets, weights), None, None
