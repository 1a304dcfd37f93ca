"""When to gather, release and reduce sharded parameters, under ZeRO-3 and FSDP2 alike.

Both engines do this for each parameter, which at small micro-batches takes Python longer than the
GPU takes to compute. Here it is done for a unit of a few blocks at a time. One unit of the stack
is in use while the next is on its way. What lies outside the blocks, or is shared between them,
stays unsharded from its first use until the backward pass ends.

Nothing depends on the order of the calls. A block may be skipped, repeated, recomputed or called
by itself, and any passes may come between a forward pass and its backward pass.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from shardbench.training.internals import private_torch
from shardbench.training.tuning import backward_hooks, blocks, patches
from shardbench.training.tuning.compiling import never_compiled

ALIGNMENT = 16
"""In bytes. A compiled block takes every weight to be aligned as the first block's was."""


class Gathered:
    """The memory into which several parameters are gathered with one collective.

    Each parameter has `ranks` equal shards, which lie end to end, the last ones with padding.
    """

    def __init__(
        self, shapes: Sequence[torch.Size], sizes: Sequence[int], dtype: torch.dtype, ranks: int
    ) -> None:
        """`sizes` has the number of elements in one shard of each parameter."""
        self._shapes, self._dtype, self._ranks = shapes, dtype, ranks
        self.sizes = list(sizes)
        unaligned = [size * ranks * dtype.itemsize for size in sizes]
        self._extents = [nbytes + -nbytes % ALIGNMENT for nbytes in unaligned]
        self.nbytes = sum(self._extents)
        self._storage: torch.UntypedStorage | None = None
        self._keeps_memory = False
        # Three views of each parameter's memory.
        self.words: list[Tensor] = []
        """As 64-bit integers, with the padding."""
        self.rows: list[Tensor] = []
        """[ranks, size]"""
        self.unsharded: list[Tensor] = []
        """In its own shape."""

    def place_in(self, memory: Tensor, keep: bool) -> None:
        """`memory` has `nbytes` bytes. Unless it is kept, `free` empties its storage.

        Autograd's views of the weights share that storage, so they shrink and grow with it.
        """
        self._storage, self._keeps_memory = memory.untyped_storage(), keep
        extents = memory.split(self._extents)
        for extent, shape, size in zip(extents, self._shapes, self.sizes, strict=True):
            padded = extent.view(self._dtype)[: self._ranks * size]
            self.words.append(extent.view(torch.int64))
            self.rows.append(padded.view(self._ranks, size))
            self.unsharded.append(padded[: shape.numel()].view(shape))
        self.free()

    def allocate(self) -> None:
        assert self._storage is not None
        if not self._storage.nbytes():
            self._storage.resize_(self.nbytes)

    def copy_from(self, by_rank: Tensor) -> None:
        """`by_rank` is the output of an all-gather: [ranks, sum(sizes)]."""
        torch.split_with_sizes_copy(by_rank, self.sizes, dim=1, out=self.rows)

    def free(self) -> None:
        if self._storage is not None and not self._keeps_memory:
            self._storage.resize_(0)


class GatherUnit(ABC):
    """Parameters that some modules need unsharded whenever they run."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = modules
        self.memory: list[Gathered] = []
        self.takes_turns = False
        """Whether it is gathered into memory that other units use too."""

    @abstractmethod
    def stays_unsharded(self, after_backward: bool) -> bool:
        """After a backward pass, or else between a forward pass and its backward pass."""

    @abstractmethod
    def prefetch(self) -> None: ...

    @abstractmethod
    def forget_prefetch(self) -> None:
        """The weights may change before it would be used."""

    @abstractmethod
    def gather(self) -> None:
        """Makes its modules ready to run. It is cheap if they are."""

    @abstractmethod
    def pause(self) -> None:
        """Its modules are done for now, and it stays unsharded."""

    @abstractmethod
    def release(self) -> None: ...

    @abstractmethod
    def has_gradients(self) -> bool: ...

    @abstractmethod
    def reduce(self) -> None:
        """Takes its parameters' gradients, and starts to reduce them."""


def place(units: Sequence[GatherUnit], device: torch.device, fixed_addresses: bool) -> None:
    """Gives the units their memory. CUDA graphs need it at fixed addresses.

    The units that do not stay unsharded then take turns in one buffer, of the size of the largest.
    """
    allocate = partial(torch.empty, dtype=torch.uint8, device=device)
    largest = 0
    for unit in units:
        unit.takes_turns = fixed_addresses and not unit.stays_unsharded(after_backward=False)
        if unit.takes_turns:
            largest = max(largest, sum(gathered.nbytes for gathered in unit.memory))
    shared = allocate(largest)
    for unit in units:
        start = 0
        for gathered in unit.memory:
            if unit.takes_turns:
                gathered.place_in(shared[start : start + gathered.nbytes], keep=True)
                start += gathered.nbytes
            else:
                gathered.place_in(allocate(gathered.nbytes), keep=fixed_addresses)


_Unit = TypeVar("_Unit", bound=GatherUnit)


class Scheduler(Generic[_Unit]):
    _reducer: Any
    """A subclass's own. After its `wait`, the shards have the gradients that it was given."""

    def __init__(
        self, model: nn.Module, stack: list[_Unit], others: list[_Unit], prefetches: bool
    ) -> None:
        """`stack` has the units of blocks, in their order."""
        self._model, self._stack, self._others = model, stack, others
        self._units = stack + others
        self._in_stack = set(stack)
        self._next: dict[tuple[_Unit, bool], _Unit] = {}
        """What to prefetch, by the unit that is entered and whether that is in a backward pass."""
        for earlier, later in pairwise(stack if prefetches else []):
            self._next[earlier, False], self._next[later, True] = later, earlier

        self._outermost: nn.Module | None = None
        """The module whose call is the forward pass that is under way."""
        self._expects_backward = False
        self._in_backward = False
        self._current: _Unit | None = None
        self._current_is_in_backward = False
        self._needed: set[_Unit] = set()
        """Those of the others that the backward pass of some forward pass may read."""
        self._reached: set[_Unit] = set()
        """The units that the backward pass has come to since they were last reduced."""
        self._gap: tuple[int, Callable[[Any], None]] | None = None
        """From the end of a block to the next call, the model's own code can read the weights of
        that block's unit. The first autograd node of that time, and the unit's hook."""
        self._nodes_in_gaps: dict[int, Callable[[Any], None]] = {}
        self._has_second_order_graph = False
        """A backward pass with `create_graph` saves weights in nodes that have no hooks."""

        units_of: dict[nn.Module, list[_Unit]] = defaultdict(list)
        in_stack = {module for unit in stack for module in unit.modules}
        for module in model.modules():  # a pass may begin at any module around the blocks
            if module is model or not in_stack.isdisjoint(module.modules()):
                units_of[module] = []
        for unit in self._units:
            for module in unit.modules:
                units_of[module].append(unit)
        for module, units in units_of.items():
            self._hook(module, units)

    def _hook(self, module: nn.Module, units: list[_Unit]) -> None:
        first_node, is_a_block = 0, bool(self._in_stack.intersection(units))

        def reach() -> None:
            if self._outermost is None and not self._in_backward and private_torch.in_backward():
                self._begin_backward()
            for unit in units:
                self._reach(unit)

        def before_node(_gradients: object) -> None:
            if torch.is_grad_enabled():
                if any(unit.takes_turns for unit in self._stack):
                    raise RuntimeError(
                        "a backward pass with create_graph=True needs every block's weights at "
                        "once, and blocks that are not compiled. Tune the model with compile=False"
                    )
                self._has_second_order_graph = True
            reach()

        @never_compiled
        def before(_module: nn.Module, _args: object) -> None:
            nonlocal first_node
            first_node = private_torch.next_node_number()
            self._close_gap()
            self.before_call(module, units)

        @never_compiled
        def after(_module: nn.Module, _args: object, output: object) -> None:
            # The model may have used the others' weights itself, as for a tied head.
            if (units or module is self._outermost) and torch.is_grad_enabled():
                backward_hooks.before_gradient_of(output, first_node, before_node)
            if module is self._outermost:
                self._close_gap()
                if self._nodes_in_gaps:
                    backward_hooks.before_nodes(output, self._nodes_in_gaps)
            elif is_a_block and self._outermost is not None and torch.is_grad_enabled():
                self._gap = private_torch.next_node_number(), before_node
            self.after_call(module)

        model_patches = patches.of(self._model)
        model_patches.add_hook(module.register_forward_pre_hook(before, prepend=True))
        model_patches.add_hook(module.register_forward_hook(after, prepend=True, always_call=True))
        if is_a_block:
            model_patches.wrap_forward(module, partial(_run_block, module, reach))

    def _close_gap(self) -> None:
        if self._gap:
            first_node, hook = self._gap
            numbers = range(first_node, private_torch.next_node_number())
            self._nodes_in_gaps |= dict.fromkeys(numbers, hook)
            self._gap = None

    def before_call(self, module: nn.Module, units: Sequence[_Unit]) -> None:
        if not private_torch.in_backward():
            # The model's own call also starts afresh after a pass that Ctrl-C has cut short.
            if self._outermost is None or module is self._model:
                self._begin_forward()
                self._outermost = module
        elif self._outermost is None and not self._in_backward:  # it is being recomputed
            self._begin_backward()
        for unit in units:
            self._use(unit)

    def after_call(self, module: nn.Module) -> None:
        if module is self._outermost:
            self._outermost = None
            self._end_forward()

    def _use(self, unit: _Unit) -> None:
        if unit not in self._in_stack:
            unit.gather()
            if self._expects_backward:
                self._needed.add(unit)
            return
        is_new = unit is not self._current or self._current_is_in_backward != self._in_backward
        if unit is not self._current:
            self._leave()
        self._current, self._current_is_in_backward = unit, self._in_backward
        unit.gather()
        if is_new and (following := self._next.get((unit, self._in_backward))):
            following.prefetch()

    def _reach(self, unit: _Unit) -> None:
        """Autograd takes later nodes first, so by now it has finished the units that ran later."""
        if unit in self._reached and (unit is self._current or unit not in self._in_stack):
            return
        self._use(unit)
        # Otherwise the model takes a derivative within its forward pass.
        if self._outermost is None and private_torch.in_backward():
            self._reached.add(unit)

    def _leave(self) -> None:
        unit, self._current = self._current, None
        if unit is None:
            return
        if unit in self._reached:
            self._reduce(unit)
            stays = unit.stays_unsharded(after_backward=True)
        else:
            stays = self._expects_backward and unit.stays_unsharded(after_backward=False)
        if stays:
            unit.pause()
        else:
            self._release(unit)

    def _reduce(self, unit: _Unit) -> None:
        self._reached.discard(unit)
        unit.reduce()

    def _release(self, unit: _Unit) -> None:
        if self._has_second_order_graph:
            unit.pause()
        else:
            unit.release()

    def _begin_forward(self) -> None:
        if self._in_backward:
            self._abandon_backward()
        self._leave()
        self._forget_prefetches()
        self._nodes_in_gaps = {}
        self._expects_backward = torch.is_grad_enabled()

    def _end_forward(self) -> None:
        """The last unit stays current, since the backward pass begins with it."""
        if not self._expects_backward:
            self._leave()
            self._forget_prefetches()
            for unit in self._stack:
                self._release(unit)

    def _begin_backward(self) -> None:
        self._in_backward = True
        private_torch.call_after_backward(self.end_backward)
        for unit in self._others:
            if unit in self._needed:
                unit.gather()

    def _abandon_backward(self) -> None:
        """An error has ended the last backward pass."""
        self._in_backward = False
        self._reached.clear()

    def end_backward(self) -> None:
        """Afterwards every gradient is in its shard."""
        # Autograd runs its last calls in the mode of the pass.
        builds_graph = private_torch.in_backward() and torch.is_grad_enabled()
        if self._in_backward and not builds_graph:
            self._has_second_order_graph = False
        self._leave()
        self._in_backward = False
        for unit in self._units:
            if unit in self._reached or unit.has_gradients():
                self._reduce(unit)
        self._reducer.wait()
        self._forget_prefetches()
        for unit in self._units:
            if unit.stays_unsharded(after_backward=True):
                unit.pause()
            else:
                self._release(unit)

    def _forget_prefetches(self) -> None:
        for unit in self._stack:
            unit.forget_prefetch()

    def release_all(self) -> None:
        """For when the shards are about to change, so that no gathered copy may live on."""
        self._current = self._outermost = None
        self._has_second_order_graph = False
        self._forget_prefetches()
        for unit in self._units:
            unit.release()


def _run_block(
    block: nn.Module,
    reach: Callable[[], None],
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A block that is one compiled graph is one node of autograd, so its output's hook is enough.

    That saves a call of Python for each saved tensor.
    """
    if not torch.is_grad_enabled() or not private_torch.saved_tensors_hooks_are_allowed():
        return forward(*args, **kwargs)
    is_recomputed = private_torch.saved_tensors_hooks_in_force() is not None
    if blocks.is_one_graph(block, args, kwargs) and not is_recomputed:
        return forward(*args, **kwargs)
    with backward_hooks.around_saved_tensors(reach):
        return forward(*args, **kwargs)
