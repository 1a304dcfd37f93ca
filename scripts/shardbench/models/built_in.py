"""Our own architectures, each an embedding, a block and a head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.models.architecture import Architecture
from shardbench.models.attention import Places, attend, rotate
from shardbench.models.network import Head
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width
from shardbench.specs.architectures.bert import TOKEN_TYPES

_LLAMA_EPSILON, _BERT_EPSILON = 1e-5, 1e-12


class TokenEmbedding(nn.Module):
    """An embedding without positions, for models whose blocks apply rotary ones."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)

    def forward(self, inputs: Tensor, _positions: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(inputs)
        return hidden


class Gpt2Embedding(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab, shape.hidden)
        self.positions = nn.Embedding(shape.positions, shape.hidden)

    def forward(self, inputs: Tensor, positions: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(inputs) + self.positions(positions)
        return hidden


class Gpt2Block(nn.Module):
    """GPT-2, which is also GPT-3's shape."""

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


def _gpt2_head(shape: Shape) -> Head:
    return Head(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, shape.vocab, bias=False))


class GptjBlock(nn.Module):
    """GPT-J: attention and the MLP side by side, with a quarter of each head rotary."""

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
        query, key = _gptj_rotary(query, places), _gptj_rotary(key, places)
        attended = self.attention_out(attend(query, key, value, places))
        inner = F.gelu(self.mlp_in(normed), approximate="tanh")
        output: Tensor = hidden + attended + self.mlp_out(inner)
        return output


def _gptj_rotary(heads: Tensor, places: Places) -> Tensor:
    """GPT-J pairs neighbouring coordinates."""
    size = heads.shape[-1] // 4
    turned = rotate(heads[..., 0:size:2], heads[..., 1:size:2], places)
    return torch.cat([torch.stack(turned, -1).flatten(-2), heads[..., size:]], -1)


def _gptj_head(shape: Shape) -> Head:
    return Head(nn.LayerNorm(shape.hidden), nn.Linear(shape.hidden, shape.vocab))


class LlamaBlock(nn.Module):
    """Llama: RMS norms, rotary positions, grouped-query attention, a gated MLP, no biases."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.queries_per_key = shape.hidden // shape.kv_width
        self.attention_norm = nn.RMSNorm(shape.hidden, _LLAMA_EPSILON)
        self.qkv = nn.Linear(shape.hidden, shape.hidden + 2 * shape.kv_width, bias=False)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.mlp_norm = nn.RMSNorm(shape.hidden, _LLAMA_EPSILON)
        self.mlp_in = nn.Linear(shape.hidden, 2 * mlp_width(shape), bias=False)
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden, bias=False)

    def forward(self, hidden: Tensor, places: Places) -> Tensor:
        heads = self.qkv(self.attention_norm(hidden)).unflatten(-1, (-1, self.head_size))
        # From the tensor, since under tensor parallelism a rank has only some of the heads.
        kv_heads = heads.shape[2] // (self.queries_per_key + 2)
        query, key, value = heads.split([kv_heads * self.queries_per_key, kv_heads, kv_heads], 2)
        query, key = _llama_rotary(query, places), _llama_rotary(key, places)
        hidden = hidden + self.attention_out(attend(query, key, value, places))
        gate, up = self.mlp_in(self.mlp_norm(hidden)).chunk(2, -1)
        output: Tensor = hidden + self.mlp_out(F.silu(gate) * up)
        return output


def _llama_rotary(heads: Tensor, places: Places) -> Tensor:
    """Llama pairs each coordinate of the first half with one of the second."""
    first, second = heads.chunk(2, -1)
    return torch.cat(rotate(first, second, places), -1)


def _llama_head(shape: Shape) -> Head:
    norm = nn.RMSNorm(shape.hidden, _LLAMA_EPSILON)
    return Head(norm, nn.Linear(shape.hidden, shape.vocab, bias=False))


class BertEmbedding(Gpt2Embedding):
    """A sample is one segment, so every token has the first type."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        self.types = nn.Embedding(TOKEN_TYPES, shape.hidden)
        self.norm = nn.LayerNorm(shape.hidden, _BERT_EPSILON)

    def forward(self, inputs: Tensor, positions: Tensor) -> Tensor:
        first_type = self.types(torch.zeros_like(inputs[0, :1]))
        hidden: Tensor = self.norm(super().forward(inputs, positions) + first_type)
        return hidden


class BertBlock(nn.Module):
    """BERT with its masked-LM head: attention both ways, and each norm after its residual."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.hidden // shape.heads
        self.qkv = nn.Linear(shape.hidden, 3 * shape.hidden)
        self.attention_out = nn.Linear(shape.hidden, shape.hidden)
        self.attention_norm = nn.LayerNorm(shape.hidden, _BERT_EPSILON)
        self.mlp_in = nn.Linear(shape.hidden, mlp_width(shape))
        self.mlp_out = nn.Linear(mlp_width(shape), shape.hidden)
        self.mlp_norm = nn.LayerNorm(shape.hidden, _BERT_EPSILON)

    def forward(self, hidden: Tensor, places: Places) -> Tensor:
        query, key, value = self.qkv(hidden).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        attended = self.attention_out(attend(query, key, value, places, causal=False))
        hidden = self.attention_norm(hidden + attended)
        output: Tensor = self.mlp_norm(hidden + self.mlp_out(F.gelu(self.mlp_in(hidden))))
        return output


def _bert_head(shape: Shape) -> Head:
    width = shape.hidden
    transform = nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width, _BERT_EPSILON)
    )
    return Head(transform, nn.Linear(width, shape.vocab))


GPT2 = Architecture(Gpt2Embedding, Gpt2Block, _gpt2_head)
GPTJ = Architecture(TokenEmbedding, GptjBlock, _gptj_head)
LLAMA = Architecture(TokenEmbedding, LlamaBlock, _llama_head)
BERT = Architecture(BertEmbedding, BertBlock, _bert_head)
