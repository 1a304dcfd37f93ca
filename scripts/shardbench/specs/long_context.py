"""What `recompute: auto` and `offload` do with long samples beyond recomputing their blocks.

To an engine's formulas, `auto` is the run that recomputes every block and offloads none.
"""

from shardbench.settings.common import Settings
from shardbench.specs import passes
from shardbench.specs.architectures import mlp_width
from shardbench.training.unit_sizes import LONG_TOKENS, VERY_LONG_TOKENS


def _tokens(settings: Settings) -> float:
    """A rank's, of the largest micro-batch."""
    own = settings.seq_len / settings.context_parallel
    return settings.micro_batch * own * passes.computed(settings).most_positions


def may_offload(settings: Settings) -> bool:
    """On a GPU."""
    is_long = _tokens(settings) >= LONG_TOKENS
    return settings.recompute == "offload" or (settings.recompute == "auto" and is_long)


def keeps_attention(settings: Settings) -> bool:
    model = settings.model.hf
    is_fused = settings.attention not in ("eager", "math") and not (model and model.is_eager)
    is_long = settings.seq_len * passes.computed(settings).context >= LONG_TOKENS
    return settings.recompute in ("auto", "offload") and is_fused and is_long


def is_tiled(settings: Settings) -> bool:
    model = settings.model.hf
    has_plain_mlp = model is not None and not model.function and not model.stacks
    goes_by_token = not settings.dropout and settings.precision != "fp8"
    is_asked = settings.recompute == "offload" and _tokens(settings) >= VERY_LONG_TOKENS
    return is_asked and has_plain_mlp and goes_by_token and settings.tensor_parallel == 1


def mlp_matrices(settings: Settings) -> int:
    """Three if the MLP has a gate, which may share a layer with its input, and otherwise two."""
    shape, wide_sides = settings.model, 0
    for _, widths in shape.hf.linear_widths if shape.hf else ():
        count, rest = divmod(widths // shape.layers - shape.hidden, mlp_width(shape))
        wide_sides += 0 if rest else count
    return 3 if wide_sides >= 3 else 2
