"""GPT-2, which is also GPT-3's shape."""

import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.models.architecture import Architecture
from shardbench.models.attention import Places, attend
from shardbench.models.network import Head
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width


class Embedding(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)

    def forward(self, inputs: Tensor, positions: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(inputs) + self.positions(positions)
        return hidden


class Gpt2Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.attention_norm = nn.LayerNorm(shape.hidden)
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden)
        self.mlp_norm = nn.LayerNorm(shape.hidden)
        self.mlp_in = nn.Linear(shape.hidden, mlp_width(shape))
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden)

    def forward(self, hidden: Tensor, places: Places) -> Tensor:
        qkv = self.qkv(self.attention_norm(hidden)).unflatten(-1, (3, -1, self.head_size))
        query, key, value = qkv.unbind(2)
        hidden = hidden + self.attention_out(attend(query, key, value, places))
        inner = F.gelu(self.mlp_in(self.mlp_norm(hidden)), approximate="tanh")
        output: Tensor = hidden + self.mlp_out(inner)
        return output


def head(shape: Shape) -> Head:
    return Head(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, shape.vocab, bias=False))


ARCHITECTURE = Architecture(Embedding, Gpt2Block, head)
