"""Sees the outermost calls of the program's models, and which of them are trained on.

It puts no hook on any module. Hooks are copied and pickled with a model, torch.compile traces them,
and our own tuning changes its ways where it finds one. Instead `Module.__call__` is replaced until
the first step has ended, and only between outermost calls. The class of each module that is then
called with tokens gets a `__call__` of its own, so the modules within it never pay anything.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from . import inputs, private_torch
from .steps import Batch, Steps, is_self_check

_STOCK_CALL = nn.Module.__call__
# Each replaces `Module.__call__` twice. Python stops caching a class that has changed 1,000 times.
_MOST_CALLS_SEARCHED = 200


class Passes:
    def __init__(self, steps: Steps, ranks: int) -> None:
        self.sharing: int | None = None
        """Of the model that was trained last."""
        self._steps, self._ranks = steps, ranks
        self._models: weakref.WeakKeyDictionary[nn.Module, inputs.Model]
        self._models = weakref.WeakKeyDictionary()
        self._classes: set[type] = set()
        self._is_inside = self._is_searching = False
        self._calls = 0
        self._any_call = self._watching(_STOCK_CALL)

    def search(self, on: bool) -> None:
        """Starts or ends the search for models."""
        if on != self._is_searching:
            self._is_searching = on
            _set_call(nn.Module, self._any_call if on and not self._is_inside else _STOCK_CALL)

    def _watching(self, stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._is_inside:
                return stock(module, *args, **kwargs)
            if threading.current_thread() is not threading.main_thread() or is_self_check():
                return stock(module, *args, **kwargs)
            self._is_inside = True
            self._calls += 1
            if self._calls > _MOST_CALLS_SEARCHED:
                self.search(False)
            if self._is_searching:
                _set_call(nn.Module, _STOCK_CALL)
            try:
                batch = self._before(module, args, kwargs)
                output = stock(module, *args, **kwargs)
            finally:
                self._is_inside = False
                if self._is_searching:
                    _set_call(nn.Module, self._any_call)
            if batch:
                self._after(module, batch, output)
            return output

        return call

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Batch | None:
        if not torch.is_grad_enabled() and not self._is_searching:
            return None
        tensors = inputs.tensors_by_name(module, args, kwargs)
        ids = inputs.ids_among(tensors)
        if ids is None or ids.is_meta:
            return None
        kind = type(module)
        if kind not in self._classes:
            self._classes.add(kind)
            _set_call(kind, self._watching(kind.__call__))
        if not torch.is_grad_enabled():  # evaluation, or a reference model
            return None
        self._steps.device.notice(ids)
        if self._steps.device.is_capturing():
            return None
        if module not in self._models:
            self._models[module] = inputs.Model(module)
        self._steps.work()
        return self._models[module].batch(ids, tensors, with_checksum=self._ranks > 1)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after(self, module: nn.Module, batch: Batch, output: Any) -> None:
        """A pass counts when a gradient reaches it. None reaches an evaluation or a teacher, and
        of a pass and its recomputation only one."""
        model, uncounted = self._models[module], [batch]

        def count(_gradient: object = None) -> None:
            if uncounted:
                self._steps.trained_on(uncounted.pop())
                self.sharing = model.sharing

        outputs = [*chain.from_iterable(map(private_torch.with_its_base, _plain_tensors(output)))]
        ends = [tensor for tensor in outputs if tensor.grad_fn is not None]
        for tensor in ends:
            tensor.register_hook(count)
        if not outputs and model.is_trainable and module.training:  # its output is opaque to us
            count()


def _set_call(kind: Any, call: Callable[..., Any]) -> None:
    kind.__call__ = call


def _plain_tensors(output: Any) -> Iterator[Tensor]:
    """A subclass may stand for a result that is computed only if something touches it."""
    if type(output) is Tensor:
        yield output
    elif isinstance(output, (dict, list, tuple)):
        for item in dict.values(output) if isinstance(output, dict) else output:
            yield from _plain_tensors(item)
    elif hasattr(output, "__dataclass_fields__"):
        yield from _plain_tensors(getattr(output, "__dict__", None))
