"""ZeRO-3's gathers, releases and reductions, for a few blocks at a time.

DeepSpeed's partitions, optimizer and checkpoints stay as they are. Only its hooks are replaced.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import Tensor, nn

from shardbench.training.contract import structure
from shardbench.training.internals import private_deepspeed, private_zero
from shardbench.training.tuning import patches, scheduler
from shardbench.training.tuning.compiling import never_compiled
from shardbench.training.tuning.zero.collectives import ZeroBundle, ZeroReducer
from shardbench.training.tuning.zero.configuration import Limits


class ZeroUnit(scheduler.GatherUnit):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        parameters: Sequence[Any],
        engine: Any,
        reducer: ZeroReducer,
    ) -> None:
        super().__init__(modules)
        zero, self._reducer = engine.optimizer, reducer
        self.size = sum(map(structure.full_size, parameters))
        optimized = private_zero.gradient_partitions(zero)
        self._trained = [parameter for parameter in parameters if parameter.ds_id in optimized]
        self.stays_for_backward = True
        """Whether it stays unsharded from the forward pass until the backward pass."""
        by_kind = defaultdict(list)
        for parameter in parameters:
            by_kind[parameter.ds_persist, parameter.dtype].append(parameter)
        self._bundles: list[ZeroBundle] = []
        self.persistent: list[ZeroBundle] = []
        """The small parameters, which DeepSpeed too gathers only once in a step."""
        for (persists, _), members in by_kind.items():
            bundle = ZeroBundle(members, zero.dp_process_group, engine.device)
            if persists:
                self.persistent.append(bundle)
            else:
                self._bundles.append(bundle)
            if bundle.memory and persists:
                memory = torch.empty(bundle.memory.nbytes, dtype=torch.uint8, device=engine.device)
                bundle.memory.place_in(memory, keep=True)
            elif bundle.memory:
                self.memory.append(bundle.memory)
        self.all_bundles = self.persistent + self._bundles

    def stays_unsharded(self, after_backward: bool) -> bool:
        return self.stays_for_backward and not after_backward

    def prefetch(self) -> None:
        for bundle in self._bundles:
            bundle.start()

    def forget_prefetch(self) -> None:
        for bundle in self._bundles:
            bundle.forget_prefetch()

    def gather(self) -> None:
        for bundle in self.all_bundles:
            bundle.gather()

    def pause(self) -> None:
        """Under ZeRO-3 an unsharded parameter is the same object as a sharded one."""

    def release(self) -> None:
        for bundle in self._bundles:
            bundle.release()

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._trained)

    def reduce(self) -> None:
        self._reducer.reduce(self._trained)


class _OwnNode(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, output: Tensor) -> Tensor:
        detached: Tensor = torch.ops.aten.detach.default(output)  # logits stay deferred
        return detached

    @staticmethod
    def backward(_ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


@never_compiled
def _separate_outputs(_model: nn.Module, _args: object, output: object) -> object:
    """For `loss.backward()`, the engine divides the gradient of each of the model's outputs by the
    number of micro-batches. So none may lie behind another, as the logits do behind the loss."""
    return apply_to_tensors_only(_OwnNode.apply, output) if torch.is_grad_enabled() else None


class ZeroScheduler(scheduler.Scheduler[ZeroUnit]):
    def __init__(self, engine: Any, blocks: Sequence[nn.Module], fixed_addresses: bool) -> None:
        model, limits = engine.module, Limits(engine)
        self._zero = zero = engine.optimizer
        self._reducer: ZeroReducer = ZeroReducer(zero, limits.overlaps)
        stack, others = _find_units(engine, blocks, limits, self._reducer)
        scheduler.place(stack, engine.device, fixed_addresses)
        scheduler.place(others, engine.device, fixed_addresses=False)
        self._persistent = [bundle for unit in stack + others for bundle in unit.persistent]
        self._parameters = list(model.parameters())
        self._has_reduced_the_head = False

        private_zero.remove_module_hooks(zero, list(model.modules()))
        private_zero.leave_gradients_to_us(zero)
        zero.persistent_parameters = []  # or DeepSpeed would gather them too
        super().__init__(model, stack, others, limits.prefetches)
        self._patches = patches.of(model)
        self._patches.add_hook(model.register_forward_hook(_separate_outputs))
        self._patches.wrap_forward(model, self._leave_if_replaced)
        self._patches.on_removal(self._release_everything)
        private_deepspeed.call_after_backward(engine, self.end_backward)
        private_deepspeed.replace(zero, "step", self._step)
        # DeepSpeed's way to release all: for a step, a save or a load, and to offload its states.
        offload = zero.parameter_offload
        private_deepspeed.replace(offload, "partition_all_parameters", self._partition_all)

    def before_call(self, module: nn.Module, units: Sequence[ZeroUnit]) -> None:
        if module is not self._model or private_zero.is_in_charge(self._zero):
            super().before_call(module, units)

    def _leave_if_replaced(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`deepspeed.initialize` may have given the model a new engine. No hook can see to this,
        since torch fails if one hook removes another."""
        if not private_zero.is_in_charge(self._zero):
            self._patches.remove()
        return forward(*args, **kwargs)

    def _reach(self, unit: ZeroUnit) -> None:
        if self._in_backward and not self._has_reduced_the_head and unit in self._in_stack:
            self._has_reduced_the_head = True
            for other in self._others:
                if other.has_gradients():
                    self._reduce(other)
        super()._reach(unit)

    def _begin_backward(self) -> None:
        self._has_reduced_the_head = False
        super()._begin_backward()

    def _end_forward(self) -> None:
        super()._end_forward()
        if not self._expects_backward:
            for unit in self._others:
                self._release(unit)

    def _release_everything(self) -> None:
        self.release_all()
        for bundle in self._persistent:
            bundle.release()
        for unit in self._units:
            for bundle in unit.all_bundles:
                bundle.forget_views()

    def _partition_all(self, partition_all: Callable[[], None]) -> None:
        self._release_everything()
        # It takes milliseconds, and is needed only for what DeepSpeed has gathered itself.
        if any(p.ds_status is not ZeroParamStatus.NOT_AVAILABLE for p in self._parameters):
            partition_all()

    def _step(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._patches.are_removed:
            raise RuntimeError("this engine has been destroyed, or its model has a later engine")
        step(*args, **kwargs)
        for bundle in self._persistent:
            bundle.start()
        for bundle in self._persistent:
            bundle.gather()


def _find_units(
    engine: Any, blocks: Sequence[nn.Module], limits: Limits, reducer: ZeroReducer
) -> tuple[list[ZeroUnit], list[ZeroUnit]]:
    """The units of blocks in their order, and the others."""
    holders = structure.holders(engine.module, blocks)
    stack = []
    for group, parameters in structure.group_parameters(
        engine.module, blocks, limits.unit_parameters
    ):
        stack.append(ZeroUnit(group, parameters, engine, reducer))
        for parameter in parameters:
            del holders[parameter]
    by_holders = defaultdict(list)
    for parameter, modules in holders.items():
        by_holders[tuple(modules)].append(parameter)
    others = [ZeroUnit(modules, held, engine, reducer) for modules, held in by_holders.items()]
    # A unit is kept if few enough parameters run after it. The largest other stands for the head.
    parameters_after = max((unit.size for unit in others), default=0)
    for unit in reversed(stack):
        unit.stays_for_backward = parameters_after < limits.kept_parameters
        parameters_after += unit.size
    return stack, others
