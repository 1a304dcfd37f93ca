"""A softmax's statistics and gradient for rows of logits, which are never held in fp32.

Compiled, the casts stay in registers. Otherwise the rows go through a few at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardbench.training.internals import private_compiler
from shardbench.training.tuning.compiling import Compiled
from shardbench.training.tuning.fallbacks import Fallbacks

CHUNK_ELEMENTS = 1 << 24


class Squash(NamedTuple):
    """What a family does to its logits: `scale * logits`, or with a cap `cap * tanh` of that."""

    scale: float = 1.0
    cap: float | None = None

    def of(self, logits: Tensor) -> Tensor:
        scaled = logits.float() if self.scale == 1 else logits.float() * self.scale
        return scaled if self.cap is None else self.cap * scaled.tanh()

    def times(self, factor: float) -> "Squash":
        if self.cap is None:
            return Squash(self.scale * factor)
        return Squash(self.scale, self.cap * factor)


_NO_SQUASH = Squash()


def _statistics(
    logits: Tensor, targets: Tensor, squash: Squash, names: Sequence[str]
) -> dict[str, Tensor]:
    """Each is (row,). The names are TRL's."""
    values = squash.of(logits)  # (row, vocab)
    highest = values.amax(-1)
    shifted = values - highest[:, None]
    masses = shifted.exp()
    total = masses.sum(-1)
    found = {"normalisers": highest + total.log()}
    if "log_probs" in names:
        at_target = squash.of(logits.gather(1, targets[:, None]))[:, 0]
        found["log_probs"] = at_target - highest - total.log()
    if "entropy" in names:
        found["entropy"] = total.log() - (masses * shifted).sum(-1) / total
    if "log_sum_sq_probs" in names:
        found["log_sum_sq_probs"] = masses.square().sum(-1).log() - 2 * total.log()
    if "mean_logits" in names:
        found["mean_logits"] = values.mean(-1)
    if "is_top1" in names:
        found["is_top1"] = values.argmax(-1) == targets
    return found


def _of_rows(logits: Tensor, by_row: Sequence[Tensor], squash: Squash) -> Tensor:
    """The softmax minus the one-hot target, times the gradient of each row's loss.

    `by_row` has the normalisers, the targets, that gradient, and perhaps the entropy and its own.
    """
    normalisers, targets, of_loss, *of_entropy = (tensor[:, None] for tensor in by_row)
    values = squash.of(logits)
    if torch.is_grad_enabled():  # for a second derivative, which the normalisers are part of
        normalisers = values.logsumexp(-1, keepdim=True)
    probabilities = (values - normalisers).exp()
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets
    gradient = (probabilities - is_target.float()) * of_loss
    if of_entropy:
        gradient = gradient - of_entropy[1] * probabilities * (values - normalisers + of_entropy[0])
    if squash.cap is not None:
        gradient = gradient * (squash.cap - values * values / squash.cap)
    return (gradient if squash.scale == 1 else gradient * squash.scale).to(logits.dtype)


# These ask for themselves whether they are being compiled, since a failure of the compiler or
# `torch.compiler.set_stance` can make a compiled function run as Python.
def _all_statistics(logits: Tensor, targets: Tensor, *options: Any) -> dict[str, Tensor]:
    if torch.compiler.is_compiling():
        return _statistics(logits, targets, *options)
    parts = [_statistics(logits[rows], targets[rows], *options) for rows in _chunks(logits)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _all_gradients(
    logits: Tensor, by_row: Sequence[Tensor], squash: Squash, in_place: bool
) -> Tensor | None:
    """In place it returns nothing, or the compiler would write a copy too."""
    if torch.compiler.is_compiling():
        result = _of_rows(logits, by_row, squash)
        if in_place:
            logits.copy_(result)
    else:
        result = logits if in_place else torch.empty_like(logits)
        for rows in _chunks(logits):
            result[rows] = _of_rows(logits[rows], [tensor[rows] for tensor in by_row], squash)
    return None if in_place else result


def _chunks(logits: Tensor) -> list[slice]:
    rows = max(1, CHUNK_ELEMENTS // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, max(1, len(logits)), rows)]


class SoftmaxKernels:
    def __init__(self, compiled: bool, fallbacks: Fallbacks) -> None:
        self._compiled: dict[Callable[..., Any], Compiled] = {}
        if compiled:
            for function in (_all_statistics, _all_gradients):
                self._compiled[function] = Compiled(function, "loss", fallbacks)

    def statistics(
        self,
        logits: Tensor,
        targets: Tensor,
        squash: Squash = _NO_SQUASH,
        names: Sequence[str] = (),
    ) -> dict[str, Tensor]:
        """`normalisers`, each row's logsumexp, and those that are named."""
        kernel, (logits, targets) = self._for(_all_statistics, logits, targets)
        found: dict[str, Tensor] = kernel(logits, targets, squash, tuple(names))
        return found

    def gradients(
        self,
        logits: Tensor,
        by_row: Sequence[Tensor],
        squash: Squash = _NO_SQUASH,
        in_place: bool = False,
    ) -> Tensor:
        """See `_of_rows`. With `in_place` the logits become their own gradient."""
        if torch.is_grad_enabled():
            return _of_rows(logits, by_row, squash)
        kernel, (own, *by_row) = self._for(_all_gradients, logits, *by_row)
        result: Tensor | None = kernel(own, by_row, squash, in_place)
        return logits if result is None else result

    def _for(
        self, function: Callable[..., Any], *tensors: Tensor
    ) -> tuple[Callable[..., Any], list[Tensor]]:
        """One compilation serves any number of rows, but for none or one."""
        # A view would be compiled apart for its base's size, and for its offset.
        plain = [tensors[0].data, *(tensor.detach().clone() for tensor in tensors[1:])]
        if function not in self._compiled or len(plain[0]) < 2:
            return function, plain
        for tensor in plain:
            private_compiler.prefer_any_size(tensor, 0)
        return self._compiled[function], plain
