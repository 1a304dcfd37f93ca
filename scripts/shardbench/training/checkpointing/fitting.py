"""Whether a checkpoint fits a model and its optimizer. Nothing here changes either."""

import itertools
import warnings
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import frozen, pretrained, restoring, state
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source, Unit

# For checkpoints that name no algorithm: the settings of a group that tell algorithms apart.
_SETTINGS = {"alpha", "betas", "etas", "lambd", "lr_decay", "momentum", "momentum_decay", "rho"}
_SETTINGS_IN_TORCH = {"amsgrad", "decoupled_weight_decay"}


class Fit:
    def __init__(
        self, records: Sequence[Mapping[str, Any]], weights_only: bool, strict: bool
    ) -> None:
        """Without `strict`, a tensor may be on one side only. Unless `weights_only`, it must then
        be one that is not trained."""
        self.wanted: list[Piece] = []
        """What a load will read on this rank. The values are on the meta device."""
        self._header, self._has_frozen = records[0]["header"], records[0].get("has_frozen", True)
        self._catalogue, self._frozen = restoring.merge_catalogues(records), frozen.merge(records)
        self._weights_only, self._strict = weights_only, strict

    def require(self, source: Source, peers: Peers) -> None:
        """Raises on every rank unless it fits."""
        if not self._weights_only:
            peers.run_on_first(lambda: _require_the_same_optimizer(self._header, source.header()))
        self.require_the_tensors(source, peers)
        if peers.rank == 0:
            pretrained.warn_of_other_scaling(self._header, source)

    def require_the_tensors(
        self, source: Source, peers: Peers, ignored: Container[str] = ()
    ) -> None:
        """The frozen tensors in `ignored` may have other values than at the save."""
        found = peers.run_on_all(lambda: self._look_at(source))
        unknown = set(self._catalogue).difference(*(names for names, _ in found))
        for name in sorted(unknown):
            has_state = len(self._catalogue[name]["dtypes"]) > 1
            was_trained = has_state or name in self._header.get("group_of", ())
            is_needed = self._strict or (was_trained and not self._weights_only)
            if is_needed and state.OF_RANK not in name:
                raise CheckpointError(f"it is of another model: this one has no {name}")
        if changed := [name for _, names in found for name in names if name not in ignored]:
            name = min(changed)
            reason = f"was trained on another base model: the frozen {name} had other values"
            if pretrained.is_adapter(self._header) and not self._weights_only:
                raise CheckpointError(f"its adapter {reason}")
            warnings.warn(f"the checkpoint {reason}", stacklevel=2)

    def _look_at(self, source: Source) -> tuple[list[str], list[str]]:
        """The names of this rank's tensors, and of the frozen ones among them that have changed."""
        names: list[str] = []
        changed: list[str] = []
        known = {*self._header.get("group_of", ()), *self._frozen}
        buffers = (state.unsharded(name, buffer) for name, buffer in source.buffers().items())
        for unit in itertools.chain(source.units(), buffers):
            names += [span.name for span in unit.spans]
            changed += frozen.differing(unit, self._frozen)
            is_needed = self._strict
            if unit.optimizer and not self._weights_only:
                # A tensor that is trained now may have been frozen then.
                is_needed |= any(span.name not in known for span in unit.spans)
            for part in [unit] if is_needed else restoring.saved_parts([unit], self._catalogue):
                self._want(part)
        return names, changed

    def _want(self, unit: Unit) -> None:
        try:
            entry = restoring.checked_entry(unit, self._catalogue)
        except CheckpointError as error:
            if self._has_frozen or unit.optimizer or not self._strict:
                raise
            advice = "It was saved without frozen weights, and needs load_module_strict=False"
            raise CheckpointError(f"{error}. {advice}") from None
        dtypes = {WEIGHT: unit.master.dtype}
        if unit.optimizer and not self._weights_only:
            for span in unit.spans:  # they share one tensor of each kind
                if odd := entry["dtypes"].keys() ^ self._catalogue[span.name]["dtypes"].keys():
                    raise CheckpointError(
                        f"it has {min(odd)} for only one of {unit.spans[0].name} and {span.name}"
                    )
            held = unit.optimizer.state.get(unit.master, {})
            for kind in entry["dtypes"].keys() - {WEIGHT}:
                saved = getattr(torch, entry["dtypes"][kind])
                dtypes[kind] = getattr(held.get(kind), "dtype", saved)
        for kind, dtype in dtypes.items():
            for span in unit.spans:
                values = torch.empty(span.length, dtype=dtype, device="meta")
                self.wanted.append(Piece(kind, span.name, span.start, values))


def _require_the_same_optimizer(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Refuses saved settings that would go to other weights, or to another algorithm."""
    if "optimizer" in saved and "optimizer" in own and saved["optimizer"] != own["optimizer"]:
        raise CheckpointError(
            f"it is of another kind of optimizer: {saved['optimizer']} there, and "
            f"{own['optimizer']} here"
        )
    if own.get("lr_scheduler") and not saved.get("lr_scheduler"):
        warnings.warn("the checkpoint has no scheduler, so this one stays as it is", stacklevel=2)
    if "group_of" not in own:  # it keeps its own settings
        return
    groups, saved_groups, group_of = own["groups"], saved["groups"], own["group_of"]
    for group, saved_group in zip(groups, saved_groups, strict=False):
        telling = _SETTINGS
        if "optimizer" not in saved and "maximize" in group and "maximize" in saved_group:
            telling = _SETTINGS | _SETTINGS_IN_TORCH
        if different := telling & (group.keys() ^ saved_group.keys()):
            raise CheckpointError(
                f"it is of another kind of optimizer: only one of the two has {min(different)}"
            )
    if len(groups) != len(saved_groups):
        raise CheckpointError(
            f"its optimizer has {len(saved_groups)} group(s) of parameters, and this one "
            f"{len(groups)}"
        )
    for name, index in saved.get("group_of", {}).items():
        if group_of.get(name, index) != index:
            raise CheckpointError(
                f"{name} is in the optimizer's group {index} there, and {group_of[name]} here"
            )
