"""Decides whether anything reads the outputs at padded positions, which a flat row leaves out.

A loss at the labels reads none. What a head of transformers reads shows in its gradient, so the
first padded pass runs whole, and is watched. A program's own code may read them in ways that no
gradient shows, such as a metric, a detached target or a term whose weight begins at zero.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardbench.system.errors import TuningError
from shardbench.training import unit_sizes
from shardbench.training.internals import private_torch
from shardbench.training.tuning import passes
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.padding import Tokens
from shardbench.training.tuning.passes import Reader

_Manner = tuple[object, ...]


class PaddingReaders:
    def __init__(self, fallbacks: Fallbacks, trusts_the_program: bool) -> None:
        """With `trusts_the_program`, its code is taken to read only what its gradient shows."""
        self._fallbacks, self._trusts_the_program = fallbacks, trusts_the_program
        self._is_read: dict[_Manner, bool] = {}
        """For each manner of calling the model that has been through a backward pass."""

    def is_read(self, tokens: Tokens, extra_outputs: Sequence[str]) -> bool | None:
        """For the pass that begins. None if that is not known yet."""
        reader = passes.current.reader
        if not self._is_exposed(tokens, extra_outputs):
            return False
        if not torch.is_grad_enabled():
            return True
        sees_hidden = "output_hidden_states" in extra_outputs and not passes.current.is_loss_only
        if (reader is Reader.PROGRAM or sees_hidden) and not self._trusts_the_program:
            reason = 'the program reads the outputs. If it masks them, pass unpad="always"'
            self._fallbacks.add("padding", reason)
            return True
        # To watch a pass with its padding would take a mask of the width's square.
        unknown = False if tokens.shape[1] >= unit_sizes.VERY_LONG_TOKENS else None
        return self._is_read.get(self._manner(tokens, extra_outputs), unknown)

    def _is_exposed(self, tokens: Tokens, extra_outputs: Sequence[str]) -> bool:
        is_closed = passes.current.reader is Reader.LOSS and not extra_outputs
        return tokens.has_padding and not is_closed

    def _manner(self, tokens: Tokens, extra_outputs: Sequence[str]) -> _Manner:
        return passes.current.targets is not None, tokens.pads_left, *extra_outputs

    def watch(
        self, output: Any, tokens: Tokens, extra_outputs: Sequence[str], was_computed: bool
    ) -> None:
        """Learns from the backward pass whether the loss depends on padded positions."""
        if not self._is_exposed(tokens, extra_outputs):
            return
        manner, is_real = self._manner(tokens, extra_outputs), tokens.is_real.flatten()
        seen: list[passes.HostCopy] = []

        def look(gradient: Tensor) -> None:
            if torch.is_grad_enabled() and was_computed:
                self._keep(manner, "attention on a flat row has no second derivative")
            if not seen:
                private_torch.call_after_backward(conclude)
            largest = gradient.detach().reshape(len(is_real), -1).abs().amax(1)
            seen.append(passes.HostCopy(largest > 0))  # NaN, as after an overflow, shows nothing

        def conclude() -> None:
            is_reached = np.any([copy.read() for copy in seen], axis=0)
            seen.clear()
            if is_reached[~is_real].any():
                self._keep(manner, "the loss depends on outputs at padded positions")
                if not was_computed:
                    raise TuningError(
                        "this loss depends on outputs at padded positions, which no earlier "
                        "loss did, so they were not computed. Mask them, or tune with "
                        "unpad=False"
                    )
            elif is_reached.any():
                self._is_read.setdefault(manner, False)

        for tensor in with_gradient(output):
            if tensor.shape[:2] == tokens.shape or tensor.shape[:1] == is_real.shape:
                tensor.register_hook(look)

    def _keep(self, manner: _Manner, reason: str) -> None:
        self._is_read[manner] = True
        self._fallbacks.add("padding", reason)


def with_gradient(output: Any) -> list[Tensor]:
    leaves = private_torch.tree_leaves(output)
    # A hook would stay on a leaf, such as embeddings that are being optimised, for good.
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
