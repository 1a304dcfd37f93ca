"""Small Python values as JSON, so that reading them back runs no code.

A type that JSON lacks becomes an object with one tagged key, such as `{"$tuple": [1, 2]}`.
"""

import base64
import json
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shardbench.checkpointing.state import is_plain
from shardbench.system.errors import CheckpointError

_CONTAINERS = {"$tuple": tuple, "$set": set, "$dict": dict, "$counter": Counter}
_NUMERIC_KINDS = "biufc"  # NumPy's codes for bool, int, unsigned, float and complex


@dataclass(frozen=True)
class Pickled:
    """What torch.save wrote of a value. Here it stays bytes."""

    content: bytes


def why_not(value: object) -> str | None:
    """Why `dumps` would refuse the value."""
    try:
        _encode(value, is_trial=True)
    except CheckpointError as error:
        return str(error)
    return None


def dumps(value: object) -> bytes:
    return json.dumps(_encode(value), separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _encode(value: object, is_trial: bool = False) -> object:
    encode = partial(_encode, is_trial=is_trial)
    # NumPy comes first, since its float64 is also a Python float.
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC_KINDS:
        is_scalar = isinstance(value, np.generic)
        return {"$array": [value.dtype.str, value.shape, _base64(value.tobytes()), is_scalar]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return list(map(encode, value))
    if isinstance(value, Counter):  # MultiStepLR keeps one
        return {"$counter": encode(dict(value))}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        # As pairs, since JSON's keys are text, and one with a $ would be read as a tag.
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": list(map(encode, value))}
    if isinstance(value, set):
        return {"$set": list(map(encode, value))}
    if isinstance(value, bytes):
        return {"$bytes": _base64(value)}
    if isinstance(value, Pickled):
        return {"$pickled": _base64(value.content)}
    if isinstance(value, torch.Tensor) and is_plain(value) and not isinstance(value, DTensor):
        if is_trial:  # nobody reads the result, and the tensor may be large
            return None
        flat = value.detach().cpu().reshape(-1).contiguous()
        raw = flat.view(torch.uint8).numpy().tobytes()  # as bytes, since NumPy has no bfloat16
        return {"$tensor": [str(value.dtype).removeprefix("torch."), value.shape, _base64(raw)]}
    raise CheckpointError(
        f"cannot save a {type(value).__name__} without pickling it. Use numbers, text, bytes, "
        "tensors, arrays, and lists, tuples, sets or dicts of those"
    )


def _decode(fields: dict[str, Any]) -> object:
    tag = next(iter(fields), "")
    if not tag.startswith("$"):
        return fields
    content = fields[tag]
    if tag == "$bytes":
        return base64.b64decode(content)
    if tag == "$pickled":
        return Pickled(base64.b64decode(content))
    if tag == "$array":
        dtype, shape, text, is_scalar = content
        array = np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        return array[()] if is_scalar else array
    if tag == "$tensor":
        dtype, shape, text = content
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        raw = np.frombuffer(base64.b64decode(text), np.uint8)
        tensor.view(-1).view(torch.uint8).numpy()[:] = raw
        return tensor
    return _CONTAINERS[tag](content)
