"""Cuts a whole model into a chain of layers, from its structure and without knowing its family.

The layers are the model's blocks, and its own forward pass before and after them. `layers` runs
these parts, and `trial` finds out whether together they compute what the model does.
"""

from shardbench.training.contract.layers import Call, SplitError, SplitModel
from shardbench.training.contract.trial import split

__all__ = ["Call", "SplitError", "SplitModel", "split"]
