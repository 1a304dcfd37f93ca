"""From hidden states to each label's log-probability, without ever holding all the logits.

Rows go through a chunk at a time. The first chunk's logits are kept, and become their own gradient,
so a batch of up to one chunk takes three matmuls, as with whole logits. Later chunks take four.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.training import saved_activations, unit_sizes
from shardbench.training.parallel.layers import VocabularyShard
from shardbench.training.tuning import passes
from shardbench.training.tuning.softmax import SoftmaxKernels, Squash


def scores(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    squash: Squash,
    kernels: SoftmaxKernels,
    wanted: Sequence[str] = (),
    shard: VocabularyShard | None = None,
) -> dict[str, Tensor]:
    """For (token, width), (vocab, width) and (token): `log_probs`, and the `wanted` statistics of
    softmax.py, each (token) in fp32. Gradients flow from `log_probs` and `entropy`.

    With a `shard`, the weight has only this rank's tokens, and nothing else may be wanted.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    names = ("log_probs", *(name for name in wanted if name != "log_probs"))
    tokens = len(hidden)
    if filler := passes.filler_for(tokens, hidden.device):
        hidden, targets = F.pad(hidden, (0, 0, 0, filler)), F.pad(targets, (0, filler))
    with torch.autocast(device, enabled=False):
        operands = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        options = squash, kernels, names, shard, torch.is_grad_enabled()
        results = _Head.apply(*operands, targets, *options)
    return {name: result[:tokens] for name, result in zip(names, results, strict=True)}


def _chunks(tokens: int, weight: Tensor) -> list[slice]:
    rows = max(1, unit_sizes.logits_in_a_chunk(weight.numel()) // len(weight))
    return [slice(start, start + rows) for start in range(0, max(tokens, 1), rows)]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        squash: Squash,
        kernels: SoftmaxKernels,
        names: tuple[str, ...],
        shard: VocabularyShard | None,
        expects_backward: bool,
    ) -> tuple[Tensor, ...]:
        columns = targets
        if shard:
            columns, is_own = shard.own_targets(targets)
            targets = targets - shard.tokens.start  # another rank's are in no column
        by_chunk: list[dict[str, Tensor]] = []
        for rows in reversed(_chunks(len(hidden), weight)):  # the first is made last, and stays
            logits = None  # freed before the next are made
            logits = F.linear(hidden[rows], weight, bias)
            by_chunk.insert(0, kernels.statistics(logits, columns[rows], squash, names))
        found = {name: torch.cat([own[name] for own in by_chunk]) for name in by_chunk[0]}
        if shard:
            own = found["log_probs"] + found["normalisers"]
            normalisers, at_target = shard.combined(found["normalisers"], own, is_own)
            found = {"normalisers": normalisers, "log_probs": at_target - normalisers}

        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(found[name] for name in names if name not in ("log_probs", "entropy"))
        )
        ctx.save_for_backward(
            hidden, weight, bias, targets, found["normalisers"], found.get("entropy")
        )
        assert logits is not None
        ctx.first_logits = saved_activations.keep(logits) if expects_backward else None
        ctx.squash, ctx.kernels, ctx.names = squash, kernels, names
        return tuple(found[name] for name in names)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalisers, entropy = ctx.saved_tensors
        by_name = dict(zip(ctx.names, gradients, strict=True))
        of_log_probs, of_entropy = by_name["log_probs"], by_name.get("entropy")
        of_loss = torch.zeros_like(normalisers) if of_log_probs is None else -of_log_probs
        by_row = [normalisers, targets, of_loss]
        if of_entropy is not None:
            by_row += [entropy, of_entropy]

        chunks = _chunks(len(hidden), weight)
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        of_hidden, of_weight, of_bias = [], None, None
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in chunks:
                logits, ctx.first_logits = ctx.first_logits, None
                if logits is None or torch.is_grad_enabled():  # a second derivative needs the graph
                    logits = F.linear(hidden[rows], weight, bias)
                own = [tensor[rows] for tensor in by_row]
                of_logits = ctx.kernels.gradients(logits, own, ctx.squash, in_place=True)
                if needs_hidden:
                    of_hidden.append(of_logits @ weight)
                if needs_weight:
                    of_weight = _add_matmul(of_weight, of_logits.T, hidden[rows], len(chunks))
                if needs_bias:
                    own_bias = of_logits.sum(0, dtype=normalisers.dtype)
                    of_bias = own_bias if of_bias is None else of_bias + own_bias
                del logits, of_logits
        return torch.cat(of_hidden) if needs_hidden else None, of_weight, of_bias, *[None] * 6


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor, terms: int) -> Tensor:
    """A sum of many terms is made in fp32, or each would round all that came before."""
    if terms <= 2 or left.itemsize > 2 or torch.is_grad_enabled():
        if total is None:
            return left @ right
        return total + left @ right if torch.is_grad_enabled() else total.addmm_(left, right)
    if total is None:
        total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    if left.is_cuda:
        return torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    return total.add_(left @ right)
