"""A person's transformers or PEFT model under Mobius: its batches and its loss."""

import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system.patching import replaced
from shardbench.training.contract import Call, SplitError, SplitModel
from shardbench.training.tuning import causal_lm, causal_loss, fallbacks
from shardbench.training.tuning.experts import fusing

_IGNORED = -100
_COUNT = "num_items_in_batch"


def adapt(model: nn.Module, dtype: torch.dtype) -> None:
    """Lets the loss do without fp32 logits, and fuses the experts."""
    for inner in causal_lm.pretrained_models(model):
        if getattr(inner.config.get_text_config(), "output_router_logits", False):
            cause = "its routers' auxiliary loss needs all blocks at once"
            advice = "Set model.config.output_router_logits = False"
            raise SplitError(type(inner).__name__, f"{cause}. {advice}")
    own_dtype = causal_lm.pretrained_models(model)[0].dtype
    if own_dtype.itemsize < dtype.itemsize:
        warnings.warn(
            f"the model is in {own_dtype}, and Mobius will train it in {dtype}, which is slower. "
            f"Pass dtype={own_dtype}, or call model.float() first if fp32 is what you want",
            stacklevel=3,
        )
    if not fallbacks.find(model):  # or an earlier engine has changed its loss already
        causal_loss.tune(model, compiled=False, fallbacks=fallbacks.attach(model), fuses=False)
    fusing.fuse(model)


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Mobius recomputes by itself. transformers' method for this has changed its name."""
    with ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("gradient_checkpointing"):
                stack.enter_context(replaced(module, "gradient_checkpointing", False))
        yield


class Objective:
    """A step's loss as transformers' Trainer has it: the mean over all its labelled tokens.

    As there, the model is told their number, and a model that does not take it gets the mean of its
    micro-batches' losses.
    """

    def __init__(self, split: SplitModel, example: Call) -> None:
        from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

        model: Any = split.model
        inner = causal_lm.pretrained_models(model)[0]
        loss = LOSS_MAPPING.get(inner.loss_type, ForCausalLMLoss if inner.can_generate() else None)
        self._shifts = loss is ForCausalLMLoss and not inner.config.is_encoder_decoder
        if hasattr(model, "get_base_model"):  # PEFT's wrappers take any argument
            model = model.get_base_model()
        parameters = inspect.signature(model.forward).parameters.values()
        takes_any = any(own.kind == own.VAR_KEYWORD for own in parameters)
        self._is_by_token = False
        if getattr(model, "accepts_loss_kwargs", takes_any) or _COUNT in example.kwargs:
            # Many models take any argument, and ignore this one. Their losses must not be summed.
            arguments = dict(example.kwargs)
            for name in ("labels", "shift_labels"):
                if arguments.get(name) is not None:  # all may be masked
                    arguments[name] = arguments[name].where(arguments[name] != _IGNORED, 0)
            losses = []
            for count in (1, 2):
                arguments[_COUNT] = torch.tensor(count, device=arguments["labels"].device)
                losses.append(split.shell.without_blocks(Call((), arguments), {}))
            self._is_by_token = not torch.equal(*losses)

    def of_step(self, calls: Sequence[Call]) -> tuple[list[Call], list[float]]:
        """The calls to make, and the weight of each one's loss."""
        counts = []
        for call in calls:
            labels = call.kwargs.get("shift_labels")
            if labels is None:
                labels = call.kwargs["labels"][..., 1:] if self._shifts else call.kwargs["labels"]
            counts.append((labels != _IGNORED).sum())
        if self._is_by_token:
            total = torch.stack(counts).sum().clamp(min=1)
            return [Call((), call.kwargs | {_COUNT: total}) for call in calls], [1.0] * len(calls)
        plain = [Call((), {k: v for k, v in c.kwargs.items() if k != _COUNT}) for c in calls]
        return plain, [bool(count) / len(calls) for count in counts]


def call_of(batch: Any, dtype: torch.dtype, device: torch.device) -> Call:
    """`batch` is what a collator gives: the model's arguments by name."""
    if isinstance(batch, tuple | list) and len(batch) == 2:
        # transformers shifts the labels itself, so targets that are shifted would train it wrongly.
        inputs, labels = batch
        if inputs.shape == labels.shape and ((inputs == labels) | (labels == _IGNORED)).all():
            batch = {"input_ids": inputs, "labels": labels}
    if not isinstance(batch, Mapping):
        raise ValueError(
            "a step takes a list of micro-batches, and each is a dictionary of the model's "
            'arguments, such as {"input_ids": tokens, "labels": tokens}. The model shifts the '
            "labels itself"
        )
    arguments = {}
    for name, value in batch.items():
        if isinstance(value, Tensor):
            value = value.to(device, dtype if value.is_floating_point() else None)  # noqa: PLW2901
        arguments[name] = value
    if arguments.get("output_router_logits"):
        raise ValueError(
            "an auxiliary loss needs all blocks at once: leave out output_router_logits"
        )
    return Call((), arguments | {"use_cache": False})


def require_labels(call: Call) -> None:
    if call.kwargs.get("labels") is None:
        raise ValueError("a micro-batch has no labels, so the model gives no loss")
