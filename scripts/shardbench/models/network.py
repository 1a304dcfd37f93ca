"""The base classes of every architecture: a block, a head and the whole network."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardbench.models import cross_entropy
from shardbench.models.parallel_plan import TensorPlan, own_tensor_plan
from shardbench.settings.shapes import Shape
from shardbench.training.internals import private_compiler
from shardbench.training.tuning.compiling import OPTIONS


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    private_compiler.configure_compiler()
    return torch.compile(function, dynamic=False, options=OPTIONS)


class Block(nn.Module):
    """A layer from hidden states to hidden states.

    Tensor parallelism splits its `qkv`, `attention_out`, `mlp_in` and `mlp_out`, so it must take
    the number of heads from what `qkv` returns. Its other parameters must be vectors that act on
    the hidden states, as a norm's do: `engine: tensor` refuses one that acts on the heads, such as
    a norm of queries. It may have no buffers.
    """

    gradient_checkpointing = False

    def compute(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def compile_compute(self) -> None:
        self.compute = compiled(self.compute)  # type: ignore[method-assign]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.maybe_recomputed(self.compute, hidden)

    def maybe_recomputed(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        # Recomputation and compilation apply inside the hooks with which an engine gathers and
        # frees the block's parameters.
        if self.gradient_checkpointing and self.training:
            output: Tensor = checkpoint(function, *inputs, use_reentrant=False)
            return output
        return function(*inputs)


class TokenEmbedding(nn.Module):
    """An embedding without positions, for models whose blocks apply rotary ones."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(inputs)
        return hidden


class Head(nn.Module):
    """From hidden states and targets to the mean loss or, in evaluation, each sample's scores."""

    def __init__(self, norm: nn.Module, logits: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.logits = logits
        self.loss: cross_entropy.Loss = cross_entropy.plain
        self.scores: cross_entropy.Loss = cross_entropy.scores

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        # data/sampling.py describes the rows that a sample's targets may have.
        rows = targets.unbind(1) if targets.dim() == 3 else (targets,)
        if len(rows) == 2:  # at chosen positions only
            positions, labels = rows
            hidden = hidden.take_along_dim(positions[..., None], 1)
            rows = (labels,)
        elif len(rows) == 3:  # weighted, for the loss on answers alone
            labels, numerators, denominators = rows
            rows = (labels, numerators.float() / denominators)
        logits = self.logits(self.norm(hidden))
        if self.training:
            return self.loss(logits, *rows)
        return self.scores(logits, *rows)


class Network(nn.Module):
    """What an engine trains: from inputs and targets to what its head returns."""

    blocks: nn.ModuleList
    head: Head

    @property
    def body(self) -> nn.Module:
        """The model as its user knows it, without what we have wrapped it in."""
        return self

    def prepare_blocks(self, recompute: bool, compile_blocks: bool) -> None:
        raise NotImplementedError

    def tensor_plan(self, shape: Shape) -> TensorPlan:
        raise NotImplementedError

    def vocabulary(self) -> tuple[nn.Module, nn.Module] | None:
        """The token table and the layer that makes the logits, unless they must stay whole."""
        raise NotImplementedError

    def ends(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The modules with weights before the blocks, and those after them."""
        raise NotImplementedError

    def use_attention(self, eager: bool) -> None:
        """The family's own code, or else torch's `scaled_dot_product_attention`."""

    @property
    def has_eager_attention(self) -> bool:
        return False

    def add_dropout(self, rate: float) -> None:
        """For a model that was built without it."""

    def layers(self) -> list[nn.Module]:
        """The network as a sequence: embedding, blocks, and a last layer that takes the targets."""
        raise NotImplementedError


class Model(Network):
    """One of our own architectures."""

    def __init__(self, embedding: nn.Module, blocks: Iterable[Block], head: Head) -> None:
        super().__init__()
        self.embedding = embedding
        self.blocks = nn.ModuleList(blocks)
        self.head = head

    def prepare_blocks(self, recompute: bool, compile_blocks: bool) -> None:
        for block in self.blocks:
            assert isinstance(block, Block)
            block.gradient_checkpointing = recompute
            if compile_blocks:
                block.compile_compute()

    def add_dropout(self, rate: float) -> None:
        """It acts on what the attention and the MLP add to the hidden states."""

        def drop(layer: nn.Module, _args: object, output: Tensor) -> Tensor:
            return F.dropout(output, rate, layer.training)

        for block in self.blocks:
            for name in ("attention_out", "mlp_out"):
                block.get_submodule(name).register_forward_hook(drop)

    def tensor_plan(self, shape: Shape) -> TensorPlan:
        return own_tensor_plan(self.blocks, shape)

    def vocabulary(self) -> tuple[nn.Module, nn.Module]:
        return self.embedding.get_submodule("tokens"), self.head.logits

    def ends(self) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.embedding], [self.head]

    def layers(self) -> list[nn.Module]:
        return [self.embedding, *self.blocks, self.head]

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        hidden = self.embedding(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        mean: Tensor = self.head(hidden, targets)
        return mean
