"""Builds the model that the settings describe."""

from typing import Any

import torch
from torch import nn

from shardbench.data.sampling import Task
from shardbench.models import fp8, lora
from shardbench.models.network import Network
from shardbench.runs import tuned_passes
from shardbench.settings.common import Settings
from shardbench.settings.shapes import Shape
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import RunError
from shardbench.training.contract import records
from shardbench.training.internals import private_compiler
from shardbench.training.selective import recompute_selectively
from shardbench.training.tuning import fallbacks
from shardbench.training.tuning.compiling import OPTIONS
from shardbench.training.tuning.experts import fusing
from shardbench.training.tuning.loss import ChunkedLoss

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
DTYPES["fp8"] = torch.bfloat16  # only the matmuls are in fp8


def precision_of(module: nn.Module) -> str:
    return "+".join(sorted({PRECISIONS[parameter.dtype] for parameter in module.parameters()}))


def compiles(settings: Settings, device: torch.device) -> bool:
    return settings.compiles(device.type == "cuda")


def switches(settings: Settings, device: torch.device) -> dict[str, Any]:
    """The keywords of `tuned.initialize` and `tuned.fully_shard`."""
    return {
        "compile": compiles(settings, device),
        "unpad": not tuned_passes.why_padding_stays(settings),
        "auto_recompute": False,  # `recompute: true` means every block
    }


def build(shape: Shape, task: Task = "lm") -> Network:
    """The modules. An engine then calls `prepare`, and fills them from `Weights`."""
    network: Network = ARCHITECTURES[shape.arch].construct(shape, task)
    buffers = [name for name, _ in network.named_buffers()]
    if buffers and not shape.hf:  # transformers can fill its own
        raise RunError(
            "failed",
            f"the architecture {shape.arch} has the buffer {buffers[0]}. Models are built on the "
            "meta device, where it would stay without values. Compute it in the forward pass, as "
            "models/attention.py does the rotary angles",
        )
    return network


def keep_records_apart(model: Network) -> None:
    records.rotate_by_record(model)
    if layers := records.recurrent_layers(model.blocks):
        model.records = records.RecordsApart(layers)


def prepare(
    model: Network,
    settings: Settings,
    device: torch.device,
    packs_records: bool,
    compile_blocks: bool = True,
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
    if model.balancing:
        model.balancing.watch_routers()
    if settings.dropout:
        model.add_dropout(settings.dropout)
    if settings.tuned:
        # A user's loop may read the logits after the backward pass, so `shardbench.tuned` leaves
        # them alone. A run of the same engine must take the same memory.
        in_place = not ENGINES[settings.engine].splits_batch
        model.head.loss = ChunkedLoss(compiled, fallbacks.attach(model), in_place)
        model.head.is_stock = False
        if settings.expert_parallel == 1:  # else the engine brings its own way through them
            fusing.fuse(model)
        model.makes_own_loss = tuned_passes.calls_with_labels(settings)
        for part, reason in tuned_passes.fallbacks(settings).items():
            fallbacks.attach(model).add(part, reason)
    if packs_records:
        keep_records_apart(model)
    is_padded = settings.batching == "padded"
    if is_padded:
        model.rotates_by_record = records.rotate_by_record(model)
    contexts = model.records.checkpoint_contexts if model.records else None
    if settings.recompute == "selective":
        recompute_selectively(model.blocks, contexts=contexts)
    if compiled and compile_blocks:
        private_compiler.configure_compiler()
        for block in model.blocks:
            dynamic = None if is_padded else False  # torch's default, once widths have differed
            block.forward = torch.compile(block.forward, dynamic=dynamic, options=OPTIONS)
    if settings.recompute is True:  # jobs/passes.py sets up auto, around all that an engine adds
        options: dict[str, Any] = {"use_reentrant": False}
        if contexts:
            options["context_fn"] = contexts
        model.recompute_blocks(options)


def build_on_meta(
    settings: Settings,
    device: torch.device,
    packs_records: bool,
    compile_blocks: bool = True,
    run_fallbacks: fallbacks.Fallbacks | None = None,
) -> Network:
    """The prepared model without storage. `Weights.fill` gives it to the parts a rank holds."""
    with torch.device("meta"):
        model = build(settings.model, settings.task)
    fallbacks.attach(model, run_fallbacks)
    prepare(model, settings, device, packs_records, compile_blocks)
    return model
