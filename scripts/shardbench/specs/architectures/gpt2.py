"""GPT-2, which is also GPT-3's shape."""

from shardbench.settings.shapes import Shape
from shardbench.specs.architectures.interface import OwnArchitectureSpec


def _shape(layers: int, hidden: int, heads: int, positions: int) -> Shape:
    return Shape(layers=layers, hidden=hidden, heads=heads, vocab=50257, positions=positions)


class Gpt2(OwnArchitectureSpec):
    name = "gpt2"
    constructor = "shardbench.models.built_in:GPT2.build"
    spellings: tuple[str, ...] = ("gpt",)
    # Two rows of the GPT-3 paper's table do not multiply out. The 1.3B and 13B presets keep its
    # head size of 128, with 16 heads and a width of 5120.
    presets = {
        "gpt2": _shape(12, 768, 12, 1024),
        "gpt2-medium": _shape(24, 1024, 16, 1024),
        "gpt2-large": _shape(36, 1280, 20, 1024),
        "gpt2-xl": _shape(48, 1600, 25, 1024),
        "gpt3-125m": _shape(12, 768, 12, 2048),
        "gpt3-350m": _shape(24, 1024, 16, 2048),
        "gpt3-760m": _shape(24, 1536, 16, 2048),
        "gpt3-1.3b": _shape(24, 2048, 16, 2048),
        "gpt3-2.7b": _shape(32, 2560, 32, 2048),
        "gpt3-6.7b": _shape(32, 4096, 32, 2048),
        "gpt3-13b": _shape(40, 5120, 40, 2048),
        "gpt3-175b": _shape(96, 12288, 96, 2048),
    }
    preset_spellings = {"gpt2-small": "gpt2"}
    is_causal = True
    limits_positions = True
    is_tied = True
    has_head_bias = False
    has_gated_mlp = False
    can_group_heads = False
    head_size_multiple = 1

    def usual_mlp(self, shape: Shape) -> int:
        return 4 * shape.hidden

    def block_vectors(self, shape: Shape) -> int:
        norms, biases = 4 * shape.hidden, 5 * shape.hidden + self.mlp_width(shape)
        return norms + biases

    def outer_parameters(self, shape: Shape) -> int:
        return (shape.positions + 2) * shape.hidden  # the position table and the last norm

    def inner_activations(self, shape: Shape, compiled: bool) -> int:
        return 4 * shape.hidden + 2 * self.mlp_width(shape)


SPEC = Gpt2()
