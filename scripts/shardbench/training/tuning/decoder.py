"""Has a decoder of transformers compute only a batch's real tokens, as one flat row.

Its outputs come back in the batch's shape, but those of padded positions are no longer the model's.
So the padding goes only where nothing reads them. The caller may say so. Otherwise the first padded
pass runs whole, and shows whether a gradient reaches its padding.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning import dropout, padding_trial, passes, patches, varlen
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.merging import Merger
from shardbench.training.tuning.padding import FlatRow, Tokens
from shardbench.training.tuning.padding_trial import BatchKind, Verdict

_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_EXTRA_OUTPUTS = ("output_hidden_states", "output_router_logits")
# For the loss, or from a collator that flattens, where they repeat what the positions say.
_NOT_FOR_BLOCKS = (
    *("num_items_in_batch", "shift_labels", "ignore_index", "logits_to_keep", "use_cache"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
)
_KNOWN = {*_BY_TOKEN, *_EXTRA_OUTPUTS, *_NOT_FOR_BLOCKS, "return_dict"}
_REGULAR_WIDTH = 64
_EARLY_PASSES = 2


class _KeepPaddingError(Exception):
    """With a reason, unless there is nothing to report."""


class FlatDecoder:
    def __init__(
        self, model: nn.Module, decoder: Any, blocks: Sequence[nn.Module], fallbacks: Fallbacks
    ) -> None:
        varlen.register()
        self._decoder, self._fallbacks = decoder, fallbacks
        self._names = list(inspect.signature(decoder.forward).parameters)
        self._first_parameters = list(blocks[0].parameters())
        # The embedding runs on the batch as it came, so hooks like NEFTune's may stay on it.
        exempt = private_transformers.input_embedding_modules(decoder)
        self._hook_tables: list[Any] = []
        model_patches = patches.of(model)
        for module in decoder.modules():
            if module not in exempt:
                self._hook_tables += private_torch.hook_tables(module)
            if type(module) is nn.Dropout and "forward" not in vars(module):
                model_patches.set(module, "forward", MethodType(dropout.forward, module))
        kinds = " ".join(str(getattr(module, "rope_type", "")) for module in decoder.modules())
        self._rotates_by_length = "dynamic" in kinds or "longrope" in kinds

        self.merger: Merger | None = None
        self._verdicts: dict[BatchKind, Verdict] = {}
        self._reads_padding: dict[tuple[object, ...], bool] = {}
        """For each way of calling the model that has been through a backward pass."""
        self._regular_shape: torch.Size | None = None
        self._is_irregular = self._compiles_inference = self._in_trial = False
        self._training_passes = 0
        self._for_backward = ExitStack()
        model_patches.on_removal(self._for_backward.close)
        model_patches.wrap_forward(decoder, self._forward)

    @never_compiled
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._in_trial or passes.is_traced():
            return forward(*args, **kwargs)
        if not private_torch.in_backward():
            self._for_backward.close()  # an error may have ended the last one
        given = dict(zip(self._names, args, strict=False)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}
        with_gradient = torch.is_grad_enabled()
        self._training_passes += with_gradient
        merger = self.merger if with_gradient else None
        if merger and (output := merger.take(arguments)) is not None:
            return output
        tokens = None
        try:
            tokens = self._tokens(arguments)
        except _KeepPaddingError as cause:
            if cause.args:
                self._fallbacks.add("padding", cause.args[0])
        extra = [name for name in _EXTRA_OUTPUTS if self._option(arguments, name)]
        following: list[tuple[Mapping[str, Any], Tokens]] = []
        if merger:  # on every rank, whatever its batch
            may_lead = not extra and passes.current.reads_only_loss
            following = merger.following(
                arguments, tokens if may_lead else None, self._mergeable_tokens
            )
        if tokens is None:  # among flat rows such a batch is the exception
            return self._run(partial(forward, *args, **kwargs), None, not self._is_irregular)

        manner = (passes.current.targets is not None, tokens.pads_left, *extra)
        is_exposed = tokens.has_padding and (bool(extra) or not passes.current.reads_only_loss)
        if is_exposed and not (with_gradient and self._reads_padding.get(manner) is False):
            compiles = self._reads_padding.get(manner, not with_gradient) and not self._is_irregular
            output = self._run(partial(forward, *args, **kwargs), None, compiles)
            if manner not in self._reads_padding:
                self._watch_padding(output, tokens, manner, was_computed=True)
            return output

        self._is_irregular = True
        # A reference model's passes begin with the training. An evaluation would stall it later.
        self._compiles_inference |= not with_gradient and self._training_passes <= _EARLY_PASSES
        batches = [(arguments, tokens), *following]
        output = self._run_flat(forward, batches, with_gradient or self._compiles_inference)
        if is_exposed:
            self._watch_padding(output, tokens, manner, was_computed=False)
        return output

    def _option(self, arguments: Mapping[str, Any], name: str) -> Any:
        return arguments.get(name, getattr(self._decoder.config, name, None))

    def _tokens(self, arguments: Mapping[str, Any]) -> Tokens:
        """Raises `_KeepPaddingError` unless a flat row gives the real tokens their values."""
        decoder = self._decoder
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        inputs = arguments.get("input_ids", arguments.get("inputs_embeds"))
        if (mask is None and positions is None) or not isinstance(inputs, Tensor):
            raise _KeepPaddingError
        shape = inputs.shape[:2]
        # transformers makes no cache beside gradient checkpointing.
        is_recomputed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
        if self._option(arguments, "use_cache") and not is_recomputed:
            raise _KeepPaddingError
        if (
            len(shape) < 2
            or not shape.numel()
            or not (torch.is_grad_enabled() or passes.current.reads_only_loss)
        ):
            raise _KeepPaddingError
        for name, value in arguments.items():
            if name not in _KNOWN and (value is not False or name == "is_causal"):
                raise _KeepPaddingError(f"the decoder is given {name}")
        if mask is not None and getattr(mask, "shape", None) != shape:
            raise _KeepPaddingError("the attention mask is not one value for each token")
        if positions is not None and positions.shape not in (shape, (1, shape[1])):
            raise _KeepPaddingError("the positions are not one number for each token")

        tokens = Tokens(shape, mask, positions)
        gains = tokens.has_padding or tokens.is_packed
        if not gains and not self._is_irregular:
            # Text that is cut into equal blocks keeps one shape, and so gets CUDA graphs.
            self._regular_shape = self._regular_shape or shape
            if shape == self._regular_shape and shape[1] % _REGULAR_WIDTH == 0:
                raise _KeepPaddingError
        if len(tokens) < 2:
            raise _KeepPaddingError
        if reason := self._why_not_flat(arguments, tokens):
            raise _KeepPaddingError(*[reason] * gains)
        return tokens

    def _why_not_flat(self, arguments: Mapping[str, Any], tokens: Tokens) -> str | None:
        targets = passes.current.targets
        if tokens.has_holes:
            return "the attention mask has holes"
        if tokens.has_padding and targets and tokens.has_target_in_padding(targets):
            return "a label is predicted from a padded position"
        if self._rotates_by_length and tokens.drops_last_position:
            return "the rotary frequencies depend on the padded length"
        if self._option(arguments, "output_attentions"):
            return "the model returns its attention weights"
        implementation = private_transformers.attention_implementation(self._decoder.config)
        if tokens.is_packed and tokens.shape[0] > 1 and "flash" in implementation:
            return "flash attention finds packed records only in a batch of one row"
        if patches.has_foreign_hooks(self._hook_tables):
            return "hooks inside the decoder would see other shapes"
        why_not = self._verdict(arguments, tokens).why_not
        return why_not and f"{type(self._decoder).__name__} keeps it, since {why_not}"

    def _verdict(self, arguments: Mapping[str, Any], tokens: Tokens) -> Verdict:
        has_positions = "position_ids" in arguments
        kind = BatchKind(self._decoder.training, tokens.is_packed, tokens.pads_left, has_positions)
        if kind not in self._verdicts:
            device = arguments.get("input_ids", arguments.get("inputs_embeds")).device
            self._in_trial = True
            try:
                in_force = partial(self._in_force, compiles=False)
                self._verdicts[kind] = padding_trial.run(self._decoder, kind, device, in_force)
            finally:
                self._in_trial = False
        return self._verdicts[kind]

    def _mergeable_tokens(
        self, arguments: Mapping[str, Any], targets: passes.Targets | None
    ) -> Tokens | None:
        """Of a later micro-batch, if it may share this pass."""
        try:
            with passes.changed(targets=targets):
                tokens = self._tokens(arguments)
        except _KeepPaddingError:
            return None
        if self._verdict(arguments, tokens).draws_random_numbers:
            self._fallbacks.add("merging", "dropout would draw its numbers in another order")
            return None
        return None if self._rotates_by_length or (tokens.pads_left and not targets) else tokens

    def _run_flat(
        self,
        forward: Callable[..., Any],
        batches: Sequence[tuple[Mapping[str, Any], Tokens]],
        compiles: bool,
    ) -> Any:
        padded = []
        for arguments, _ in batches:
            if "inputs_embeds" in arguments:
                padded.append(arguments["inputs_embeds"])
            else:
                padded.append(self._decoder.get_input_embeddings()(arguments["input_ids"]))
        row = FlatRow([tokens for _, tokens in batches], padded[0].device)
        embedded = row.join(padded)
        if torch.is_grad_enabled() and any(p.requires_grad for p in self._first_parameters):
            embedded.requires_grad_()  # so the first block shares the others' compiled code
        arguments = batches[0][0]
        options = {name: arguments[name] for name in _EXTRA_OUTPUTS if name in arguments}
        options |= padding_trial.flat_arguments(row, embedded)
        output = self._run(partial(forward, **options, return_dict=True), row, compiles)

        if len(batches) > 1:
            assert self.merger is not None
            output = self.merger.share_out(output, row)
        else:
            output = private_torch.tree_map_only(Tensor, partial(_restored, row, {}), output)
        return output.to_tuple() if self._option(arguments, "return_dict") is False else output

    def _run(self, call: Callable[[], Any], row: FlatRow | None, compiles: bool) -> Any:
        """A block that is recomputed in the backward pass must find all as it is now."""
        with self._in_force(row, compiles):
            output = call()

        def resume(_gradient: Tensor) -> None:
            self._for_backward.close()
            self._for_backward.enter_context(self._in_force(row, compiles))
            private_torch.call_after_backward(self._for_backward.close)

        if torch.is_grad_enabled():
            for tensor in _with_gradient(output):
                tensor.register_hook(resume)
        return output

    @contextmanager
    def _in_force(self, row: FlatRow | None, compiles: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(passes.changed(row=row, compiles=compiles))
            if row:
                stack.enter_context(
                    private_transformers.attending_with(self._decoder.config, varlen.NAME)
                )
            yield

    def _watch_padding(
        self, output: Any, tokens: Tokens, manner: tuple[object, ...], was_computed: bool
    ) -> None:
        """Learns from the backward pass whether the loss depends on padded positions."""
        seen: list[passes.HostCopy] = []
        is_real = tokens.is_real.flatten()

        def look(gradient: Tensor) -> None:
            if not seen:
                private_torch.call_after_backward(conclude)
            largest = gradient.detach().reshape(len(is_real), -1).abs().amax(1)
            seen.append(passes.HostCopy(largest > 0))  # NaN, as after an overflow, shows nothing

        def conclude() -> None:
            is_reached = np.any([copy.read() for copy in seen], axis=0)
            seen.clear()
            if is_reached[~is_real].any():
                self._reads_padding[manner] = True
                if not was_computed:
                    raise TuningError(
                        "this loss depends on outputs at padded positions, which the earlier "
                        "losses did not, so they were not computed. Mask them, or tune with "
                        "unpad=False"
                    )
                self._fallbacks.add("padding", "the loss depends on outputs at padded positions")
            elif is_reached.any():
                self._reads_padding.setdefault(manner, False)

        for tensor in _with_gradient(output):
            if tensor.shape[:2] == tokens.shape or tensor.shape[:1] == is_real.shape:
                tensor.register_hook(look)


def _with_gradient(output: Any) -> list[Tensor]:
    leaves = private_torch.tree_leaves(output)
    # A hook would stay on a leaf, such as embeddings that are being optimised, for good.
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.grad_fn is not None]


def _restored(row: FlatRow, done: dict[int, Tensor], flat: Tensor) -> Tensor:
    """Hidden states are (1, token, ...), and a router's logits (token, ...)."""
    (batch,) = row.batches
    if id(flat) not in done:
        if flat.shape[:2] == (1, row.length):
            by_slot = batch.restore(flat.squeeze(0)[: len(batch.tokens)])
            done[id(flat)] = by_slot.unflatten(0, batch.tokens.shape)
        elif flat.shape[:1] == (row.length,):
            done[id(flat)] = batch.restore(flat[: len(batch.tokens)])
    return done.get(id(flat), flat)
