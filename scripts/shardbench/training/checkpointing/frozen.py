"""Tells whether a model has the frozen weights that a checkpoint was saved without.

A few values stand for each tensor. They go by their place in it, so any layout can compare them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardbench.training.checkpointing.state import Span, Unit

_SAMPLES = 16
# Relative to a tensor's values. They allow for rounding to 16 bits, and for an undone merge.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 1e-2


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


def sample(unit: Unit) -> dict[str, Any]:
    """What a rank's record holds of a unit that is left out."""
    if unit.copy[0]:  # another rank has the same values
        return {}
    return {
        span.name: {"shape": list(span.shape), "bytes": unit.master.itemsize, "values": values}
        for span, values in _sampled(unit)
    }


def merge(records: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for record in records:
        for name, entry in record.get("frozen", {}).items():
            merged.setdefault(name, entry | {"values": {}})["values"] |= entry["values"]
    return merged


def differing(unit: Unit, saved: Mapping[str, Any]) -> Iterator[str]:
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
