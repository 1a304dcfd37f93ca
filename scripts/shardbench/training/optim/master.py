"""A torch optimizer's step on the same terms as DeepSpeed's: fp32 master weights, clipping by the
global norm, and a dynamic loss scale in fp16."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.optim import adam, clipping
from shardbench.training.tuning.fallbacks import Fallbacks


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shard(tensor: Tensor) -> Tensor:
    """As `local`, where autograd need not follow."""
    return private_fsdp.shard_of(tensor) if isinstance(tensor, DTensor) else tensor


class MasterOptimizer(torch.optim.Optimizer):
    """Has the groups and the state of the optimizer that it wraps, so a scheduler may be made for
    either. The groups hold this rank's masters in place of the parameters."""

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        device: torch.device,
        dtype: torch.dtype,
        clip: float,
        copies: Mapping[nn.Parameter, int] | None = None,
        group: Any = None,
    ) -> None:
        """`dtype` is that of the passes. `copies` names the parameters of which several ranks of
        `group` hold the same values."""
        self.inner, self.device, self._clip, self._group = inner, device, clip, group
        self._copies = copies or {}
        self._parameter_of: dict[Tensor, nn.Parameter] = {}
        """For each master that is another object than its parameter."""
        for param_group in inner.param_groups:
            param_group["params"] = [self._master_of(p) for p in param_group["params"]]
        # The way in which torch unpickles an optimizer: it sets up the hooks, and adds no group.
        self.__setstate__({"defaults": inner.defaults})
        self._fused: adam.FusedAdam | None = None
        self.loss_scale = clipping.LossScale(dtype)
        self.skipped = False
        """Whether the last step's gradients overflowed, so that the weights stayed as they were."""
        self.grad_norm: Tensor | None = None
        """The last step's gradient norm, before clipping. None unless it clips or scales."""

    def _master_of(self, parameter: nn.Parameter) -> Tensor:
        """A plain tensor, which in fp32 has the parameter's own memory."""
        master = _shard(parameter).detach().float()
        self._parameter_of[master] = parameter
        return master

    # A load replaces both in the inner optimizer.
    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.inner.param_groups = groups

    @property
    def state(self) -> Any:
        return self.inner.state

    @state.setter
    def state(self, state: Any) -> None:
        self.inner.state = state

    def fuse(self, fallbacks: Fallbacks) -> None:
        """Compiles the update of 16-bit weights. In fp32, torch's own kernel does as well."""
        if reason := adam.why_not_fused(self.inner):
            fallbacks.add("update", reason)
        elif any(p.dtype != torch.float32 for p in self._parameter_of.values()):
            self._fused = adam.FusedAdam(self.inner, fallbacks)

    def masters(self) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
        """Each parameter, its master, and its number of copies."""
        for group in self.param_groups:
            for master in group["params"]:
                parameter = self._parameter_of.get(master, master)
                if master is not parameter and parameter.dtype == torch.float32:
                    master.data = _shard(parameter).detach()  # FSDP2 may have moved it
                yield parameter, master, self._copies_of(parameter)

    def _copies_of(self, parameter: nn.Parameter) -> int:
        return self._copies.get(parameter, 1)

    def scale(self, loss: Tensor) -> Tensor:
        """In fp16, call `backward` on this. In other precisions it is the loss itself."""
        return loss * self.loss_scale.value if self.loss_scale.dynamic else loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.inner.zero_grad(set_to_none)
        for parameter in self._parameter_of.values():
            parameter.grad = None

    def step(self) -> None:  # type: ignore[override]
        """As in torch, a weight without a gradient stays as it is, and so does its state."""
        self._step()

    @torch.no_grad()
    def _step(self) -> None:
        """For a subclass, since torch runs the hooks around each class's `step`."""
        factor = self._gradient_factor()
        if not self.skipped:
            self._update(factor)

    def _update(self, factor: Tensor | None) -> None:
        if not self._fused:
            self._scale_gradients(factor)
            self.inner.step()
            self.write_weights()
            return
        work = []
        for group in self.param_groups:
            for master in group["params"]:
                parameter = self._parameter_of.get(master, master)
                if parameter.grad is not None:
                    gradient = _shard(parameter.grad).contiguous()
                    work.append(adam.Operands(group, master, gradient, _shard(parameter)))
        if work:
            self._fused.step(work, torch.ones((), device=self.device) if factor is None else factor)
        self._step_without_weights()

    def _gradient_factor(self) -> Tensor | None:
        """The factor that unscales and clips the gradients, or None if there is nothing to do.

        It also sets `grad_norm` and `skipped`, and adapts the loss scale.
        """
        if not self._clip and not self.loss_scale.dynamic:
            return None
        by_copies: dict[int, list[Tensor]] = {}
        for parameter, _, copies in self.masters():
            if parameter.grad is not None:
                by_copies.setdefault(copies, []).append(_shard(parameter.grad))
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for copies, gradients in by_copies.items():  # what several ranks hold counts only once
            total += clipping.squared_norms(gradients).sum().to(self.device) / copies
        norm = clipping.global_norm(total, self._group)
        self.grad_norm = norm / self.loss_scale.value
        factor = clipping.gradient_factor(norm, self._clip, self.loss_scale)
        self.skipped = factor is None
        return factor

    def _step_without_weights(self) -> None:
        """A scheduler that was made for the inner optimizer must see its step called."""
        members = [group["params"] for group in self.param_groups]
        try:
            for group in self.param_groups:
                group["params"] = []
            self.inner.step()
        finally:
            for group, parameters in zip(self.param_groups, members, strict=True):
                group["params"] = parameters

    def _scale_gradients(self, factor: Tensor | None) -> None:
        """Leaves each gradient with its master."""
        gradients = []
        for parameter, master, _ in self.masters():
            if parameter.grad is not None and master is not parameter:
                master.grad, parameter.grad = _shard(parameter.grad).float(), None
            if master.grad is not None:
                gradients.append(_shard(master.grad))
        if factor is not None and gradients:
            private_torch.foreach_mul_(gradients, factor.to(gradients[0].device, torch.float32))

    @torch.no_grad()
    def write_weights(self) -> None:
        """Copies the masters into the 16-bit weights."""
        weights, masters = [], []
        for master, parameter in self._parameter_of.items():
            if parameter.dtype != torch.float32:
                weights.append(_shard(parameter))
                masters.append(master)
        if weights:
            private_torch.foreach_copy_(weights, masters)
