"""Whether a checkpoint fits a model and its optimizer. Nothing here changes either."""

import itertools
import math
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import pretrained, restoring, state
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.checkpointing.state import WEIGHT, Piece, Source, Span, Unit

# For checkpoints that name no algorithm: the settings of a group that tell algorithms apart.
_SETTINGS = {"alpha", "betas", "etas", "lambd", "lr_decay", "momentum", "momentum_decay", "rho"}
_SETTINGS_IN_TORCH = {"amsgrad", "decoupled_weight_decay"}
_WITHOUT_FROZEN = "It was saved without frozen weights, and needs load_module_strict=False"
_SAMPLES = 16
# Relative to a tensor's values. They allow for rounding to 16 bits, and for an undone merge.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2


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
    catalogue, trained = restoring.merge_catalogues(records), header.get("group_of", ())
    samples: dict[str, Any] = {}
    for record in records:  # each rank has sampled its own part of a frozen tensor
        for name, entry in record.get("frozen", {}).items():
            samples.setdefault(name, entry | {"values": {}})["values"] |= entry["values"]
    wanted: list[Piece] = []

    def look() -> tuple[list[str], list[str]]:
        """The names of this rank's tensors, and of the frozen ones among them that have changed."""
        names: list[str] = []
        changed: list[str] = []
        known = {*trained, *samples}
        for unit in itertools.chain(source.units(), state.buffer_units(source)):
            names += [span.name for span in unit.spans]
            changed += changed_frozen(unit, samples)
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


# Whether a model has the frozen weights that a checkpoint was saved without. A few values stand for
# each tensor. They go by their place in it, so any layout can compare them.


def _sampled(unit: Unit) -> Iterator[tuple[Span, dict[int, float]]]:
    if not unit.master.is_floating_point() or unit.master.itemsize < 2:
        return
    flat = unit.master.detach().reshape(-1)
    for span in unit.spans:
        # From the first half, since the rows that a resized embedding ends in are drawn anew.
        half = (math.prod(span.shape) + 1) // 2
        stride = (half // _SAMPLES) | 1  # odd, so that they are not all in one column
        places = [at for at in range(0, half, stride) if 0 <= at - span.start < span.length]
        if places:
            first = span.offset + places[0] - span.start
            values = flat[first::stride][: len(places)].float().nan_to_num(0, 0, 0)
            yield span, dict(zip(places, values.tolist(), strict=True))


def sample_frozen(unit: Unit) -> dict[str, Any]:
    """What a rank's record holds of a unit that is left out."""
    if unit.copy[0]:  # another rank has the same values
        return {}
    return {
        span.name: {"shape": list(span.shape), "bytes": unit.master.itemsize, "values": values}
        for span, values in _sampled(unit)
    }


def changed_frozen(unit: Unit, saved: Mapping[str, Any]) -> Iterator[str]:
    """The names of the unit's tensors that had other values at the save."""
    if not any(span.name in saved for span in unit.spans):
        return
    for span, values in _sampled(unit):
        entry = saved.get(span.name)
        if not entry or tuple(entry["shape"]) != span.shape:  # it may be quantised on one side
            continue
        then = entry["values"]
        errors = [value - then[place] for place, value in values.items() if place in then]
        is_rounded = min(entry["bytes"], unit.master.itemsize) == 2
        tolerance = _TOLERANCE_IN_16_BITS if is_rounded else _TOLERANCE
        if errors and _rms(errors) > tolerance * _rms(list(then.values())) + 1e-7:
            yield span.name


def _rms(values: list[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
