"""Lets the model's owner read and change its parameters between the engine's calls.

When `step` returns, updates are still running and later weights may already be on their way to the
device. To wait for them in every step would cost most of the overlap. So between calls each
parameter has a class that notices its first use, and only then waits. The next call takes over
whatever has been written to it. A tensor that shares its memory, as a state dict's does, cannot
notice its use. So for as long as such a tensor lives, every call ends with the wait.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

from shardbench.training.contract import watched
from shardbench.training.internals.private_torch import tree_leaves
from shardbench.training.mobius.slabs import Slab
from shardbench.training.mobius.trainer import StreamingTrainer


class _Guarded(nn.Parameter):
    access: ClassVar["Access"]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = watched.name_of(function)
        for value in tree_leaves([args, kwargs]):
            if isinstance(value, _Guarded):
                value.access.before_use(value, name)
        return super().__torch_function__(function, types, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self.access.before_use(self, "clone")
        return self.__deepcopy__(memo)  # which is now that of a plain parameter


def wait_for_other_engines(model: nn.Module) -> None:
    for parameter in model.parameters():
        if isinstance(parameter, _Guarded):
            parameter.access.before_use(parameter, "data")


class Wide(NamedTuple):
    """A parameter that keeps its own type outside the passes."""

    dtype: torch.dtype
    frozen_values: Tensor | None
    only_when_saved: bool
    """If the rest of the model takes the type of the passes, its code could not run with it."""


def wide_weights(model: Any, dtype: torch.dtype) -> dict[Tensor, Wide]:
    """An adapter's, and any that the model holds in more bits than most, such as a router's."""
    is_adapted = hasattr(model, "peft_config")
    parameters = list(model.parameters())
    if is_adapted:  # the frozen base decides, though its adapter may have more weights than it
        parameters = [p for p in parameters if not p.requires_grad] or parameters
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    usual = max(sizes, key=sizes.__getitem__)

    # PEFT's layers cast their inputs, but a copy of a whole module or a base's bias does not.
    prefix = getattr(getattr(model, "base_model", None), "prefix", "lora_")
    found: dict[Tensor, Wide] = {}
    for name, parameter in model.named_parameters():
        is_special = parameter.dtype != usual or (is_adapted and parameter.requires_grad)
        if is_special and parameter.itemsize > dtype.itemsize:
            values = None if parameter.requires_grad else parameter.detach()
            only_when_saved = parameter.dtype == usual and prefix not in name
            found[parameter] = Wide(parameter.dtype, values, only_when_saved)
    return found


class Access:
    def __init__(
        self, trainer: StreamingTrainer, dtype: torch.dtype, wide: Mapping[Tensor, Wide]
    ) -> None:
        """`wide` is from `wide_weights`, before the trainer took the model over."""
        self._trainer, self._dtype, self._wide = trainer, dtype, dict(wide)
        self._shown_wide = {p for p, own in wide.items() if not own.only_when_saved}
        self._places: dict[Tensor, tuple[Slab, int]] = {}
        for slab in trainer.slabs:
            for index, parameter in enumerate(slab.group.parameters):
                self._places[parameter] = slab, index
        self._trained = {p for group in trainer.groups if group.trained for p in group.parameters}
        self._all = [*(self._places.keys() | self._trained)]
        self._in_use: dict[Tensor, Tensor | None] = {}
        """With a copy of its values, if they lack bits of its master."""
        self._lent: weakref.WeakValueDictionary[Tensor, torch.UntypedStorage]
        self._lent = weakref.WeakValueDictionary()
        """The storage that a parameter had while in use, if anything still holds it."""
        self._class = type("Parameter", (_Guarded,), {"access": self})
        self._guard()

    def _guard(self) -> None:
        for parameter in self._all:
            parameter.__class__ = self._class
        for parameter in [] if self._trainer.failure else list(self._lent):
            self.before_use(parameter, "data")

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """Inside it the parameters are the trainer's, with all that was written to them."""
        self._take_back()
        try:
            yield
        finally:
            self._guard()

    def before_use(self, parameter: Tensor, operation: str) -> None:
        changes_place = operation in watched.PLACEMENT and parameter in self._shown_wide
        if operation in watched.DESCRIPTION and not changes_place:
            return
        trainer = self._trainer
        if parameter in self._trained:
            trainer.require_intact_weights()
            if trainer.peers.count > 1:
                raise RuntimeError(
                    "on several ranks each trains only its own layers. Use the engine's "
                    "save_pretrained, save and load, or first close it on every rank"
                )
        if not self._in_use:
            trainer.synchronize()
            for wait in trainer.gradients.before_update:  # for a save that still reads them
                wait()
        parameter.__class__ = nn.Parameter
        slab, index = self._places[parameter]
        view, copy = slab.idle_views[index], None
        is_wide = parameter in self._shown_wide
        values = self._wide_value(parameter).to(view.device) if is_wide else view
        if (storage := self._lent.get(parameter)) is None:
            parameter.data = from_dlpack(values)  # the same memory, in a storage of its own
            self._lent[parameter] = parameter.untyped_storage()
        else:
            parameter.data = values.new_empty(0).set_(storage, 0, values.shape, values.stride())
            if parameter.data_ptr() != values.data_ptr():
                parameter.data.copy_(values)
        if slab.group.trained and view.dtype != torch.float32 and not is_wide:
            spare = next(iter(slab.host_gradients.values()), None)  # idle between steps
            if spare is None:
                copy = view.to("cpu", copy=True)
            else:
                copy = slab.group.views(spare)[index].copy_(view)
        self._in_use[parameter] = copy

    def _master(self, parameter: Tensor) -> Tensor:
        slab, index = self._places[parameter]
        start = slab.offsets[index]
        values = self._trainer.optimizer.get_master(slab.master, start, start + parameter.numel())
        return values.view(parameter.shape)

    def _wide_value(self, parameter: Tensor) -> Tensor:
        wide = self._wide[parameter]
        if wide.frozen_values is None:
            return self._master(parameter).to(wide.dtype)
        # A load may have changed the slab since, and has no more bits than that.
        slab, index = self._places[parameter]
        own, in_slab = wide.frozen_values.cpu().contiguous(), slab.idle_views[index].cpu()
        return own.where(own.to(in_slab.dtype) == in_slab, in_slab)

    @torch.no_grad()
    def _take_back(self) -> None:
        for parameter in self._in_use:
            slab, index = self._places[parameter]
            if parameter.shape != slab.idle_views[index].shape:
                raise ValueError("a parameter has been resized. Make a new engine for the model")
        for parameter in list(self._in_use):
            slab, index = self._places[parameter]
            view, values = (
                slab.idle_views[index],
                parameter.detach(),
            )  # which waits for another engine
            if (copy := self._in_use[parameter]) is not None:
                # Only the weights that were changed lose the further bits of their masters.
                is_changed = values.cpu() != copy
                if is_changed.any():
                    self._set(parameter, values.cpu().where(is_changed, self._master(parameter)))
            elif values.data_ptr() != view.data_ptr():
                self._set(parameter, values)
            parameter.data = view
            del self._in_use[parameter]
        for parameter in self._all:
            parameter.__class__ = nn.Parameter

    def _set(self, parameter: Tensor, values: Tensor) -> None:
        slab, index = self._places[parameter]
        if slab.group.trained:
            self._trainer.optimizer.set_master(slab.master, slab.offsets[index], values)
        if slab.idle_views[index].dtype == torch.float16 or not slab.group.trained:
            slab.idle_views[index].copy_(
                values
            )  # otherwise the weights are the master, or a part of it
        if parameter in self._wide and not slab.group.trained:
            self._wide[parameter] = self._wide[parameter]._replace(frozen_values=values.clone())

    def collect(self, on_every_rank: bool) -> dict[Tensor, Tensor]:
        """The layers' weights on the host, in the type of the passes or in their own wider one.

        Every rank calls this inside `withheld`. For a save, only rank 0 gets them.
        """
        wide = self._shown_wide if on_every_rank else self._wide.keys()
        trainer, peers = self._trainer, self._trainer.peers
        trainer.synchronize()
        found: dict[Tensor, Tensor] = {}
        for group in trainer.groups:
            holder = trainer.layout.ranks_of(group)[0]
            if not on_every_rank and peers.rank not in (0, holder):
                continue
            for parameter in group.parameters:
                if parameter in self._in_use:  # it has its values, and may be another engine's
                    continue
                dtype = self._wide[parameter].dtype if parameter in wide else self._dtype
                if group.trained and peers.rank != holder:
                    value = torch.zeros(parameter.shape, dtype=dtype)
                elif parameter in wide and parameter in self._places:
                    value = self._wide_value(parameter)
                else:
                    value = parameter.detach().to("cpu", dtype)
                if group.trained and on_every_rank:  # all have the frozen ones
                    peers.all_reduce(value, range(peers.count))
                elif group.trained and holder != 0:
                    peers.send_to_first(value, holder)
                found[parameter] = value
        return found

    def close(self) -> bool:
        """Every rank calls this. The parameters become plain ones on the host, with their trained
        weights. Returns False if another engine has taken them over."""
        is_last = True
        for parameter in self._all:
            if type(parameter) is self._class:
                parameter.__class__ = nn.Parameter
            elif isinstance(parameter, _Guarded):
                is_last = False
            else:
                parameter.data = parameter.data.cpu()
        for parameter, value in self.collect(on_every_rank=True).items():
            parameter.data = value
        self._in_use = {}
        return is_last
