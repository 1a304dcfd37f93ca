"""The update of a slab, on the host or on a device.

On the host AdamW is one pass over memory, by adamw.cpp. Elsewhere it is torch's kernel, in chunks.

In bf16, the fp32 master is held as its weight and a `residual`, its low 16 bits. Read with a sign,
that is the distance from the weight, so nothing is lost. The weight is the nearest bf16, but a tie
rounds away from zero: with ties to even, the distance would need one value more than 16 bits hold.
"""

import ctypes
import math
import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from shardbench.system.files import atomic, digest_files, digest_value, user_cache
from shardbench.system.host import cpu_info
from shardbench.training.internals import private_torch
from shardbench.training.optim import adam
from shardbench.training.tuning.fallbacks import Fallbacks

# On the host a chunk's cast, update and cast back then meet in the cache. On a device it bounds
# the fp32 copies of the gradient and the master.
_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 23}
_COPY_CHUNK = 1 << 21  # bounds the copies of a master between a device and the host
_FLAGS = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC"]
if platform.machine() == "x86_64":
    _FLAGS.append("-mprefer-vector-width=512")


class SlabOperands(NamedTuple):
    """What an update reads and writes, as vectors of one length.

    `weights` is the master itself, unless that is an fp32 copy. Then it may be the same tensor as
    `gradient`.
    """

    gradient: Tensor
    weights: Tensor
    state: list[Tensor]
    """The master, and then the vectors of `SlabOptimizer.kinds`."""
    start: int = 0
    """Where they begin in their slab."""

    @property
    def size(self) -> int:
        return len(self.gradient)

    @property
    def inputs(self) -> list[Tensor]:
        return [self.gradient, *self.state]

    @property
    def outputs(self) -> list[Tensor]:
        if self.weights.dtype == self.state[0].dtype:
            return list(self.state)
        return [self.weights, *self.state]

    def part(self, start: int, stop: int) -> "SlabOperands":
        state = [tensor[start:stop] for tensor in self.state]
        return SlabOperands(
            self.gradient[start:stop], self.weights[start:stop], state, self.start + start
        )

    def chunks(self, size: int) -> Iterator["SlabOperands"]:
        for start in range(0, self.size, size):
            yield self.part(start, start + size)


class Overrides(NamedTuple):
    """How a group of parameters differs from the optimizer's own settings."""

    lr_scale: float = 1.0
    weight_decay: float | None = None


class UpdateStep(NamedTuple):
    number: int
    lr: float
    factor: float
    """Multiplies the gradient, to clip it and to undo the loss scale."""
    weight_decay: float | None = None
    """None for the optimizer's own."""


@cache
def host_kernels() -> ctypes.CDLL | None:
    """adamw.cpp, or None if it cannot be built."""
    source = Path(__file__).with_name("adamw.cpp")
    # One file for each kind of CPU: it is built with -march=native, and nodes share the cache.
    key = [digest_files([source]), _FLAGS, cpu_info("flags") or cpu_info("Features")]
    library = user_cache("operators") / f"adamw-{digest_value(key)}.so"
    try:
        if not library.exists():
            compiler = os.environ.get("CXX", "c++")
            with atomic(library) as temporary:
                subprocess.run([compiler, *_FLAGS, str(source), "-o", str(temporary)], check=True)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError) as error:
        message = f"shardbench: Mobius uses torch's slower AdamW, as its own was not built: {error}"
        print(message, file=sys.stderr, flush=True)
        return None


@dataclass
class SlabOptimizer:
    """AdamW on flat masters. `state` has the form that torch's optimizers use."""

    betas: tuple[float, float]
    eps: float
    weight_decay: float
    state: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    algorithm: ClassVar[str] = "AdamW"
    moment_names: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    is_compact: ClassVar[bool] = False

    # What it keeps for a slab.

    def kinds(self, dtype: torch.dtype) -> dict[str, torch.dtype]:
        """The vectors that it keeps for weights of that type, but for a master."""
        kinds = dict.fromkeys(self.moment_names, torch.float32)
        if dtype == torch.bfloat16:
            kinds["residual"] = torch.int16
        return kinds

    def has_master(self, dtype: torch.dtype) -> bool:
        """Whether such weights have an fp32 copy. Otherwise they are their own master.

        In bf16 they are, with a residual, since an update then moves fewer bytes.
        """
        return dtype == torch.float16

    def state_bytes(self, dtype: torch.dtype) -> int:
        """For each weight of that type."""
        return 4 * self.has_master(dtype) + sum(own.itemsize for own in self.kinds(dtype).values())

    def prepare(self, master: Tensor, zeros_like: Callable[..., Tensor]) -> None:
        kinds = self.kinds(master.dtype).items()
        self.state[master] = {name: zeros_like(master, dtype=dtype) for name, dtype in kinds}

    def blank(self, size: int, dtype: torch.dtype, zeros: Callable[..., Tensor]) -> SlabOperands:
        """New operands, from `zeros(size, dtype=...)`."""
        has_master = self.has_master(dtype)
        master = zeros(size, dtype=torch.float32 if has_master else dtype)
        others = [zeros(size, dtype=own) for own in self.kinds(dtype).values()]
        gradient = zeros(size, dtype=dtype)
        return SlabOperands(gradient, gradient if has_master else master, [master, *others])

    # The same in fp32, for the model's owner and for checkpoints.

    @torch.no_grad()
    def set_master(self, master: Tensor, start: int, values: Tensor) -> None:
        """Writes `values` into a prepared master, from `start` on."""
        place = slice(start, start + values.numel())
        if master.dtype == torch.bfloat16:
            self._store(values.reshape(-1), master[place], self.state[master]["residual"][place])
        else:
            master[place].copy_(values.reshape(-1))

    def get_master(self, master: Tensor, start: int, stop: int) -> Tensor:
        """A copy of that part of a master, in fp32 and on the host."""
        if master.dtype == torch.float32:
            return master[start:stop].to("cpu", copy=True)
        return self._joined(master[start:stop], self.state[master]["residual"][start:stop])

    @staticmethod
    def _store(values: Tensor, weights: Tensor, residual: Tensor) -> None:
        """Makes `values` the master. They may be of any type and on any device."""
        if values.dtype == torch.bfloat16:
            weights.copy_(values)
            residual.zero_()
            return
        for start in range(0, len(values), _COPY_CHUNK):
            part = slice(start, start + _COPY_CHUNK)
            master = values[part].to(weights.device, torch.float32, copy=True)
            _split(master, weights[part], residual[part])
            del master  # before the next takes its memory

    @staticmethod
    def _joined(weights: Tensor, residual: Tensor) -> Tensor:
        """The master as a new tensor, without taking any of a device's memory."""
        master = torch.empty(len(weights))
        for start in range(0, len(master), _COPY_CHUNK):
            part = slice(start, start + _COPY_CHUNK)
            _join(weights[part].cpu(), residual[part].cpu(), master[part])
        return master

    @contextmanager
    def in_fp32(self, master: Tensor, take_back: bool) -> Iterator[list[Tensor]]:
        """The master and then the moments. With `take_back`, changes to them become the state."""
        moments = [self.state[master][name] for name in self.moment_names]
        if master.dtype == torch.float32:
            yield [master, *moments]
            return
        joined = self.get_master(master, 0, len(master))
        yield [joined, *moments]
        if take_back:
            self.set_master(master, 0, joined)

    # The update.

    def has_kernel(self, dtype: torch.dtype) -> bool:
        """Whether the host updates such weights by adamw.cpp."""
        return dtype != torch.float16 and host_kernels() is not None

    @torch.no_grad()
    def apply(self, operands: SlabOperands, step: UpdateStep) -> None:
        """Updates the operands in place, on the device that they are on."""
        if operands.gradient.is_cpu and self.has_kernel(operands.gradient.dtype):
            self._with_kernel(operands, step)
        else:
            self._with_torch(operands, step)

    def apply_half(
        self, half: Literal["weights", "moments"], operands: SlabOperands, step: UpdateStep
    ) -> None:
        """`apply` in two passes over the same gradient: first the weights, later the moments.

        It needs the kernel, and the full state.
        """
        call_kernel(f"adamw_{half}", operands.inputs, operands, self._constants(step))

    def _with_kernel(self, operands: SlabOperands, step: UpdateStep) -> None:
        call_kernel("adamw", operands.inputs, operands, self._constants(step))

    def _weight_decay(self, step: UpdateStep) -> float:
        return self.weight_decay if step.weight_decay is None else step.weight_decay

    def _constants(self, step: UpdateStep) -> list[float]:
        """The fields of `Constants` in adamw.cpp, in their order."""
        beta1, beta2 = self.betas
        own = adam.coefficients_of(step.number, step.lr, self.betas, self._weight_decay(step))
        values = [step.factor, own.decay, beta1, 1 - beta1, beta2, 1 - beta2]
        return [*values, own.step_size, own.second_bias**-0.5, self.eps]

    def _with_torch(self, operands: SlabOperands, step: UpdateStep) -> None:
        chunk = _CHUNK[operands.gradient.device.type]
        number = torch.full((), float(step.number), device=operands.gradient.device)
        has_residual = operands.state[0].dtype == torch.bfloat16
        shape = 1 + has_residual, min(chunk, operands.size)  # the gradient, and a joined master
        scratch = operands.gradient.new_empty(shape, dtype=torch.float32)
        for gradient, weights, state, _ in operands.chunks(chunk):
            master, *moments = state
            fp32_gradient = scratch[0, : len(gradient)].copy_(gradient)
            if has_residual:
                *moments, residuals = moments
                master = _join(weights, residuals, scratch[1, : len(gradient)])
            if step.factor != 1:
                fp32_gradient.mul_(step.factor)
            self._update_chunk([master, fp32_gradient, *moments], number, step)
            if has_residual:
                _split(master, weights, residuals)
            elif weights.dtype != torch.float32:
                weights.copy_(master)

    def _update_chunk(self, vectors: list[Tensor], number: Tensor, step: UpdateStep) -> None:
        """The master, the gradient and the moments, in fp32. `number` counts the steps."""
        master, gradient, exp_avg, exp_avg_sq = vectors
        private_torch.fused_adamw_(
            [master],
            [gradient],
            [exp_avg],
            [exp_avg_sq],
            [],  # the maxima of AMSGrad
            [number],
            lr=step.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self._weight_decay(step),
            eps=self.eps,
            amsgrad=False,
            maximize=False,
        )


class SlabSgd(SlabOptimizer):
    algorithm = "SGD"
    moment_names = ()

    def has_kernel(self, dtype: torch.dtype) -> bool:
        return False

    def _update_chunk(self, vectors: list[Tensor], number: Tensor, step: UpdateStep) -> None:
        master, gradient = vectors
        master.add_(gradient, alpha=-step.lr)


def _join(weights: Tensor, residual: Tensor, master: Tensor) -> Tensor:
    """Writes into `master`, and returns it."""
    master.copy_(weights).view(torch.int32).add_(residual)
    return master


def _split(master: Tensor, weights: Tensor, residual: Tensor) -> None:
    """Overwrites `master` too. All three are on one device."""
    # A GPU's NaN has all its low bits set, and would round up to a weight of -0.
    bits = master.nan_to_num_(math.nan, math.inf, -math.inf).view(torch.int32)
    bits.sub_(residual.copy_(bits))
    weights.copy_(master)


def call_kernel(
    name: str, tensors: list[Tensor], operands: SlabOperands, constants: list[float]
) -> None:
    # Leave some cores to Python. Memory bandwidth is the limit, and fewer cores reach it.
    threads = torch.get_num_threads()
    getattr(host_kernels(), name)(
        (ctypes.c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors]),
        ctypes.c_int64(operands.size),
        ctypes.c_bool(operands.gradient.dtype == torch.bfloat16),
        (ctypes.c_float * len(constants))(*constants),
        threads - threads // 8,
    )
