"""Finds the layers of a decoder that transformers runs slowly, and puts ours in force for a pass.

Plain causal attention on whole rows is not among them: torch's own choice of kernel serves it.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from shardbench.training.internals import private_transformers
from shardbench.training.tuning import passes, varlen
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.kernels import attention, linear_attention
from shardbench.training.tuning.recurrent import RecurrentLayers

ATTENTION, RECURRENT = PARTS = attention.PART, linear_attention.PART


class LayerKernels:
    def __init__(
        self, decoder: Any, blocks: Sequence[nn.Module], fallbacks: Fallbacks, compiles: bool
    ) -> None:
        varlen.register()
        self._config, self._fallbacks, self._compiles = decoder.config, fallbacks, compiles
        self.recurrent = RecurrentLayers(blocks)
        modules = [module for block in blocks for module in block.modules()]
        layers = [m for m in modules if hasattr(m, "is_causal") or "Attention" in type(m).__name__]
        self._has_attention = bool(layers)
        self._changes_scores = any(
            getattr(layer, name, None) is not None
            for layer in layers
            for name in ("sinks", "attn_logit_softcapping")
        )
        widths = [getattr(layer, "head_dim", None) for layer in layers]
        self._has_large_heads = max(filter(None, widths), default=0) > attention.LARGEST_FLASH_HEAD
        # Not by attribute: a configuration refuses to give a value that differs between layers.
        values = vars(decoder.config)
        spans = [values.get("attention_chunk_size")]
        if any("sliding" in str(kind) for kind in values.get("layer_types") or ["sliding"]):
            spans.append(values.get("sliding_window"))
        self._window = min((span for span in spans if span and type(span) is int), default=None)

    def slow_parts(self, length: float) -> dict[str, str]:
        """How transformers runs each part that ours would run faster, on rows of that length."""
        found = {}
        if self.recurrent and not self.recurrent.have_their_kernel:
            found[RECURRENT] = "they run transformers' own scan"
        stock = private_transformers.attention_implementation(self._config)
        if not self._has_attention or stock not in ("eager", "sdpa", "flex_attention"):
            return found
        # A program that asks for eager attention and no compiler may want its second derivative.
        if stock == "eager" and (self._changes_scores or self._compiles):
            found[ATTENTION] = "it is eager"
        elif stock == "flex_attention":
            found[ATTENTION] = "it is transformers' flex attention"
        elif stock == "sdpa" and self._window and self._window <= length:
            found[ATTENTION] = "its window is a dense mask"
        elif stock == "sdpa" and self._has_large_heads:
            found[ATTENTION] = "its heads are too large for flash attention"
        return found

    def report(self, part: str, reason: str) -> None:
        """Only a GPU has much to gain from another kernel of attention."""
        if part != ATTENTION or torch.cuda.is_initialized():
            self._fallbacks.add(part, reason)

    @contextmanager
    def in_force(self, parts: Collection[str]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(passes.changed(fallbacks=self._fallbacks))
            stock = private_transformers.attention_implementation(self._config)
            if ATTENTION in parts and stock != varlen.NAME:
                stack.enter_context(passes.changed(stands_for_sdpa=stock == "sdpa"))
                stack.enter_context(private_transformers.attending_with(self._config, varlen.NAME))
            if RECURRENT in parts and self.recurrent:
                stack.enter_context(self.recurrent.with_our_kernels())
                if (reason := self.recurrent.why_slow) and not passes.current.is_trial:
                    self.report(RECURRENT, reason)
            yield
