"""The tuning of a model's passes, which every engine shares."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from shardbench.system.errors import TuningError
from shardbench.training.tuning import causal_lm, causal_loss, fallbacks
from shardbench.training.tuning.blocks import CompiledBlocks
from shardbench.training.tuning.decoder import FlatDecoder
from shardbench.training.tuning.experts import fusing
from shardbench.training.tuning.layer_kernels import LayerKernels
from shardbench.training.tuning.merging import Merger
from shardbench.training.tuning.recompute import AutoRecompute

Unpad = bool | Literal["always"]
Recompute = bool | Literal["offload"]


@dataclass(frozen=True)
class Parts:
    """Which parts are switched on. docs/tuned.md describes them."""

    compile: bool
    cuda_graphs: bool = False
    """Only where each block's weights are at the same address in every pass."""
    unpad: Unpad = True
    fuse_head: bool = True
    auto_recompute: Recompute = True
    merge: bool = False
    """Only where a backward pass may leave out all the blocks."""
    group: Any = None
    """The ranks that run each pass together, and so must choose alike how to run it."""
    context: Any = None
    """Those among them that share a sample's tokens."""
    experts: Any = None
    """The ranks that send each other their tokens, and so must recompute the same blocks."""


def check_switches(unpad: object, auto_recompute: object) -> None:
    if unpad not in (True, False, "always"):
        raise TuningError(f'unpad must be True, False or "always", not {unpad!r}')
    if auto_recompute not in (True, False, "offload"):
        raise TuningError(
            f'auto_recompute must be True, False or "offload", not {auto_recompute!r}'
        )


def tune_head(model: nn.Module, parts: Parts) -> None:
    groups = parts.group, parts.context
    causal_loss.tune(model, parts.compile, fallbacks.attach(model), parts.fuse_head, *groups)


def tune_blocks(model: nn.Module, blocks: Sequence[nn.Module], parts: Parts) -> None:
    """Each wrapper goes around the one before."""
    model_fallbacks, decoder = fallbacks.attach(model), causal_lm.decoder_of(model, blocks)
    fusing.fuse(model)
    if parts.compile:
        CompiledBlocks(model, blocks, model_fallbacks, parts.cuda_graphs)
    if decoder is None:
        return
    merger, merges = None, parts.merge and bool(parts.unpad)
    if parts.auto_recompute or merges:
        recompute = AutoRecompute(model, blocks)
        recompute.keeps = parts.auto_recompute
        recompute.groups = [own for own in (parts.group, parts.experts) if own is not None]
        merger = Merger(model, recompute) if merges else None
    kernels = LayerKernels(decoder, blocks, model_fallbacks, parts.compile)
    if parts.unpad:
        trusts = parts.unpad == "always"
        FlatDecoder(model, decoder, blocks, kernels, model_fallbacks, trusts).merger = merger
    elif torch.cuda.is_initialized():
        for part, how in kernels.slow_parts(math.inf).items():
            kernels.report(part, f"{how}, since the decoder runs as it is (unpad=False)")
    if parts.compile or parts.unpad:
        causal_lm.train_without_cache(model, blocks)
