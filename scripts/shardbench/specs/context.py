"""Which runs context parallelism allows, and what its ranks exchange, under any engine."""

import math

from shardbench.settings.common import Settings
from shardbench.settings.layout import Layout
from shardbench.specs.architectures import model_label

_LEAST_SHARE = 8192  # a rank with fewer tokens would rather have a whole sample


def why_it_does_not_divide(layout: Layout, settings: Settings) -> str | None:
    shape, size = settings.model, layout.context
    if size == 1:
        return None
    if shape.heads % (size * layout.tensor):
        heads = f"the {shape.heads} attention heads of {model_label(shape)}"
        both = f" x tensor_parallel {layout.tensor}" if layout.tensor > 1 else ""
        return f"context_parallel {size}{both} does not divide {heads}"
    if settings.seq_len % size:
        return f"context_parallel {size} does not divide seq_len {settings.seq_len}"
    return None


def why_unsupported(settings: Settings) -> str | None:
    """What planning can see. A trial at the start of the run finds any other layer that mixes."""
    model = settings.model.hf
    if settings.context_parallel == 1:
        return None
    if not model or model.function or model.has_encoder:
        return "context_parallel needs a causal model of transformers"
    if model.is_recurrent:
        return (
            f"context_parallel would change the result of {model_label(settings.model)}, whose "
            "recurrent or convolutional layers mix positions outside attention"
        )
    if settings.precision == "fp8":
        return "context_parallel is not measured in fp8"
    return None


def is_worth_trying(layout: Layout, settings: Settings, global_batch: int) -> bool:
    """For a search: if the samples are long, or too few for every rank to have its own."""
    if layout.context == 1:
        return True
    is_long = settings.seq_len >= _LEAST_SHARE * layout.context
    are_few = global_batch < layout.data * layout.context
    asked = settings.model_copy(update={"context_parallel": layout.context})
    return (is_long or are_few) and not why_unsupported(asked)


def exchanged_values(settings: Settings, layout: Layout) -> float:
    """For a token in a block: a rank's queries, keys, values and attention's output."""
    shape = settings.model
    assert shape.hf is not None
    key_heads = max(1, (shape.hf.key_heads or shape.heads) // layout.tensor)
    heads = shape.heads / layout.tensor + math.lcm(key_heads, layout.context)  # with their copies
    return 2 * heads * (shape.hf.head_size or shape.hidden / shape.heads)
