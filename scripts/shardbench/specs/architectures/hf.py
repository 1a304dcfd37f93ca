"""Any causal LM of transformers. It has no formulas: models/describe.py counts the model itself."""

from shardbench.data.sampling import Task
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures import gpt2
from shardbench.specs.architectures.interface import CLASSES, ArchitectureSpec, BlockCalls


def _counted(shape: Shape) -> HfModel:
    assert shape.hf is not None
    return shape.hf


class HuggingFace(ArchitectureSpec):
    name = "hf"
    constructor = "shardbench.models.hf:build"
    is_causal = True
    limits_positions = True

    def parameters(self, shape: Shape, task: Task) -> int:
        model = _counted(shape)
        if task == "qqp":
            return model.body_parameters + self.head_weights(shape, task)
        return model.parameters

    def block_parameters(self, shape: Shape) -> int:
        return _counted(shape).block_parameters

    def largest_parameter(self, shape: Shape) -> int:
        return _counted(shape).largest_parameter

    def block_flops(self, shape: Shape, seq_len: int) -> int | None:
        return _counted(shape).block_flops

    def attention_flops(self, shape: Shape, seq_len: int) -> int:
        return _counted(shape).attention_flops

    def linear_widths(self, shape: Shape) -> dict[str, int]:
        return dict(_counted(shape).linear_widths)

    def other_flops(self, shape: Shape) -> int | None:
        return _counted(shape).other_flops

    def head_weights(self, shape: Shape, task: Task) -> int:
        return _counted(shape).head_width * (CLASSES if task == "qqp" else shape.vocab)

    def tensor_parts(self, shape: Shape) -> int:
        return _counted(shape).tensor_parts

    # Blocks without a trace are taken to be those of GPT-2 at the same width.

    def usual_mlp(self, shape: Shape) -> int:
        trace = _counted(shape).trace
        return trace.widest_values if trace else gpt2.SPEC.usual_mlp(shape)

    def inner_activations(self, shape: Shape, compiled: bool) -> int:
        trace = _counted(shape).trace
        if not trace:
            return gpt2.SPEC.inner_activations(shape, compiled)
        kept = trace.compiled_values if compiled else trace.eager_values
        return kept - 4 * shape.hidden  # the inputs and outputs of two norms are not inner ones

    def dear_activations(self, shape: Shape) -> int:
        trace = _counted(shape).trace
        return trace.dear_values if trace else gpt2.SPEC.dear_activations(shape)

    def wide_activations(self, shape: Shape) -> int:
        trace = _counted(shape).trace
        return trace.eager_wide_values if trace else 0

    def block_calls(self, shape: Shape) -> BlockCalls:
        trace = _counted(shape).trace
        return BlockCalls(trace.operators, trace.modules) if trace else gpt2.SPEC.block_calls(shape)


SPEC = HuggingFace()
