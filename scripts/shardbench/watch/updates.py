"""Sees the program's backward passes and updates, and the updates that a loss scale skips."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .device import to_host
from .steps import Steps


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function by the decorated generator, which yields where that is to run.

    Within a compiled step, torch.compile must leave our code alone, and still see the stock one's.
    """

    def replace(ours: Callable[..., Iterator[None]]) -> None:
        stock, advance = getattr(owner, name), torch.compiler.disable(lambda own: next(own, None))

        def call(*args: Any, **kwargs: Any) -> Any:
            watching = ours(*args, **kwargs)
            advance(watching)
            result = stock(*args, **kwargs)
            advance(watching)
            return result

        setattr(owner, name, functools.wraps(stock)(torch.compiler.disable(call, recursive=False)))

    return replace


def on_first_optimizer(begin: Callable[[], None]) -> None:
    """By then the program has set up torch as it likes, and torch has imported its compiler, which
    remembers the `Module.__call__` that it finds."""
    optimizer: Any = torch.optim.Optimizer
    stock, pending = optimizer.__init__, [begin]

    @functools.wraps(stock)
    def initialize(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        if pending:
            pending.pop()()

    optimizer.__init__ = initialize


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

    def differentiating(loss: Any = None, *_: object, **__: object) -> Iterator[None]:
        steps.device.notice(loss)
        steps.work()
        yield

    for name in ("backward", "grad"):
        _around(torch.autograd, name)(differentiating)

    @_around(torch.amp.GradScaler, "step")
    def _(scaler: Any, optimizer: Any, *_: object, **__: object) -> Iterator[None]:
        before = steps.updates
        yield
        if steps.updates == before:
            steps.passed_over(optimizer, skipped=scaler.is_enabled())

    def keeping_peaks(*_: object, **__: object) -> Iterator[None]:
        steps.device.keep_peaks()
        yield

    for module in (torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)):
        if hasattr(module, "reset_peak_memory_stats"):
            _around(module, "reset_peak_memory_stats")(keeping_peaks)


def watch_deepspeed(steps: Steps, module: Any) -> None:
    """Its engine calls no optimizer after an overflow, nor where a kernel does the update."""

    @_around(module.DeepSpeedEngine, "step")
    def _(engine: Any, *_: object, **__: object) -> Iterator[None]:
        updates, done, skipped = steps.updates, engine.global_steps, engine.skipped_steps
        yield
        if engine.global_steps > done and steps.updates == updates:
            steps.passed_over(engine, skipped=engine.skipped_steps > skipped)


def watch_accelerate(steps: Steps, module: Any) -> None:
    """An optimizer whose `step` has been replaced, as by our Trainer under FSDP2, runs no hook."""

    @_around(module.AcceleratedOptimizer, "step")
    def _(wrapper: Any, *_: object, **__: object) -> Iterator[None]:
        before = steps.updates
        yield
        is_due = wrapper.gradient_state.sync_gradients and not wrapper.step_was_skipped
        if is_due and steps.updates == before:
            steps.updated(wrapper.optimizer)
