"""Writes the JSON Schema of an experiment file from the code: `make docs`.

Editors use it to complete keys and to mark mistyped ones. It checks keys, choices and types.
Most ranges, sizes and combinations of settings are left to `shardbench plan`.
"""

import json
import re
from pathlib import Path
from typing import Any

from shardbench.experiment import deepspeed_keys, hf_presets
from shardbench.experiment.appearance import Look
from shardbench.experiment.grid import RESOURCE_TYPES
from shardbench.experiment.overlays import LISTS_OF_NAMES
from shardbench.experiment.plan import SECTIONS
from shardbench.experiment.sections import FIGURE_KEYS, Predictions
from shardbench.runs.catalog import SETTINGS, SettingEntry
from shardbench.settings.declaration import ALL_JOBS
from shardbench.specs.architectures import PRESETS
from shardbench.specs.cluster import Cluster

PATH = Path(__file__).parent.parent / "workflow/schemas/experiment.schema.json"
Schema = dict[str, Any]
_SCALAR: Schema = {"type": ["string", "number", "boolean", "null"]}
# A reader of YAML 1.1 takes 1e-4 for text, and off for false.
_NUMBER_AS_TEXT: Schema = {
    "anyOf": [
        {"enum": ["auto", "max", "none", "off", False, None]},
        {"type": "string", "pattern": r"^[\d_.]+([eE][+-]?\d+)?$"},
    ]
}
_LISTS = (*LISTS_OF_NAMES, "lora_targets", "betas", "python")


def _mapping(properties: Schema) -> Schema:
    """One with only these keys. A section may be left empty."""
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _named(value: Schema) -> Schema:
    """A mapping whose keys the user chooses."""
    return {"type": ["object", "null"], "additionalProperties": value}


def _one_or_several(value: Schema) -> Schema:
    return {"anyOf": [value, {"type": "array", "items": value}]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _value(entry: SettingEntry) -> Schema:
    declared = entry.adapter.json_schema()
    declared, *others = declared.get("anyOf", [declared])  # others are its null, or further words
    if "enum" in declared:
        choices = list(declared["enum"])
        return {"enum": [*choices, None] if "none" in choices else choices}
    if declared.get("type") == "boolean":
        words = [word for other in others for word in other.get("enum", [])]
        return {"enum": [True, False, *words, *(["auto", None] if entry.default is None else [])]}
    if declared.get("type") in ("integer", "number") and not entry.setting.is_size:
        limits = {"minimum": declared.get("ge", 0), "exclusiveMaximum": declared.get("lt", 2**63)}
        return {"anyOf": [{"type": declared["type"], **limits}, _ref("number_as_text")]}
    return _SCALAR


def _deepspeed_keys(prefix: str) -> Schema:
    """The keys under a prefix such as `aio.`, each both nested and dotted."""
    properties: Schema = {}
    for key in deepspeed_keys.KEYS:
        if key.startswith(prefix):
            properties[key.removeprefix(prefix)] = {}
            section = key.rpartition(".")[0]
            if section.startswith(prefix) and section:
                properties[section.removeprefix(prefix)] = _mapping(_deepspeed_keys(f"{section}."))
    return properties


def _settings() -> dict[str, Schema]:
    """The schema of one value of each setting."""
    values: dict[str, Schema] = {}
    for name, entry in SETTINGS.items():
        if name == "deepspeed":
            values[name] = _mapping(_deepspeed_keys("")) | {"type": ["object", "string", "null"]}
        elif name == "env":
            values[name] = {"type": ["object", "string", "null"]}
        elif name == "arguments":
            values[name] = {"type": ["array", "null"], "items": _SCALAR}
        elif name in _LISTS:
            values[name] = _one_or_several(_SCALAR)
        elif name != "model":
            values[name] = _value(entry)
    sizes = {name[6:]: _ref(name) for name in values if name.startswith("model.")}
    presets = {"enum": [*PRESETS, *hf_presets.PRESETS]}
    values["model"] = {
        "anyOf": [presets, {"type": "string", "pattern": "^(hf|py):"}, _mapping(sizes)]
    }
    values["ds_config"] = _SCALAR
    return values


def _block_of_settings(names: list[str], are_axes: bool) -> Schema:
    properties = {}
    for name in names:
        value = _one_or_several(_ref(name)) if are_axes else {"allOf": [_ref(name)]}
        meaning = "a DeepSpeed configuration file to take settings from"
        if name != "ds_config":
            meaning = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", SETTINGS[name].setting.meaning)  # no links
        properties[name] = value | {"description": meaning}
    dotted = rf"^(env|arguments)\.|^deepspeed\.({'|'.join(map(re.escape, _deepspeed_keys('')))})$"
    return _mapping(properties) | {"patternProperties": {dotted: {}}}


def text() -> str:
    settings = _settings()
    study = {
        "job": {"enum": list(ALL_JOBS), "description": "what each run does; train by default"},
        "set": _ref("settings"),
        "grid": _ref("axes"),
        "exclude": _one_or_several(_ref("axes")),
        "include": _one_or_several(_ref("settings")),
        "repeats": {"type": "integer", "minimum": 1},
        "resources": _mapping({name: {} for name in RESOURCE_TYPES}),
    }
    look: Schema = {name: {} for name in Look.model_fields}
    sections = {
        "name": _SCALAR | {"description": "the report's folder; by default the file's name"},
        "defaults": _ref("settings"),
        "studies": _named(_mapping(study)),
        "trackers": _one_or_several({"enum": ["tensorboard", "wandb", None]}),
        "figures": _named(_mapping({name: {} for name in FIGURE_KEYS})),
        "appearance": _mapping(look | {"figures": _named(_mapping(look))}),
        "predictions": _mapping(dict.fromkeys(Predictions.model_fields, _SCALAR)),
        "cluster": _mapping(dict.fromkeys(Cluster.model_fields, _SCALAR)),
        "container": {"type": "string", "description": "the image for --sdm apptainer"},
    }
    blocks = {
        "number_as_text": _NUMBER_AS_TEXT,
        "settings": _block_of_settings(list(settings), are_axes=False),
        "axes": _block_of_settings(list(settings), are_axes=True),
    }
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A shardbench experiment",
        **_mapping({name: sections[name] for name in SECTIONS}),
        "definitions": settings | blocks,
    }
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    PATH.write_text(text(), encoding="utf-8")
