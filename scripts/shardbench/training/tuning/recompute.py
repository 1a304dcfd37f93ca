"""Of the blocks that are to be recomputed, keeps the activations of as many as fit, for each batch.

The first pass recomputes all. It shows how many bytes a block saves for each token, and what the
program takes between the blocks' forward and backward passes. A block runs the same code whether it
is kept or not, so the gradients are the same, and nothing is compiled again.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch, private_transformers
from shardbench.training.tuning import activation_sizes, backward_hooks, causal_lm, passes, patches
from shardbench.training.tuning.activation_sizes import SavedBytes
from shardbench.training.tuning.compiling import never_compiled

_BLOCKS_IN_BACKWARD = 3  # one that is recomputed, its gradients, and its kernels' temporaries
# For each element of the largest weight: a fused head's logits, and the weight's copy and gradient.
_HEAD_BYTES = 12
# For each parameter of a unit: two that are gathered, its gradient, and that packed in fp32.
_UNIT_BYTES = 10
# A bound before any measurement, for each token and each row or column of a matrix.
_BYTES_BY_SIDE = 16
_CHECKPOINT = partial(checkpoint, use_reentrant=False)


class _Begun(NamedTuple):
    """What a pass was like at its first block."""

    variant: Hashable
    like: Tensor
    tokens: int
    width: int
    allocated: int


class AutoRecompute:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], all_blocks: bool = False
    ) -> None:
        """It takes over transformers' checkpointing, or with `all_blocks` any model's blocks."""
        self.group: Any = None
        """Ranks that must keep the same blocks, since these hold collectives."""
        self.keeps = True
        """If not, it only measures."""
        self.measures_flat_rows = False
        """For `fits`, also where no block is to be recomputed."""
        self.recomputed_share = 0.0
        """Of the blocks, in the last pass."""
        self._blocks, self._all_blocks = blocks, all_blocks
        self._parameters = list(model.parameters())
        self._head_bytes = _HEAD_BYTES * max(map(structure.full_size, self._parameters))
        self._gathered_bytes = 0
        if any(isinstance(p, DTensor) or hasattr(p, "ds_id") for p in self._parameters):
            unit = structure.group_blocks(blocks)[0]
            self._gathered_bytes = _UNIT_BYTES * sum(map(structure.parameter_count, unit))
        self._kinds: list[Any] = [
            (type(block), structure.parameter_count(block)) for block in blocks
        ]
        last_of_kind = {kind: index for index, kind in enumerate(self._kinds)}
        self._measured = set(last_of_kind.values())
        self._saved: dict[Hashable, SavedBytes] = {}
        self._after_blocks: float | None = None
        """For each slot of a batch, what the program took before the backward pass came to them."""
        self._beside_blocks = 0.0
        """What else a forward pass has left allocated, such as weights that stay gathered."""
        self._flat_pass: tuple[Hashable, Tensor] | None = None
        """The last flat pass's variant, and its hidden states without their tokens."""

        # Of the pass that is under way.
        self._asked: dict[int, Callable[..., Any]] | None = None
        self._recomputed: set[int] | None = None
        self._begun: _Begun | None = None

        model_patches = patches.of(model)
        for index, block in enumerate(blocks):
            model_patches.wrap_forward(block, partial(self._block, index))
        model_patches.wrap_forward(causal_lm.decoder_of(model, blocks) or model, self._pass)

    def fits(self, tokens: int, slots: int, device: torch.device) -> bool:
        """Whether a flat row of that length would need no recomputation."""
        everything, plan = range(len(self._blocks)), None
        if self._flat_pass is not None:
            plan = self._plan(*self._flat_pass, tokens, 1, slots, everything)
        if plan is not None:
            return not plan
        # Where memory is plentiful, the first step after a resume then rounds as it did before.
        sides = 0
        for parameter in nn.ModuleList(self._blocks).parameters():
            sides += sum(structure.shape_in_passes(parameter)[-2:])
        needed = _BYTES_BY_SIDE * sides * tokens + self._head_bytes + self._gathered_bytes
        return needed + self._missing_gradients() < activation_sizes.free_memory(device)

    @never_compiled
    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Hooks of the program's, which may offload, already decide what becomes of activations.
        is_ours = torch.is_grad_enabled() and not passes.is_traced()
        if not is_ours or (private_torch.saved_tensors_hooks_in_force() and not self._all_blocks):
            return forward(*args, **kwargs)
        asked = {}
        for index, block in enumerate(self._blocks):
            function = private_transformers.plain_checkpointing(block)
            if self._all_blocks and block.training:
                function = _CHECKPOINT
            if function:
                asked[index] = function
        if not asked and not (self.measures_flat_rows and passes.current.row):
            return forward(*args, **kwargs)

        self._asked, self._recomputed, self._begun = asked, None, None
        try:
            # A graph's memory is never free, so the plan could not count on it.
            with (
                _without_checkpointing([self._blocks[index] for index in asked]),
                passes.changed(replays=False),
            ):
                output = forward(*args, **kwargs)
        finally:
            self._asked = None
        if self._begun is not None:
            self._watch_what_follows(output, self._begun)
        return output

    def _block(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs.get("hidden_states")
        if self._asked is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or not hidden.numel():
            function = self._asked.get(index)
            return (
                function(partial(forward, **kwargs), *args)
                if function
                else forward(*args, **kwargs)
            )
        row, tokens = passes.current.row, hidden.shape[:-1].numel()
        width = 1 if row else hidden.shape[-2]
        variant = bool(row), passes.current.compiles, torch.is_autocast_enabled(hidden.device.type)
        if self._recomputed is None:
            one_token = hidden.new_empty(0, hidden.shape[-1])
            allocated = activation_sizes.allocated(hidden.device)[0]
            self._begun = _Begun(variant, one_token, tokens, width, allocated)
            if row:
                self._flat_pass = variant, one_token
            self._recomputed = self._decide(variant, one_token, tokens, width)
            self.recomputed_share = len(self._recomputed) / len(self._blocks)

        if self._begun:  # under sequence parallelism, later blocks get only some of them
            tokens, width = self._begun.tokens, self._begun.width
        block, is_asked = self._blocks[index], index in self._asked

        def run(*inputs: Any) -> Any:
            with ExitStack() as stack:
                if is_asked:  # for its second run, in the backward pass
                    stack.enter_context(_without_checkpointing([block]))
                    stack.enter_context(passes.changed(replays=False))
                if index in self._measured and torch.is_grad_enabled():
                    stack.enter_context(self._measuring(index, variant, tokens, width))
                return forward(*inputs, **kwargs)

        return self._asked[index](run, *args) if index in self._recomputed else run(*args)

    def _decide(self, variant: Hashable, like: Tensor, tokens: int, width: int) -> set[int]:
        assert self._asked is not None
        asked, plan = list(self._asked), None
        if asked and self.keeps:
            plan = self._plan(variant, like, tokens, width, self._slots(tokens), asked)
        count = len(asked if plan is None else plan)
        if self.group is not None:
            most = torch.tensor(count, device=like.device)
            dist.all_reduce(most, dist.ReduceOp.MAX, self.group)
            count = int(most)
        return set(asked[:count])

    def _slots(self, tokens: int) -> int:
        """The positions of the largest batch in the pass, its padding included."""
        row = passes.current.row
        return max(batch.tokens.is_real.size for batch in row.batches) if row else tokens

    def _plan(
        self,
        variant: Hashable,
        like: Tensor,
        tokens: int,
        width: int,
        slots: int,
        asked: Sequence[int],
    ) -> set[int] | None:
        """The blocks to recompute: the first, since the last are freed soonest. None if unknown."""
        if self._after_blocks is None or any(
            (kind, variant) not in self._saved for kind in self._kinds
        ):
            return None
        sizes = [self._saved[kind, variant].bytes_for(tokens, width) for kind in self._kinds]
        needed = sum(sizes) + _BLOCKS_IN_BACKWARD * max(sizes) + self._head_bytes
        needed += self._gathered_bytes + self._beside_blocks
        needed += slots * max(self._after_blocks, passes.current.logit_bytes)
        needed += self._missing_gradients()
        excess, recomputed = needed - activation_sizes.free_memory(like.device), set()
        for index in asked:
            if excess <= 0:
                break
            recomputed.add(index)
            excess -= sizes[index] - tokens * like.shape[-1] * like.itemsize  # its input stays
        return recomputed

    def _missing_gradients(self) -> int:
        total = 0
        for own in self._parameters:
            if own.requires_grad and own.grad is None:
                total += (private_fsdp.shard_of(own) if isinstance(own, DTensor) else own).nbytes
        return total

    @contextmanager
    def _measuring(self, index: int, variant: Hashable, tokens: int, width: int) -> Iterator[None]:
        seen: list[Tensor] = []  # held, so that no two of them get the same address
        try:
            with backward_hooks.seeing_saved_tensors(seen.append):
                yield
            weights = private_torch.tensors_in_use(self._blocks[index])
            saved = self._saved.setdefault((self._kinds[index], variant), SavedBytes())
            saved.learn(seen, weights, tokens, width)
        finally:
            seen.clear()  # their graph holds the hook, in a cycle that Python cannot collect

    def _watch_what_follows(self, output: Any, begun: _Begun) -> None:
        """The head, the loss and any other pass that the program runs before the backward pass."""
        variant, like, tokens, width, at_first_block = begun
        device, slots = like.device, self._slots(tokens)
        allocated, peak = activation_sizes.allocated(device)
        beside = float(allocated - at_first_block)
        for index, kind in enumerate(self._kinds):
            beside -= tokens * like.shape[-1] * like.itemsize
            if index not in (self._recomputed or ()) and (kind, variant) in self._saved:
                beside -= self._saved[kind, variant].bytes_for(tokens, width)
        self._beside_blocks = max(self._beside_blocks, beside)

        def look(_gradient: Tensor) -> None:
            now, later_peak = activation_sizes.allocated(device)
            taken = (later_peak if later_peak > peak else now) - allocated - self._head_bytes
            self._after_blocks = max(self._after_blocks or 0.0, taken / slots)

        for tensor in backward_hooks.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(look)
                break


@contextmanager
def _without_checkpointing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    """transformers' own, inside or around the blocks' `forward`."""
    flagged = [vars(block) for block in blocks if vars(block).get("gradient_checkpointing")]
    for attributes in flagged:
        attributes["gradient_checkpointing"] = False
    try:
        yield
    finally:
        for attributes in flagged:
            attributes["gradient_checkpointing"] = True
