"""Attention for ranks that each have some of the tokens, as in DeepSpeed's Ulysses.

One all-to-all gives a rank all tokens of some heads, and a second one gives it all heads of its own
tokens again. Between them runs whichever of transformers' attention functions is in force, with the
mask that the decoder has made for the whole batch. So records, padding and windows need no code.
"""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.system.patching import Overridden
from shardbench.training.internals import private_transformers
from shardbench.training.parallel import collectives
from shardbench.training.tuning.patches import Patches

NAME = "shardbench_context"
"""Of the attention function, and of the keyword argument that tells it of a split pass."""


class ContextGroup:
    """Every rank ends with the whole loss, and each collective's backward is its true adjoint. So
    the mean of the ranks' gradients is the model's, whichever parts of a pass they divide."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.index, self.size = dist.get_rank(group), dist.get_world_size(group)

    def share_of(self, length: int) -> int:
        return (length + self.size - 1) // self.size

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        """The last rank fills its part with the last token. Zeros could become NaN in a norm."""
        length = whole.shape[dim]
        count = self.share_of(length)
        places = torch.arange(self.index * count, (self.index + 1) * count, device=whole.device)
        return whole.index_select(dim, places.clamp(max=length - 1))

    def own_tokens(self, hidden: Tensor) -> Tensor:
        """`own_part`, after which every rank gets the gradient of all tokens."""
        if missing := -hidden.shape[1] % self.size:
            hidden = torch.cat([hidden, *[hidden[:, -1:]] * missing], 1)
        return collectives.scatter_and_average(hidden, self.group, 1)

    def all_tokens(self, own: Tensor, length: int) -> Tensor:
        whole = collectives.gather_to_share(own, self.group, 1)
        return whole if whole.shape[1] == length else whole[:, :length].clone()

    def exchange(self, tensor: Tensor) -> Tensor:
        """From a part of dimension 2 and all of 1, to the reverse."""
        return collectives.exchange(tensor, self.group)


def redirect(blocks: Iterable[nn.Module], patches: Patches) -> None:
    """Only the attention layers get another configuration, so the decoder makes its usual masks."""
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attention)
    for module in nn.ModuleList(blocks).modules():
        forward = inspect.unwrap(type(module).forward)
        if "ALL_ATTENTION_FUNCTIONS" in forward.__code__.co_names and "config" in vars(module):
            vectors = [n for n, p in module.named_parameters(recurse=False) if p.dim() == 1]
            eager = forward.__globals__.get("eager_attention_forward")
            config = private_transformers.with_attention(module.config, NAME)
            config.own.update(eager_attention=eager, vector_names=tuple(vectors))
            patches.set(module, "config", config)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """From (row, head, own token, width) to (row, own token, head, width)."""
    config, split = module.config.inner, kwargs.pop(NAME, None)
    attend = private_transformers.attention_function(config, module.config.eager_attention)
    seen = {"config": config}  # what the function is to find in the module
    if split is None:
        return attend(Overridden(module, seen), query, key, value, *args, **kwargs)

    ranks, unpadded, position_ids = split
    heads, padded_length = query.shape[1], query.shape[2] * ranks.size
    own_heads = slice(ranks.index * heads // ranks.size, (ranks.index + 1) * heads // ranks.size)
    query, key, value = (
        ranks.exchange(with_enough_heads(part, ranks.size)) for part in (query, key, value)
    )
    if unpadded is not None:
        query, key, value = (part[:, :, : unpadded.shape[0]] for part in (query, key, value))
    if "position_ids" in kwargs:  # in which flash attention finds the records
        kwargs["position_ids"] = position_ids
    seen["num_key_value_groups"] = query.shape[1] // key.shape[1]
    seen |= {name: getattr(module, name) for name in module.config.vector_names}
    for operands in (seen, kwargs):
        for name, operand in list(operands.items()):
            is_real = isinstance(operand, Tensor) and operand.is_floating_point()
            if is_real and operand.shape == (heads,):  # such as sinks
                operands[name] = operand[own_heads]

    output, _ = attend(Overridden(module, seen), query, key, value, *args, **kwargs)
    if unpadded is not None:
        output = collectives.padded(output, padded_length, 1)
    return ranks.exchange(output), None


def with_enough_heads(tensor: Tensor, ranks: int) -> Tensor:
    """Ranks whose queries share a head of keys or values each get a copy of it."""
    heads = int(tensor.shape[1])
    copies = ranks // math.gcd(heads, ranks)
    return tensor.repeat_interleave(copies, 1) if copies > 1 else tensor
