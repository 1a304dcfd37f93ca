"""When our own models are built with flat blocks, and the DeepSpeed keys that go with them.

Flat blocks hold their weights end to end in one parameter, which DeepSpeed gathers as a whole.
"""

from typing import Any

from shardbench.specs import costs
from shardbench.specs.engines.deepspeed import DeepSpeedSettings, blocks_per_unit

_SMALLEST_BUCKET = 5_000_000


def applies(settings: DeepSpeedSettings) -> bool:
    """True where the tuning leaves the gathering to DeepSpeed. ZenFlow needs whole matrices."""
    if not settings.tuned or settings.model.hf or settings.offload_method == "zenflow":
        return False
    if settings.dropout or settings.lora_rank or settings.precision == "fp8":
        # These act on a block's own modules, which a flat block does not have.
        return False
    return settings.offload_param != "none" or settings.offload_method != "plain"


def unit_parameters(settings: DeepSpeedSettings) -> int:
    return blocks_per_unit(settings) * costs.block_parameters(settings.model)


def keys(settings: DeepSpeedSettings) -> dict[str, Any]:
    return {
        # It replaces F.linear to keep autograd from holding weights, as the tuning does anyway.
        "zero_optimization.memory_efficient_linear": False,
        # A bucket of one flat gradient is reduced where it lies, which saves two copies.
        "zero_optimization.reduce_bucket_size": max(unit_parameters(settings), _SMALLEST_BUCKET),
        "zero_optimization.contiguous_gradients": False,
    }
