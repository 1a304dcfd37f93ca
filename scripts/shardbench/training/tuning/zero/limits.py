"""What DeepSpeed's configuration means for the units."""

from dataclasses import dataclass
from typing import Any, Self

from shardbench.training import unit_sizes
from shardbench.training.internals import private_deepspeed


@dataclass(frozen=True, kw_only=True)
class Limits:
    unit_parameters: int
    """The most parameters in a unit, unless one block has more."""
    kept_parameters: float
    """So many of the model's last ones stay whole between the forward and the backward pass."""
    prefetches: bool
    overlaps: bool

    @classmethod
    def of(cls, engine: Any) -> Self:
        config = private_deepspeed.parsed_config(engine).zero_config
        prefetches = config.prefetch_bucket_size > 0
        # DeepSpeed keeps what it will reuse soon: the way to the loss and back counts each
        # parameter twice. Its prefetcher also keeps all that it holds when the forward pass ends.
        kept_by_prefetcher = config.max_live_parameters if prefetches else 0
        kept = max(config.max_reuse_distance / 2, kept_by_prefetcher)
        return cls(
            unit_parameters=unit_sizes.most_parameters(
                config.reduce_bucket_size, config.max_live_parameters
            ),
            kept_parameters=kept,
            prefetches=prefetches and config.overlap_comm,
            overlaps=config.overlap_comm,
        )
