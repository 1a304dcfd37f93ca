"""A person's transformers or PEFT model under Mobius: its batches and its save."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from shardbench.checkpointing import state
from shardbench.checkpointing.peers import Peers
from shardbench.engines.mobius.splitting import Call, SplitError
from shardbench.engines.mobius.trainer import Trainer
from shardbench.tuning import causal_lm, notes

_IGNORED = -100
_TEXT_KEYS = {"input_ids", "attention_mask", "position_ids", "labels"}


def adapt(model: nn.Module, dtype: torch.dtype) -> None:
    """Turns off what Mobius does by itself, and lets the loss do without fp32 logits."""
    for inner in causal_lm.pretrained_models(model):
        if getattr(inner.config.get_text_config(), "output_router_logits", False):
            cause = "its routers' auxiliary loss needs all blocks at once"
            advice = "Set model.config.output_router_logits = False"
            raise SplitError(type(inner).__name__, f"{cause}. {advice}")
    for module in model.modules():  # the method that does this has changed its name
        if getattr(module, "gradient_checkpointing", False):
            module.gradient_checkpointing = False  # type: ignore[assignment]
    own_dtype = causal_lm.pretrained_models(model)[0].dtype
    if own_dtype.itemsize < dtype.itemsize:
        warnings.warn(
            f"the model is in {own_dtype}, and Mobius will train it in {dtype}, which is slower. "
            f"Pass dtype={own_dtype}, or call model.float() first if fp32 is what you want",
            stacklevel=4,
        )
    if not notes.find(model):  # or an earlier engine has changed its loss already
        causal_lm.use_lean_loss(model, compiled=False, notes=notes.attach(model))


def call_of(batch: Any, dtype: torch.dtype, device: torch.device) -> Call:
    """`batch` is what a collator gives: the model's arguments by name."""
    if not isinstance(batch, Mapping):
        batch = _from_pair(batch)
    arguments = {"use_cache": False}
    for name, value in batch.items():
        if isinstance(value, Tensor):
            value = value.to(device, dtype if value.is_floating_point() else None)  # noqa: PLW2901
        arguments[name] = value
    if arguments.get("output_router_logits"):
        raise ValueError(
            "an auxiliary loss needs all blocks at once: leave out output_router_logits"
        )
    return Call((), arguments)


def _from_pair(batch: Any) -> dict[str, Tensor]:
    """transformers shifts the labels itself, so targets that are shifted would train it wrongly."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        inputs, labels = batch
        if inputs.shape == labels.shape and ((inputs == labels) | (labels == _IGNORED)).all():
            return {"input_ids": inputs, "labels": labels}
    raise ValueError(
        "a step takes a list of micro-batches, and each is a dictionary of the model's arguments, "
        'such as {"input_ids": tokens, "labels": tokens}. The model shifts the labels itself'
    )


def require_labels(call: Call) -> None:
    if call.kwargs.get("labels") is None:
        raise ValueError("a micro-batch has no labels, so the model gives no loss")


def require_same_on_all(batches: Sequence[Any], peers: Peers) -> None:
    """Ranks form a pipeline, so otherwise one rank's tokens would meet another's labels."""
    if peers.count == 1:
        return
    digests = []
    for batch in batches:
        labels = batch.get("labels") if isinstance(batch, Mapping) else batch[1]
        digests.append(labels is not None and zlib.crc32(labels.cpu().numpy().tobytes()))
    if any(theirs != digests for theirs in peers.gather(digests)):
        raise ValueError(
            "the ranks got different batches. Each runs its own layers on all samples, so give "
            "all the same ones, without a DistributedSampler"
        )


def require_known_arguments(call: Call, example: Call, trainer: Trainer) -> None:
    """Another argument, such as an image, could call on weights that are in no layer."""
    new = call.kwargs.keys() - example.kwargs.keys() - _TEXT_KEYS
    if not new:
        return
    for name, tensor in trainer.tensors_outside_layers().items():
        if isinstance(tensor, nn.Parameter):
            raise ValueError(
                f"the first example has no {min(new)}, and so did not use weights such as {name}. "
                "Give it the arguments that later batches have"
            )


def save_pretrained(trainer: Trainer, folder: Path, dtype: torch.dtype) -> None:
    """Every rank calls this. Rank 0 collects the weights, and its model saves itself."""
    trainer.synchronize()
    weights = _trained_weights(trainer, dtype)
    _collect_buffers(trainer)

    def save() -> None:
        model: Any = trainer.chain.model
        if folder.exists() and not folder.is_dir():  # transformers would only log that
            raise NotADirectoryError(f"{folder} is a file, and save_pretrained needs a folder")
        in_training = {parameter: parameter.data for parameter in weights}
        try:
            for parameter, value in weights.items():
                # With a storage of its own, or transformers would take the slab's views for tied
                # weights, and copy them all.
                parameter.data = from_dlpack(value)
            model.save_pretrained(folder)
        finally:
            for parameter, value in in_training.items():
                parameter.data = value

    trainer.peers.run_on_first(save)


def _trained_weights(trainer: Trainer, dtype: torch.dtype) -> dict[nn.Parameter, Tensor]:
    """On rank 0. The frozen ones are still those that its copy of the model has."""
    peers = trainer.peers
    weights: dict[nn.Parameter, Tensor] = {}
    own = {id(slab.group): slab for slab in trainer.slabs}
    for group in trainer.groups:
        holder = trainer.layout.ranks_of(group)[0]
        if not group.trained or peers.rank not in (0, holder):
            continue
        if peers.rank == holder:
            flat = own[id(group)].on_host()
        else:
            flat = torch.empty(group.offsets[-1], dtype=dtype)
        if holder != 0:
            peers.send_to_first(flat, holder)
        if peers.rank == 0:
            weights.update(zip(group.parameters, group.views(flat), strict=True))
    return weights


@torch.no_grad()
def _collect_buffers(trainer: Trainer) -> None:
    """Only the rank that runs a layer updates its buffers."""
    own = set(nn.ModuleList(trainer.own_layers).buffers())
    buffers = state.persistent_buffers(trainer.chain.model)
    changed = {name: buffer.cpu() for name, buffer in buffers.items() if buffer in own}
    for of_rank in trainer.peers.gather(changed):
        for name, value in of_rank.items():
            buffers[name].copy_(value)
