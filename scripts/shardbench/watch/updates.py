"""Sees the program's backward passes and updates, and the updates that a loss scale skips."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .device import to_host
from .steps import Steps


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated one, which gets the stock one as its first argument."""

    def replace(ours: Callable[..., Any]) -> None:
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            return ours(stock, *args, **kwargs)

        setattr(owner, name, call)

    return replace


def on_first_optimizer(begin: Callable[[], None]) -> None:
    """By then the program has set up torch as it likes, and torch has imported its compiler, which
    remembers the `Module.__call__` that it finds."""
    pending = [begin]

    @_around(torch.optim.Optimizer, "__init__")
    def _(stock: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if pending:
            pending.pop()()


def watch_torch(steps: Steps) -> None:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_update(optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups[:1]:
            for weight in group["params"][:1]:
                steps.device.notice(weight)
        if not steps.device.is_capturing():
            # A fused optimizer is called even after an overflow, and skips on the device.
            overflow = getattr(optimizer, "found_inf", None)
            steps.updated(optimizer, overflow is not None and to_host(overflow))

    register_optimizer_step_post_hook(after_update)

    @_around(torch.autograd, "backward")
    def _(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        for loss in args[:1]:
            steps.device.notice(loss)
        steps.work()
        return stock(*args, **kwargs)

    @_around(torch.amp.GradScaler, "step")
    def _(stock: Any, /, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        before = steps.updates
        result = stock(scaler, optimizer, *args, **kwargs)
        if steps.updates == before:
            steps.passed_over(optimizer, skipped=scaler.is_enabled())
        return result

    def keeping_peaks(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        steps.device.keep_peaks()
        return stock(*args, **kwargs)

    for module in (torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)):
        if hasattr(module, "reset_peak_memory_stats"):
            _around(module, "reset_peak_memory_stats")(keeping_peaks)


def watch_deepspeed(steps: Steps, module: Any) -> None:
    """Its engine calls no optimizer after an overflow, nor where a kernel does the update."""

    @_around(module.DeepSpeedEngine, "step")
    def _(stock: Any, /, engine: Any, *args: Any, **kwargs: Any) -> Any:
        updates, done, skipped = steps.updates, engine.global_steps, engine.skipped_steps
        result = stock(engine, *args, **kwargs)
        if engine.global_steps > done and steps.updates == updates:
            steps.passed_over(engine, skipped=engine.skipped_steps > skipped)
        return result
