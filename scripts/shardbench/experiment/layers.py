"""Turns one block of settings (`defaults`, `set`, a grid value...) into typed, dotted keys."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, TypeAdapter

from shardbench.errors import InputError, unknown
from shardbench.experiment import deepspeed_keys
from shardbench.experiment.document import Node
from shardbench.experiment.settings import Settings
from shardbench.experiment.shapes import OwnArch, Shape, preset
from shardbench.experiment.values import convert

Layer = dict[str, Any]
"""Typed values by name. `model` holds shape fields, or a `source`; None unsets a setting."""

_DERIVED = ("micro_batch", "accumulation", "global_batch", "warmup_steps")


def _adapters(model: type[BaseModel]) -> dict[str, TypeAdapter[Any]]:
    return {
        name: TypeAdapter(field.rebuild_annotation()) for name, field in model.model_fields.items()
    }


_SETTINGS = _adapters(Settings)
_SHAPE = {name: adapter for name, adapter in _adapters(Shape).items() if name != "hf"}
_SHAPE["arch"] = TypeAdapter(OwnArch)


def within(name: str, layer: Layer) -> dict[str, Any]:
    """The dotted keys under `name`."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): v for key, v in layer.items() if key.startswith(prefix)}


def read_layer(node: Node) -> Layer:
    layer: Layer = {}
    for name, child in node.mapping().items():
        for key, value in read_setting(name, child).items():
            if key in layer:
                raise child.error(f"duplicate key {key!r}")
            layer[key] = value
    return layer


def read_setting(name: str, node: Node) -> Layer:
    """One setting. `deepspeed` becomes one entry for each of its keys."""
    head, _, rest = name.partition(".")
    if head == "deepspeed":
        return dict(_deepspeed(rest, node))
    if name == "model" and isinstance(node.value, dict):
        entries = node.mapping(_SHAPE).items()
        return {name: {key: typed(_SHAPE[key], child) for key, child in entries}}
    if name == "model":
        try:
            return {name: _preset_fields(str(node.plain()))}
        except InputError as error:
            raise node.error(str(error)) from None
    if head == "model":
        if rest not in _SHAPE:
            raise node.error(unknown("model key", rest, _SHAPE))
        return {name: typed(_SHAPE[rest], node)}
    if name not in _SETTINGS:
        raise node.error(unknown("setting", name, _SETTINGS))
    if name in _DERIVED and str(node.value).lower() in ("none", "auto"):
        return {name: None}
    return {name: typed(_SETTINGS[name], node)}


def typed(adapter: TypeAdapter[Any], node: Node) -> Any:
    if isinstance(node.value, list):
        raise node.error("expected one value. Lists of values go under `grid`")
    try:
        return convert(adapter, node.plain())
    except InputError as error:
        raise node.error(str(error)) from None


def _preset_fields(name: str) -> dict[str, Any]:
    if name.lower().startswith("hf:") and name[3:].strip():
        return {"source": name[3:].strip()}
    fields = preset(name).model_dump(exclude={"hf"})
    fields["min_positions"] = fields.pop("positions")
    return fields


def _deepspeed(key: str, node: Node) -> Iterator[tuple[str, Any]]:
    if isinstance(node.value, dict) or (not key and str(node.value).lower() != "none"):
        for name, child in node.mapping().items():
            yield from _deepspeed(f"{key}.{name}" if key else name, child)
    elif key:
        try:
            adapter = deepspeed_keys.adapter(key)
        except InputError as error:
            raise node.error(str(error)) from None
        yield f"deepspeed.{key}", typed(adapter, node)
