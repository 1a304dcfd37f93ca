"""Llama: RMS norms, rotary positions, grouped-query attention and a gated MLP, without biases."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.models.architecture import Architecture, TokenEmbedding
from shardbench.models.attention import Places, attend, rotate
from shardbench.models.network import Head
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width

_EPSILON = 1e-5


class LlamaBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.queries_per_key = shape.hidden // shape.kv_width
        self.attention_norm = nn.RMSNorm(shape.hidden, _EPSILON)
        self.qkv = nn.Linear(shape.hidden, shape.hidden + 2 * shape.kv_width, bias=False)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(shape.hidden, _EPSILON)
        self.mlp_in = nn.Linear(shape.hidden, 2 * mlp_width(shape), bias=False)
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden, bias=False)

    def forward(self, hidden: Tensor, places: Places) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.head_size))
        # From the tensor, since under tensor parallelism a rank has only some of the heads.
        kv_heads = heads.shape[2] // (self.queries_per_key + 2)
        query, key, value = heads.split([kv_heads * self.queries_per_key, kv_heads, kv_heads], 2)
        query, key = _rotary(query, places), _rotary(key, places)
        hidden = hidden + self.attention_out(attend(query, key, value, places))
        gate, up = self.mlp_in(self.mlp_norm(hidden)).chunk(2, -1)
        output: Tensor = hidden + self.mlp_out(F.silu(gate) * up)
        return output


def _rotary(heads: Tensor, places: Places) -> Tensor:
    """Llama pairs each coordinate of the first half with one of the second."""
    first, second = heads.chunk(2, -1)
    return torch.cat(rotate(first, second, places), -1)


def head(shape: Shape) -> Head:
    norm = nn.RMSNorm(shape.hidden, _EPSILON)
    return Head(norm, nn.Linear(shape.hidden, shape.vocab, bias=False))


ARCHITECTURE = Architecture(TokenEmbedding, LlamaBlock, head)
