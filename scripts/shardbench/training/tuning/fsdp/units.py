"""FSDP2's gathers, releases and reductions, for a few blocks at a time.

FSDP2 shards the parameters, and its state dicts and its setters stay. Only its hooks are replaced.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import FSDPModule, UnshardHandle

from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.tuning import scheduler
from shardbench.training.tuning.backward_hooks import tensors_in
from shardbench.training.tuning.fsdp.collectives import FsdpBundle, FsdpReducer, SideStream
from shardbench.training.tuning.fsdp.weight import Loan, Ranks, Weight, places_of


class FsdpUnit(scheduler.GatherUnit):
    def __init__(
        self,
        modules: Sequence[nn.Module],
        weights: Sequence[Weight],
        settings: private_fsdp.ModuleSettings,
        stream: SideStream,
        reducer: FsdpReducer,
    ) -> None:
        super().__init__(modules)
        self._settings, self._reducer = settings, reducer
        alike = defaultdict(list)
        for weight in weights:
            alike[weight.dtype, weight.ranks, weight.is_by_rows].append(weight)
        self._bundles = [FsdpBundle(same, stream) for same in alike.values()]
        self.weights = [weight for bundle in self._bundles for weight in bundle.weights]
        self.memory = [bundle.memory for bundle in self._bundles]
        self.is_unsharded = self._is_shown = False
        self._loan: Loan | None = None
        self.writes_when_gathered: int | None = None
        """The count of writes to the shards. None unless it may stay unsharded."""

    def make_unsharded_parameters(self) -> None:
        """Once its memory has a place."""
        for bundle in self._bundles:
            for weight, memory in zip(bundle.weights, bundle.memory.unsharded, strict=True):
                weight.place_in(memory)

    def stays_unsharded(self, after_backward: bool) -> bool:
        if self.takes_turns:
            return False
        if after_backward:
            return not self._settings.reshards_after_backward
        return self._settings.mesh_after_forward is None

    def prefetch(self) -> None:
        if not self.is_unsharded:
            for bundle in self._bundles:
                bundle.start()

    def forget_prefetch(self) -> None:
        for bundle in self._bundles:
            bundle.forget()

    def gather(self) -> None:
        if self._is_shown:
            return
        self.end_loan()
        if not self.is_unsharded:
            for bundle in self._bundles:
                bundle.finish()
            self.is_unsharded = True
            may_stay = self.stays_unsharded(True) or self.stays_unsharded(False)
            self.writes_when_gathered = self._count_writes() if may_stay else None
        for weight in self.weights:
            weight.show()
        self._is_shown = True

    def _count_writes(self) -> int:
        writes_to = private_torch.writes_to
        return sum(writes_to(w.shard()) + writes_to(w.sharded) for w in self.weights)

    def is_up_to_date(self) -> bool:
        """Only a unit that the user has asked to stay unsharded is trusted to be."""
        self.end_loan()
        writes = self.writes_when_gathered
        return writes is not None and writes == self._count_writes()

    def pause(self) -> None:
        if self._is_shown:
            for weight in self.weights:
                weight.put(weight.sharded)
            self._is_shown = False

    def lend(self, compares_values: bool, as_parameters: bool = False) -> None:
        """Leaves the unsharded weights with the program, until the next pass or release."""
        self.end_loan()
        self.pause()
        weights = [weight for weight in self.weights if weight.may_be_lent]
        lent = [weight.unsharded for weight in weights]
        extents = [words for memory in self.memory for words in memory.words]
        words = [own for own, of in zip(extents, self.weights, strict=True) if of.may_be_lent]
        if self.takes_turns:
            words = [extent.clone() for extent in words]
            for index, unsharded in enumerate(lent):
                copy = words[index].view(unsharded.dtype)[: unsharded.numel()].view(unsharded.shape)
                lent[index] = nn.Parameter(copy, unsharded.requires_grad)
            self.release()
        self._loan = Loan(weights, lent, words if compares_values else [])
        if as_parameters:  # `parameters()` gives them too
            for weight, tensor in zip(weights, lent, strict=True):
                weight.put(tensor)

    def end_loan(self) -> None:
        loan, self._loan = self._loan, None
        if loan:
            loan.end()

    def release(self) -> None:
        self.end_loan()
        self.pause()
        if self.is_unsharded:
            self.is_unsharded = False
            for memory in self.memory:
                memory.free()

    def has_gradients(self) -> bool:
        reduces = self._settings.reduces
        return any(w.unsharded.grad is not None or (w.is_held and reduces) for w in self.weights)

    def reduce(self) -> None:
        trained = [[own for own in bundle.weights if own.is_trained] for bundle in self._bundles]
        if not self._settings.reduces:
            for weight in chain(*trained):
                weight.hold_gradient()
        elif any(trained):
            self._reducer.reduce(filter(None, trained), self._settings)


class FsdpScheduler(scheduler.Scheduler[FsdpUnit]):
    """As under FSDP2, all that is in no block is one unit, the root."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        dtypes: Mapping[nn.Parameter, torch.dtype],
        ranks: Ranks,
        fixed_addresses: bool,
    ) -> None:
        """Of a model that FSDP2 has sharded. `dtypes` has each parameter's dtype in the passes."""
        self._reducer: FsdpReducer = FsdpReducer(ranks)
        self.before_gradients: Callable[[], None] = lambda: None
        """Called before any pass that may lead to gradients."""
        new_unit = partial(FsdpUnit, stream=SideStream(ranks.device), reducer=self._reducer)
        reduce_dtype = private_fsdp.ModuleSettings(model).reduce_dtype
        weights = {
            parameter: Weight(places, dtypes[parameter], reduce_dtype, ranks)
            for parameter, places in places_of(model).items()
        }
        stack = []
        for group, parameters in structure.group_parameters(model, blocks):
            if parameters:
                # A block that shares a weight has no settings of its own.
                owner = next((block for block in group if isinstance(block, FSDPModule)), model)
                members = [weights.pop(parameter) for parameter in parameters]
                stack.append(new_unit(group, members, private_fsdp.ModuleSettings(owner)))
        users = structure.users(model, blocks, weights)
        self._root = new_unit(users, list(weights.values()), private_fsdp.ModuleSettings(model))
        scheduler.place(stack, ranks.device, fixed_addresses)
        scheduler.place([self._root], ranks.device, fixed_addresses=False)
        super().__init__(model, stack, [self._root], prefetches=True)
        for unit in self._units:
            unit.make_unsharded_parameters()
            for module in unit.modules:
                module.register_state_dict_pre_hook(partial(self._reshard, [unit]))
                module.register_load_state_dict_pre_hook(partial(self._reshard, [unit]))
        for module in model.modules():
            if not isinstance(module, FSDPModule):
                continue
            units = [unit for unit in self._units if module in unit.modules]
            before = partial(self.before_call, module, units)
            after = partial(self.after_call, module)
            private_fsdp.replace_hooks(module, before, after, self.end_backward)
            vars(module)["reshard"] = partial(self._reshard, units)
            vars(module)["unshard"] = partial(self._unshard, units)

    def _reshard(self, units: Sequence[FsdpUnit], *_hook_arguments: object) -> None:
        for unit in units:
            unit.forget_prefetch()
            unit.release()

    def _unshard(self, units: Sequence[FsdpUnit], async_op: bool = False) -> UnshardHandle | None:
        if self._outermost is None and not self._in_backward:  # else the pass gathers what it needs
            self._leave()
            self._forget_prefetches()
            for unit in units:
                if not unit.is_up_to_date():
                    unit.release()
                unit.gather()
                unit.lend(compares_values=True, as_parameters=True)
        return UnshardHandle() if async_op else None

    def _begin_forward(self) -> None:
        super()._begin_forward()
        for unit in self._units:
            if not unit.is_up_to_date():
                self._release(unit)
        if self._expects_backward:
            self.before_gradients()

    def _end_forward(self) -> None:
        super()._end_forward()
        trains = self._expects_backward and self._model.training
        for unit in self._units:
            if not trains:  # the program may now write to the shards in any way
                unit.writes_when_gathered = None
            if unit.is_unsharded and (
                unit is self._root or unit.stays_unsharded(after_backward=False)
            ):
                unit.lend(compares_values=not trains)
            else:
                unit.pause()

    def _begin_backward(self) -> None:
        self.before_gradients()
        super()._begin_backward()
        if self._root.is_unsharded:  # on every rank, whichever of its modules each has used
            self._root.gather()
            self._reached.add(self._root)

    def _abandon_backward(self) -> None:
        super()._abandon_backward()
        self._reducer.abandon()
        for unit in self._units:
            for weight in unit.weights:
                weight.unsharded.grad = None

    def end_loans(self) -> None:
        """Afterwards the shards have all that the program has written to unsharded weights."""
        for unit in self._units:
            unit.end_loan()

    def before_update(self) -> None:
        if self._in_backward and not private_torch.in_backward():
            self._abandon_backward()
        self.end_backward()  # for gradients of lent weights, which no hook has seen
        self.release_all()


class StockHooks:
    """What the optimizer has in place of a scheduler, where FSDP2 keeps its own hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self.before_gradients: Callable[[], None] = lambda: None
        model.register_forward_hook(self._after_forward)

    def _after_forward(self, _model: nn.Module, _args: object, output: object) -> None:
        outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
        register_multi_grad_hook(outputs, lambda _: self.before_gradients(), mode="any")

    def release_all(self) -> None:
        for module in self._modules:
            module.reshard()

    end_loans = before_update = release_all
