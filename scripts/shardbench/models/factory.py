"""Builds the model that the settings describe."""

from functools import partial

import torch
from torch import nn

from shardbench.data.samples import Task
from shardbench.experiment import costs
from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import Shape
from shardbench.models import bert, gpt2, gptj, llama, loss
from shardbench.models.base import Block, Model, Network
from shardbench.models.flat import FlatBlock, Layout

ARCHITECTURES = {
    "gpt2": gpt2.ARCHITECTURE,
    "gptj": gptj.ARCHITECTURE,
    "llama": llama.ARCHITECTURE,
    "bert": bert.ARCHITECTURE,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def precision_of(module: nn.Module) -> str:
    return "+".join(sorted({PRECISIONS[parameter.dtype] for parameter in module.parameters()}))


def compiles(settings: Settings, device: torch.device) -> bool:
    return settings.compiles(device.type == "cuda")


def is_flat(settings: Settings) -> bool:
    """Whether an engine that gathers weights gets flat blocks. ZenFlow selects rows of matrices."""
    return settings.tuned and not settings.model.hf and settings.offload_method != "zenflow"


def layout(shape: Shape) -> Layout:
    return Layout(partial(ARCHITECTURES[shape.arch].block, shape))


def build(shape: Shape, task: Task = "lm", flat: Layout | None = None) -> Network:
    """The modules. An engine then calls `prepare`, and fills them from `Weights`."""
    if shape.hf:
        from shardbench.models.hf import HfNetwork

        return HfNetwork(shape.hf, classifies=task == "qqp")
    parts = ARCHITECTURES[shape.arch]
    embedding = parts.embedding(shape)
    layers, size = range(shape.layers), costs.blocks_per_unit(shape)
    blocks: list[Block] = (
        [FlatBlock(flat, layers[first : first + size]) for first in layers[::size]]
        if flat
        else [parts.block(shape) for _ in layers]
    )
    head = parts.head(shape)
    if task == "qqp":
        head.logits = nn.Linear(shape.hidden, costs.CLASSES, bias=False)
    elif shape.tied:
        head.logits.weight = embedding.get_parameter("tokens.weight")
    return Model(embedding, blocks, head)


def prepare(model: Network, settings: Settings, device: torch.device) -> None:
    """Applies `recompute`, `compile` and the tuned loss."""
    compiled = compiles(settings, device)
    if settings.tuned:
        model.head.loss = loss.Lean(compiled)
    model.prepare_blocks(settings.recompute, compiled)


def outline(settings: Settings, device: torch.device, flat: bool = False) -> Network:
    """The prepared model without storage. `Weights.fill` gives it to the parts a rank holds."""
    with torch.device("meta"):
        model = build(settings.model, settings.task, layout(settings.model) if flat else None)
    prepare(model, settings, device)
    return model
