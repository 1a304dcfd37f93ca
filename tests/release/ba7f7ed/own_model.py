"""A model for `model: py:own_model.py:build`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        qkv = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return hidden + self.mix(F.gelu(attended.transpose(1, 2).flatten(2)))


class Model(nn.Module):
    def __init__(self, vocab: int, width: int, layers: int, positions: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        angles = torch.arange(positions)[:, None] / 10_000 ** (torch.arange(width) / width)
        self.register_buffer("positions", angles.sin())
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(layers))
        self.head = nn.Linear(width, vocab)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens)
        hidden = hidden + self.positions[: tokens.shape[1]].to(hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def build() -> nn.Module:
    return Model(vocab=256, width=32, layers=4, positions=1024)
