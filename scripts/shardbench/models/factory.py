"""Builds the model that the settings describe, and its starting weights."""

import math
from functools import partial

import torch
from torch import Tensor

from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import Shape
from shardbench.files import digest_value
from shardbench.models import gpt2, loss
from shardbench.models.base import Block, Model
from shardbench.models.flat import FlatBlock, Layout

ARCHITECTURES = {"gpt2": gpt2.ARCHITECTURE}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compiles(settings: Settings, device: torch.device) -> bool:
    if settings.compile is None:
        return settings.tuned and device.type == "cuda"
    return settings.compile


def layout(shape: Shape) -> Layout:
    return Layout(partial(ARCHITECTURES[shape.arch].block, shape))


def build(shape: Shape, flat: Layout | None = None) -> Model:
    """The modules. An engine then calls `prepare`, and fills them from `initial_weight`."""
    parts = ARCHITECTURES[shape.arch]
    embedding = parts.embedding(shape)
    blocks = [FlatBlock(flat) if flat else parts.block(shape) for _ in range(shape.layers)]
    head = parts.head(shape)
    if shape.tied:
        head.logits.weight = embedding.get_parameter("tokens.weight")
    return Model(embedding, blocks, head)


def prepare(model: Model, settings: Settings, device: torch.device) -> None:
    """Applies `recompute`, `compile` and the tuned loss."""
    compiled = compiles(settings, device)
    if settings.tuned:
        model.head.loss = loss.Lean(compiled)
    for block in model.blocks:
        assert isinstance(block, Block)
        block.recompute = settings.recompute
        if compiled:
            block.compile_compute()


def initial_weight(settings: Settings, model: Model, name: str, device: torch.device) -> Tensor:
    """GPT-2's initialisation in fp32, drawn from the seed and the parameter's name alone.

    So an engine can fill one parameter at a time, in any order, on any number of ranks.
    """
    path = name.rpartition(".")[0]
    owner = model.get_submodule(path)
    if isinstance(owner, FlatBlock):
        shapes = owner.layout.shapes.items()
        return torch.cat([_draw(settings, f"{path}.{n}", s, device).flatten() for n, s in shapes])
    return _draw(settings, name, model.get_parameter(name).shape, device)


def _draw(settings: Settings, name: str, size: torch.Size, device: torch.device) -> Tensor:
    if len(size) == 1:
        return torch.full(size, 0.0 if name.endswith("bias") else 1.0, device=device)
    generator = torch.Generator(device).manual_seed(int(digest_value([settings.seed, name]), 16))
    deviation = 0.02
    if name.endswith("_out.weight"):  # these feed the residual stream
        deviation /= math.sqrt(2 * settings.model.layers)
    return torch.randn(size, generator=generator, device=device).mul_(deviation)
