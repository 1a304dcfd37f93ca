"""All that planning and reporting ask of an architecture."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from shardbench.data.sampling import Task
from shardbench.settings.shapes import Shape
from shardbench.specs.registry import Spec

CLASSES = 2
"""Of the head that takes the language model's place in the task qqp."""
BLOCK_LAYERS = ("qkv", "attention_out", "mlp_in", "mlp_out")
"""The linear layers of each of our own blocks."""


class BlockCalls(NamedTuple):
    """What Python calls in a block's forward pass."""

    operators: int
    modules: int


OWN_BLOCK_CALLS = BlockCalls(operators=12, modules=7)


class ArchitectureSpec(Spec):
    """`constructor` takes a shape and a task, and returns a `Network` of models/network.py.

    `Architecture.build` of models/architecture.py is one.
    """

    is_causal: bool
    limits_positions: bool
    """Whether `seq_len` may not exceed the shape's `positions`."""

    @abstractmethod
    def usual_mlp(self, shape: Shape) -> int:
        """The MLP's width, unless the shape gives one."""

    @abstractmethod
    def parameters(self, shape: Shape, task: Task) -> int: ...

    @abstractmethod
    def block_parameters(self, shape: Shape) -> int: ...

    @abstractmethod
    def largest_parameter(self, shape: Shape) -> int: ...

    @abstractmethod
    def block_flops(self, shape: Shape, seq_len: int) -> int | None:
        """Of one token's forward pass through all blocks. None if they could not be counted."""

    @abstractmethod
    def attention_flops(self, shape: Shape, seq_len: int) -> int:
        """The part of those in which no weight takes part."""

    @abstractmethod
    def linear_widths(self, shape: Shape) -> dict[str, int]:
        """For each name of the blocks' linear layers: the inputs and outputs of all that have it.

        That is the number of parameters in their LoRA adapters of rank 1.
        """

    @abstractmethod
    def other_flops(self, shape: Shape) -> int | None:
        """The same outside the blocks, without the head."""

    @abstractmethod
    def head_weights(self, shape: Shape, task: Task) -> int:
        """Those by which the head multiplies, for each target."""

    @abstractmethod
    def inner_activations(self, shape: Shape, compiled: bool) -> int:
        """The values that a block keeps for each token, inside its attention and its MLP."""

    @abstractmethod
    def dear_activations(self, shape: Shape) -> int:
        """For each token, a block's input and the outputs of its matmuls and its attention."""

    @abstractmethod
    def wide_activations(self, shape: Shape) -> int:
        """How many of an uncompiled block's values are in fp32, whatever the precision."""

    @abstractmethod
    def block_calls(self, shape: Shape) -> BlockCalls: ...

    @abstractmethod
    def tensor_parts(self, shape: Shape) -> int:
        """What `tensor_parallel` must divide, so that ranks get whole heads and equal MLPs."""


class OwnArchitectureSpec(ArchitectureSpec):
    """One of models/: a token table, equal blocks of four matrices each, and a head.

    The counts of parameters and FLOPs below follow from that form. Override them for another.
    """

    spellings: tuple[str, ...]
    """Other names for it, in lower case and with _ for -."""
    presets: Mapping[str, Shape]
    preset_spellings: Mapping[str, str]
    is_tied: bool
    """Whether the head shares the token table, unless the shape says otherwise."""
    has_head_bias: bool
    has_gated_mlp: bool
    can_group_heads: bool
    head_size_multiple: int
    """Rotary positions turn whole pairs of a head's values."""

    @abstractmethod
    def block_vectors(self, shape: Shape) -> int:
        """The parameters of a block's norms and biases."""

    @abstractmethod
    def outer_parameters(self, shape: Shape) -> int:
        """Those outside the blocks, without the token table and the head's last layer."""

    def mlp_width(self, shape: Shape) -> int:
        return shape.mlp or self.usual_mlp(shape)

    def _block_matrices(self, shape: Shape) -> list[int]:
        qkv = shape.hidden * (shape.hidden + 2 * shape.kv_width)
        mlp_out = shape.hidden * self.mlp_width(shape)
        mlp_in = 2 * mlp_out if self.has_gated_mlp else mlp_out
        return [qkv, shape.hidden**2, mlp_in, mlp_out]

    def parameters(self, shape: Shape, task: Task) -> int:
        table = shape.vocab * shape.hidden
        total = table + shape.layers * self.block_parameters(shape) + self.outer_parameters(shape)
        if task == "qqp":
            return total + CLASSES * shape.hidden
        if not shape.tied:
            total += table
        if self.has_head_bias:
            total += shape.vocab
        return total

    def block_parameters(self, shape: Shape) -> int:
        return sum(self._block_matrices(shape)) + self.block_vectors(shape)

    def largest_parameter(self, shape: Shape) -> int:
        table = shape.hidden * max(shape.vocab, shape.positions)
        return max(table, *self._block_matrices(shape))

    def block_flops(self, shape: Shape, seq_len: int) -> int:
        in_matrices = 2 * shape.layers * sum(self._block_matrices(shape))
        return in_matrices + self.attention_flops(shape, seq_len)

    def attention_flops(self, shape: Shape, seq_len: int) -> int:
        return 4 * shape.layers * shape.hidden * seq_len

    def linear_widths(self, shape: Shape) -> dict[str, int]:
        widths = {}
        for name, size in zip(BLOCK_LAYERS, self._block_matrices(shape), strict=True):
            widths[name] = shape.layers * (shape.hidden + size // shape.hidden)
        return widths

    def other_flops(self, shape: Shape) -> int:
        return 0

    def dear_activations(self, shape: Shape) -> int:
        qkv, _, mlp_in, _ = self._block_matrices(shape)
        return 4 * shape.hidden + (qkv + mlp_in) // shape.hidden

    def wide_activations(self, shape: Shape) -> int:
        return 0

    def block_calls(self, shape: Shape) -> BlockCalls:
        return OWN_BLOCK_CALLS

    def head_weights(self, shape: Shape, task: Task) -> int:
        return shape.hidden * (CLASSES if task == "qqp" else shape.vocab)

    def tensor_parts(self, shape: Shape) -> int:
        return math.gcd(shape.kv_heads or shape.heads, self.mlp_width(shape))
