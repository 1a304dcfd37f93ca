"""GPT-J: attention and the MLP side by side."""

from shardbench.settings.shapes import Shape
from shardbench.specs.architectures.interface import OwnArchitectureSpec


class Gptj(OwnArchitectureSpec):
    name = "gptj"
    constructor = "shardbench.models.built_in:GPTJ.build"
    spellings = ("gpt_j",)
    presets = {
        "gptj-6b": Shape(
            arch=name, layers=28, hidden=4096, heads=16, vocab=50400, positions=2048, tied=False
        )
    }
    preset_spellings = {"gpt-j-6b": "gptj-6b"}
    is_causal = True
    limits_positions = False
    is_tied = False
    has_head_bias = True
    has_gated_mlp = False
    can_group_heads = False
    head_size_multiple = 8  # only a quarter of each head is turned

    def usual_mlp(self, shape: Shape) -> int:
        return 4 * shape.hidden

    def block_vectors(self, shape: Shape) -> int:
        norm, biases = 2 * shape.hidden, shape.hidden + self.mlp_width(shape)
        return norm + biases

    def outer_parameters(self, shape: Shape) -> int:
        return 2 * shape.hidden  # the last norm

    def inner_activations(self, shape: Shape, compiled: bool) -> int:
        return 4 * shape.hidden + 2 * self.mlp_width(shape)


SPEC = Gptj()
