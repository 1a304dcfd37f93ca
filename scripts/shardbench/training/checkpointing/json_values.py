"""Small Python values as JSON, so that reading them back runs no code.

A type that JSON lacks becomes an object with one tagged key, such as `{"$tuple": [1, 2]}`.
"""

import base64
import json
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing.state import is_plain

_CONTAINERS: dict[str, type] = {"$tuple": tuple, "$set": set, "$dict": dict, "$counter": Counter}
_CONTAINERS |= {"$ordered": OrderedDict, "$size": torch.Size}
_FACTORIES: dict[str, type] = {
    kind.__name__: kind for kind in (int, float, bool, str, list, set, dict, Counter)
}
_EXACT = {type(None), bool, int, float, str, bytes, list, *_CONTAINERS.values()}
_EXACT |= {np.ndarray, torch.Tensor, torch.nn.Parameter}
_NUMERIC_KINDS = "biufc"  # NumPy's codes for bool, int, unsigned, float and complex


@dataclass(frozen=True)
class Pickled:
    """What torch.save wrote of a value. Here it stays bytes."""

    content: bytes


def why_not(value: object, exactly: bool = True) -> str | None:
    """Why `dumps` would refuse the value or, with `exactly`, turn a subclass into its base."""
    try:
        _encode(value, is_trial=True, exactly=exactly)
    except CheckpointError as error:
        return str(error)
    return None


def dumps(value: object) -> bytes:
    return json.dumps(_encode(value), separators=(",", ":")).encode()


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def _base64(raw: bytes) -> str:
    return base64.b64encode(raw).decode()


def _keeps_its_type(value: object) -> bool:
    if type(value) is defaultdict:
        return value.default_factory in _FACTORIES.values()
    return type(value) in _EXACT or isinstance(value, np.number | np.bool_ | Pickled)


def _encode(value: object, is_trial: bool = False, exactly: bool = False) -> object:
    encode = partial(_encode, is_trial=is_trial, exactly=exactly)
    if exactly and not _keeps_its_type(value):
        raise _refusal(value)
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
    if isinstance(value, OrderedDict):
        return {"$ordered": encode(dict(value))}
    if isinstance(value, defaultdict) and _keeps_its_type(value):
        factory: Any = value.default_factory
        return {"$defaultdict": [factory.__name__, encode(dict(value))]}
    if isinstance(value, dict):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        # As pairs, since JSON's keys are text, and one with a $ would be read as a tag.
        return {"$dict": [[encode(key), encode(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"$size" if isinstance(value, torch.Size) else "$tuple": list(map(encode, value))}
    if isinstance(value, set):
        return {"$set": list(map(encode, value))}
    if isinstance(value, bytes):
        return {"$bytes": _base64(value)}
    if isinstance(value, Pickled):
        return {"$pickled": _base64(value.content)}
    if not isinstance(value, torch.Tensor) or not is_plain(value) or isinstance(value, DTensor):
        raise _refusal(value)
    if is_trial:  # nobody reads its result, and the tensor may be large
        return None
    flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    flat = flat.clone(memory_format=torch.contiguous_format)  # even one element may have a stride
    raw = flat.view(torch.uint8).numpy().tobytes()  # as bytes, since NumPy has no bfloat16
    tensor = {"$tensor": [str(value.dtype).removeprefix("torch."), value.shape, _base64(raw)]}
    is_parameter = isinstance(value, torch.nn.Parameter)
    return {"$parameter": [tensor, value.requires_grad]} if is_parameter else tensor


def _refusal(value: object) -> CheckpointError:
    return CheckpointError(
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
    if tag == "$defaultdict":
        return defaultdict(_FACTORIES[content[0]], content[1])
    if tag == "$parameter":
        return torch.nn.Parameter(*content)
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
