"""Finds the tokens among a model's arguments, and the ranks that share them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .device import to_host
from .private_torch import unwrapped
from .steps import Batch

_IDS = ("input_ids", "tokens", "input_tokens", "token_ids")
_TRUE_AT_PADDING = ("src_key_padding_mask", "key_padding_mask")
_LENGTHS = ("lengths", "lens", "length", "_len")
_PACKED_LENGTHS = "packed_seq_lengths"  # Unsloth's, of the samples in a padding-free row
_TENSOR_AXES = ("tp", "tensor", "tensor_parallel")


@cache
def _parameter_names(forward: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [own.name for own in parameters if own.kind is own.POSITIONAL_OR_KEYWORD]


def tensors_by_name(model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
    """In the order of the call. A batch that is a dictionary or a tuple is opened."""
    names = _parameter_names(type(unwrapped(model)).forward)
    given = {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)}

    def opened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, (list, tuple)) and name.endswith(_LENGTHS):
            yield name, torch.empty(len(value), device="meta")  # only that they are given matters
        elif isinstance(value, (list, tuple)):
            fields = getattr(value, "_fields", None)
            yield from ((fields[i] if fields else f"{i}", item) for i, item in enumerate(value))
        else:
            yield name, value

    pairs = (pair for item in {**given, **kwargs}.items() for pair in opened(*item))
    return {str(name): value for name, value in pairs if isinstance(value, Tensor)}


def ids_among(tensors: Mapping[str, Tensor]) -> Tensor | None:
    """A value for each position: the ids, or one feature of embeddings that stand for them."""
    for name in _IDS:
        if name in tensors and not tensors[name].is_floating_point():
            return tensors[name]
    if "inputs_embeds" in tensors:
        return tensors["inputs_embeds"].detach()[..., 0]
    first = next(iter(tensors.values()), None)
    if first is not None and first.ndim == 2 and first.dtype in (torch.int64, torch.int32):
        return first
    return None


class Model:
    """What is worked out once for each module that is called with tokens."""

    def __init__(self, module: nn.Module) -> None:
        self._key = id(module)
        config = getattr(unwrapped(module), "config", None)
        self._has_two_inputs = getattr(config, "is_encoder_decoder", False) is True
        tables = (own for own in module.modules() if isinstance(own, nn.Embedding))
        self._padding_id = getattr(next(tables, None), "padding_idx", None)
        ends = getattr(config, "eos_token_id", None)
        if self._padding_id in (ends if isinstance(ends, list) else [ends]):
            self._padding_id = None  # it also stands between packed texts
        self._is_a_table = isinstance(module, nn.Embedding)
        """The program calls its model's `forward` directly, so we never see the mask."""
        self.is_trainable = any(weight.requires_grad for weight in module.parameters())
        self.sharing = _sharing(module)

    def batch(self, ids: Tensor, tensors: Mapping[str, Tensor], with_checksum: bool) -> Batch:
        if type(ids) is not Tensor or ids.is_nested:  # such as a DTensor
            return Batch(self._key, torch.empty(0), None, 0)
        tokens = None if self._has_two_inputs else self._tokens(ids, tensors)
        return Batch(
            self._key,
            ids,
            None if tokens is None else to_host(tokens),
            to_host(ids.sum()) if with_checksum else 0,
        )

    def _tokens(self, ids: Tensor, tensors: Mapping[str, Tensor]) -> Tensor | int | None:
        mask = tensors.get("attention_mask")
        if mask is not None and mask.shape == ids.shape:
            return (mask != 0).sum()
        if _PACKED_LENGTHS in tensors:
            return tensors[_PACKED_LENGTHS].sum()
        for name in _TRUE_AT_PADDING:
            if name in tensors and tensors[name].numel() == ids.numel():
                return (tensors[name] == 0).sum()
        for name, other in tensors.items():
            is_mask = "mask" in name or other.dtype == torch.bool
            is_per_sample = other.shape[:1] == ids.shape[:1] and other is not ids
            # Recurrent layers take their ids as (position, sample).
            are_lengths = name.endswith(_LENGTHS) and other.ndim == 1 and len(other) in ids.shape
            if (is_per_sample and is_mask) or are_lengths:
                return None  # it may mark padding, by a convention that we do not know

        labels = tensors.get("labels", tensors.get("targets"))
        if self._padding_id is not None and not ids.is_floating_point():
            is_padding = ids == self._padding_id
        elif self._is_a_table:
            return None
        elif labels is not None and labels is not ids and labels.shape == ids.shape:
            # Without a mask, padding is a row's end that repeats one id and has no labels. A single
            # such position is what shifting the labels leaves.
            is_filler = (labels.to(ids.device) < 0) & (ids == ids[..., -1:])
            is_padding = is_filler.flip(-1).cumprod(-1).flip(-1).bool()
            is_padding &= is_padding.sum(-1, keepdim=True) > 1
        else:
            return ids.numel()

        positions = tensors.get("position_ids")
        if positions is not None and positions.shape == ids.shape == (1, ids.numel()):
            # Within a sample of a padding-free row, a lone id of the padding is a token. TRL rounds
            # such a row up with samples of one position.
            is_first = positions.to(ids.device) == 0
            is_last = nn.functional.pad(is_first[:, 1:], (0, 1), value=True)
            is_padding &= is_last | is_padding.roll(-1) | is_padding.roll(1)
            is_padding |= is_first & is_last & (ids == ids[:, -1:])
        return torch.sum(~is_padding)


def _sharing(module: nn.Module) -> int | None:
    """How many ranks work on each sample, if the model's wrapper or its weights show that."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return None
    ranks = torch.distributed.get_world_size()
    kinds = {base.__name__ for own in module.modules() for base in type(own).__mro__}
    weights: list[Any] = [own for own in module.parameters() if hasattr(own, "device_mesh")]
    meshes = {weight.device_mesh for weight in weights}
    for mesh in meshes:
        for axis, name in enumerate(mesh.mesh_dim_names or ()):
            if name in _TENSOR_AXES:
                return int(mesh.size(axis))
    if len(meshes) == 1 and "FSDPModule" not in kinds:
        return int(mesh.size()) if mesh.ndim == 1 else None
    if meshes:
        return 1 if all(own.ndim == 1 and own.size() == ranks for own in meshes) else None
    for own in module.modules():
        wrapper: Any = own
        if isinstance(own, nn.parallel.DistributedDataParallel):
            return int(ranks // wrapper.process_group.size())
        if type(own).__name__ == "DeepSpeedEngine":
            return int(ranks // wrapper.dp_world_size)
    return None
