"""Gives each rank some rows of the token table and of the head. No rank sees all the logits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.engines.composed.collectives import Share, Sum, gathered
from shardbench.engines.composed.split_layers import TensorGroup
from shardbench.models import cross_entropy
from shardbench.models.network import Network
from shardbench.training.checkpointing.cuts import Cut
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.loss import LeanLoss


def split(
    network: Network, ranks: TensorGroup, head_too: bool, compiled: bool, fallbacks: Fallbacks
) -> dict[nn.Parameter, Cut]:
    """Returns how the parameters must be cut. A classifier's head stays whole."""
    table, logits = network.vocabulary() or (None, None)
    is_plain_table = isinstance(table, nn.Embedding) and len(list(table.parameters())) == 1
    if not is_plain_table or type(logits) is not nn.Linear:
        fallbacks.add(
            "vocabulary", "it is not split, since the table or the head is of a special kind"
        )
        return {}
    assert isinstance(table, nn.Embedding)
    if table.num_embeddings < ranks.size:
        return {}
    cut = Cut(0, ranks.size)
    own = _own_tokens(table.num_embeddings, ranks)
    _split_table(table, own, ranks)
    cuts = dict.fromkeys(table.parameters(), cut)
    if head_too:
        logits.register_forward_pre_hook(lambda _, args: Share.apply(args[0], ranks.group))
        loss = _SplitLoss(_own_tokens(logits.out_features, ranks), ranks, compiled, fallbacks)
        network.head.loss, network.head.scores = loss, loss.scores
        cuts |= dict.fromkeys(logits.parameters(), cut)
    return cuts


def _own_tokens(vocab: int, ranks: TensorGroup) -> range:
    tokens = Cut(0, ranks.size).take(torch.arange(vocab), ranks.index)
    return range(int(tokens[0]), int(tokens[-1]) + 1)


def _split_table(table: nn.Embedding, own: range, ranks: TensorGroup) -> None:
    if table.padding_idx is not None:  # that row gets no gradient
        table.padding_idx = table.padding_idx - own.start if table.padding_idx in own else None

    def look_up(family_forward: Any, tokens: Tensor) -> Tensor:
        is_foreign = (tokens < own.start) | (tokens >= own.stop)
        rows = family_forward((tokens - own.start).masked_fill(is_foreign, 0))  # it may scale them
        total: Tensor = Sum.apply(rows.masked_fill(is_foreign[..., None], 0), ranks.group)
        return total

    table.forward = partial(look_up, table.forward)  # type: ignore[method-assign]


class _SplitLoss(LeanLoss):
    """The cross-entropy from one rank's logits. Ranks exchange two numbers for each token."""

    def __init__(
        self, own: range, ranks: TensorGroup, compiled: bool, fallbacks: Fallbacks
    ) -> None:
        super().__init__(compiled, fallbacks)
        self.own, self.group = own, ranks.group

    def per_token(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses: Tensor = _SplitFunction.apply(logits, targets - self.own.start, self)
        return losses

    def scores(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        losses = self.per_token(logits.flatten(0, -2), targets.flatten()).view_as(targets)
        highest, own_choice = logits.max(-1)
        best_rank = torch.stack(gathered(highest, self.group)).argmax(0, keepdim=True)
        choices = torch.stack(gathered(own_choice + self.own.start, self.group))
        return cross_entropy.sample_scores(
            losses, choices.gather(0, best_rank)[0], targets, weights
        )


class _SplitFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, loss: _SplitLoss) -> Tensor:
        """`targets` count from this rank's first token, so another rank's are out of range."""
        logits = logits.detach()
        is_own = (targets >= 0) & (targets < len(loss.own))
        at_target = logits.gather(1, (targets * is_own)[:, None]).squeeze(1).float()
        own_terms = torch.stack([loss.normalisers(logits), at_target.where(is_own, 0)])
        by_rank = torch.stack(gathered(own_terms, loss.group))
        normalisers = by_rank[:, 0].logsumexp(0)
        ctx.save_for_backward(logits, normalisers, targets)
        ctx.loss = loss
        return normalisers - by_rank[:, 1].sum(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        logits, normalisers, targets = ctx.saved_tensors
        weights = gradients[0].contiguous()
        return ctx.loss.gradients(logits, normalisers, targets, weights), None, None
