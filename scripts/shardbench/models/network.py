"""What an engine trains: a model of any origin, with the loss on top of it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardbench.training.contract import Call, SplitModel, split, structure
from shardbench.training.contract.balancing import Balancing
from shardbench.training.contract.carrying import CarryingChain
from shardbench.training.contract.chain import Chain
from shardbench.training.contract.records import RecordsApart
from shardbench.training.parallel import collectives
from shardbench.training.parallel.context_attention import ContextGroup
from shardbench.training.step import Arguments
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.loss import IGNORED, ChunkedLoss

PREFIX = "inner."
"""Where a network keeps a model that is not one of our own."""


class Inputs(NamedTuple):
    """What the model itself gets of a micro-batch."""

    input_ids: Tensor
    position_ids: Tensor | None
    attention_mask: Tensor | None

    @property
    def given(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Head(nn.Module):
    """From hidden states to the summed loss or, in evaluation, each sample's scores.

    A model that makes its own logits has identities for `norm` and `logits`.
    """

    def __init__(self, norm: nn.Module, logits: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.logits = logits
        self.loss = ChunkedLoss(compiled=False, fallbacks=Fallbacks())
        self.is_stock = True
        """Whether it trains with torch's own loss, as a rival's baseline must."""

    def forward(self, hidden: Tensor, labels: Tensor, label_positions: Tensor | None) -> Tensor:
        if label_positions is not None:
            hidden = hidden.take_along_dim(label_positions[..., None], 1)
        logits = self.logits(self.norm(hidden))  # (sample, label, vocab)
        rows = logits.flatten(0, 1)
        if self.training and self.is_stock:
            return F.cross_entropy(rows.float(), labels.flatten(), reduction="sum")
        losses = self.loss.per_token(rows, labels.flatten()).view_as(labels)
        if self.training:
            return losses.sum()
        correct = self.loss.predictions(logits) == labels
        columns = [losses.sum(1), correct.sum(1), (labels != IGNORED).sum(1), labels[:, 0]]
        return torch.stack([column.float() for column in columns], 1)  # see jobs/evaluate.py


class Network(nn.Module):
    """A subclass sets `blocks` and `head`, and defines `outputs`. Engines know no more."""

    blocks: nn.ModuleList
    head: Head
    balancing: Balancing | None = None
    records: RecordsApart | None = None
    context: ContextGroup | None = None
    """The ranks that share a sample's tokens."""
    rotates_by_record = False
    """Whether it must be told where the records of a padded batch end, as for LongRoPE."""
    makes_own_loss = False
    """Whether the model itself gets the labels in training, so the tuning can fuse its head."""
    has_fused_its_head = False

    @property
    def body(self) -> Any:
        """The model as its user knows it, without what we have wrapped it in."""
        return self

    def outputs(self, inputs: Inputs) -> Tensor:
        """What the head takes, for each position."""
        raise NotImplementedError

    def loss_or_scores(self, inputs: Inputs, labels: Tensor, positions: Tensor | None) -> Tensor:
        """What the head returns."""
        if self.context and positions is None:
            return self._over_the_context(self.context, inputs, labels)
        outputs = self.outputs(inputs)
        if positions is None:  # an encoder takes the first positions, and predicts nothing
            labels = labels[:, -outputs.shape[1] :]
        result: Tensor = self.head(outputs, labels, positions)
        return result

    def _over_the_context(self, ranks: ContextGroup, inputs: Inputs, labels: Tensor) -> Tensor:
        """Each rank makes the logits of its own tokens."""
        layer = self.body.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, args: ranks.own_part(args[0], 1)):
            logits = self.outputs(inputs)
        filled = F.pad(labels, (0, -labels.shape[1] % ranks.size), value=IGNORED)
        own = self.head(logits, ranks.own_part(filled, 1), None)
        if ranks.index and not self.training:  # the last score is the sample's first label
            own[:, -1] = 0
        return collectives.add_up_to_share(own, ranks.group)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        label_positions: Tensor | None = None,
        position_ids: Tensor | None = None,
        is_token: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """data/sampling.py describes the arguments. Without labels the head is left out."""
        if self.rotates_by_record and is_token is not None:  # they start again with the padding
            columns = torch.arange(is_token.shape[1], device=is_token.device)
            position_ids = columns - is_token.sum(1, keepdim=True) * (1 - is_token)
        if self.records:
            self.records.begin(position_ids)
        inputs = Inputs(input_ids, position_ids, attention_mask)
        if labels is None:
            return self.outputs(inputs)
        result = self.loss_or_scores(inputs, labels, label_positions)
        if self.balancing:
            statistics = self.balancing.collect(is_token, result.device)
            if self.training:  # it is a mean, and so counts once for each label
                result = result + self.balancing.loss(statistics) * (labels != IGNORED).sum()
        return result

    def split(
        self, example: Arguments, dtype: torch.dtype, device: torch.device
    ) -> tuple[SplitModel, Chain]:
        """For a pipeline or Mobius: its parts, and the chain of layers in which they run."""
        parts = split(self, Call((), example), dtype, device, self.balancing)
        if self.balancing or self.records:
            return parts, CarryingChain(parts, self.balancing, self.records)
        return parts, parts

    def recompute_blocks(self, options: dict[str, Any]) -> None:
        """`options` are those of torch's `checkpoint`.

        It applies inside the hooks with which an engine gathers and frees a block's weights.
        """
        for block in self.blocks:
            forward: Callable[..., Any] = partial(checkpoint, block.forward, **options)
            block.forward = forward
            block.gradient_checkpointing = True  # type: ignore[assignment]

    def vocabulary(self) -> tuple[nn.Module, nn.Module] | None:
        """The token table and the layer that makes the logits, unless they must stay whole."""
        if not hasattr(self.body, "get_output_embeddings"):
            return None
        return self.body.get_input_embeddings(), self.body.get_output_embeddings()

    def use_attention(self, eager: bool) -> None:
        """The family's own code, or else torch's `scaled_dot_product_attention`."""

    @property
    def has_eager_attention(self) -> bool:
        return False

    def add_dropout(self, rate: float) -> None:
        """For a model that was built without it."""


class WrappingNetwork(Network):
    """Around a model that makes its own logits."""

    def __init__(self, inner: Any) -> None:
        super().__init__()
        self.inner = inner
        self.head = Head(nn.Identity(), nn.Identity())
        self.train()

    @property
    def body(self) -> Any:
        return self.inner

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return nn.ModuleList(structure.find_blocks(self.inner))
