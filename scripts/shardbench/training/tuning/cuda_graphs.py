"""Replays the blocks as CUDA graphs, while that is both safe and useful.

A replay writes its activations where the last one did. So a pass is replayed only if the pass
before it is over, and nothing outside the blocks can have kept one of those tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shardbench.training.contract import structure
from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.tuning import passes
from shardbench.training.tuning.backward_hooks import tensors_in
from shardbench.training.tuning.compiling import Compiled
from shardbench.training.tuning.experts import grouped, stack
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.unit_sizes import MOST_REPLAYED_FLOPS


class _Pass:
    """Lives as long as the autograd graph of a replayed pass."""

    def __init__(self, output: Tensor) -> None:
        self.is_over = False
        # torch takes an activation that only autograd holds for dead. If a later block needs a new
        # recording, as after freezing, and all seem dead, it starts afresh and writes over them.
        self._proof_of_life: Tensor | None = output.detach()

    def end(self, _gradients: object) -> None:
        if not private_torch.backward_keeps_graph():
            self.is_over, self._proof_of_life = True, None


class _Pool:
    """torch keeps one pool of graphs for the process, so all tuned models share this state."""

    last_pass: ClassVar["weakref.ref[_Pass] | None"] = None
    holds_memory: ClassVar[bool] = False
    stopped_by: ClassVar[str | None] = None
    """Once the pool has been freed, no model may replay."""

    @classmethod
    def has_open_pass(cls) -> bool:
        last = cls.last_pass() if cls.last_pass else None
        return last is not None and not last.is_over


class CudaGraphs:
    def __init__(
        self, function: Callable[..., Any], blocks: Sequence[nn.Module], fallbacks: Fallbacks
    ) -> None:
        self._compiled = Compiled(function, "blocks", fallbacks, dynamic=False, cuda_graphs=True)
        self._blocks, self._fallbacks = blocks, fallbacks
        self._submodules: list[nn.Module] = []
        for block in blocks:
            self._submodules += structure.descendants(block)
        self._has_experts = any(map(stack.is_experts, self._submodules))
        self._block_size = structure.parameter_count(blocks[0])
        self._shape: torch.Size | None = None
        """The shape of the hidden states that are replayed. None before the first replay."""
        self._next_block: int | None = None
        """The index of the block with which the replayed pass goes on."""
        self._awaits_gradient = False

    def is_full_graph(self) -> bool:
        return self._compiled.state == "whole"

    def serves(self, index: int, args: Sequence[object]) -> bool:
        """Whether this call of the block `index` is replayed. A pass is decided at its first."""
        if private_torch.in_backward():
            if self._shape is not None:
                self._stop("the blocks are recomputed")
            return False
        if index == 0:
            self._awaits_gradient = replays = self._may_replay(args)
        else:
            replays = index == self._next_block and torch.is_grad_enabled()
            if self._next_block not in (None, index):
                # Each order of the blocks would be recorded apart, in memory of its own.
                self._stop("a pass skips or repeats blocks")
        self._next_block = index + 1 if replays and index + 1 < len(self._blocks) else None
        return replays

    def run(self, *args: Any, **kwargs: Any) -> Any:
        _Pool.holds_memory = True
        output = self._compiled(*args, **kwargs)
        if isinstance(output, Tensor):
            return self._hand_over(output)
        in_pool = list(tensors_in(output))
        copy = private_torch.tree_map_only(Tensor, self._hand_over, output)
        if not set(map(id, in_pool)).isdisjoint(map(id, tensors_in(copy))):
            self._stop(f"a block returns a {type(output).__name__}, which cannot be copied")
            for tensor in in_pool:
                self._watch(tensor)
        return copy

    def _hand_over(self, output: Tensor) -> Tensor:
        """A copy, since a later replay overwrites the output."""
        self._watch(output)
        return output.clone()

    def _watch(self, output: Tensor) -> None:
        node = output.grad_fn
        if node is None:
            return
        node.register_prehook(self._before_backward)
        if self._awaits_gradient:  # the pass's first node is the last of its backward pass
            this_pass = _Pass(output)
            node.register_prehook(this_pass.end)
            _Pool.last_pass, self._awaits_gradient = weakref.ref(this_pass), False

    def _before_backward(self, _gradients: object) -> None:
        """A replayed backward pass writes over the activations that it has read."""
        if private_torch.backward_keeps_graph():
            private_compiler.run_cuda_graphs_as_kernels()
            self._stop("a backward pass retains its graph")

    def _may_replay(self, args: Sequence[object]) -> bool:
        hidden = args[0] if args else None
        if not isinstance(hidden, Tensor) or not hidden.is_cuda:
            return False
        if not self._blocks[0].training or not torch.is_grad_enabled():
            return False
        # Forward and backward, a parameter takes about 6 FLOPs for each token.
        block_flops = 6 * self._block_size * hidden.shape[:-1].numel()
        if self._shape is None and block_flops > MOST_REPLAYED_FLOPS:
            return False
        if reason := _Pool.stopped_by or self._why_not_replay(hidden):
            self._stop(reason)
            if _Pool.holds_memory and not _Pool.has_open_pass():
                private_compiler.free_cuda_graphs()
                _Pool.holds_memory = False
            return False
        self._shape = hidden.shape
        torch.compiler.cudagraph_mark_step_begin()
        return True

    def _why_not_replay(self, hidden: Tensor) -> str | None:
        if self._shape not in (None, hidden.shape):
            return "the batches change in shape"
        if _Pool.has_open_pass():
            return "a forward pass began before the backward pass of the one before"
        is_asked = any(getattr(block, "gradient_checkpointing", False) for block in self._blocks)
        if is_asked or not passes.current.replays:
            return "the blocks are recomputed"
        if any(map(private_torch.has_forward_hooks, self._submodules)):
            return "hooks inside the blocks may keep activations"
        if self._has_experts and grouped.waits_for_the_host(hidden):
            return "on this GPU and in this dtype, the experts' matmuls wait for the host"
        if not self.is_full_graph():
            return "a block is not one graph"
        return None

    def _stop(self, reason: str) -> None:
        _Pool.stopped_by = _Pool.stopped_by or reason
        self._fallbacks.add("CUDA graphs", reason)
