"""BERT with its masked-LM head."""

from shardbench.data.sampling import Task
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures.gpt2 import Gpt2

TOKEN_TYPES = 2


def _shape(layers: int, hidden: int, heads: int) -> Shape:
    return Shape(arch="bert", layers=layers, hidden=hidden, heads=heads, vocab=30522, positions=512)


class Bert(Gpt2):
    """Its blocks have GPT-2's matrices, norms and biases, in another order."""

    name = "bert"
    constructor = "shardbench.models.built_in:BERT.build"
    spellings = ()
    presets = {"bert-base": _shape(12, 768, 12), "bert-large": _shape(24, 1024, 16)}
    preset_spellings = {}
    is_causal = False
    has_head_bias = True

    def outer_parameters(self, shape: Shape) -> int:
        tables = (shape.positions + TOKEN_TYPES) * shape.hidden
        norms, dense = 4 * shape.hidden, (shape.hidden + 1) * shape.hidden
        return tables + norms + dense

    def head_weights(self, shape: Shape, task: Task) -> int:
        dense = 0 if task == "qqp" else shape.hidden**2
        return super().head_weights(shape, task) + dense


SPEC = Bert()
