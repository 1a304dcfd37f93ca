"""Adam's update as one pass over memory.

One kernel reads a 16-bit gradient, unscales and clips it, updates the moments and the fp32 master,
and writes the 16-bit weight. Separate kernels move twice the bytes, through an fp32 gradient.
The state stays in the optimizer's own format, so its checkpoints are unchanged.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adam import adam

from shardbench.training.internals import private_compiler, private_torch
from shardbench.training.internals.private_fsdp import shard_of
from shardbench.training.tuning.compiling import Compiled
from shardbench.training.tuning.fallbacks import Fallbacks

# Vectors go in as rows of this length, which tells the compiler that wide loads are aligned.
_ROW = 1024


class Coefficients(NamedTuple):
    """The numbers that change from step to step, for all our kernels."""

    decay: float
    """Multiplies the master."""
    step_size: float
    """The learning rate, with the bias correction of the first moment."""
    second_bias: float
    """The second moment is divided by it."""


def coefficients_of(
    step: float, lr: float, betas: tuple[float, float], weight_decay: float
) -> Coefficients:
    """Of AdamW's update number `step`, which counts from 1."""
    beta1, beta2 = betas
    return Coefficients(1 - lr * weight_decay, lr / (1 - beta1**step), 1 - beta2**step)


class Operands(NamedTuple):
    """What one update takes. `weights` gets the new master, in the precision of the passes."""

    group: dict[str, Any]
    master: Tensor
    gradient: Tensor
    weights: Tensor


def why_not_fused(optimizer: torch.optim.Optimizer) -> str | None:
    kind = type(optimizer)
    if kind not in (torch.optim.Adam, torch.optim.AdamW) and not _is_deepspeed_adam(optimizer):
        return f"only Adam and AdamW have a fused update, and this is {kind.__name__}"
    if private_torch.has_step_hooks(optimizer):
        return "the optimizer has hooks, which may read the gradients"
    for group in optimizer.param_groups:
        for option in ("amsgrad", "maximize", "differentiable"):
            if group.get(option):
                return f"the fused update lacks {option}"
        if not group.get("bias_correction", True):
            return "the fused update always corrects the bias"
    return None


def _is_deepspeed_adam(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    return f"{kind.__module__}.{kind.__name__}" == "deepspeed.ops.adam.fused_adam.FusedAdam"


def _update(
    coefficients: Tensor,
    scale: Tensor,
    master: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    gradient: Tensor,
    weights: Tensor | None = None,
) -> None:
    """The coefficients come in a tensor, so that new values compile nothing."""
    l2_penalty, decay_factor, rate1, rate2, step_size, root_correction, eps = coefficients.unbind()
    gradient = gradient.float() * scale + l2_penalty * master
    mean = exp_avg + rate1 * (gradient - exp_avg)
    square = exp_avg_sq + rate2 * (gradient * gradient - exp_avg_sq)
    updated = master * decay_factor - step_size * mean / (square.sqrt() / root_correction + eps)
    exp_avg.copy_(mean)
    exp_avg_sq.copy_(square)
    master.copy_(updated)
    if weights is not None:
        weights.copy_(updated)


class FusedAdam:
    def __init__(self, optimizer: torch.optim.Optimizer, fallbacks: Fallbacks) -> None:
        self._optimizer = optimizer
        # To time a kernel that writes in place, the compiler keeps a copy of what it overwrites:
        # here the optimizer's state, in pinned host memory that the process never gives back.
        self._kernel = Compiled(_update, "update", fallbacks, dynamic=False, autotune=False)

    @torch.no_grad()
    def step(self, work: Sequence[Operands], scale: Tensor) -> None:
        """Every gradient is first multiplied by `scale`."""
        # Reading a count of steps may wait for the device, so all are read before the kernels.
        coefficients = [self._count_step(operands) for operands in work]
        device = work[0].master.device
        table = torch.tensor(coefficients, dtype=torch.float32).to(device, non_blocking=True)
        scale = scale.to(device, torch.float32)
        for (_, master, gradient, weights), row in zip(work, table, strict=True):
            state = self._optimizer.state[master]
            tensors = [master, state["exp_avg"], state["exp_avg_sq"], gradient]
            if weights.data_ptr() != master.data_ptr():  # in fp32 a weight may be its own master
                tensors.append(weights)
            self._apply(row.clone(), scale, [tensor.view(-1) for tensor in tensors])

    def _apply(self, coefficients: Tensor, scale: Tensor, vectors: list[Tensor]) -> None:
        """Whole rows go through the compiled kernel, and the elements after them run eagerly."""
        size = len(vectors[0])
        in_rows = size // _ROW * _ROW if size >= 2 * _ROW else 0
        if in_rows:
            # `data` hides that these are views, whose bases' sizes would each be compiled apart.
            matrices = [vector[:in_rows].view(-1, _ROW).data for vector in vectors]
            for matrix in matrices:
                private_compiler.allow_any_length(matrix)
            self._kernel(coefficients, scale, *matrices)
        if size > in_rows:
            tails = [vector[in_rows:] for vector in vectors]
            _update(coefficients, scale, *tails)

    def _count_step(self, operands: Operands) -> list[float]:
        """Advances the count of steps, and returns the coefficients of `_update` for this one."""
        group, state = operands.group, self._optimizer.state[operands.master]
        if not state:
            state.update(_first_state(self._optimizer, group, operands.master))
        state["step"] += 1
        step, lr, decay = float(state["step"]), float(group["lr"]), group["weight_decay"]
        beta1, beta2 = map(float, group["betas"])
        if _is_deepspeed_adam(self._optimizer):
            decoupled = self._optimizer.adam_w_mode  # type: ignore[attr-defined]
        else:
            decoupled = group["decoupled_weight_decay"]
        # AdamW shrinks the weights, and Adam adds the decay to the gradient.
        shrinking, l2_penalty = (decay, 0) if decoupled else (0, decay)
        own = coefficients_of(step, lr, (beta1, beta2), shrinking)
        rates = [1 - beta1, 1 - beta2]
        return [l2_penalty, own.decay, *rates, own.step_size, own.second_bias**0.5, group["eps"]]


def _first_state(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], master: Tensor
) -> dict[str, Any]:
    """As the optimizer would make it. DeepSpeed's counts steps in a number."""
    step: int | Tensor = 0
    if not _is_deepspeed_adam(optimizer):
        on_device = group["fused"] or group["capturable"]
        step = torch.zeros((), dtype=torch.float32, device=master.device if on_device else "cpu")
    return {
        "step": step,
        "exp_avg": torch.zeros_like(master),
        "exp_avg_sq": torch.zeros_like(master),
    }


def can_step_shards(optimizer: torch.optim.Optimizer) -> bool:
    if why_not_fused(optimizer) or _is_deepspeed_adam(optimizer):
        return False
    for group in optimizer.param_groups:
        for master in group["params"]:
            is_shard = isinstance(master, DTensor) and master.dtype == torch.float32
            if master.grad is not None and not is_shard:
                return False
    return True


@torch.no_grad()
def step_shards(optimizer: torch.optim.Optimizer, scale: Tensor | None) -> None:
    """The step of torch's Adam or AdamW over fp32 DTensors, by torch's fused kernel.

    That scales the gradients on its way, and gets the shards without DTensor's dispatch, which
    takes longer than the update. The state stays in DTensors.
    """
    for group in optimizer.param_groups:
        masters = [master for master in group["params"] if master.grad is not None]
        if not masters:
            continue
        states = [optimizer.state[master] for master in masters]
        for master, state in zip(masters, states, strict=True):
            if not state:
                state.update(_first_state(optimizer, group, master))
        device, steps = masters[0].device, [state["step"] for state in states]
        if steps[0].device != device:  # the kernel reads and advances copies
            copies = torch.stack(steps).to(device, non_blocking=True).unbind()
            private_torch.foreach_add_(steps, 1)
            steps = list(copies)
        adam(
            [shard_of(master) for master in masters],
            [shard_of(master.grad) for master in masters],
            [shard_of(state["exp_avg"]) for state in states],
            [shard_of(state["exp_avg_sq"]) for state in states],
            [],
            steps,
            fused=True,
            grad_scale=None if scale is None else (1 / scale).to(device, torch.float32),
            decoupled_weight_decay=group["decoupled_weight_decay"],
            amsgrad=False,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
