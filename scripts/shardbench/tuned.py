"""Our tuning of ZeRO-3 and FSDP2, for your own training loop. See docs/tuned.md.

from shardbench import tuned
engine, optimizer, loader, scheduler = tuned.initialize(model=model, config=ds_config, ...)
"""

from torch import nn

from shardbench.system.errors import TuningError
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.fallbacks import TuningWarning
from shardbench.training.tuning.fsdp.sharding import fully_shard
from shardbench.training.tuning.saving import save_pretrained
from shardbench.training.tuning.zero.initialize import initialize

__all__ = [
    "TuningError",
    "TuningWarning",
    "fully_shard",
    "initialize",
    "not_tuned",
    "save_pretrained",
]


def not_tuned(model: nn.Module) -> dict[str, str]:
    """For a tuned model or its engine: each part that has run without its tuning, and why."""
    model_fallbacks = fallbacks.find(model)
    if model_fallbacks is None:
        raise ValueError("this model has not been through initialize or fully_shard")
    return dict(model_fallbacks.reasons)
