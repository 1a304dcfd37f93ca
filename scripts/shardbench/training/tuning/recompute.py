"""Of the blocks that are to be recomputed, keeps the activations of as many as fit, for each batch.

The first pass recomputes all. It shows how many bytes a block saves for each token, and what the
program takes between the blocks' forward and backward passes. A block runs the same code whether it
is kept or not, so the gradients are the same, and nothing is compiled again. recompute_plan.py says
what a long pass does where that is not enough.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from shardbench.training import unit_sizes
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch, private_transformers
from shardbench.training.tuning import (
    activation_sizes,
    backward_hooks,
    causal_lm,
    fallbacks,
    passes,
    patches,
    recompute_plan,
    tiles,
)
from shardbench.training.tuning.activation_sizes import SavedBytes
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.kept_attention import KeptAttention
from shardbench.training.tuning.offload import BlockOffload
from shardbench.training.tuning.recompute_plan import BlockBytes, Plan, Room

# For each element of the largest weight: a fused head's logits, and the weight's copy and gradient.
_HEAD_BYTES = 12
# For each parameter of a unit: two that are gathered, its gradient, and that packed in fp32.
_UNIT_BYTES = 10
# A bound before any measurement, for each token and each row or column of a matrix.
_BYTES_BY_SIDE = 16
_CHECKPOINT = partial(checkpoint, use_reentrant=False)


class _Shape(NamedTuple):
    """What a pass is like at its first block."""

    variant: Hashable
    like: Tensor
    """The hidden states without their tokens."""
    tokens: int
    width: int
    slots: int
    """The positions of the largest batch in the pass, its padding included."""


class AutoRecompute:
    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], all_blocks: bool = False
    ) -> None:
        """It takes over transformers' checkpointing, or with `all_blocks` any model's blocks."""
        self.groups: Sequence[Any] = ()
        """The ranks of each must follow one plan, since their blocks hold collectives."""
        self.keeps: bool | Literal["offload"] = True
        """False recomputes all and only measures. "offload" takes the leanest plan."""
        self.token_ranks = 1
        """So many ranks share out the tokens that the first block is given."""
        self.measures_flat_rows = False
        """For `fits`, also where no block is to be recomputed."""
        self.counts: Counter[str] = Counter()
        """How many blocks the last pass has `recomputed`, `offloaded` and `tiled`, and how many
        have `kept_attention`."""
        self._blocks, self._all_blocks = blocks, all_blocks
        self._fallbacks = fallbacks.attach(model)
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
        self._attention: dict[Hashable, float] = {}
        """For each kind of block, the bytes of a token's kept attention."""
        self._pinned = 0.0
        self._after_blocks: float | None = None
        """For each slot of a batch, what the program took before the backward pass came to them."""
        self._beside_blocks = 0.0
        """What else a forward pass has left allocated, such as weights that stay gathered."""
        self._flat_pass: _Shape | None = None

        # Of the pass that is under way.
        self._asked: dict[int, Callable[..., Any]] | None = None
        self._shape: _Shape | None = None
        self._chosen, self._at_first_block = Plan(0), 0
        self._offload: BlockOffload | None = None

        model_patches = patches.of(model)
        for index, block in enumerate(blocks):
            model_patches.wrap_forward(block, partial(self._block, index))
        model_patches.wrap_forward(causal_lm.decoder_of(model, blocks) or model, self._pass)

    def fits(self, tokens: int, slots: int, device: torch.device) -> bool:
        """Whether a flat row of that length would need no recomputation."""
        if self._flat_pass and self._is_measured(self._flat_pass):
            shape = self._flat_pass._replace(tokens=tokens, slots=slots)
            sizes, room = self._sizes(shape), self._room(shape)
            return not recompute_plan.recomputing(sizes, range(len(sizes)), room, False)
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

        self._asked, self._shape, self.counts = asked, None, Counter()
        try:
            # A graph's memory is never free, so the plan could not count on it.
            with (
                _without_checkpointing([self._blocks[index] for index in asked]),
                passes.changed(replays=False),
            ):
                output = forward(*args, **kwargs)
        finally:
            self._asked = None
            self._follow_offload(None)
        if self._shape is not None:
            self._watch_what_follows(output, self._shape, list(asked))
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
        if self._shape is None:  # under sequence parallelism, later blocks get only some tokens
            self._begin(hidden, list(self._asked))
        assert self._shape is not None
        shape, plan, block = self._shape, self._chosen, self._blocks[index]
        place = list(self._asked).index(index) if index in self._asked else None
        is_recomputed = place is not None and place < plan.recomputed
        mlps = tiles.tileable(block, hidden, self._fallbacks) if plan.tiled else []
        offload = attention = None
        is_offloaded = place is not None and place < plan.offloaded
        if plan.offloaded:  # a later block's second run fetches for the one before
            offload = BlockOffload(self._offload)
        if is_recomputed and not plan.repeats_attention:
            attention = KeptAttention(offload.put if offload and is_offloaded else None)

        def run(*inputs: Any) -> Any:
            with ExitStack() as stack:
                if place is not None:  # for its second run, in the backward pass
                    stack.enter_context(_without_checkpointing([block]))
                    stack.enter_context(passes.changed(replays=False))
                if offload and private_torch.in_backward():
                    offload.prefetch_earlier()
                if mlps:
                    stack.enter_context(tiles.tiled(mlps))
                elif index in self._measured and torch.is_grad_enabled():
                    stack.enter_context(self._measuring(index, shape))
                if attention:
                    stack.enter_context(attention)
                return forward(*inputs, **kwargs)

        # The reentrant kind runs a block without gradients first, for which attention saves less.
        recompute = _CHECKPOINT if attention else self._asked.get(index)
        with offload.taking(hidden) if offload and is_offloaded else nullcontext():
            output = recompute(run, *args) if recompute and is_recomputed else run(*args)
        if attention:
            self._attention[self._kinds[index]] = attention.nbytes / shape.tokens
        self._follow_offload(offload)
        self.counts.update(
            recomputed=is_recomputed,
            offloaded=is_offloaded,
            tiled=bool(mlps),
            kept_attention=bool(attention and attention.nbytes),
        )
        return output

    def _follow_offload(self, offload: BlockOffload | None) -> None:
        """The block before has had this block's time for its copies."""
        if self._offload:
            self._offload.leave_device()
        self._offload = offload

    def _begin(self, hidden: Tensor, asked: Sequence[int]) -> None:
        row, tokens, device = passes.current.row, hidden.shape[:-1].numel(), hidden.device
        variant = bool(row), passes.current.compiles, torch.is_autocast_enabled(device.type)
        width, slots, context = hidden.shape[-2], tokens, hidden.shape[-2]
        if row:
            width, slots = 1, max(batch.tokens.is_real.size for batch in row.batches)
            # The length of the average token's record.
            context = sum(int((batch.tokens.lengths**2).sum()) for batch in row.batches) // tokens
        tokens //= self.token_ranks
        self._shape = _Shape(variant, hidden.new_empty(0, hidden.shape[-1]), tokens, width, slots)
        self._at_first_block = activation_sizes.allocated(device)[0]
        if row:
            self._flat_pass = self._shape
        self._chosen = self._plan(self._shape, asked, context >= unit_sizes.LONG_TOKENS)
        for group in self.groups:
            most = torch.tensor(self._chosen, device=device)
            dist.all_reduce(most, dist.ReduceOp.MAX, group)
            recomputed, offloaded, repeats_attention, tiled = most.tolist()
            self._chosen = Plan(recomputed, offloaded, bool(repeats_attention), bool(tiled))

    def _plan(self, shape: _Shape, asked: Sequence[int], is_long: bool) -> Plan:
        count = len(asked)
        if not (asked and self.keeps):
            return Plan(count)
        if self.keeps == "offload":
            return Plan(count, count, not is_long, shape.tokens >= unit_sizes.VERY_LONG_TOKENS)
        room = self._room(shape)
        if self._is_measured(shape):
            count = recompute_plan.recomputing(self._sizes(shape), asked, room, is_long)
        if count < len(asked) or shape.tokens < unit_sizes.LONG_TOKENS:
            return Plan(count, repeats_attention=not is_long)

        # What might grow with the width is no reason for a further step.
        sizes = self._sizes(shape._replace(width=1))
        value_bytes = shape.tokens * activation_sizes.itemsize(shape.like)
        for index in asked:
            spared = value_bytes * tiles.values_spared(self._blocks[index])
            sizes[index] = sizes[index]._replace(spared_by_tiles=spared)
        device = shape.like.device
        host = activation_sizes.free_host_memory(device, self._pinned)
        room = room._replace(margin=activation_sizes.margin(device), host=host)
        plan = recompute_plan.beyond_recomputing(sizes, asked, room, is_long)
        offloaded = [sizes[index] for index in asked[: plan.offloaded]]
        on_host = sum(own.kept(not plan.repeats_attention) for own in offloaded)
        self._pinned = max(self._pinned, on_host)
        return plan

    def _is_measured(self, shape: _Shape) -> bool:
        has_sizes = all((kind, shape.variant) in self._saved for kind in self._kinds)
        return has_sizes and self._after_blocks is not None

    def _sizes(self, shape: _Shape) -> list[BlockBytes]:
        """As they were measured, or else as the weights' shapes suggest."""
        tokens, for_an_input = shape.tokens, shape.like.shape[-1] * shape.like.itemsize
        by_kind: dict[Hashable, BlockBytes] = {}
        for kind, block in zip(self._kinds, self._blocks, strict=True):
            if kind not in by_kind:
                known = self._saved.get((kind, shape.variant))
                saved = known or activation_sizes.guess(block, shape.like)
                attention = self._attention.get(kind, for_an_input)
                by_kind[kind] = BlockBytes(
                    saved.bytes_for(tokens, shape.width), tokens * for_an_input, tokens * attention
                )
        return [by_kind[kind] for kind in self._kinds]

    def _room(self, shape: _Shape) -> Room:
        beside = self._gathered_bytes + self._beside_blocks + self._missing_gradients()
        after_blocks = self._after_blocks or 0
        return Room(
            free=activation_sizes.free_memory(shape.like.device) - beside,
            head=self._head_bytes + shape.slots * after_blocks,
            reserve=shape.slots * max(0, passes.current.logit_bytes - after_blocks),
        )

    def _missing_gradients(self) -> int:
        total = 0
        for own in self._parameters:
            if own.requires_grad and own.grad is None:
                total += (private_fsdp.shard_of(own) if isinstance(own, DTensor) else own).nbytes
        return total

    @contextmanager
    def _measuring(self, index: int, shape: _Shape) -> Iterator[None]:
        seen: list[Tensor] = []  # held, so that no two of them get the same address
        try:
            with backward_hooks.seeing_saved_tensors(seen.append):
                yield
            weights = private_torch.tensors_in_use(self._blocks[index])
            saved = self._saved.setdefault((self._kinds[index], shape.variant), SavedBytes())
            saved.learn(seen, weights, shape.tokens, shape.width)
        finally:
            seen.clear()  # their graph holds the hook, in a cycle that Python cannot collect

    def _watch_what_follows(self, output: Any, shape: _Shape, asked: Sequence[int]) -> None:
        """The head, the loss and any other pass that the program runs before the backward pass."""
        device, slots, plan = shape.like.device, shape.slots, self._chosen
        allocated, peak = activation_sizes.allocated(device)
        beside = float(allocated - self._at_first_block)
        for index, block in enumerate(self._sizes(shape)):
            if index not in asked[: plan.recomputed]:
                beside -= block.input + block.saved
            elif index not in asked[: plan.offloaded]:
                beside -= block.kept(not plan.repeats_attention)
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
