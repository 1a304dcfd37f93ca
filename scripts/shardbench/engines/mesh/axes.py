"""What each of the mesh's inner axes does to a model. settings/layout.py names them."""

from collections.abc import Callable
from typing import Any

from shardbench.engines.mesh import tensor_parallel
from shardbench.engines.mesh.tensor_parallel import Division
from shardbench.engines.protocol import Setup
from shardbench.models.network import Network
from shardbench.settings.common import Settings

DIVIDERS: dict[str, Callable[[Network, Setup[Settings], Any], Division]] = {
    "tensor": tensor_parallel.divide,
}
"""Each gets the model on the meta device and the axis' process group. It changes what the model
computes, so that every rank of the group ends with the whole loss."""
