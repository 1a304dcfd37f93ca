"""Our attention, as transformers calls it through its attention interface.

In place of a mask, each layer is given `Records`, at which any other implementation fails instead
of attending across them. What else a layer needs is read from the arguments of its call.
"""

from typing import Any

from torch import Tensor, nn

from shardbench.training.tuning import passes
from shardbench.training.tuning.kernels.attention import Records, attend

NAME = "shardbench_varlen"


class UnsupportedError(Exception):
    """Says what the layer needs, and the kernel lacks."""


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, _records)


def _records(
    config: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> Records:
    """What transformers calls to make each kind of layer's mask."""
    if use_vmap:
        raise UnsupportedError("its attention has a mask of its own")
    if local_size and getattr(config, "attention_chunk_size", None):
        raise UnsupportedError("its attention goes by chunks")
    row = passes.current.row
    return (row.records if row else Records())._replace(window=local_size or 0)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Records,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (row, head, token, width) to (row, token, head, width). `s_aux` has the sinks."""
    if not isinstance(attention_mask, Records):
        raise UnsupportedError("its attention has a mask of its own")
    if dropout:
        raise UnsupportedError("its attention has dropout")
    if key.shape[2] != query.shape[2]:
        raise UnsupportedError("its attention has more keys than queries")
    for name, other in others.items():
        # A bias, or the indices of sparse attention. The count is on its way to the loss.
        is_an_operand = isinstance(other, Tensor) and (other.is_floating_point() or other.dim() > 2)
        if is_an_operand and name not in ("position_ids", "num_items_in_batch"):
            raise UnsupportedError(f"its attention takes {name}")
    if passes.current.stands_for_sdpa:  # which ignores both, so the model as it came has neither
        softcap, s_aux = None, None
    elif not softcap and getattr(module, "attn_logit_softcapping", None):
        # The trial's scores are too small to show whether the family's own code applies it.
        raise UnsupportedError("its attention has a cap that it does not pass on")
    return attend(query, key, value, attention_mask, scaling, softcap or 0.0, s_aux), None
