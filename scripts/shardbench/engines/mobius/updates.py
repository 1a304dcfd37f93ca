"""The optimizer, and the thread in which the host runs it beside the passes."""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# On the host a chunk's cast, update and cast back then meet in the cache, and so cost one pass
# over memory. On a device it bounds the fp32 copy of the gradient.
_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 24}


@dataclass
class Optimizer:
    """AdamW or plain SGD on flat masters. `state` has the form that torch's optimizers use."""

    name: str
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    state: dict[Tensor, dict[str, Any]] = field(default_factory=dict)

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") if self.name == "adamw" else ()

    def prepare(self, master: Tensor) -> dict[str, Any]:
        state = self.state.setdefault(master, {})
        for kind in self.kinds:
            if kind not in state:
                state[kind] = torch.zeros_like(master)
        state["step"] = int(state.get("step", 0))
        return state

    @torch.no_grad()
    def update(
        self, master: Tensor, gradient: Tensor, weights: Tensor, lr: float, factor: float
    ) -> None:
        """With `gradient` times `factor`. `weights` gets the result, in its own precision."""
        state, size = self.prepare(master), _CHUNK[master.device.type]
        state["step"] += 1
        step = torch.full((), float(state["step"]), device=master.device)
        scratch = master.new_empty(min(size, len(master)))
        for start in range(0, len(master), size):
            part = slice(start, start + size)
            own = scratch[: len(master[part])].copy_(gradient[part])
            if factor != 1:
                own.mul_(factor)
            if self.name == "sgd":
                master[part].add_(own, alpha=-lr)
            else:
                first, second = ([state[kind][part]] for kind in self.kinds)
                torch._fused_adamw_(
                    [master[part]],
                    [own],
                    first,
                    second,
                    [],
                    [step],
                    lr=lr,
                    beta1=self.betas[0],
                    beta2=self.betas[1],
                    weight_decay=self.weight_decay,
                    eps=self.eps,
                    amsgrad=False,
                    maximize=False,
                )
            if weights is not master:
                weights[part].copy_(master[part])


class HostQueue:
    """The lowest layer's work goes first, since the next forward pass needs it first."""

    def __init__(self) -> None:
        self._waiting: queue.PriorityQueue[tuple[int, int, Any, Any]] = queue.PriorityQueue()
        self._tickets = itertools.count()
        threading.Thread(target=self._serve, name="mobius-updates", daemon=True).start()

    def submit(self, layer: int, work: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._waiting.put((layer, next(self._tickets), work, done))
        return done

    def close(self) -> None:
        self._waiting.put((2**62, next(self._tickets), None, None))

    def _serve(self) -> None:
        while True:
            *_, work, done = self._waiting.get()
            if work is None:
                return
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)
