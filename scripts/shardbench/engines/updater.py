"""The optimizer's step for the engines that torch provides, on the same terms as DeepSpeed's:
fp32 master weights, clipping by the global norm, and a dynamic loss scale in fp16."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardbench.engines.protocol import ADAMW, Holdings, Setup, Update
from shardbench.engines.scaling import LossScale
from shardbench.experiment.settings import Settings


def torch_optimizer(parameters: Iterable[Tensor], settings: Settings) -> torch.optim.Optimizer:
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr=settings.lr)
    return torch.optim.AdamW(parameters, lr=settings.lr, fused=True, **ADAMW)  # type: ignore[arg-type]


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Updater:
    def __init__(self, setup: Setup, copies: Mapping[nn.Parameter, int]) -> None:
        """`copies` says of each of this rank's parameters how many ranks hold the same values."""
        self._setup = setup
        self._copies = copies
        self.device = setup.device
        self.before_update: list[Callable[[], None]] = []
        with torch.no_grad():
            self._masters = [local(parameter).detach().float() for parameter in copies]
        self.optimizer = torch_optimizer(self._masters, setup.settings)
        self.scale = LossScale(dynamic=setup.settings.precision == "fp16")

    def in_force(self) -> dict[str, object]:
        held = sum(m.numel() / n for m, n in zip(self._masters, self._copies.values(), strict=True))
        total = torch.tensor(held, dtype=torch.float64, device=self._setup.device)
        dist.all_reduce(total)
        name = type(self.optimizer).__name__
        return {
            "parameters": round(total.item()),
            "optimizer": name.lower(),
            "optimizer_class": name,
        }

    def masters(self) -> Iterator[tuple[nn.Parameter, Tensor, int]]:
        """Each parameter, its fp32 master, and its number of copies."""
        for (parameter, copies), master in zip(self._copies.items(), self._masters, strict=True):
            if parameter.dtype == torch.float32:
                with torch.no_grad():
                    master.data = local(parameter)  # it is its own, and FSDP2 may have moved it
            yield parameter, master, copies

    def holdings(self) -> Holdings:
        states = (self.optimizer.state.get(master, {}) for master in self._masters)
        moments = [value for state in states for _, value in sorted(state.items())]
        return Holdings(
            model=list(self._copies),
            gradient=[p.grad for p in self._copies if p.grad is not None],
            optimizer=[*self._masters, *moments],
        )

    @torch.no_grad()
    def step(self, loss: Tensor, lr: float) -> Update:
        for function in self.before_update:
            function()
        gradients = []
        for parameter in self._copies:
            gradient = parameter.grad  # none for, say, an expert that no token was sent to
            gradients.append(
                local(torch.zeros_like(parameter) if gradient is None else gradient).float()
            )
            parameter.grad = None
        group = self.optimizer.param_groups[0]
        group["lr"] = lr
        scale = self.scale.value
        applied = self._unscale_and_clip(gradients)
        if applied:
            self._apply(gradients)
        return Update(loss=loss, lr=group["lr"], skipped=not applied, loss_scale=scale)

    def _apply(self, gradients: list[Tensor]) -> None:
        weights = [local(parameter) for parameter in self._copies]
        for (_, master, _), gradient in zip(self.masters(), gradients, strict=True):
            master.grad = gradient
        self.optimizer.step()
        self.optimizer.zero_grad()
        if weights[0].dtype != torch.float32:
            torch._foreach_copy_(weights, self._masters)

    def _unscale_and_clip(self, gradients: list[Tensor]) -> bool:
        """False if the gradients overflowed."""
        clip = self._setup.settings.clip
        if not clip and not self.scale.dynamic:
            return True
        scale = self.scale.value
        norm = self._norm(gradients) / scale
        if self.scale.dynamic and not self.scale.adapt(bool(norm.isfinite())):
            return False
        factor = (clip / (norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(norm)
        torch._foreach_mul_(gradients, (factor / scale).to(gradients[0]))
        return True

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        squares = squared_norms(gradients)
        copies = torch.tensor(list(self._copies.values()), device=squares.device)
        total = (squares / copies).sum().to(self._setup.device)
        dist.all_reduce(total)
        return total.sqrt()


def squared_norms(tensors: list[Tensor]) -> Tensor:
    # Only a GPU sums pairwise. A CPU's running sum in fp32 loses digits.
    dtype = torch.float32 if tensors[0].is_cuda else torch.float64
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype)).double().square()
