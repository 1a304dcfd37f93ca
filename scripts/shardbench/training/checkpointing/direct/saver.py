"""The direct writer for a model and a torch optimizer. `shardbench.direct` exports `Saver`.

What cannot be saved in pieces goes to torch.save, inside the same checkpoint.
"""

import operator
import uuid
import warnings
from collections.abc import Callable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from shardbench.system.errors import CheckpointError
from shardbench.system.files import digest_value, local_path
from shardbench.training import self_checks, versions
from shardbench.training.checkpointing import fitting, json_values, pretrained, state
from shardbench.training.checkpointing.direct import manifest, stock, store
from shardbench.training.checkpointing.direct.background_save import SaveContents
from shardbench.training.checkpointing.direct.checkpointer import Checkpointer, memory_in_bytes
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.plain_source import PlainSource


class TorchCheckpointer(Checkpointer):
    source: PlainSource

    def __init__(
        self, model: nn.Module, optimizer: Any, scheduler: Any, keep: int | None, memory: int | None
    ) -> None:
        source = PlainSource(model, optimizer, scheduler)
        if len(set(Peers().gather(digest_value(source.shapes())))) > 1:
            raise CheckpointError("this writer cannot save ranks that hold different models")
        check = self_checks.saver, TorchCheckpointer, source.device
        self._failed_check = versions.why_fall_back(["torch"], *check, refusal=CheckpointError)
        super().__init__(source, memory, keep)
        self.reserve()
        self._has_warned = False
        before_update = self.before_update  # a hook that held `self` would keep it alive

        def wait(*_: object) -> None:
            before_update()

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

    def _reasons(self, with_frozen: bool) -> dict[str, str]:
        """By the part of the state that does not go in pieces."""
        self.source.refresh()
        reasons = {}
        if reason := self._failed_check or self.source.why_not_the_optimizer():
            reasons["optimizer"] = reason
        for name, tensor in self.source.odd_tensors(with_frozen).items():
            reasons.setdefault("tensors", f"{name} is no plain tensor ({type(tensor).__name__})")
        return reasons

    def _contents(self, extra: dict[str, Any], with_frozen: bool) -> SaveContents:
        source, is_first = self.source, self.peers.rank == 0
        header: dict[str, Any] = {}

        def prepare() -> list[Any]:
            nonlocal extra
            reasons = self._reasons(with_frozen)
            extra = stock.pack(extra)
            if is_first:
                header.update(stock.pack(source.header()))
            values = [*extra.values(), *header.values()]
            return [reasons, any(isinstance(value, json_values.Pickled) for value in values)]

        found = self.peers.run_on_all(prepare)
        reasons = {part: reason for own, _ in found for part, reason in own.items()}
        source.omits_optimizer_state = "optimizer" in reasons
        state: dict[str, Any] = {}
        if reasons:
            self.warn_of_stock(min(reasons.values()))
            if is_first:
                header["stock"] = dict.fromkeys(reasons, True) | {"per_rank": source.is_sharded}
            if "optimizer" in reasons:  # on every rank, since an optimizer may gather its state
                state["optimizer"] = source.stock_optimizer.state_dict()
            odd = source.odd_tensors(with_frozen)
            state["tensors"] = {name: tensor.detach() for name, tensor in odd.items()}
        own_state = state if is_first or source.is_sharded else None
        uses_torch_save = bool(reasons) or any(is_pickled for _, is_pickled in found)
        return SaveContents(extra, header or None, with_frozen, own_state, uses_torch_save)

    def _read_stock_state(
        self, folder: Path, records: manifest.Records, weights_only: bool, strict: bool
    ) -> Callable[[], None]:
        source, peers, header = self.source, self.peers, records[0]["header"]
        parts = header.get("stock", {})
        source.omits_optimizer_state = "optimizer" in parts
        with_optimizer = "optimizer" in parts and not weights_only
        state: dict[str, Any] = {"tensors": {}}

        def read() -> None:
            if self._failed_check and not with_optimizer and not weights_only:
                raise CheckpointError(f"its optimizer state is in pieces, and {self._failed_check}")
            source.refresh(saved_ranks=len(records))
            source.require_the_same_cuts(header)
            if with_optimizer or "tensors" in parts:
                is_per_rank, ranks = parts["per_rank"], len(records)
                if is_per_rank != source.is_sharded or (is_per_rank and ranks != peers.count):
                    raise CheckpointError(
                        "torch.save wrote a part of it, which loads only as it was saved: "
                        + (f"sharded over {ranks} rank(s)" if is_per_rank else "without sharding")
                    )
                rank = peers.rank if is_per_rank else 0
                state.update(stock.read(folder, rank, records[rank]["stock"]))
            saved, own = state["tensors"], source.odd_tensors(with_frozen=True)
            other = "it is of another model"
            for name in saved.keys() | (own.keys() if strict else set()):
                if name not in saved or name not in own:
                    raise CheckpointError(f"{other}: only one has {name} in this form")
                pair = saved[name].detach(), own[name].detach()
                there, here = ((type(tensor).__name__, *tensor.shape) for tensor in pair)
                if there != here:
                    raise CheckpointError(f"{other}: {name} is {there} there, {here} here")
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


def check_model(model: nn.Module, folder: Path) -> None:
    """Refuses a folder whose newest checkpoint is of another model, adapter or base.

    It is for a caller that has no optimizer yet, and is about to load files of its own, which hold
    the frozen weights of a whole model and an adapter's resized embeddings. Every rank calls it.
    """
    peers = Peers()

    def read() -> manifest.Records:
        entries = store.entries(local_path(folder))
        return manifest.read(entries[0].path) if entries else []

    try:
        if records := peers.run_on_first(read):
            for record in records:  # without the optimizer, nothing says what else it has
                entries = record["catalogue"].items()
                record["catalogue"] = {k: v for k, v in entries if not k.startswith(state.OUTSIDE)}
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            source = PlainSource(model, torch.optim.SGD([{"params": trained}]))
            source.omits_optimizer_state = True
            ignored = state.Names(model, state.unwrapped_name).all()
            if pretrained.is_adapter(records[0]["header"]):
                ignored = pretrained.embedding_names(model)
            fitting.require_the_tensors(records, source, peers, ignored=ignored)
    except CheckpointError as error:
        raise type(error)(f"cannot load {folder}: {error}") from error


class Saver:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        *,
        scheduler: Any = None,
        keep: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        """Make it on every rank, once the model is wrapped or sharded. Every rank makes every call.

        `keep` and `memory` are as for `attach`.
        """
        own = TorchCheckpointer(model, optimizer, scheduler, keep, memory_in_bytes(memory))
        self._checkpointer = own
        own.warn_of_stock(own.why_stock(with_frozen=True))
        if names := own.source.trained_elsewhere():
            warnings.warn(
                f"{len(names)} parameter(s) such as {names[0]} need gradients, and are not in this "
                "optimizer. Their weights are saved. Give another optimizer's state_dict to `save`",
                stacklevel=2,
            )
        self.client_states: list[dict[str, Any]] = []
        """After a load: what each of the saving ranks gave to `save`."""

    def save(self, folder: str | PathLike[str], step: int | None = None, **extra: Any) -> None:
        """Saves the state as it is now. A save with the same `step` replaces the earlier one."""
        tag = f"save-{uuid.uuid4().hex[:8]}"
        if step is not None:
            extra = {"step": operator.index(step), **extra}
            tag = f"step-{extra['step']}"
        self._checkpointer.save(local_path(folder), tag, extra)

    def load(self, folder: str | PathLike[str], step: int | None = None) -> dict[str, Any] | None:
        """Loads the newest save, or that of `step`, and returns its `step` and `extra`.

        None means that the folder holds no checkpoint. A `step` that is missing is an error.
        """
        root = local_path(folder)
        loaded = self._checkpointer.load(root, None if step is None else f"step-{step}")
        if loaded is None and step is not None:
            raise CheckpointError(f"{folder} holds no checkpoint of step {step}")
        self.client_states = loaded.extras if loaded else []
        return loaded.extra if loaded else None

    def wait(self) -> None:
        """Returns once the last save is durable, or raises `CheckpointError` on every rank."""
        self._checkpointer.wait()

    def close(self) -> None:
        """Waits as `wait` does, and frees the threads and buffers. So does dropping the saver."""
        self._checkpointer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
