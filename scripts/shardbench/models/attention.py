"""Attention, and rotary positions. Tensors are (batch, position, head, dimension)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_ROTARY_BASE = 10_000.0


class Places(NamedTuple):
    positions: Tensor
    """(batch or 1, position): each token's place in its record."""
    mask: Tensor | None
    """(batch, 1, query, key), where a sample holds several records."""
    is_token: Tensor | None = None
    """(batch, 1, 1, key), for padded batches."""


def places(tokens: Tensor, position_ids: Tensor | None, attention_mask: Tensor | None) -> Places:
    if position_ids is None:
        is_token = None if attention_mask is None else attention_mask.bool()[:, None, None]
        return Places(torch.arange(tokens.shape[1], device=tokens.device)[None], None, is_token)
    records = (position_ids == 0).cumsum(1)
    return Places(position_ids, (records[:, None, :, None] == records[:, None, None]).tril())


def attend(
    query: Tensor, key: Tensor, value: Tensor, places: Places, causal: bool = True
) -> Tensor:
    """The heads' outputs side by side. `key` and `value` may have fewer heads than `query`."""
    mask = places.mask
    if not causal:  # else no token looks ahead to the padding
        mask = places.is_token if mask is None else mask | mask.mT
    attended = F.scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        is_causal=causal and mask is None,
        enable_gqa=key.shape[2] != query.shape[2],
    )
    return attended.transpose(1, 2).flatten(2)


def rotate(first: Tensor, second: Tensor, places: Places) -> tuple[Tensor, Tensor]:
    """Turns each pair of coordinates by an angle that grows with the position."""
    pairs = first.shape[3]
    frequencies = _ROTARY_BASE ** (-torch.arange(pairs, device=first.device).float() / pairs)
    angles = places.positions.float()[..., None, None] * frequencies
    cos, sin = angles.cos().to(first.dtype), angles.sin().to(first.dtype)
    return first * cos - second * sin, second * cos + first * sin
