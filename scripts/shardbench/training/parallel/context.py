"""Context parallelism: in the blocks and the final norm, a rank has only its share of the tokens.

All ranks of a group get the same batch, and run the decoder's own code around the blocks on all of
it. That makes the positions and the masks, and takes and returns whole tensors. A keyword argument
carries the split to the blocks, so a block that is recomputed finds it again.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training.contract import Call, replay, structure
from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.parallel import context_attention, sequence, split_dropout
from shardbench.training.parallel.context_attention import NAME, ContextGroup
from shardbench.training.tuning import causal_lm, fallbacks, passes
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.patches import Patches

_PART = "context parallelism"


class SplitContext:
    def __init__(self, model: nn.Module, ranks: ContextGroup) -> None:
        self.ranks, self._model = ranks, model
        self.blocks = blocks = structure.find_blocks(model)
        self.decoder = decoder = causal_lm.decoder_of(model, blocks)
        norms = [own for own in decoder.children() if type(own).__name__.endswith("Norm")]
        self.norm = norms[-1] if norms else None
        self._names = list(inspect.signature(decoder.forward).parameters)
        self._inner = [own for block in blocks for own in structure.descendants(block)] + norms[-1:]
        self._may_drop = split_dropout.may_drop(blocks)
        self._shape: torch.Size | None = None
        """The rows and the tokens of the last pass, if it was split."""

    def wrap_decoder(self, patches: Patches) -> None:
        """Before the tuning, whose flat row is then the batch that is split."""
        context_attention.redirect(self.blocks, patches)
        patches.wrap_forward(self.decoder, self._pass)
        if self.norm is not None:
            patches.wrap_forward(self.norm, self._norm)

    def wrap_blocks(
        self, blocks: Sequence[nn.Module], gathering: Sequence[nn.Module], patches: Patches
    ) -> None:
        """Around all else that wraps them. Those that are `gathering` return all tokens."""
        for block in blocks:
            names = list(inspect.signature(type(block).forward).parameters)[1:]
            patches.wrap_forward(block, partial(self._block, block, names, block in gathering))

    def refuse_hooks(self) -> None:
        if sequence.is_watched(self._inner):
            raise TuningError(
                "under context_parallel, a hook in a block or on the final norm would see only "
                "this rank's tokens. Remove it, and ask the model for output_hidden_states"
            )

    @never_compiled
    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        self._shape = shape = self._shape_to_split(arguments)
        if shape is None:  # every rank computes all of it
            return forward(*args, **kwargs)
        self.refuse_hooks()
        output = forward(*args, **kwargs, **{NAME: shape[1]})
        return private_torch.tree_map_only(Tensor, self.whole, output)

    def _shape_to_split(self, arguments: Mapping[str, Any]) -> torch.Size | None:
        decoder = self.decoder
        given = {name: own for name, own in arguments.items() if own is not None}
        inputs = given.get("input_ids", given.get("inputs_embeds"))
        if passes.current.is_trial or not isinstance(inputs, Tensor) or inputs.dim() < 2:
            return None
        if inputs.shape[1] < self.ranks.size or causal_lm.holds_cache(given.values()):
            return None  # it generates

        others = {name for name, own in given.items() if own is not False}
        others -= {*sequence.PLAIN_ARGUMENTS, "output_hidden_states"}
        if causal_lm.fills_cache(decoder, given):
            cause = "a pass that fills a key-value cache. Pass use_cache=False"
        elif causal_lm.option(decoder, given, "output_attentions"):
            cause = "a pass that returns its attention weights"
        elif others:
            cause = f"a pass whose decoder is given {min(others)}"
        else:
            return inputs.shape[:2]
        fallbacks.attach(self._model).add(_PART, f"every rank computes all tokens of {cause}")
        return None

    def whole(self, tensor: Tensor) -> Tensor:
        """Of the last pass: hidden states (row, token, ...), or a router's logits (token, ...)."""
        if self._shape is None:
            return tensor
        rows, length = self._shape
        own = rows, self.ranks.share_of(length)
        if tensor.dim() > 2 and tensor.shape[:2] == own:
            return self.ranks.all_tokens(tensor, length)
        if tensor.dim() == 2 and len(tensor) == rows * own[1]:
            return self.ranks.all_tokens(tensor.unflatten(0, own), length).flatten(0, 1)
        return tensor

    @never_compiled
    def _norm(self, forward: Callable[..., Tensor], /, hidden: Tensor, *args: Any) -> Tensor:
        if self._shape is None:
            return forward(hidden, *args)
        if hidden.shape[:2] == self._shape:
            hidden = self.ranks.own_part(hidden, 1)
        return self.whole(forward(hidden, *args))

    @never_compiled
    def _block(
        self,
        block: nn.Module,
        names: Sequence[str],
        gathers: bool,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        ranks, length = self.ranks, kwargs.pop(NAME, None)
        if length is None:
            return forward(*args, **kwargs)
        hidden = Call(args, kwargs).values[0]
        if hidden.shape[1] == length:
            hidden = ranks.own_tokens(hidden)
        if passes.current.row:
            private_compiler.prefer_any_size(hidden, 1)

        # As the size of an empty tensor, the length is free to vary in compiled code.
        unpadded = torch.empty(length, 0, device=hidden.device) if length % ranks.size else None
        split = ranks, unpadded, kwargs.get("position_ids")
        args, kwargs = Call(args, kwargs).with_first(None)
        args = tuple(self._own(*named, length) for named in zip(names, args, strict=False))
        kwargs = {name: self._own(name, value, length) for name, value in kwargs.items()}
        args, kwargs = Call(args, kwargs).with_first(hidden)
        drops = self._may_drop and block.training
        with _own_random_numbers(ranks.index, hidden.device) if drops else nullcontext():
            output = forward(*args, **kwargs, **{NAME: split})
        if not gathers:
            return output
        return sequence.change_output(partial(ranks.all_tokens, length=length), block, args, output)

    def _own(self, name: str, value: Any, length: int) -> Any:
        """This rank's part of a block's argument: rotary angles (..., token, width), or positions
        (..., token). What says where the records lie is for attention, and stays whole."""
        if type(value) is tuple:
            return tuple(self._own(name, part, length) for part in value)
        if not isinstance(value, Tensor) or "mask" in name or name.startswith("cu_seq"):
            return value
        dim = value.dim() - (2 if value.is_floating_point() or value.is_complex() else 1)
        if dim < 0 or value.shape[dim] != length:
            return value
        own = self.ranks.own_part(value, dim)
        if passes.current.row:
            private_compiler.prefer_any_size(own, dim)
        return own


@contextmanager
def _own_random_numbers(index: int, device: torch.device) -> Iterator[None]:
    """The ranks share one stream, and would drop the same values of their different tokens."""
    seed = split_dropout.shared_seed() + index
    shared = replay.random_state(device)
    with replay.drawing_from(shared):
        for generator, _ in shared:
            generator.manual_seed(seed)
        yield
