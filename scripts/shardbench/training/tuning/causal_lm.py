"""What the tuning must know of transformers. It never imports transformers by itself."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training.tuning import patches
from shardbench.training.tuning.fallbacks import Fallbacks
from shardbench.training.tuning.loss import ChunkedLoss

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")


def pretrained_models(model: nn.Module) -> list[Any]:
    """The models of transformers in it, from the outermost."""
    if "transformers" not in sys.modules:
        return []
    from transformers import PreTrainedModel

    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def holds_cache(arguments: Iterable[object]) -> bool:
    cache_utils = sys.modules.get("transformers.cache_utils")
    if cache_utils is None:
        return False
    return any(isinstance(argument, cache_utils.Cache) for argument in arguments)


def use_chunked_loss(model: nn.Module, compiled: bool, fallbacks: Fallbacks) -> None:
    """Replaces the model's `loss_function`.

    The family's own code still makes the logits, so whatever it does to them stays.
    """
    models = [inner for inner in pretrained_models(model) if inner.can_generate()]
    if not models:
        return
    from transformers.loss.loss_utils import ForCausalLMLoss

    causal_lm = models[0]
    if causal_lm.loss_function is not ForCausalLMLoss:
        fallbacks.add("loss", "the model's loss_function is not transformers' causal one")
        return
    chunked = ChunkedLoss(compiled, fallbacks)
    calls = 0

    def loss_function(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal calls
        calls += 1
        if logits.dtype == torch.float32 and causal_lm.dtype != torch.float32:
            fallbacks.add("loss", f"{type(causal_lm).__name__} makes its logits in fp32")
        return chunked.for_causal_lm(logits, *args, **kwargs)

    def check_that_it_is_used(_model: nn.Module, _args: Any, kwargs: Any, output: Any) -> None:
        # A bare tensor is the loss of a module around the model, which has its own.
        if kwargs.get("labels") is not None and not calls and not isinstance(output, Tensor):
            fallbacks.add(
                "loss", f"{type(causal_lm).__name__} computes it without its loss_function"
            )

    def restore() -> None:
        if causal_lm.loss_function is loss_function:
            causal_lm.loss_function = ForCausalLMLoss

    causal_lm.loss_function = loss_function
    model_patches = patches.of(model)
    model_patches.on_removal(restore)
    model_patches.add_hook(model.register_forward_hook(check_that_it_is_used, with_kwargs=True))


def train_without_cache(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """By default a training pass fills a key-value cache that nothing reads.

    Each block writes to its own place in it, so each would be compiled apart.
    """
    enclosing = [inner for inner in pretrained_models(model) if blocks[0] in set(inner.modules())]
    if not enclosing:
        return
    decoder = enclosing[-1]  # the innermost
    if getattr(decoder.config, "use_cache", False):
        hook = decoder.register_forward_pre_hook(_without_cache, with_kwargs=True)
        patches.of(model).add_hook(hook)


def _without_cache(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if not decoder.training or not torch.is_grad_enabled() or len(args) > 1:
        return None
    # Without a cache transformers reads position_ids as packed sequences, and masks otherwise.
    if any(kwargs.get(name) is not None for name in (*_CACHE_ARGUMENTS, "position_ids")):
        return None
    return args, kwargs | {"use_cache": False}
