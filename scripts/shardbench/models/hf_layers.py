"""Cuts transformers' GPT-2, GPT-J and Llama into a sequence of layers, from their own modules."""

from typing import Any

import torch
from torch import Tensor, nn

from shardbench.models.network import Head
from shardbench.training.internals import private_transformers


def _positions(batch: Tensor) -> Tensor:
    return torch.arange(batch.shape[1], device=batch.device)[None]


class _Embedding(nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        self.tokens = body.get_input_embeddings()
        self.positions = getattr(body, "wpe", None)  # only GPT-2 learns its positions

    def forward(self, inputs: Tensor) -> Tensor:
        hidden: Tensor = self.tokens(inputs)
        if self.positions is not None:
            hidden = hidden + self.positions(_positions(inputs))
        return hidden


class _Block(nn.Module):
    def __init__(self, body: Any, block: nn.Module) -> None:
        super().__init__()
        self.block = block
        self.rotary = getattr(body, "rotary_emb", None)
        # The other kernels are causal without a mask.
        self._needs_mask = private_transformers.attention_implementation(body.config) == "eager"

    def forward(self, hidden: Tensor) -> Tensor:
        positions, length = _positions(hidden), hidden.shape[1]
        options: dict[str, Any] = {"position_ids": positions.expand(len(hidden), -1)}
        if self.rotary is not None:
            options["position_embeddings"] = self.rotary(hidden, positions)
        if self._needs_mask:
            mask = hidden.new_full((1, 1, length, length), torch.finfo(hidden.dtype).min)
            options["attention_mask"] = mask.triu(1)
        output = self.block(hidden, **options)
        result: Tensor = output[0] if isinstance(output, tuple) else output
        return result


class _Tail(nn.Module):
    def __init__(self, model: Any, head: Head) -> None:
        super().__init__()
        body = model.base_model
        self.norm = body.ln_f if hasattr(body, "ln_f") else body.norm
        self.logits = model.get_output_embeddings()
        self.head = head

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        result: Tensor = self.head(self.logits(self.norm(hidden)), targets)
        return result


def split(model: Any, blocks: nn.ModuleList, head: Head) -> list[nn.Module]:
    body = model.base_model
    wrapped_blocks = [_Block(body, block) for block in blocks]
    return [_Embedding(body), *wrapped_blocks, _Tail(model, head)]
