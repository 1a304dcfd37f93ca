"""Builds the model that the settings describe."""

import torch
from torch import nn

from shardbench.data.sampling import Task
from shardbench.models import fp8, lora
from shardbench.models.flat_block import Layout
from shardbench.models.network import Block, Network
from shardbench.settings.common import Settings
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import RunError
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.loss import LeanLoss

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
DTYPES["fp8"] = torch.bfloat16  # only the products are in fp8


def precision_of(module: nn.Module) -> str:
    return "+".join(sorted({PRECISIONS[parameter.dtype] for parameter in module.parameters()}))


def compiles(settings: Settings, device: torch.device) -> bool:
    return settings.compiles(device.type == "cuda")


def build(shape: Shape, task: Task = "lm", flat: Layout | None = None) -> Network:
    """The modules. An engine then calls `prepare`, and fills them from `Weights`.

    With `flat`, a few of our own blocks hold their weights in one parameter.
    """
    network: Network = ARCHITECTURES[shape.arch].construct(shape, task, flat)
    buffers = [name for name, _ in network.named_buffers()]
    if buffers and not shape.hf:  # transformers can fill its own
        raise RunError(
            "failed",
            f"the architecture {shape.arch} has the buffer {buffers[0]}. Models are built on the "
            "meta device, where it would stay without values. Compute it in the forward pass, as "
            "models/attention.py does the rotary angles",
        )
    return network


def flat_layout(shape: Shape, blocks_per_flat: int) -> Layout:
    """Call it outside DeepSpeed's `zero.Init`, which would shard the template's parameters."""
    with torch.device("meta"):
        template = build(shape.model_copy(update={"layers": 1})).blocks[0]
    assert isinstance(template, Block)
    return Layout(template, blocks_per_flat)


def prepare(
    model: Network, settings: Settings, device: torch.device, compile_blocks: bool = True
) -> None:
    """Applies the settings that change the modules or how they run, and the tuned loss.

    An engine that hands the model to `shardbench.tuned` leaves compiling the blocks to it.
    """
    compiled = compiles(settings, device)
    if settings.attention != "auto":
        model.use_attention(eager=settings.attention == "eager")
    if settings.precision == "fp8":
        fp8.require_hardware(device)
        fp8.convert(model.blocks, settings.micro_batch * settings.seq_len)
    if settings.lora_rank:
        lora.add_adapters(model.body, model.blocks, settings)
    if settings.dropout:
        model.add_dropout(settings.dropout)
    if settings.tuned:
        # A user's loop may read the logits after the backward pass, so the library leaves them
        # alone. A run of the same model must take the same memory.
        as_in_the_library = settings.model.hf and ENGINES[settings.engine].splits_batch
        model.head.loss = LeanLoss(
            compiled, fallbacks.attach(model), in_place=not as_in_the_library
        )
    model.prepare_blocks(settings.recompute, compiled and compile_blocks)


def build_on_meta(
    settings: Settings,
    device: torch.device,
    compile_blocks: bool = True,
    run_fallbacks: fallbacks.Fallbacks | None = None,
) -> Network:
    """The prepared model without storage. `Weights.fill` gives it to the parts a rank holds."""
    with torch.device("meta"):
        model = build(settings.model, settings.task)
    fallbacks.attach(model, run_fallbacks)
    prepare(model, settings, device, compile_blocks)
    return model
