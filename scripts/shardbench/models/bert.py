"""BERT with its masked-LM head: attention both ways, and each norm after its residual."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.models import gpt2
from shardbench.models.architecture import Architecture
from shardbench.models.attention import Places, attend
from shardbench.models.network import Head
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width
from shardbench.specs.architectures.bert import TOKEN_TYPES

_EPSILON = 1e-12


class Embedding(gpt2.Embedding):
    """A sample is one segment, so every token has the first type."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.types = nn.Embedding(TOKEN_TYPES, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, _EPSILON)

    def forward(self, inputs: Tensor, positions: Tensor) -> Tensor:
        first_type = self.types(torch.zeros_like(inputs[0, :1]))
        hidden: Tensor = self.norm(super().forward(inputs, positions) + first_type)
        return hidden


class BertBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden)
        self.attention_norm = nn.LayerNorm(shape.hidden, _EPSILON)
        self.mlp_in = nn.Linear(shape.hidden, mlp_width(shape))
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden)
        self.mlp_norm = nn.LayerNorm(shape.hidden, _EPSILON)

    def forward(self, hidden: Tensor, _places: Places) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        attended = self.attention_out(attend(query, key, value, places=None))
        hidden = self.attention_norm(hidden + attended)
        output: Tensor = self.mlp_norm(hidden + self.mlp_out(F.gelu(self.mlp_in(hidden))))
        return output


def head(shape: Shape) -> Head:
    width = shape.hidden
    transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, _EPSILON))
    return Head(transform, nn.Linear(width, shape.vocab))


ARCHITECTURE = Architecture(Embedding, BertBlock, head)
