"""Sequence parallelism: outside attention and the MLP, a rank has only its share of the tokens.

Each all-reduce of tensor parallelism becomes a reduce-scatter after a row-wise layer, and an
all-gather before the next column-wise ones. That sends the same bytes. But a block's input and its
norms' activations are then split too, and so is their work.

With gradients a block always runs so, since its whole weights then get partial gradients, which
are summed. Between blocks the tokens stay split only where nothing else can read them.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.system.patching import replaced
from shardbench.training.contract import Call, structure
from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.parallel import tensor_plan, trials
from shardbench.training.parallel.layers import TOKENS, TensorGroup
from shardbench.training.parallel.stages import PipelineStage
from shardbench.training.parallel.tensor_plan import TensorPlan
from shardbench.training.tuning import causal_lm, passes, patches
from shardbench.training.tuning.backward_hooks import tensors_in
from shardbench.training.tuning.compiling import never_compiled

_Change = Callable[[Tensor], Tensor]
Wanted = bool | Literal["always"]
_STYLES = {tensor_plan.COLUMNS, tensor_plan.ROWS, tensor_plan.ON_OWN_HEADS}
# With any other argument, such as an image's features, a decoder may work between its blocks.
PLAIN_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "shift_labels"),
    *("num_items_in_batch", "logits_to_keep", "return_dict", "output_router_logits"),
    *("label_positions", "is_token", "use_cache", "cache_position", "ignore_index", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


class _NotByTokenError(Exception):
    """Ends the trial."""


def entries(model: nn.Module, plan: TensorPlan) -> list[nn.Module]:
    """The modules whose input is gathered.

    Attention takes its shapes from its own input, so that is the parent of the column-wise layers.
    Where a block holds them itself, it is each of the layers.
    """
    blocks, found = structure.find_blocks(model), []
    for parent in nn.ModuleList(blocks).modules():
        styles = {own: plan[own].name for own in parent.children() if own in plan}
        if splitting := [own for own, style in styles.items() if style == tensor_plan.COLUMNS]:
            found += splitting if parent in blocks else [parent]
    return found


def why_not(plan: TensorPlan, trial: trials.TensorTrial, trusts_the_program: bool) -> str | None:
    """Of a model that is not split yet. It needs no other rank."""
    model = trial.model
    blocks = structure.find_blocks(model)
    if other := {style.name for style in plan.values()} - _STYLES:
        return f"its plan has {min(other)}"
    planned, holders = set(nn.ModuleList(plan).parameters()), structure.holders(model, blocks)
    for name, parameter in model.named_parameters():
        in_blocks = [holder in blocks for holder in holders[parameter]]
        is_a_norms = parameter.dim() <= 1 and all(in_blocks)
        if any(in_blocks) and parameter not in planned and not is_a_norms:
            return f"{name} is neither split nor a norm's"
    if is_watched(module for block in blocks for module in structure.descendants(block)):
        return "your hooks inside the blocks would see only some of the tokens"
    for module in _around(model, blocks).modules():
        if patches.is_own_code(module) and not trusts_the_program:
            return f"{type(module).__name__} runs your own code, which may keep what it sees"
    try:
        _try_half_of_the_tokens(plan, trial)
    except (_NotByTokenError, RuntimeError, IndexError, ValueError):
        return "outside attention and the MLP, its blocks drop values or mix tokens"
    return None


def _try_half_of_the_tokens(plan: TensorPlan, trial: trials.TensorTrial) -> None:
    """As the second of two ranks would run them. In place of a gather it takes what a first pass
    had there, which its own half must equal."""
    blocks = structure.find_blocks(trial.model)
    gathered: list[Tensor] = []

    def half(whole: Tensor) -> Tensor:
        return whole.tensor_split(2, TOKENS)[1]

    def note(hidden: Tensor) -> Tensor:
        gathered.append(hidden.detach().clone())
        return hidden

    def gather(own: Tensor) -> Tensor:
        whole = gathered.pop(0)
        if not own.numel() or not trials.agree(own, half(whole)):
            raise _NotByTokenError
        return whole

    def has_other_gradients(_block: nn.Module, args: Any, kwargs: Any) -> None:
        others = [own for own in Call(args, kwargs).values[1:] if not causal_lm.holds_cache([own])]
        if any(own.requires_grad for own in tensors_in(others)):
            raise _NotByTokenError  # a rank would get only its own tokens' share of them

    def run(at_gathers: _Change, at_scatters: _Change) -> Any:
        with ExitStack() as hooks:
            inputs = [(own, at_gathers) for own in entries(trial.model, plan)]
            for module, change in [(blocks[0], at_scatters), *inputs]:
                hook = partial(_change_input, change)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            rows = [(own, at_scatters) for own in plan if plan[own].name == tensor_plan.ROWS]
            for module, change in [*rows, (blocks[-1], at_gathers)]:
                after = partial(change_output, change)
                hooks.enter_context(module.register_forward_hook(after, prepend=True))
            for block in blocks:
                look = block.register_forward_pre_hook(has_other_gradients, with_kwargs=True)
                hooks.enter_context(look)
            return trial.in_training()

    expected = run(note, lambda hidden: hidden)
    if not trials.agree(run(gather, half), expected):
        raise _NotByTokenError


def _change_input(change: _Change, _module: object, args: Any, kwargs: Any) -> Any:
    call = Call(args, kwargs)
    return tuple(call.with_first(change(call.values[0])))


def change_output(change: _Change, _module: object, _args: object, output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])


def gather_the_input(module: nn.Module, ranks: TensorGroup) -> None:
    module.register_forward_pre_hook(partial(_change_input, ranks.all_tokens), with_kwargs=True)


def _around(root: nn.Module, blocks: Sequence[nn.Module]) -> nn.Module:
    """The module whose own code calls the blocks."""
    return root if isinstance(root, PipelineStage) else causal_lm.decoder_of(root, blocks) or root


def is_watched(modules: Iterable[nn.Module]) -> bool:
    """By a hook of the program's."""
    for module in modules:
        for table in filter(None, private_torch.hook_tables(module)):
            homes = map(private_torch.module_of_hook, table.values())
            if not all(map(patches.is_of_a_library, homes)):
                return True
    return False


class _BlockRun(NamedTuple):
    """How a block ran. It must run so again when it is recomputed."""

    block: nn.Module
    padding: int
    comes_split: bool
    stays_split: bool


class SplitTokens:
    def __init__(self, ranks: TensorGroup, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """It goes around all else that wraps the blocks, and inside their hooks."""
        self._ranks, self._blocks = ranks, blocks
        self._inner = [module for block in blocks for module in structure.descendants(block)]
        self._is_chained = False
        """Whether a pass is under way in which each block's output goes only to the next."""
        self._split: tuple[Tensor, int] | None = None
        """The last block's output and its padding, if that is this rank's tokens."""
        self._in_backward: _BlockRun | None = None
        root_patches, self._around = patches.of(root), _around(root, blocks)
        root_patches.wrap_forward(self._around, self._pass)
        for block in blocks:
            root_patches.wrap_forward(block, partial(self._block, block))

    @never_compiled
    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and is_watched(self._inner):
            raise TuningError(
                "a hook inside a block would see only this rank's tokens. Add it before you shard "
                "the model, or pass sequence_parallel=False"
            )
        given = {name for name, own in kwargs.items() if own is not None and own is not False}
        config = getattr(self._around, "config", None)
        is_read = getattr(config, "output_hidden_states", False) or is_watched(self._blocks)
        # The trial of a flat row is a pass within a pass.
        with replaced(self, "_is_chained", given <= PLAIN_ARGUMENTS and not is_read):
            self._split = None
            output = forward(*args, **kwargs)
        if self._split:
            raise self._broken_chain()
        return output

    def _broken_chain(self) -> TuningError:
        return TuningError(
            f"{type(self._around).__name__} has skipped its last block, or changed the hidden "
            "states between two. Pass sequence_parallel=False"
        )

    @never_compiled
    def _block(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        ranks, call = self._ranks, Call(args, kwargs)
        hidden, (earlier, padding) = call.values[0], self._split or (None, 0)
        self._split = None
        if not self._is_chained:  # an error may have ended the last pass
            earlier = None
        if earlier is None and not torch.is_grad_enabled():  # nothing is saved, as in generation
            with replaced(ranks, "padding", None):
                return forward(*args, **kwargs)
        if earlier is not None and hidden is not earlier and hidden.dtype == earlier.dtype:
            raise self._broken_chain()  # in another dtype, it is the cast of a block's inputs
        if earlier is None:
            padding = -hidden.shape[TOKENS] % ranks.size
        stays_split = self._is_chained and block is not self._blocks[-1]
        run = _BlockRun(block, padding, earlier is not None, stays_split)
        if not self._is_chained and self._in_backward and self._in_backward.block is block:
            run = self._in_backward if private_torch.in_backward() else run

        with replaced(ranks, "padding", run.padding):
            own = hidden if run.comes_split else ranks.own_tokens(hidden)
            if passes.current.row:  # as for the block's other arguments
                private_compiler.prefer_any_size(own, own.dim() + TOKENS)
            args, kwargs = call.with_first(own)
            output = forward(*args, **kwargs)
            if not run.stays_split:
                output = change_output(ranks.whole_tokens, block, args, output)
        result = output if isinstance(output, Tensor) else output[0]
        if stays_split:
            self._split = result, run.padding
        if result.requires_grad:
            result.register_hook(partial(self._resume, run))
        return output

    def _resume(self, run: _BlockRun, _gradient: Tensor) -> None:
        """Other passes may have come between a block's forward and its backward pass."""
        self._in_backward, self._ranks.padding = run, run.padding
        private_torch.call_after_backward(self._end_backward)

    def _end_backward(self) -> None:
        self._in_backward = self._ranks.padding = None
