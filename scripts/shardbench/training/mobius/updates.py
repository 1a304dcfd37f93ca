"""The optimizer, on the host or on a device."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from shardbench.training.checkpointing.state import Unit
from shardbench.training.internals import private_torch
from shardbench.training.mobius import host_kernel, residual
from shardbench.training.tuning.fallbacks import Fallbacks

# On the host a chunk's cast, update and cast back then meet in the cache. On a device it bounds
# the fp32 copies of the gradient and the master.
_CHUNK = {"cpu": 1 << 21, "cuda": 1 << 23}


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


class Step(NamedTuple):
    number: int
    lr: float
    factor: float
    """Multiplies the gradient, to clip it and to undo the loss scale."""
    weight_decay: float | None = None
    """None for the optimizer's own."""


@dataclass
class SlabOptimizer:
    """AdamW or plain SGD on flat masters. `state` has the form that torch's optimizers use."""

    name: str
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    state: dict[Tensor, dict[str, Any]] = field(default_factory=dict)
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    is_compact: ClassVar[bool] = False

    @property
    def moment_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq") if self.name == "adamw" else ()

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

    def prepare(self, master: Tensor, zeros_like: Callable[..., Tensor]) -> dict[str, Any]:
        """Returns the master's state, with whatever it lacked filled in."""
        state = self.state.setdefault(master, {})
        for name, dtype in self.kinds(master.dtype).items():
            if name not in state:
                state[name] = zeros_like(master, dtype=dtype)
        return state

    def blank(self, size: int, dtype: torch.dtype, zeros: Callable[..., Tensor]) -> SlabOperands:
        """New operands, from `zeros(size, dtype=...)`."""
        has_master = self.has_master(dtype)
        master = zeros(size, dtype=torch.float32 if has_master else dtype)
        others = [zeros(size, dtype=own) for own in self.kinds(dtype).values()]
        gradient = zeros(size, dtype=dtype)
        return SlabOperands(gradient, gradient if has_master else master, [master, *others])

    @torch.no_grad()
    def set_master(self, master: Tensor, start: int, values: Tensor) -> None:
        """Writes `values` into a prepared master, from `start` on."""
        place = slice(start, start + values.numel())
        if master.dtype == torch.bfloat16:
            self._store(values.reshape(-1), master[place], self.state[master]["residual"][place])
        else:
            master[place].copy_(values.reshape(-1))

    def _store(self, values: Tensor, weights: Tensor, residuals: Tensor) -> None:
        residual.store(values, weights, residuals)

    def get_master(self, master: Tensor, start: int, stop: int) -> Tensor:
        """A copy of that part of a master, in fp32 and on the host."""
        if master.dtype == torch.float32:
            return master[start:stop].to("cpu", copy=True)
        return self._joined(master[start:stop], self.state[master]["residual"][start:stop])

    def _joined(self, weights: Tensor, residuals: Tensor) -> Tensor:
        return residual.on_host(weights, residuals)

    @contextmanager
    def expanded(self, unit: Unit, take_back: bool) -> Iterator[Unit]:
        """The unit as a checkpoint holds it. With `take_back`, changes to it become the state."""
        if unit.master.dtype == torch.float32 and not self.is_compact:
            yield unit
            return
        master, *moments = full = self._decoded(unit.master)
        usual = SlabOptimizer(self.name, self.betas, self.eps, self.weight_decay)
        usual.state[master] = dict(zip(self.moment_names, moments, strict=True))
        yield unit._replace(master=master, optimizer=usual)
        if take_back:
            self._take_back(unit.master, full)

    def _decoded(self, master: Tensor) -> list[Tensor]:
        """The master and the moments in fp32."""
        state = self.state[master]
        whole = residual.on_host(master, state["residual"])
        return [whole, *(state[name] for name in self.moment_names)]

    def _take_back(self, master: Tensor, full: list[Tensor]) -> None:
        self.set_master(master, 0, full[0])  # the moments are the state's own

    def operands(self, master: Tensor, gradient: Tensor, weights: Tensor) -> SlabOperands:
        """Those of a prepared master. `apply` may take them in parts."""
        moments = [self.state[master][name] for name in self.kinds(master.dtype)]
        return SlabOperands(gradient, weights, [master, *moments])

    def kernel(self, dtype: torch.dtype) -> Callable[..., None] | None:
        """Our C++ AdamW for the host. None for SGD and fp16, or if it cannot be built."""
        if self.name != "adamw" or dtype == torch.float16:
            return None
        return host_kernel.load("adamw")

    @torch.no_grad()
    def apply(self, operands: SlabOperands, step: Step) -> None:
        """Updates the operands in place, on the device that they are on."""
        device_type = operands.gradient.device.type
        kernel = self.kernel(operands.gradient.dtype) if device_type == "cpu" else None
        if kernel:
            self._with_kernel(kernel, operands, step)
        else:
            self._with_torch(operands, step, _CHUNK[device_type])

    def can_split(self, dtype: torch.dtype) -> bool:
        """Whether it has `apply_half`, which runs on the host."""
        return not self.is_compact and self.kernel(dtype) is not None

    def apply_half(
        self, half: Literal["weights", "moments"], operands: SlabOperands, step: Step
    ) -> None:
        """`apply` in two passes over the same gradient: first the weights, later the moments."""
        kernel = host_kernel.load("adamw", f"adamw_{half}")
        assert kernel is not None
        self._with_kernel(kernel, operands, step)

    def _with_kernel(self, kernel: Callable[..., None], operands: SlabOperands, step: Step) -> None:
        tensors = self._kernel_tensors(operands, step)
        addresses = [tensor.data_ptr() for tensor in tensors]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        is_bf16 = operands.gradient.dtype == torch.bfloat16
        # Leave some cores to Python. Memory bandwidth is the limit, and fewer cores reach it.
        threads = torch.get_num_threads()
        threads -= threads // 8
        values = self._constants(step)
        kernel(pointers, operands.size, is_bf16, (ctypes.c_float * len(values))(*values), threads)

    def _kernel_tensors(self, operands: SlabOperands, step: Step) -> list[Tensor]:
        return operands.inputs

    def _weight_decay(self, step: Step) -> float:
        return self.weight_decay if step.weight_decay is None else step.weight_decay

    def _constants(self, step: Step) -> list[float]:
        """The fields of `Constants` in adamw.cpp, in their order."""
        beta1, beta2 = self.betas
        decay = 1 - step.lr * self._weight_decay(step)
        step_size = step.lr / (1 - beta1**step.number)
        correction = (1 - beta2**step.number) ** -0.5
        values = [step.factor, decay, beta1, 1 - beta1, beta2, 1 - beta2]
        return [*values, step_size, correction, self.eps]

    def _with_torch(self, operands: SlabOperands, step: Step, chunk: int) -> None:
        number = torch.full((), float(step.number), device=operands.gradient.device)
        has_residual = operands.state[0].dtype == torch.bfloat16
        shape = 1 + has_residual, min(chunk, operands.size)
        scratch = operands.gradient.new_empty(shape, dtype=torch.float32)
        for gradient, weights, state, _ in operands.chunks(chunk):
            master, *moments = state
            fp32_gradient = scratch[0, : len(gradient)].copy_(gradient)
            if has_residual:
                *moments, residuals = moments
                master = residual.join(weights, residuals, scratch[1, : len(gradient)])
            if step.factor != 1:
                fp32_gradient.mul_(step.factor)
            if self.name == "sgd":
                master.add_(fp32_gradient, alpha=-step.lr)
            else:
                exp_avg, exp_avg_sq = moments
                private_torch.fused_adamw_(
                    [master],
                    [fp32_gradient],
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
            if has_residual:
                residual.split(master, weights, residuals)
            elif weights.dtype != torch.float32:
                weights.copy_(master)
