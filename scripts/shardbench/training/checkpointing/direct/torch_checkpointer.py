"""The checkpointer of a model and a torch optimizer. What it cannot save goes to torch.save."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system.errors import CheckpointError
from shardbench.system.files import digest_value
from shardbench.training.checkpointing import json_values
from shardbench.training.checkpointing.direct import stock
from shardbench.training.checkpointing.direct.background_save import Contents
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer
from shardbench.training.checkpointing.direct.reader import Reader
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.plain_source import PlainSource


class TorchCheckpointer(Checkpointer):
    _source: PlainSource

    def __init__(
        self, model: nn.Module, optimizer: Any, scheduler: Any, keep: int | None, memory: int | None
    ) -> None:
        source = PlainSource(model, optimizer, scheduler)
        if len(set(Peers().gather(digest_value(source.shapes())))) > 1:
            raise CheckpointError("this writer cannot save ranks that hold different models")
        super().__init__(source, memory, keep)
        self.reserve()
        self._has_warned = False
        wait = partial(_ignoring_arguments, self.before_update)
        self.on_close.append(source.optimizer.register_step_pre_hook(wait).remove)
        self.on_close.append(source.optimizer.register_load_state_dict_pre_hook(wait).remove)

    def why_stock(self, with_frozen: bool = False) -> str | None:
        """Why a save would now leave tensors to torch.save. Every rank calls it."""
        self.wait()
        reasons = self.peers.run_on_all(partial(self._reasons, with_frozen))
        return next((reason for own in reasons for reason in own.values()), None)

    def warn_of_stock(self, reason: str | None) -> None:
        if reason and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{reason}, so torch.save writes that, and training waits", stacklevel=3)

    def trained_elsewhere(self) -> list[str]:
        return self._source.trained_elsewhere()

    def _reasons(self, with_frozen: bool) -> dict[str, str]:
        """By the part of the state that does not go in pieces."""
        self._source.refresh()
        reasons = {}
        if reason := self._source.why_not_the_optimizer():
            reasons["optimizer"] = reason
        for name, tensor in self._source.odd_tensors(with_frozen).items():
            reasons.setdefault("tensors", f"{name} is no plain tensor ({type(tensor).__name__})")
        return reasons

    def _contents(self, extra: dict[str, Any], with_frozen: bool) -> Contents:
        source, is_first = self._source, self.peers.rank == 0
        packed: dict[str, Any] = {}

        def prepare() -> list[Any]:
            reasons = self._reasons(with_frozen)
            packed.update(extra=stock.pack(extra), header=None)
            if is_first:
                packed["header"] = stock.pack(source.header())
            values = [*packed["extra"].values(), *(packed["header"] or {}).values()]
            return [reasons, any(isinstance(value, json_values.Pickled) for value in values)]

        found = self.peers.run_on_all(prepare)
        reasons = {part: reason for own, _ in found for part, reason in own.items()}
        source.omits_optimizer_state = "optimizer" in reasons
        state: dict[str, Any] = {}
        if reasons:
            self.warn_of_stock(min(reasons.values()))
            if is_first:
                parts = dict.fromkeys(reasons, True) | {"per_rank": source.is_sharded}
                packed["header"]["stock"] = parts
            if "optimizer" in reasons:  # on every rank, since an optimizer may gather its state
                state["optimizer"] = source.stock_optimizer.state_dict()
            odd = source.odd_tensors(with_frozen)
            state["tensors"] = {name: tensor.detach() for name, tensor in odd.items()}
        own_state = state if is_first or source.is_sharded else None
        uses_torch_save = bool(reasons) or any(is_pickled for _, is_pickled in found)
        return Contents(packed["extra"], packed["header"], with_frozen, own_state, uses_torch_save)

    def _read_stock_state(
        self, reader: Reader, weights_only: bool, strict: bool
    ) -> Callable[[], None]:
        source, peers, header = self._source, self.peers, reader.records[0]["header"]
        parts = header.get("stock", {})
        source.omits_optimizer_state = "optimizer" in parts
        with_optimizer = "optimizer" in parts and not weights_only
        state: dict[str, Any] = {"tensors": {}}

        def read() -> None:
            source.refresh(saved_ranks=len(reader.records))
            if with_optimizer or "tensors" in parts:
                rank = self._rank_to_read(parts["per_rank"], len(reader.records))
                state.update(stock.read(reader.folder, rank, reader.records[rank]["stock"]))
            _require_the_same(state["tensors"], source.odd_tensors(with_frozen=True), strict)
            # torch gives each parameter its state by its place in the groups.
            if with_optimizer and list(header["group_of"]) != list(source.group_of()):
                raise CheckpointError("its optimizer has other parameters, or another order")

        @torch.no_grad()
        def load() -> None:
            if with_optimizer:
                source.stock_optimizer.load_state_dict(state["optimizer"])
            own = source.odd_tensors(with_frozen=True)
            for name, tensor in state["tensors"].items():
                own[name].copy_(tensor)

        peers.run_on_all(read)
        return load

    def _rank_to_read(self, is_per_rank: bool, saved_ranks: int) -> int:
        is_alike = is_per_rank == self._source.is_sharded
        if not is_alike or (is_per_rank and saved_ranks != self.peers.count):
            raise CheckpointError(
                "torch.save wrote a part of it, which loads only as it was saved: "
                + (f"sharded over {saved_ranks} rank(s)" if is_per_rank else "without sharding")
            )
        return self.peers.rank if is_per_rank else 0


def _ignoring_arguments(function: Callable[[], None], *_arguments: object) -> None:
    function()


def _require_the_same(saved: dict[str, Tensor], own: dict[str, Tensor], strict: bool) -> None:
    for name in saved.keys() | (own.keys() if strict else set()):
        if name not in saved or name not in own:
            raise CheckpointError(f"it is of another model: only one has {name} in this form")
        there, here = ((type(t.detach()).__name__, *t.shape) for t in (saved[name], own[name]))
        if there != here:
            raise CheckpointError(f"it is of another model: {name} is {there} there, {here} here")
