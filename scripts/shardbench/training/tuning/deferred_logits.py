"""Logits that are computed only if something reads them.

The model's own code still "makes" them, scales them and caps them, and so tells us what it does.
Its loss function then finds here all that a fused head needs. To autograd they are an ordinary
tensor, so a program that does read them gets the stock values and gradients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardbench.system.errors import TuningError
from shardbench.training.internals import private_torch
from shardbench.training.parallel import collectives
from shardbench.training.parallel.layers import VocabularyShard
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.softmax import Squash

aten = torch.ops.aten

_METADATA = {
    *("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "_base", "is_leaf"),
    *(
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_sparse",
        "is_nested",
        "output_nr",
        "size",
        "dim",
        "numel",
    ),
    *("is_floating_point", "is_complex", "element_size", "__len__", "__hash__"),
}
_MAY_STAY_DEFERRED = {
    *("mul", "__mul__", "__rmul__", "div", "__truediv__", "add", "__add__", "tanh"),
    *("float", "to", "contiguous", "clone"),
    "detach.default",  # ZeRO-3's. A program that detaches them means to keep their values
}
# Their hooks on every output only ask when the backward pass begins, as the FLOP counter's do.
_WATCHERS = ("torch.", "deepspeed.")


@dataclass
class Use:
    """What became of one pass's logits."""

    on_read: Callable[[], None]
    was_read: bool = False
    was_fused: bool = False


class Term(NamedTuple):
    """`scale * linear(hidden, weight, bias)`. An adapter adds a second to the head's own."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0


@dataclass(frozen=True)
class _Recipe:
    compute: Callable[[], Tensor]
    """By the model's own operations, so with its rounding."""
    terms: tuple[Term, ...]
    squash: Squash
    use: Use
    shard: VocabularyShard | None
    """If the terms make only this rank's share of the logits."""


class DeferredLogits(Tensor):
    recipe: _Recipe
    plain: Tensor | None = None
    """What stands for them once they have been read. The program may have written to it."""

    @staticmethod
    def __new__(cls, recipe: _Recipe, shape: Any, dtype: torch.dtype) -> "DeferredLogits":
        logits: DeferredLogits = private_torch.tensor_without_storage(
            cls, shape, dtype, recipe.terms[0].hidden.device
        )
        logits.recipe = recipe
        return logits

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None, Squash]:
        """The hidden states, weight and bias of one matmul that makes them, and what follows it."""
        (first, *others), squash = self.recipe.terms, self.recipe.squash
        self.recipe.use.was_fused = True
        if not others:
            return first.hidden, first.weight, first.bias, squash
        terms = self.recipe.terms
        hidden = torch.cat([term.hidden * term.scale for term in terms], -1)
        biases = [term.bias * term.scale for term in terms if term.bias is not None]
        bias = torch.stack(biases).sum(0) if biases else None
        return hidden, torch.cat([term.weight for term in terms], 1), bias, squash

    def read(self) -> Tensor:
        if self.plain is None:
            with torch.inference_mode(False), torch.enable_grad():  # for a later use with gradient
                self.plain = _Read.apply(self)
        return self.plain

    def computed(self) -> Tensor:
        self.recipe.use.was_read = True
        self.recipe.use.on_read()
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return self.recipe.compute()

    @classmethod
    @never_compiled  # the compiler would trace past the reading, and lose the gradient
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        stays = name in _METADATA
        if name in _MAY_STAY_DEFERRED and "out" not in kwargs:
            stays = all(own.plain is None for own in args if isinstance(own, cls))
        elif name == "register_hook" and private_torch.module_of_hook(args[1]).startswith(
            _WATCHERS
        ):
            stays = True
        elif name in ("register_hook", "retain_grad") and args[0].recipe.use.was_fused:
            raise TuningError(
                "the fused loss has no gradient of the logits. Tune with fuse_head=False"
            )
        if stays:
            with private_torch.without_subclass_functions():
                return func(*args, **kwargs)
        args, kwargs = private_torch.tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(args[0], cls) and (result := _deferred(func, args, kwargs)) is not None:
            return result
        args, kwargs = private_torch.tree_map_only(cls, cls.computed, (args, kwargs))
        return func(*args, **kwargs)


def _deferred(func: Any, args: Any, kwargs: dict[str, Any]) -> DeferredLogits | None:
    """The result of an operator that a fused head can follow."""
    logits, other = args[0], args[1] if len(args) > 1 else None
    recipe, dtype = logits.recipe, logits.dtype
    terms, squash = recipe.terms, recipe.squash
    if func in (aten.mul.Tensor, aten.div.Tensor) and isinstance(other, int | float) and other:
        squash = squash.times(other if func is aten.mul.Tensor else 1 / other)
    elif func is aten.tanh.default and squash.cap is None:
        squash = Squash(squash.scale, cap=1.0)
    elif func is aten.add.Tensor and isinstance(other, DeferredLogits) and not kwargs:
        if other.shape != logits.shape or squash.cap or other.recipe.squash.cap:
            return None
        terms, squash, dtype = (), Squash(), torch.promote_types(dtype, other.dtype)
        for part in (recipe, other.recipe):
            terms += tuple(
                term._replace(scale=term.scale * part.squash.scale) for term in part.terms
            )
    elif func is private_torch.to_copy:
        dtype = kwargs.get("dtype") or dtype
        if not dtype.is_floating_point or kwargs.get("device", logits.device) != logits.device:
            return None
    elif func not in (aten.clone.default, aten.detach.default):
        return None
    # Only the recipes are held, since autograd may hang the result on one of the arguments.
    operands = [own.recipe if isinstance(own, DeferredLogits) else own for own in args]

    def compute() -> Tensor:
        values = [own.compute() if isinstance(own, _Recipe) else own for own in operands]
        result: Tensor = func(*values, **kwargs)
        return result

    return DeferredLogits(
        replace(recipe, compute=compute, terms=terms, squash=squash), logits.shape, dtype
    )


def linear(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    use: Use,
    may_outlive: bool,
    shard: VocabularyShard | None = None,
) -> Tensor:
    """`may_outlive` says that they could be read after the weight has been updated or sharded."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    if shard:
        hidden = collectives.share(hidden, shard.group)
    term = Term(hidden, weight, bias)
    operands = [hidden.to(dtype)]
    if may_outlive:
        operands += [own.to(dtype, copy=True) for own in (weight, bias) if own is not None]
    else:
        operands += [own for own in (weight, bias) if own is not None]

    for_readers = operands
    if shard and may_outlive:  # one rank may read them by itself, when no collective can run
        for_readers = [operands[0], *(shard.whole(own.detach(), 0) for own in operands[1:])]

    def compute() -> Tensor:
        values = F.linear(*(operand.to(dtype) for operand in for_readers))
        return shard.whole(values, -1) if shard and not may_outlive else values

    logits: Tensor = _Linear.apply(_Recipe(compute, (term,), Squash(), use, shard), *operands)
    return logits


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recipe: _Recipe, hidden: Tensor, weight: Tensor, *_bias: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.own_tokens = recipe.shard.tokens if recipe.shard else range(len(weight))
        vocab = recipe.shard.vocab if recipe.shard else len(weight)
        return DeferredLogits(recipe, (*hidden.shape[:-1], vocab), hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if (gradient := gradients[0]) is not None:
            hidden, weight = ctx.saved_tensors
            gradient = gradient[..., ctx.own_tokens.start : ctx.own_tokens.stop]
            rows = gradient.flatten(0, -2)  # (token, vocab)
            if ctx.needs_input_grad[1]:
                results[1] = gradient @ weight.to(gradient.dtype)
            if ctx.needs_input_grad[2]:
                results[2] = rows.T @ hidden.flatten(0, -2)
            if any(ctx.needs_input_grad[3:]):
                results[3] = rows.sum(0)
        return tuple(results)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: DeferredLogits) -> Tensor:
        return logits.computed()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
