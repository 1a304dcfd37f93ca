"""The contract between a model and every engine: an entry, blocks and a head.

They are found from the model's structure, without knowing its family. `layers` runs these parts,
and `trial` finds out whether together they compute what the model does. `records` and `balancing`
are what packed records and mixtures of experts need beside them.
"""

from shardbench.training.contract.layers import Call, SplitError, SplitModel
from shardbench.training.contract.trial import split

__all__ = ["Call", "SplitError", "SplitModel", "split"]
