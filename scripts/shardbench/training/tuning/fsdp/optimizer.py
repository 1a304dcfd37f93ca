"""The optimizer that `fully_shard` returns. It has the model's own parameters, as under FSDP2."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardbench.system.errors import CheckpointError, TuningError
from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.optim import adam
from shardbench.training.optim.master import MasterOptimizer, local
from shardbench.training.parallel import placement
from shardbench.training.tuning.fsdp.flat_state import FlatState
from shardbench.training.tuning.fsdp.units import FsdpScheduler, StockHooks
from shardbench.training.tuning.fsdp.weight import Ranks, shard_gradient, shard_like

_FORMER: Any = WeakIdKeyDictionary()


class ShardedOptimizer(MasterOptimizer):
    def __init__(
        self,
        inner: torch.optim.Optimizer,
        units: Sequence[FsdpScheduler | StockHooks],
        flat_state: FlatState | None,
        ranks: Ranks,
        dtype: torch.dtype,
        clip: float,
    ) -> None:
        """`units` has a member for each of the rank's pipeline stages, or else one."""
        group = ranks.shard_group if ranks.layout is None else None
        super().__init__(inner, ranks.device, dtype, clip, group=group)
        self._units, self._flat_state, self._ranks = units, flat_state, ranks
        self._spent: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}
        """For each parameter: the gradient of the last step, and its count of writes."""
        self._awaits_scale = self._was_scaled = False
        self._own_writes = self._count_writes()
        """As this optimizer left the count."""
        self._unrounded: dict[nn.Parameter, Tensor] = {}
        """The masters of a state in flat vectors, from its load until the next step."""
        for own in units:
            own.before_gradients = self._before_gradients
        self.register_step_pre_hook(lambda *_: self._finish_gradients())
        inner.register_state_dict_pre_hook(lambda *_: _end_loans(units))
        private_torch.share_state_dict_hooks(inner, self)

    def __getattr__(self, name: str) -> Any:
        """For what only the inner optimizer has, such as a schedule-free one's `eval`."""
        if name == "inner" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.inner, name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)

    def _master_of(self, parameter: nn.Parameter) -> Tensor:
        return parameter

    def _copies_of(self, parameter: nn.Parameter) -> int:
        if self._ranks.layout is not None and (own := placement.of(parameter)):
            return own.copy[1]
        is_sharded = isinstance(parameter, DTensor) and parameter.placements[-1].is_shard()
        return 1 if is_sharded else self._ranks.shards

    def scale(self, loss: Tensor) -> Tensor:
        self._was_scaled = True
        return super().scale(loss)

    def _before_gradients(self) -> None:
        """A step uses its gradients up. They can be read until the next pass starts new ones."""
        if private_torch.in_backward():
            self._awaits_scale = self.loss_scale.dynamic
        spent, self._spent = self._spent, {}
        for parameter, (reference, writes) in spent.items():
            gradient = parameter.grad
            if gradient is None or gradient is not reference():
                continue
            if private_torch.writes_to(gradient) == writes:  # else the program has zeroed it
                parameter.grad = None

    def _finish_gradients(self) -> None:
        for units in self._units:
            units.before_update()
        # The model's state dict that goes with such a state is in 16 bits, and may be loaded last.
        unrounded, self._unrounded = self._unrounded, {}
        for parameter, master in unrounded.items():
            own, saved = local(parameter.detach()), local(master)
            if any(own.equal(saved.to(half).to(own)) for half in (torch.bfloat16, torch.float16)):
                own.copy_(saved)
        for parameter, _, _ in self.masters():
            shard_gradient(parameter)

    def _count_writes(self) -> int:
        """To the weights, by anyone."""
        writes_to, parameters = private_torch.writes_to, [p for p, _, _ in self.masters()]
        shards = [private_fsdp.shard_of(p) for p in parameters if isinstance(p, DTensor)]
        return sum(map(writes_to, (*parameters, *shards)))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._spent = {}
        super().zero_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is None:
            if self._awaits_scale and not self._was_scaled:
                raise RuntimeError("in fp16, call optimizer.scale(loss).backward()")
            self._awaits_scale = self._was_scaled = False
            self._step()
        elif self.loss_scale.dynamic:
            raise RuntimeError("in fp16 the optimizer takes no closure, as torch's GradScaler")
        else:
            loss = self.inner.step(lambda: self._evaluate(closure))
        for parameter, _, _ in self.masters():
            if (gradient := parameter.grad) is not None:
                self._spent[parameter] = weakref.ref(gradient), private_torch.writes_to(gradient)
        self._own_writes = self._count_writes()
        return loss

    def _update(self, factor: Tensor | None) -> None:
        if adam.can_step_shards(self.inner):
            adam.step_shards(self.inner, factor)
            self._step_without_weights()
        else:
            super()._update(factor)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The inner optimizer may call a closure any number of times."""
        loss = closure()
        self._finish_gradients()
        with torch.no_grad():
            self._scale_gradients(self._gradient_factor())
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with the trained weights and the loss scale."""
        state_dict = self.inner.state_dict()
        weights = {}
        for index, (parameter, _, _) in enumerate(self.masters()):
            if parameter.requires_grad or parameter in self.state:
                weights[index] = parameter.detach()
        return state_dict | {"weights": weights, "loss_scale": self.loss_scale.state}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the trained weights too, unless the program has loaded or edited weights since
        the last step. It first checks everything."""
        _end_loans(self._units)
        restores_weights = self._own_writes == self._count_writes()
        if is_flat := "masters" in state_dict:
            if self._flat_state is None:
                raise CheckpointError("the state was saved without tensor or pipeline parallelism")
            restores_weights = True  # the model's own state dict of that time lacks their digits
            state_dict = self._flat_state.convert(state_dict)
        sizes = [len(group["params"]) for group in self.param_groups]
        if sizes != [len(group["params"]) for group in state_dict["param_groups"]]:
            raise CheckpointError("the state is of another model, or of other parameter groups")
        if any(group.keys() <= {"params", "param_names"} for group in state_dict["param_groups"]):
            raise CheckpointError(
                "the state's groups have lost their settings. Under a pipeline, give torch's "
                "get_state_dict and set_state_dict the option flatten_optimizer_state_dict"
            )
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = dict(zip(keys, (p for p, _, _ in self.masters()), strict=True))
        weights = {}
        for key, saved in state_dict.get("weights", {}).items():
            weights[parameters[key]] = _fitted(saved, parameters[key])
            if saved.shape != parameters[key].shape:
                raise CheckpointError("the state is of another model")
        state = dict(state_dict["state"])
        for key in state.keys() & parameters.keys():
            state[key] = {name: _fitted(v, parameters[key]) for name, v in state[key].items()}
        for units in self._units:
            units.release_all()
        ours = ("weights", "loss_scale")
        inner_part = {key: value for key, value in state_dict.items() if key not in ours}
        self.inner.load_state_dict(inner_part | {"state": state})
        if restores_weights:
            for parameter, saved in weights.items():
                parameter.copy_(saved)
            self._own_writes = self._count_writes()
        elif not all(local(p).equal(local(saved).to(local(p))) for p, saved in weights.items()):
            warnings.warn(
                "the model keeps the weights that you gave it, which are not those of this "
                "optimizer state. To resume with the state's, load no others before it",
                stacklevel=3,
            )
        self._unrounded = weights if is_flat else {}
        self.loss_scale.restore(state_dict.get("loss_scale"))


def _end_loans(units: Sequence[FsdpScheduler | StockHooks]) -> None:
    for own in units:
        own.end_loans()


def _fitted(value: Any, parameter: Tensor) -> Any:
    """A saved value for the parameter, on its mesh. A file has its own copy of the mesh."""
    if not isinstance(value, Tensor) or not isinstance(parameter, DTensor):
        return value
    if not isinstance(value, DTensor):
        is_per_weight = value.dim() > 0 and value.shape == parameter.shape
        return shard_like(parameter, value) if is_per_weight else value
    mesh, own = value.device_mesh, parameter.device_mesh
    is_elsewhere = list(mesh.get_coordinate() or ()) != list(own.get_coordinate() or ())
    is_other_stage = placement.of(parameter) is not None and not mesh.mesh.equal(own.mesh)
    if mesh.shape != own.shape or is_elsewhere or is_other_stage:
        raise CheckpointError(
            f"this is rank {own.get_rank()} of {own.size()}, and another rank saved the state"
        )
    shard = private_fsdp.shard_of(value)
    fitted = DTensor.from_local(
        shard, own, value.placements, shape=value.shape, stride=value.stride()
    )
    if value.shape == parameter.shape and value.placements != parameter.placements:
        # A stack that is now sharded by rows may have been saved as whole matrices.
        return shard_like(parameter, fitted.full_tensor())
    return fitted.to(parameter.device)


def follow_parameters(
    optimizer: torch.optim.Optimizer, replacements: Mapping[Tensor, nn.Parameter]
) -> None:
    """Gives an optimizer the sharded parameters, wherever it holds one, and shards their state."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and parameter in replacements:
            sharded = replacements[parameter]
            for name, value in state.items():
                if is_per_weight(name, value, parameter):
                    value = value.to(sharded.dtype) if value.is_floating_point() else value  # noqa: PLW2901
                    state[name] = shard_like(sharded, value)  # type: ignore[arg-type]
    _replace_within(optimizer, replacements, set())


def refuse_other_optimizers(replacements: Mapping[Tensor, nn.Parameter]) -> None:
    """A second optimizer that was made before the sharding, as AdamW beside Muon may be, has the
    former parameters, and would silently train nothing."""
    if not replacements:
        return
    _FORMER.update(dict.fromkeys(replacements))
    seen: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def before_step(optimizer: torch.optim.Optimizer, *_arguments: object) -> None:
        if optimizer in seen:
            return
        if any(own in _FORMER for group in optimizer.param_groups for own in group["params"]):
            raise TuningError(
                f"this {type(optimizer).__name__} has parameters from before the sharding. Pass "
                "all your optimizers to fully_shard, as a list, and step the one that it returns"
            )
        seen.add(optimizer)

    hook = register_optimizer_step_pre_hook(before_step)
    weakref.finalize(next(iter(replacements.values())), hook.remove)


def is_per_weight(name: str, value: object, parameter: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == parameter.shape and name != "step"


def _replace_within(value: Any, replacements: Mapping[Tensor, Tensor], seen: set[int]) -> Any:
    """An optimizer may wrap others, or keep tables of its own beside its groups."""
    if isinstance(value, Tensor):
        return replacements.get(value, value)
    if type(value) is tuple:
        return tuple(_replace_within(member, replacements, seen) for member in value)
    if id(value) in seen:
        return value
    seen.add(id(value))
    if isinstance(value, torch.optim.Optimizer):
        _replace_within(vars(value), replacements, seen)
    elif isinstance(value, list):
        value[:] = [_replace_within(member, replacements, seen) for member in value]
    elif isinstance(value, dict):
        items = [_replace_within(item, replacements, seen) for item in value.items()]
        value.clear()
        value.update(items)
    return value
