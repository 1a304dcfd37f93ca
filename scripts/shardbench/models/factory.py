"""Builds the model that the settings describe, and its starting weights."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from shardbench.experiment import costs
from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import Shape
from shardbench.files import digest_value
from shardbench.models import gpt2, gptj, llama, loss
from shardbench.models.base import Block, Model
from shardbench.models.flat import FlatBlock, Layout

ARCHITECTURES = {"gpt2": gpt2.ARCHITECTURE, "gptj": gptj.ARCHITECTURE, "llama": llama.ARCHITECTURE}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
TOKENS, LOGITS = "embedding.tokens.weight", "head.logits.weight"


def precision_of(module: nn.Module) -> str:
    return "+".join(sorted({PRECISIONS[parameter.dtype] for parameter in module.parameters()}))


def compiles(settings: Settings, device: torch.device) -> bool:
    if settings.compile is None:
        return settings.tuned and device.type == "cuda"
    return settings.compile


def blocks_per_unit(shape: Shape) -> int:
    """How many blocks share a flat parameter.

    Up to four, while that leaves eight units to overlap with their gathers and a unit stays below
    DeepSpeed's own default bucket.
    """
    return max(1, min(4, shape.layers // 8, 400_000_000 // costs.block_parameters(shape)))


def layout(shape: Shape) -> Layout:
    return Layout(partial(ARCHITECTURES[shape.arch].block, shape))


def build(shape: Shape, flat: Layout | None = None) -> Model:
    """The modules. An engine then calls `prepare`, and fills them from `initial_weight`."""
    parts = ARCHITECTURES[shape.arch]
    embedding = parts.embedding(shape)
    layers, size = range(shape.layers), blocks_per_unit(shape)
    blocks: list[Block] = (
        [FlatBlock(flat, layers[first : first + size]) for first in layers[::size]]
        if flat
        else [parts.block(shape) for _ in layers]
    )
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


def outline(settings: Settings, device: torch.device) -> Model:
    """The prepared model without storage. `fill` gives it to the parts that a rank holds."""
    with torch.device("meta"):
        model = build(settings.model)
    prepare(model, settings, device)
    return model


@torch.no_grad()
def fill(
    settings: Settings, model: Model, parts: list[str], device: torch.device, dtype: torch.dtype
) -> None:
    tied = settings.model.tied
    for path in parts:
        part = model.get_submodule(path).to_empty(device=device).to(dtype)
        for name, parameter in part.named_parameters(path):
            source = TOKENS if tied and name == LOGITS else name
            parameter.copy_(initial_weight(settings, model, source, device))
    if tied and {"embedding", "head"} <= set(parts):
        model.head.logits.weight = model.get_parameter(TOKENS)


def initial_weight(settings: Settings, model: Model, name: str, device: torch.device) -> Tensor:
    """GPT-2's initialisation in fp32, drawn from the seed and the parameter's name alone.

    So an engine can fill one parameter at a time, in any order, on any number of ranks.
    """
    owner = model.get_submodule(name.rpartition(".")[0])
    if isinstance(owner, FlatBlock):
        return torch.cat(
            [
                _draw(settings, f"blocks.{layer}.{part}", size, device).flatten()
                for layer in owner.layers
                for part, size in owner.layout.shapes.items()
            ]
        )
    return _draw(settings, name, model.get_parameter(name).shape, device)


def _draw(settings: Settings, name: str, size: torch.Size, device: torch.device) -> Tensor:
    if len(size) == 1:
        return torch.full(size, 0.0 if name.endswith("bias") else 1.0, device=device)
    generator = torch.Generator(device).manual_seed(int(digest_value([settings.seed, name]), 16))
    deviation = 0.02
    if name.endswith("_out.weight"):  # these feed the residual stream
        deviation /= math.sqrt(2 * settings.model.layers)
    return torch.randn(size, generator=generator, device=device).mul_(deviation)
