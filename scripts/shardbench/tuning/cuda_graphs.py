"""Replays the blocks as CUDA graphs, while that is both safe and useful.

A replay writes its activations where the last one did. So a pass is replayed only if the pass
before it is over, and nothing outside the blocks can have kept one of those tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardbench.internals import private_compiler, private_torch
from shardbench.specs.unit_sizes import MOST_REPLAYED_FLOPS
from shardbench.tuning import structure
from shardbench.tuning.compiling import Compiled
from shardbench.tuning.notes import Notes


class _Pass:
    """Lives as long as the autograd graph of a replayed pass."""

    is_over = False

    def end(self, _gradient: Tensor) -> None:
        self.is_over = True


class CudaGraphs:
    # torch keeps one pool of graphs for the process, so once it is freed no model may replay.
    stopped: ClassVar[bool] = False

    def __init__(
        self, function: Callable[..., Any], blocks: Sequence[nn.Module], notes: Notes
    ) -> None:
        self._compiled = Compiled(function, "blocks", notes, dynamic=False, cuda_graphs=True)
        self._blocks, self._notes = blocks, notes
        self._submodules: list[nn.Module] = []
        for block in blocks:
            self._submodules += structure.descendants(block)
        self._block_size = structure.parameter_count(blocks[0])
        self._shape: torch.Size | None = None
        """The shape of the hidden states that are replayed. None before the first replay."""
        self._last_pass: weakref.ref[_Pass] | None = None
        self.replaying = self._awaits_gradient = self._holds_memory = False
        blocks[0].register_forward_pre_hook(self._decide_for_the_pass)

    def _decide_for_the_pass(self, _block: nn.Module, args: Sequence[object]) -> None:
        if not private_torch.in_backward():
            self.replaying = self._awaits_gradient = self._may_replay(args)

    def serves_this_call(self) -> bool:
        if private_torch.in_backward():
            self._stop("the blocks are recomputed")
            return False
        return self.replaying

    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._holds_memory = True
        return private_torch.tree_map_only(Tensor, self._hand_over, self._compiled(*args, **kwargs))

    def _hand_over(self, output: Tensor) -> Tensor:
        """Copies an output, since a later replay overwrites it, and watches for the pass's end."""
        output = output.clone()
        if self._awaits_gradient and output.requires_grad:
            this_pass = _Pass()
            output.register_hook(this_pass.end)
            self._last_pass, self._awaits_gradient = weakref.ref(this_pass), False
        return output

    def _may_replay(self, args: Sequence[object]) -> bool:
        hidden = args[0] if args else None
        if not isinstance(hidden, Tensor) or not hidden.is_cuda:
            return False
        if not self._blocks[0].training or not torch.is_grad_enabled():
            return False
        if self._shape is None and self._block_flops(hidden) > MOST_REPLAYED_FLOPS:
            return False
        if reason := self._why_not_replay(hidden):
            self._stop(reason)
        if CudaGraphs.stopped:
            self._free_memory()
            return False
        self._shape = hidden.shape
        torch.compiler.cudagraph_mark_step_begin()
        return True

    def _block_flops(self, hidden: Tensor) -> int:
        """Forward and backward, a parameter takes about 6 FLOPs for each token."""
        return 6 * self._block_size * hidden.shape[:-1].numel()

    def _why_not_replay(self, hidden: Tensor) -> str | None:
        if self._shape not in (None, hidden.shape):
            return "the batches change in shape"
        if self._pass_is_open():
            return "a forward pass began before the backward pass of the one before"
        if any(getattr(block, "gradient_checkpointing", False) for block in self._blocks):
            return "the blocks are recomputed"
        if any(map(private_torch.has_forward_hooks, self._submodules)):
            return "hooks inside the blocks may keep activations"
        if self._compiled.state != "whole":
            return "a block is not one graph"
        return None

    def _pass_is_open(self) -> bool:
        last = self._last_pass() if self._last_pass else None
        return last is not None and not last.is_over

    def _stop(self, reason: str) -> None:
        if self._shape is not None or not private_torch.in_backward():
            CudaGraphs.stopped = True
            self._notes.add("CUDA graphs", reason)

    def _free_memory(self) -> None:
        if self._holds_memory and not self._pass_is_open():
            private_compiler.free_cuda_graphs()
            self._holds_memory = False
