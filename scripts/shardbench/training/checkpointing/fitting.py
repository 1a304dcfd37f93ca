"""Whether a checkpoint fits a model and its optimizer. Nothing here changes either."""

import itertools
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import frozen, pretrained, restoring, state
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source, Unit

# For checkpoints that name no algorithm: the settings of a group that tell algorithms apart.
_SETTINGS = {"alpha", "betas", "etas", "lambd", "lr_decay", "momentum", "momentum_decay", "rho"}
_SETTINGS_IN_TORCH = {"amsgrad", "decoupled_weight_decay"}
_WITHOUT_FROZEN = "It was saved without frozen weights, and needs load_module_strict=False"


def require_the_tensors(
    records: Sequence[Mapping[str, Any]],
    source: Source,
    peers: Peers,
    weights_only: bool = False,
    strict: bool = False,
    ignored: Container[str] = (),
) -> list[Piece]:
    """Raises on every rank unless they fit. Returns what this rank will read, on the meta device.

    Without `strict`, a tensor may be on one side only. Unless `weights_only`, it must then be one
    that is not trained. The frozen tensors in `ignored` may have other values than at the save.
    """
    header, has_frozen = records[0]["header"], records[0].get("has_frozen", True)
    catalogue, samples = restoring.merge_catalogues(records), frozen.merge(records)
    trained = header.get("group_of", ())
    wanted: list[Piece] = []

    def look() -> tuple[list[str], list[str]]:
        """The names of this rank's tensors, and of the frozen ones among them that have changed."""
        names: list[str] = []
        changed: list[str] = []
        known = {*trained, *samples}
        for unit in itertools.chain(source.units(), state.buffer_units(source)):
            names += [span.name for span in unit.spans]
            changed += frozen.differing(unit, samples)
            with_state = bool(unit.optimizer) and not weights_only
            # A tensor that is trained now may have been frozen then.
            is_new = with_state and any(span.name not in known for span in unit.spans)
            for part in [unit] if strict or is_new else restoring.saved_parts([unit], catalogue):
                try:
                    wanted.extend(_pieces_to_read(part, catalogue, with_state))
                except CheckpointError as error:
                    if has_frozen or unit.optimizer or not strict:
                        raise
                    raise CheckpointError(f"{error}. {_WITHOUT_FROZEN}") from None
        return names, changed

    found = peers.run_on_all(look)
    for name in sorted(set(catalogue).difference(*(names for names, _ in found))):
        was_trained = len(catalogue[name]["dtypes"]) > 1 or name in trained
        is_needed = strict or (was_trained and not weights_only)
        if is_needed and state.OF_RANK not in name:
            raise CheckpointError(f"it is of another model: this one has no {name}")
    if changed := [name for _, names in found for name in names if name not in ignored]:
        reason = f"was trained on another base model: the frozen {min(changed)} had other values"
        if pretrained.is_adapter(header) and not weights_only:
            raise CheckpointError(f"its adapter {reason}")
        warnings.warn(f"the checkpoint {reason}", stacklevel=2)
    return wanted


def _pieces_to_read(
    unit: Unit, catalogue: restoring.Catalogue, with_state: bool
) -> Iterator[Piece]:
    entry = restoring.checked_entry(unit, catalogue)
    dtypes = {WEIGHT: unit.master.dtype}
    if with_state:
        for span in unit.spans:  # they share one tensor of each kind
            if odd := entry["dtypes"].keys() ^ catalogue[span.name]["dtypes"].keys():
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
            yield Piece(kind, span.name, span.start, values)


def require_the_same_optimizer(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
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
