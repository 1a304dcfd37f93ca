"""The usual mean cross-entropy, and each sample's scores."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training.tuning.loss import CHUNK_ELEMENTS

Loss = Callable[..., Tensor]
"""From the logits, the targets and, if some targets count for more than others, their weights."""


def plain(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    if weights is None:
        return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())
    return (per_token(logits, targets) * weights.flatten()).mean()


def per_token(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="none")


def scores(logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """For each sample: its mean loss, the share of its targets predicted, and its first target."""
    losses = _token_losses(logits.flatten(0, -2), targets.flatten()).view_as(targets)
    return sample_scores(losses, logits.argmax(-1), targets, weights)


def sample_scores(
    losses: Tensor, predicted: Tensor, targets: Tensor, weights: Tensor | None
) -> Tensor:
    """The same, from each token's loss and prediction."""
    correct = (predicted == targets).float()
    if weights is not None:
        losses, correct = losses * weights, correct * weights
    return torch.stack([losses.mean(1), correct.mean(1), targets[:, 0].float()], 1)


def _token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """A chunk of rows at a time, so that the logits are never all in fp32."""
    rows = max(1, CHUNK_ELEMENTS // logits.shape[-1])
    losses = []
    for chunk, chunk_targets in zip(logits.split(rows), targets.split(rows), strict=True):
        losses.append(F.cross_entropy(chunk.float(), chunk_targets, reduction="none"))
    return torch.cat(losses)
