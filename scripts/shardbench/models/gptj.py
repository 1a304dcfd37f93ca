"""GPT-J: attention and the MLP side by side, with rotary positions on a quarter of each head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.models.architecture import Architecture, TokenEmbedding
from shardbench.models.attention import Places, attend, rotate
from shardbench.models.network import Head
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width


class GptjBlock(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.norm = nn.LayerNorm(shape.hidden)
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden, bias=False)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.mlp_in = nn.Linear(shape.hidden, mlp_width(shape))
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden)

    def forward(self, hidden: Tensor, places: Places) -> Tensor:
        normed = self.norm(hidden)
        query, key, value = self.qkv(normed).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        query, key = _rotary(query, places), _rotary(key, places)
        attended = self.attention_out(attend(query, key, value, places))
        inner = F.gelu(self.mlp_in(normed), approximate="tanh")
        output: Tensor = hidden + attended + self.mlp_out(inner)
        return output


def _rotary(heads: Tensor, places: Places) -> Tensor:
    """GPT-J pairs neighbouring coordinates."""
    size = heads.shape[-1] // 4
    turned = rotate(heads[..., 0:size:2], heads[..., 1:size:2], places)
    return torch.cat([torch.stack(turned, -1).flatten(-2), heads[..., size:]], -1)


def head(shape: Shape) -> Head:
    return Head(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, shape.vocab))


ARCHITECTURE = Architecture(TokenEmbedding, GptjBlock, head)
