"""Mean cross-entropy, in the usual way and without ever holding the logits in fp32."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]
_CHUNK_ELEMENTS = 1 << 24


def plain(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten())


def scores(logits: Tensor, targets: Tensor) -> Tensor:
    """For each sample: its mean loss, the share of its targets predicted, and its first target."""
    rows = max(1, _CHUNK_ELEMENTS // logits.shape[-1])
    chunks = zip(logits.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    losses = torch.cat([F.cross_entropy(a.float(), b, reduction="none") for a, b in chunks])
    right = (logits.argmax(-1) == targets).float()
    return torch.stack([losses.view_as(targets).mean(1), right.mean(1), targets[:, 0].float()], 1)


def _normalisers(logits: Tensor) -> Tensor:
    return logits.float().logsumexp(-1)


def _to_gradients(logits: Tensor, normalisers: Tensor, targets: Tensor, scale: Tensor) -> None:
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    logits.copy_(((logits.float() - normalisers[:, None]).exp() - is_target.float()) * scale)


class Lean:
    """Keeps only the logits as they are, and turns them into their gradient in place.

    Compiled, the casts to fp32 stay in registers. Otherwise rows go through a chunk at a time.
    """

    def __init__(self, compiled: bool) -> None:
        self._compiled = compiled
        self.normalisers = torch.compile(_normalisers, dynamic=False) if compiled else _normalisers
        self.to_gradients = (
            torch.compile(_to_gradients, dynamic=False) if compiled else _to_gradients
        )

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = _LeanFunction.apply(logits.flatten(0, -2), targets.flatten(), self)
        return loss

    def chunks(self, logits: Tensor) -> list[slice]:
        rows = len(logits) if self._compiled else max(1, _CHUNK_ELEMENTS // logits.shape[1])
        return [slice(start, start + rows) for start in range(0, len(logits), rows)]


class _LeanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, kernels: Lean) -> Tensor:
        logits = logits.detach()
        normalisers = torch.cat([kernels.normalisers(logits[c]) for c in kernels.chunks(logits)])
        ctx.save_for_backward(logits, normalisers, targets)
        ctx.kernels = kernels
        return (normalisers - logits.gather(1, targets[:, None]).squeeze(1).float()).mean()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, normalisers, targets = ctx.saved_tensors
        scale = gradients[0] / len(logits)
        for chunk in ctx.kernels.chunks(logits):
            ctx.kernels.to_gradients(logits[chunk], normalisers[chunk], targets[chunk], scale)
        return logits, None, None
