"""Turns one block of settings (`defaults`, `set`, a grid value...) into typed, dotted keys."""

import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from shardbench.data.sources import Sources
from shardbench.experiment import deepspeed_keys, ds_config, hf_presets
from shardbench.experiment.document import Node, optional_items, optional_mapping
from shardbench.runs.catalog import SETTINGS
from shardbench.settings.values import Text, convert, unset
from shardbench.specs.architectures import OWN_ARCHITECTURES, PRESETS
from shardbench.system.errors import InputError, unknown
from shardbench.system.variables import why_reserved

Overlay = dict[str, Any]
"""Typed values by name. `model` holds sizes, a `source`, `file` or `preset`. None unsets one."""

LARGEST = "max"
_BATCH = ("global_batch", "accumulation", "micro_batch")
LISTS_OF_NAMES = ("data", "eval_data", "data_column")
_DERIVED = (*_BATCH, "warmup_steps")  # these follow from other settings when they are unset

_SETTINGS = {name: entry.adapter for name, entry in SETTINGS.items() if "." not in name}
_SHAPE = {
    name.removeprefix("model."): entry.adapter for name, entry in SETTINGS.items() if "." in name
}


def within(name: str, overlay: Overlay) -> dict[str, Any]:
    """The dotted keys under `name`, without that prefix."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): overlay[key] for key in overlay if key.startswith(prefix)}


def read_overlay(node: Node | None) -> Overlay:
    overlay: Overlay = {}
    for name, child in optional_mapping(node).items():
        for key, value in read_setting(name, child).items():
            if key in overlay:
                raise child.error(f"duplicate key {key!r}")
            overlay[key] = value
    return overlay


def read_setting(name: str, node: Node) -> Overlay:
    """One setting. `deepspeed` and `env` become one entry for each of their keys."""
    head, _, rest = name.partition(".")
    if head == "deepspeed":
        return dict(_read_deepspeed(rest, node))
    if head == "env" and rest:
        return {name: _read_variable(rest, node)}
    if head == "env":
        variables = {} if str(node.value).lower() == "none" else node.mapping()
        return {f"env.{key}": _read_variable(key, child) for key, child in variables.items()}
    if head == "arguments" or (name == "python" and node.value is not None):
        return {name: _read_words(name, node)}
    if name == "model":
        return {name: _read_model(node)}
    if head == "model":
        if rest not in _SHAPE:
            raise node.error(unknown("model key", rest, _SHAPE))
        return {name: typed(_SHAPE[rest], node)}
    if name == "ds_config":
        return {name: _read_ds_config(node)}
    if name not in _SETTINGS:
        raise node.error(unknown("setting", name, [*_SETTINGS, "ds_config"]))
    if name in LISTS_OF_NAMES and isinstance(node.value, list):
        names = typed_items(Text, node)
        if not names:
            raise node.error("the list is empty")
        # Several become JSON, since a setting is one cell of a table.
        return {name: names[0] if len(names) == 1 else json.dumps(names, ensure_ascii=False)}
    if name == "betas" and isinstance(node.value, list):
        node = replace(node, value=", ".join(str(item.plain()) for item in node.items()))
    if name == "lora_targets" and isinstance(node.value, list):
        node = replace(node, value=",".join(typed_items(Text, node)))
    if name == "micro_batch" and str(node.value).lower() == LARGEST:
        return {name: LARGEST}
    if name in _DERIVED and str(node.value).lower() in ("none", "auto"):
        return {name: None}
    return {name: typed(_SETTINGS[name], node)}


def typed(kind: Any, node: Node) -> Any:
    """The node's single value in a type, or in an adapter's. An error names the node's line."""
    if isinstance(node.value, list):
        raise node.error("expected one value. Lists of values go under `grid`")
    try:
        return convert(kind, node.plain())
    except InputError as error:
        raise node.error(str(error)) from None


def typed_items(kind: Any, node: Node) -> list[Any]:
    return [typed(kind, item) for item in optional_items(node)]


def with_ds_config(cell: Overlay) -> Overlay:
    """The settings of the cell's `ds_config`, overridden by the cell's own."""
    own = dict(cell)
    from_file = own.pop("ds_config", None) or {}
    merged: Overlay = from_file | own
    # Two batch settings decide the third. If all three are set, one of the file's gives way:
    # global_batch first, but last under `micro_batch: max`, which needs it.
    not_own = [name for name in _BATCH if name not in own]
    if own.get("micro_batch") == LARGEST:
        not_own.reverse()
    if not_own and all(merged.get(name) for name in _BATCH):
        del merged[not_own[0]]
    return merged


def _read_ds_config(node: Node) -> Overlay | None:
    name = typed(Annotated[Text | None, unset()], node)
    if name is None:
        return None
    overlay: Overlay = {}
    try:
        path = Sources(Path(node.file).parent).locate(name) or Path(name)
        for setting, entry in ds_config.read(path, node.notes).items():
            # As a node, the value is checked like one from YAML, and an error names the JSON key.
            as_node = Node(str(entry.value), file=str(path), line=0, path=entry.key)
            overlay |= read_setting(setting, as_node)
    except InputError as error:
        raise node.error(str(error)) from None
    return overlay


def _read_model(node: Node) -> dict[str, Any]:
    """A mapping of sizes, `hf:<source>`, `py:<file>:<function>`, or the name of a preset."""
    if isinstance(node.value, dict):
        return {key: typed(_SHAPE[key], child) for key, child in node.mapping(_SHAPE).items()}
    name = str(node.plain())
    if name.lower().startswith("hf:") and name[3:].strip():
        return {"source": name[3:].strip()}
    if name.lower().startswith("py:"):
        return {"file": name[3:].strip()}
    if hf_preset := hf_presets.find(name):
        return {"preset": hf_preset}
    preset = name.strip().lower()
    for spec in OWN_ARCHITECTURES.values():
        preset = spec.preset_spellings.get(preset, preset)
    if preset not in PRESETS:
        valid = [*PRESETS, *hf_presets.PRESETS, "hf:<id or folder>", "py:<file>:<function>"]
        raise node.error(unknown("model preset", name, valid))
    fields = PRESETS[preset].model_dump(exclude={"hf"})
    fields["min_positions"] = fields.pop("positions")  # a preset's table grows to `seq_len`
    return fields


def _read_deepspeed(key: str, node: Node) -> Iterator[tuple[str, Any]]:
    """The typed values under a dotted DeepSpeed key, which is empty for the whole setting."""
    if key and not isinstance(node.value, dict):
        if key not in deepspeed_keys.KEYS:
            raise node.error(deepspeed_keys.why_invalid(key))
        yield f"deepspeed.{key}", typed(deepspeed_keys.KEYS[key], node)
    elif str(node.value).lower() != "none":  # `deepspeed: none` sets no key
        for name, child in node.mapping().items():
            yield from _read_deepspeed(f"{key}.{name}" if key else name, child)


def _read_words(name: str, node: Node) -> str:
    """Words of a command, quoted. `arguments.--lr: 3` stands for the two words `--lr 3`."""
    option = name.partition(".")[2]
    if name == "arguments" and isinstance(node.value, str):
        raise node.error(
            "expected a list, as in [--lr, 3e-4]. Under `grid`, give a list of such lists"
        )
    if node.value is None:  # no words, not even the option
        return ""
    words = [option] if option else []
    for item in node.items():
        if not isinstance(item.value, str) or "\0" in item.value:
            raise item.error(
                "expected a word. Quote it if it is null or has a colon or brackets. Lists of "
                "lists go under `grid`"
            )
        words.append(item.value)
    return shlex.join(words)


def _read_variable(name: str, node: Node) -> str | None:
    """A variable that the launcher gives to a run's ranks. None unsets it again."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise node.error(f"{name!r} is no name of a variable: use letters, digits and _")
    if reason := why_reserved(name):
        raise node.error(f"env cannot set {name}: {reason}")
    if isinstance(node.value, list | dict):
        raise node.error(
            "expected one value. Lists of values go under `grid`, and a value with a comma or a "
            "colon goes in quotes"
        )
    if node.value is not None and not node.value.isprintable():
        raise node.error("expected one line of text")
    return node.value
