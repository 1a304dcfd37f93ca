"""The values of `optimizer`, with all that planning knows of each. Nothing else names one."""

from collections.abc import Mapping
from typing import NamedTuple


class OptimizerSpec(NamedTuple):
    """Engines hand an optimizer shards and flat buffers. So it must update each weight from that
    weight's own gradient and state, unless it is Muon, which each engine tells where they lie."""

    constructor: str
    """A `torch.optim.Optimizer`, as `module:class`. Only a rank may load it."""
    description: str
    moments: tuple[str, ...]
    """The keys of its state that hold an fp32 value for each weight."""
    settings: tuple[str, ...] = ()
    """Those of `betas`, `eps` and `weight_decay` that it is given, beside `lr`."""
    options: Mapping[str, object] = {}
    """Its other arguments."""
    is_adam: bool = False
    """Whether our fused update, DeepSpeed's compiled ones and its conversions can stand for it."""
    under_mobius: Mapping[str, str] = {}
    """Mobius has updates of its own. Their classes, by the value of `optimizer_state`."""
    matrix_moments: tuple[str, ...] = ()
    """Those of the blocks' matrices, if it orthogonalises their updates. It then takes the model
    in place of its parameters."""

    @property
    def class_name(self) -> str:
        return self.constructor.partition(":")[2]


OPTIMIZERS = {
    "adamw": OptimizerSpec(
        "torch.optim:AdamW",
        "adamw",
        moments=("exp_avg", "exp_avg_sq"),
        settings=("betas", "eps", "weight_decay"),
        options={"fused": True},
        is_adam=True,
        under_mobius={
            "full": "shardbench.training.mobius.updates:SlabOptimizer",
            "compact": "shardbench.training.mobius.compact:CompactOptimizer",
        },
    ),
    "sgd": OptimizerSpec(
        "torch.optim:SGD",
        "sgd without momentum or decay",
        moments=(),
        under_mobius={"full": "shardbench.training.mobius.updates:SlabSgd"},
    ),
    "muon": OptimizerSpec(
        "shardbench.tuned:Muon",
        "[muon](tuned.md#muon) for the blocks' matrices with adamw for the rest",
        moments=("exp_avg", "exp_avg_sq"),
        settings=("betas", "eps", "weight_decay"),
        matrix_moments=("momentum_buffer",),
    ),
}
