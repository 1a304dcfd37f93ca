"""Has a decoder of transformers compute only a batch's real tokens, as one flat row.

Its outputs come back in the batch's shape, but those of padded positions are no longer the model's.
So the padding goes only where nothing reads them. Any other batch runs as it came, with our kernels
in the layers that gain by them.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training.internals import private_torch, private_transformers
from shardbench.training.tuning import (
    causal_lm,
    padding_trial,
    passes,
    patches,
    readers,
)
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.layer_kernels import ATTENTION, PARTS, LayerKernels
from shardbench.training.tuning.merging import Merger
from shardbench.training.tuning.padding import FlatRow, Tokens
from shardbench.training.tuning.padding_trial import BatchKind, Verdict
from shardbench.training.tuning.passes import Reader
from shardbench.training.tuning.readers import PaddingReaders
from shardbench.training.tuning.survey import Survey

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
        self,
        model: nn.Module,
        decoder: Any,
        blocks: Sequence[nn.Module],
        kernels: LayerKernels,
        fallbacks: Fallbacks,
        trusts_the_program: bool,
    ) -> None:
        self._decoder, self._kernels, self._fallbacks = decoder, kernels, fallbacks
        self._names = list(inspect.signature(decoder.forward).parameters)
        # Under ZeRO-3 an input's gradient can add a gather, which a padded rank would not make.
        self._first_parameters = [p for p in blocks[0].parameters() if not hasattr(p, "ds_id")]
        self._patches = model_patches = patches.of(model)
        self._trusts_the_program = trusts_the_program
        self._survey = Survey(decoder, model_patches)

        self.merger: Merger | None = None
        self._verdicts: dict[tuple[BatchKind, str | None], Verdict] = {}
        self._readers = PaddingReaders(fallbacks, trusts_the_program)
        self._regular_shape: torch.Size | None = None
        self._is_irregular = self._compiles_inference = self._in_trial = False
        self._training_passes = 0
        self._for_backward = ExitStack()
        model_patches.on_removal(self._for_backward.close)
        model_patches.wrap_forward(decoder, self._forward)
        for outer in causal_lm.pretrained_models(model):
            if type(outer).__name__.endswith("ForSequenceClassification"):
                model_patches.wrap_forward(outer, partial(_classify, outer))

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
        extra = [
            name for name in _EXTRA_OUTPUTS if causal_lm.option(self._decoder, arguments, name)
        ]
        following: list[tuple[Mapping[str, Any], Tokens]] = []
        if merger:  # on every rank, whatever its batch
            may_lead = not extra and passes.current.reader is Reader.LOSS
            following = merger.following(
                arguments, tokens if may_lead else None, self._mergeable_tokens
            )
        as_it_came = partial(forward, *args, **kwargs)
        if tokens is None:  # among flat rows such a batch is the exception
            return self._run(as_it_came, None, not self._is_irregular, self._ours(arguments))

        if (is_read := self._readers.is_read(tokens, extra)) is not False:
            compiles = bool(is_read) and not self._is_irregular
            ours = self._ours(arguments, reports=bool(is_read))
            output = self._run(as_it_came, None, compiles, ours)
            if is_read is None:
                self._readers.watch(output, tokens, extra, was_computed=True)
            return output

        self._is_irregular = True
        # A reference model's passes begin with the training. An evaluation would stall it later.
        self._compiles_inference |= not with_gradient and self._training_passes <= _EARLY_PASSES
        batches = [(arguments, tokens), *following]
        output = self._run_flat(forward, batches, with_gradient or self._compiles_inference)
        self._readers.watch(output, tokens, extra, was_computed=False)
        return output

    def _ours(self, arguments: Mapping[str, Any], reports: bool = True) -> list[str]:
        """The parts that run our kernels on a batch as it came."""
        inputs = _inputs(arguments)
        if inputs is None or not (slow := self._kernels.slow_parts(inputs.shape[1])):
            return []
        if causal_lm.fills_cache(self._decoder, arguments) or causal_lm.holds_cache(
            arguments.values()
        ):
            return []
        self._renew_survey()
        parts = []
        for part, how in slow.items():
            why_not = (
                self._why_not_in_rows(arguments, inputs.shape[:2]) if part == ATTENTION else None
            )
            if not (why_not := why_not or self._verdict(arguments, None, part).why_not):
                parts.append(part)
            elif reports and torch.is_grad_enabled():
                self._kernels.report(part, f"{how}, since {why_not}")
        return parts

    def _why_not_in_rows(self, arguments: Mapping[str, Any], shape: torch.Size) -> str | None:
        """Our attention takes no mask, and returns no weights."""
        if reason := _why_unreadable(arguments, shape) or self._why_observed(arguments):
            return reason
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        tokens = Tokens(shape, mask, positions)
        return "the batch keeps its mask" if tokens.has_padding or tokens.is_packed else None

    def _renew_survey(self) -> None:
        if self._survey.outline.has_changed():
            self._survey, self._verdicts = Survey(self._decoder, self._patches), {}

    def _tokens(self, arguments: Mapping[str, Any]) -> Tokens:
        """Raises `_KeepPaddingError` unless a flat row gives the real tokens their values."""
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        inputs = _inputs(arguments)
        if (
            (mask is None and positions is None)
            or inputs is None
            or causal_lm.fills_cache(self._decoder, arguments)
        ):
            raise _KeepPaddingError
        if not (torch.is_grad_enabled() or passes.current.reader is Reader.LOSS):
            raise _KeepPaddingError
        shape = inputs.shape[:2]
        if reason := _why_unreadable(arguments, shape):
            raise _KeepPaddingError(reason)

        tokens = Tokens(shape, mask, positions)
        gains = tokens.has_padding or tokens.is_packed
        if not gains and not self._is_irregular:
            # Text that is cut into equal blocks keeps one shape, and so gets CUDA graphs.
            self._regular_shape = self._regular_shape or shape
            if shape == self._regular_shape and shape[1] % _REGULAR_WIDTH == 0:
                raise _KeepPaddingError
        if len(tokens) < 2:
            raise _KeepPaddingError
        self._renew_survey()
        if reason := self._why_not_flat(arguments, tokens):
            raise _KeepPaddingError(*[reason] * gains)
        return tokens

    def _why_not_flat(self, arguments: Mapping[str, Any], tokens: Tokens) -> str | None:
        targets = passes.current.targets
        if tokens.has_holes:
            return "the attention mask has holes"
        if tokens.has_padding and targets and tokens.has_target_in_padding(targets):
            return "a label is predicted from a padded position"
        if self._survey.rotates_by_length and tokens.drops_last_position:
            return "the rotary frequencies depend on the padded length"
        implementation = private_transformers.attention_implementation(self._decoder.config)
        if tokens.is_packed and tokens.shape[0] > 1 and "flash" in implementation:
            return "flash attention finds packed records only in a batch of one row"
        if reason := self._why_observed(arguments):
            return reason
        why_not = self._verdict(arguments, tokens).why_not
        return why_not and f"{type(self._decoder).__name__} keeps it, since {why_not}"

    def _why_observed(self, arguments: Mapping[str, Any]) -> str | None:
        if causal_lm.option(self._decoder, arguments, "output_attentions"):
            return "the model returns its attention weights"
        if self._survey.has_foreign_hooks():
            return "hooks inside the decoder would see other shapes"
        if (name := self._survey.own_code) and not self._trusts_the_program:
            return f'{name} runs your own code. If it may see a flat row, pass unpad="always"'
        return None

    def _verdict(
        self, arguments: Mapping[str, Any], tokens: Tokens | None, part: str | None = None
    ) -> Verdict:
        """On a flat row of those tokens, or else on whole rows with our kernels in that part."""
        is_packed, pads_left = (tokens.is_packed, tokens.pads_left) if tokens else (False, False)
        # Recurrent layers let packed records see each other, so a row for each is the reference.
        is_packed &= not self._kernels.recurrent
        noise, has_positions = self._survey.noise(), "position_ids" in arguments
        kind = BatchKind(self._decoder.training, noise, is_packed, pads_left, has_positions)
        if (kind, part) not in self._verdicts:
            device = arguments.get("input_ids", arguments.get("inputs_embeds")).device
            in_force = partial(self._in_force, compiles=False, ours=[part] if part else PARTS)
            self._in_trial = True
            try:
                verdict = padding_trial.run(self._decoder, kind, device, in_force, not part)
            finally:
                self._in_trial = False
            self._verdicts[kind, part] = verdict
        return self._verdicts[kind, part]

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
        return (
            None if self._survey.rotates_by_length or (tokens.pads_left and not targets) else tokens
        )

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
        output = self._run(partial(forward, **options, return_dict=True), row, compiles, PARTS)

        if len(batches) > 1:
            assert self.merger is not None
            output = self.merger.share_out(output, row)
        else:
            output = private_torch.tree_map_only(Tensor, partial(_restored, row, {}), output)
        return (
            output.to_tuple()
            if causal_lm.option(self._decoder, arguments, "return_dict") is False
            else output
        )

    def _run(
        self, call: Callable[[], Any], row: FlatRow | None, compiles: bool, ours: Collection[str]
    ) -> Any:
        """A block that is recomputed in the backward pass must find all as it is now."""
        with self._in_force(row, compiles, ours):
            output = call()

        def resume(_gradient: Tensor) -> None:
            self._for_backward.close()
            self._for_backward.enter_context(self._in_force(row, compiles, ours))
            private_torch.call_after_backward(self._for_backward.close)

        if torch.is_grad_enabled():
            for tensor in readers.with_gradient(output):
                tensor.register_hook(resume)
        return output

    @contextmanager
    def _in_force(
        self, row: FlatRow | None, compiles: bool, ours: Collection[str]
    ) -> Iterator[None]:
        with passes.changed(row=row, compiles=compiles), self._kernels.in_force(ours):
            yield


def _inputs(arguments: Mapping[str, Any]) -> Tensor | None:
    """If the decoder is given rows of tokens."""
    inputs = arguments.get("input_ids", arguments.get("inputs_embeds"))
    return inputs if isinstance(inputs, Tensor) and inputs.dim() > 1 and inputs.numel() else None


def _why_unreadable(arguments: Mapping[str, Any], shape: torch.Size) -> str | None:
    """Unless the mask and the positions say all about which tokens see each other."""
    for name, value in arguments.items():
        if name not in _KNOWN and (value is not False or name == "is_causal"):
            return f"the decoder is given {name}"
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    if mask is not None and getattr(mask, "shape", None) != shape:
        return "the attention mask is not one value for each token"
    if positions is not None and positions.shape not in (shape, (1, shape[1])):
        return "the positions are not one number for each token"
    return None


@never_compiled
def _classify(
    classifier: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """It returns one row of logits for each record, so its caller sees no padded position."""
    is_stock = patches.runs_library_code(classifier)
    with passes.changed(reader=Reader.HEAD if is_stock else Reader.PROGRAM):
        return forward(*args, **kwargs)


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
