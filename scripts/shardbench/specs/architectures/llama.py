"""Llama: RMS norms, grouped-query attention and a gated MLP, without biases."""

import math

from shardbench.settings.shapes import Shape
from shardbench.specs.architectures.interface import OwnArchitectureSpec

_LLAMA2 = {"arch": "llama", "vocab": 32000, "positions": 4096, "tied": False}


def _shape(**sizes: int) -> Shape:
    return Shape.model_validate(_LLAMA2 | sizes)


class Llama(OwnArchitectureSpec):
    name = "llama"
    constructor = "shardbench.models.built_in:LLAMA.build"
    spellings = ()
    presets = {
        "llama2-7b": _shape(layers=32, hidden=4096, heads=32),
        "llama2-13b": _shape(layers=40, hidden=5120, heads=40),
        "llama2-70b": _shape(layers=80, hidden=8192, heads=64, mlp=28672, kv_heads=8),
    }
    preset_spellings = {}
    is_causal = True
    limits_positions = False
    is_tied = False
    has_head_bias = False
    has_gated_mlp = True
    can_group_heads = True
    head_size_multiple = 2

    def usual_mlp(self, shape: Shape) -> int:
        """It has three matrices, so it is two thirds as wide as GPT-2's, rounded up to 256."""
        return 256 * math.ceil(8 * shape.hidden / (3 * 256))

    def block_vectors(self, shape: Shape) -> int:
        return 2 * shape.hidden

    def outer_parameters(self, shape: Shape) -> int:
        return shape.hidden  # the last norm

    def inner_activations(self, shape: Shape, compiled: bool) -> int:
        if compiled:  # without the queries and keys before their rotation, and the gate's SiLU
            return 2 * shape.hidden + 2 * shape.kv_width + 3 * self.mlp_width(shape)
        return 3 * shape.hidden + 3 * shape.kv_width + 4 * self.mlp_width(shape)


SPEC = Llama()
