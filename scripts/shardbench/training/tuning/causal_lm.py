"""What the tuning must know of transformers. It never imports transformers by itself."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from shardbench.system.errors import TuningError
from shardbench.training.tuning import passes, patches

_CACHE_ARGUMENTS = ("use_cache", "cache", "past_key_values", "cache_params")


def pretrained_models(model: nn.Module) -> list[Any]:
    """The models of transformers in it, from the outermost."""
    if "transformers" not in sys.modules:
        return []
    from transformers import PreTrainedModel

    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def option(decoder: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """From a call's arguments that are not None, or else from the configuration."""
    return arguments.get(name, getattr(decoder.config, name, None))


def fills_cache(decoder: Any, arguments: Mapping[str, Any]) -> bool:
    """transformers makes none beside gradient checkpointing."""
    is_recomputed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    return bool(option(decoder, arguments, "use_cache")) and not is_recomputed


def holds_cache(arguments: Iterable[object]) -> bool:
    cache_utils = sys.modules.get("transformers.cache_utils")
    if cache_utils is None:
        return False
    return any(isinstance(argument, cache_utils.Cache) for argument in arguments)


def decoder_of(model: nn.Module, blocks: Sequence[nn.Module]) -> Any:
    """The innermost model of transformers around the blocks, or None."""
    enclosing = [inner for inner in pretrained_models(model) if blocks[0] in set(inner.modules())]
    return enclosing[-1] if enclosing else None


class _NoCacheError(TuningError, AttributeError):
    """`hasattr` takes it for a no."""


class _NoCache:
    """In the cache's place, since None would let a later pass go on without its context."""

    def __getattr__(self, _name: str) -> Any:
        raise _NoCacheError("a tuned training pass fills no cache, unless you pass use_cache=True")


def train_without_cache(
    model: nn.Module, blocks: Sequence[nn.Module], also_in_evaluation: bool = False
) -> None:
    """By default a training pass fills a key-value cache that nothing reads.

    Each block writes to its own place in it, so each would be compiled apart. A pass that is
    given labels counts as an evaluation.
    """
    decoder = decoder_of(model, blocks)
    if decoder is None:
        return

    def without_cache(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_training = decoder.training and torch.is_grad_enabled()
        is_training |= also_in_evaluation and passes.current.targets is not None
        is_given = len(args) > 1 or any(kwargs.get(name) is not None for name in _CACHE_ARGUMENTS)
        # Without a cache or a mask, transformers reads position_ids as packed sequences.
        is_packed = kwargs.get("position_ids") is not None and kwargs.get("attention_mask") is None
        by_default = getattr(decoder.config, "use_cache", False)
        if not (is_training and by_default) or passes.is_traced() or is_given or is_packed:
            return forward(*args, **kwargs)
        if getattr(decoder, "gradient_checkpointing", False):  # transformers makes none either
            return forward(*args, **kwargs | {"use_cache": False})
        as_tuple = kwargs.get("return_dict", decoder.config.return_dict) is False
        output = forward(*args, **kwargs | {"use_cache": False, "return_dict": True})
        name = next((own.name for own in fields(output) if own.name in _CACHE_ARGUMENTS), None)
        if name:
            output = type(output)(**{**output, name: _NoCache()})
        return output.to_tuple() if as_tuple else output

    patches.of(model).wrap_forward(decoder, without_cache)
