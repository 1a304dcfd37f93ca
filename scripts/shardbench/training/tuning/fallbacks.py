"""Which parts of a model's training could not be tuned, and why."""

import warnings

import torch.distributed as dist
from torch import nn

_ATTRIBUTE = "_shardbench_fallbacks"


class TuningWarning(UserWarning):
    """A part of the training runs without its tuning. The results are the same."""


class Fallbacks:
    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of the model is not tuned, and a pickled one opens without shardbench."""
        return tuple, ()

    def add(self, part: str, reason: str) -> None:
        """Only a part's first reason is kept, since passes meet the same one again and again."""
        if part in self.reasons:
            return
        self.reasons[part] = reason
        if not dist.is_initialized() or dist.get_rank() == 0:
            warnings.warn(f"not tuned: {part}: {reason}", TuningWarning, stacklevel=2)


def attach(model: nn.Module, shared: Fallbacks | None = None) -> Fallbacks:
    """The model's fallbacks. Unless it has some, they are new or `shared` with another model."""
    fallbacks: Fallbacks = vars(model).get(_ATTRIBUTE) or shared or Fallbacks()
    vars(model)[_ATTRIBUTE] = fallbacks
    return fallbacks


def find(model: nn.Module) -> Fallbacks | None:
    """The fallbacks of the model, or of a model that it wraps."""
    for module in model.modules():
        if vars(module).get(_ATTRIBUTE):
            return attach(module)
    return None
