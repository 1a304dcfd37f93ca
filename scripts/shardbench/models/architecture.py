"""Puts one of our own models together from its parts."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from shardbench.data.sampling import Task
from shardbench.models import attention
from shardbench.models.network import Head, Inputs, Network
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import mlp_width
from shardbench.specs.architectures.interface import CLASSES
from shardbench.training.parallel import tensor_plan


class Architecture(NamedTuple):
    embedding: Callable[[Shape], nn.Module]
    """Makes a module from tokens and positions to hidden states, with the token table `tokens`."""
    block: Callable[[Shape], nn.Module]
    """Makes a module from hidden states and their `attention.Places` to hidden states.

    Tensor parallelism splits its `qkv`, `attention_out`, `mlp_in` and `mlp_out`, so it must take
    the number of heads from what `qkv` returns. It may have no buffers.
    """
    head: Callable[[Shape], Head]

    def build(self, shape: Shape, task: Task) -> Network:
        return _OwnNetwork(self, shape, task)


class _OwnNetwork(Network):
    def __init__(self, architecture: Architecture, shape: Shape, task: Task) -> None:
        super().__init__()
        self.embedding = architecture.embedding(shape)
        self.blocks = nn.ModuleList(architecture.block(shape) for _ in range(shape.layers))
        self.head = architecture.head(shape)
        if task == "qqp":
            self.head.logits = nn.Linear(shape.hidden, CLASSES, bias=False)
        elif shape.tied:
            self.head.logits.weight = self.embedding.get_parameter("tokens.weight")

        # As in Megatron-LM. A gated MLP fuses two matrices.
        inputs = self.blocks[0].get_submodule("mlp_in").out_features
        matrices = (mlp_width(shape),) * (inputs // mlp_width(shape))  # type: ignore[operator]
        self.tp_plan = {
            "blocks.*.qkv": (tensor_plan.COLUMNS, (shape.hidden, shape.kv_width, shape.kv_width)),
            "blocks.*.attention_out": tensor_plan.ROWS,
            "blocks.*.mlp_in": (tensor_plan.COLUMNS, matrices),
            "blocks.*.mlp_out": tensor_plan.ROWS,
        }

    def outputs(self, inputs: Inputs) -> Tensor:
        places = attention.places(*inputs)
        hidden: Tensor = self.embedding(inputs.input_ids, places.positions)
        for block in self.blocks:
            hidden = block(hidden, places)
        return hidden

    def vocabulary(self) -> tuple[nn.Module, nn.Module]:
        return self.embedding.get_submodule("tokens"), self.head.logits

    def add_dropout(self, rate: float) -> None:
        """It acts on what the attention and the MLP add to the hidden states."""

        def drop(layer: nn.Module, _args: object, output: Tensor) -> Tensor:
            return F.dropout(output, rate, layer.training)

        for block in self.blocks:
            for name in ("attention_out", "mlp_out"):
                block.get_submodule(name).register_forward_hook(drop)
