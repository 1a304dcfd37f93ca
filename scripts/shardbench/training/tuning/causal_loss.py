"""Gives a causal LM of transformers our loss and the fused head, whenever it is given labels.

The family's own code still runs from the hidden states to the loss, so whatever it does stays.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.system.errors import TuningError
from shardbench.training import unit_sizes
from shardbench.training.internals import private_transformers, private_trl
from shardbench.training.parallel import collectives
from shardbench.training.parallel.layers import LogitsLinear
from shardbench.training.tuning import causal_lm, deferred_logits, head, passes, patches
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.deferred_logits import DeferredLogits, Use
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.loss import ChunkedLoss, averaged
from shardbench.training.tuning.passes import Reader
from shardbench.training.tuning.softmax import Squash

# For each logit: its 16 bits, their copy in fp32, and for a loss a log-softmax and its gradient.
_BYTES_IF_READ, _BYTES_IN_A_LOSS = 6, 16
_READS_IN_A_ROW = 2


def only_the_loss() -> AbstractContextManager[None]:
    """For a caller that passes labels, and reads nothing but the loss.

    It spares the first pass with its padding, and the copy of the head's weight for late readers.
    """
    return passes.changed(is_loss_only=True, reader=Reader.HEAD)


def tune(
    model: nn.Module,
    compiled: bool,
    fallbacks: Fallbacks,
    fuses: bool,
    group: Any = None,
    context: Any = None,
) -> None:
    """The ranks of `group` run each pass together. Those of `context` share out the labels."""
    models = [inner for inner in causal_lm.pretrained_models(model) if inner.can_generate()]
    if models:
        loss = _CausalLoss(model, models[0], ChunkedLoss(compiled, fallbacks), fallbacks, fuses)
        loss.group, loss.context = group, context


class _CausalLoss:
    def __init__(
        self, model: nn.Module, lm: Any, loss: ChunkedLoss, fallbacks: Fallbacks, fuses: bool
    ) -> None:
        self._lm, self._loss, self._fallbacks, self._fuses = lm, loss, fallbacks, fuses
        self._names = list(inspect.signature(lm.forward).parameters)
        self._vocabulary = getattr(lm.config.get_text_config(), "vocab_size", 0)
        self._last_use: dict[bool, Use] = {}
        self._reads = {True: 0, False: 0}
        """With and without gradient: how many passes in a row have had their logits read."""
        self._was_called = self._has_had_a_reader = False
        self.group: Any = None
        self.context: Any = None
        self._is_causal()
        patches.of(model).wrap_forward(lm, self._forward)

    def _is_causal(self) -> bool:
        from transformers.loss.loss_utils import ForCausalLMLoss

        if self._lm.loss_function is not ForCausalLMLoss:
            self._fallbacks.add("loss", "the model's loss_function is not transformers' causal one")
            return False
        return True

    @never_compiled
    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        labels: Any = arguments.get("labels")
        shift_labels = arguments.get("shift_labels")
        by_trl = bool(arguments.get("fused_lm_head"))
        has_labels = isinstance(labels, Tensor) or (by_trl and shift_labels is not None)
        if passes.is_traced():
            return forward(*args, **kwargs)
        if not has_labels or not (by_trl or self._is_causal()):
            with passes.changed(
                reader=Reader.PROGRAM, logit_bytes=_BYTES_IN_A_LOSS * self._vocabulary
            ):
                return forward(*args, **kwargs)

        if self.group is not None and not passes.current.is_loss_only:
            self._share_what_was_read()
        targets = passes.Targets(
            labels, shift_labels, arguments.get("ignore_index", passes.IGNORED)
        )
        is_stock = by_trl or self._has_no_other_reader()
        only_loss = by_trl or (is_stock and passes.current.is_loss_only)
        reader = Reader.LOSS if only_loss else Reader.PROGRAM
        per_logit = 0 if by_trl else _BYTES_IN_A_LOSS
        with ExitStack() as stack:
            if by_trl and self._fuses:
                stack.enter_context(private_trl.with_head(self._for_trl))
            elif not by_trl:
                stack.enter_context(private_transformers.with_loss(self._lm, self._loss_function))
                is_small = not only_loss and self._are_few(labels.numel())
                if self._fuses and not is_small and self._defers(only_loss):
                    stack.enter_context(self._deferring(only_loss))
                    # Room for a long sample's logits, which nobody has read, would cost the most.
                    is_long = labels.shape[-1] >= unit_sizes.VERY_LONG_TOKENS
                    is_unread = only_loss or (is_long and not self._has_had_a_reader)
                    per_logit = 0 if is_unread else _BYTES_IF_READ
                    if is_stock and not only_loss and not self._has_had_a_reader:
                        reader = Reader.HEAD  # so far, the program has taken only the loss
            logit_bytes = per_logit * self._vocabulary
            stack.enter_context(
                passes.changed(targets=targets, reader=reader, logit_bytes=logit_bytes)
            )
            output = forward(*args, **kwargs)
        if not (by_trl or self._was_called):
            name = type(self._lm).__name__
            self._fallbacks.add("loss", f"{name} computes it without its loss_function")
        return output

    def _share_what_was_read(self) -> None:
        """It decides how a pass runs, and a program may read the logits on one rank only."""
        uses = list(self._last_use.values())
        flags = [self._has_had_a_reader, *(use.was_read for use in uses)]
        device = "cuda" if "nccl" in dist.get_backend_config(self.group) else "cpu"
        by_any = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(by_any, group=self.group)
        self._has_had_a_reader, *were_read = by_any.bool().tolist()
        for use, was_read in zip(uses, were_read, strict=True):
            use.was_read = was_read

    def _has_no_other_reader(self) -> bool:
        """A hook, or a loss in the model's own code, may read the logits of padded positions."""
        matrix = self._lm.get_output_embeddings()
        if not hasattr(matrix, "out_features"):  # another head may look across the positions
            return False
        called = [own for own in matrix.modules() if type(own).forward is not nn.Module.forward]
        if not all(map(patches.runs_library_code, [self._lm, *called])):
            return False
        return "loss_function" in inspect.unwrap(type(self._lm).forward).__code__.co_names

    def _defers(self, only_loss: bool) -> bool:
        """Not for a program that keeps reading the logits, which would then be computed twice."""
        mode = torch.is_grad_enabled()
        if last := self._last_use.pop(mode, None):
            self._reads[mode] = self._reads[mode] + 1 if last.was_read else 0
            if last.was_read and not last.was_fused and self._was_called:
                self._fallbacks.add(
                    "head", f"{type(self._lm).__name__} works on its logits before the loss"
                )
        return self._reads[mode] < _READS_IN_A_ROW or (
            only_loss and "head" not in self._fallbacks.reasons
        )

    def _are_few(self, positions: int) -> bool:
        """Their logits take far less memory than the copy of the weight that deferring needs."""
        width: int = getattr(self._lm.get_output_embeddings(), "in_features", 0)
        return 4 * positions < width

    @contextmanager
    def _deferring(self, only_loss: bool) -> Iterator[None]:
        """The head may be a matrix, or several inside an adapter."""
        with_gradient = torch.is_grad_enabled()

        def note_reader() -> None:
            self._has_had_a_reader |= with_gradient and not only_loss

        use = self._last_use[with_gradient] = Use(note_reader)
        whole = self._lm.get_output_embeddings()

        def forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
            if type(layer.weight.data) is not Tensor or type(hidden) is not Tensor:
                return type(layer).forward(layer, hidden)
            shard = layer.shard if isinstance(layer, LogitsLinear) else None
            operands = hidden, layer.weight, layer.bias
            return deferred_logits.linear(*operands, use, not only_loss, shard)

        with ExitStack() as stack:
            for layer in whole.modules() if whole else []:
                is_linear = type(layer).forward in (nn.Linear.forward, LogitsLinear.forward)
                is_plain = is_linear and "forward" not in vars(layer)
                if is_plain and layer.out_features == getattr(whole, "out_features", 0):
                    vars(layer)["forward"] = partial(forward, layer)
                    stack.callback(vars(layer).pop, "forward")
            yield
        if not use.was_fused:  # the program has been given logits that we cannot watch
            note_reader()

    def _loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = passes.IGNORED,
        shift_labels: Tensor | None = None,
        **_others: object,
    ) -> Tensor:
        """Takes and returns what transformers' `ForCausalLMLoss` does."""
        self._was_called = True
        if isinstance(logits, DeferredLogits) and (
            logits.plain is not None or logits.shape[-1] != vocab_size
        ):
            logits = logits.read()
        if not isinstance(logits, DeferredLogits):
            if logits.dtype == torch.float32 and self._lm.dtype != torch.float32:
                self._fallbacks.add("loss", f"{type(self._lm).__name__} makes its logits in fp32")
            if self._fuses and logits.requires_grad and passes.current.reader is not Reader.LOSS:
                logits = logits.clone()  # the program may write to its own before the backward pass
            others = num_items_in_batch, ignore_index, shift_labels
            # A short batch among long ones is not worth a compilation.
            loss = (
                ChunkedLoss(False, self._fallbacks)
                if self._are_few(logits.shape[:-1].numel())
                else self._loss
            )
            return loss.for_causal_lm(logits, labels, vocab_size, *others)

        targets = passes.current.targets
        given = labels if shift_labels is None else shift_labels
        if not targets or targets.given is not given or targets.ignore_index != ignore_index:
            targets = passes.Targets(labels, shift_labels, ignore_index)
        hidden, weight, bias, squash = logits.operands()
        by_slot, hidden = targets.on_host().flatten(), hidden.flatten(0, -2)
        if len(hidden) != len(by_slot):
            raise ValueError(f"there are {len(hidden)} rows of logits for {len(by_slot)} labels")
        labelled = np.flatnonzero(by_slot != ignore_index)
        wanted = by_slot[labelled]
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < vocab_size:
            raise IndexError(f"a label is outside the vocabulary of {vocab_size} tokens")
        own = np.stack([labelled, wanted])
        ranks = 1 if self.context is None else dist.get_world_size(self.context)
        if is_shared_out := 1 < ranks <= len(labelled):
            own = own[:, dist.get_rank(self.context) :: ranks]
        slots, wanted = passes.to_device(np.ascontiguousarray(own), hidden.device)
        hidden, shard = hidden.index_select(0, slots), logits.recipe.shard
        scores = head.scores(hidden, weight, bias, wanted, squash, self._loss.kernels, (), shard)
        total = -scores["log_probs"].sum()
        if is_shared_out:
            total = collectives.add_up_to_share(total, self.context)
        return averaged(total, num_items_in_batch, len(labelled))

    def _for_trl(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        **_others: object,
    ) -> dict[str, Tensor]:
        if isinstance(self._lm.get_output_embeddings(), LogitsLinear):
            raise TuningError("TRL's fused head takes all of a weight that tensor_parallel splits")
        cap = final_logit_softcapping
        squash = Squash(logit_scale) if cap is None else Squash(logit_scale / cap, cap)
        squash = squash.times(1 / temperature)
        return head.scores(hidden, weight, bias, targets, squash, self._loss.kernels, outputs)
