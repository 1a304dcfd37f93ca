"""Finds a Hugging Face model's files and sizes, on the submitting host and without torch."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from shardbench.data import hub
from shardbench.data.sources import Sources
from shardbench.experiment import describer, hf_presets
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures import hf
from shardbench.system.errors import InputError
from shardbench.system.files import cached_json, digest_files, digest_value

# In order of preference. An index lists the files of a model that is stored in several.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def has_tokenizer(sources: Sources, source: str) -> bool:
    """A model of the hub is taken to have one."""
    folder = _folder(sources, source)
    return folder is None or (folder / "tokenizer.json").exists()


@lru_cache
def shape(sources: Sources, source: str, pretrained: bool | None, seq_len: int | None) -> Shape:
    """The shape of `hf:<source>`, with its weights fetched unless `pretrained` is false."""
    folder = _folder(sources, source)
    config = _model_file(source, folder, "config.json")
    if not config.is_file():
        raise InputError(f"model: {folder} has no config.json")
    sizes = _sizes(config, seq_len)  # before the download, since it may refuse the model
    weights = [] if pretrained is False else _weights(source, folder)
    needs_weights = pretrained
    if pretrained is None:  # only a local folder may then lack weights and start from random ones
        needs_weights = folder is None
    if needs_weights and not weights:
        place = folder or f"the hub's {source}, or the hub cannot be reached"
        raise InputError(
            f"model: there is no {_WEIGHTS[0]} in {place}. Fetch the weights and config.json into "
            "a folder and name that as hf:<folder>, or set `pretrained: false`"
        )
    return _shape(sizes, config, weights, source=source, is_on_hub=folder is None)


@lru_cache
def preset_shape(
    _sources: Sources, name: str, changes: tuple[tuple[str, Any], ...], seq_len: int | None
) -> Shape:
    """The shape of a preset. `_sources` is only part of the cache's key, to keep it to one plan."""
    config = hf_presets.config_file(name, dict(changes))
    label = name + "".join(f", {key} {value}" for key, value in changes)
    return _shape(_sizes(config, seq_len), config, [], source=label, is_preset=True)


def _sizes(config: Path, seq_len: int | None) -> dict[str, Any]:
    """With the FLOPs at `seq_len`, if there is one."""
    sizes = describer.describe(config)
    if seq_len is None:
        return sizes
    if seq_len > sizes["positions"]:  # refused later, unless `exclude` removes the cell
        return sizes
    return sizes | {"hf": sizes["hf"] | describer.describe(config, seq_len)}


def _shape(
    sizes: dict[str, Any],
    config: Path,
    weights: list[Path],
    source: str,
    is_preset: bool = False,
    is_on_hub: bool = False,
) -> Shape:
    digests = [digest_files([config])]
    digests += [_cached_digest(path) for path in weights]
    # A branch that moves between two downloads leaves files of two commits, and so no revision.
    commits = {hub.commit_of(path) for path in (config, *weights)}
    revision = commits.pop() if is_on_hub and len(commits) == 1 else None
    model = HfModel(
        source=source,
        revision=revision,
        is_preset=is_preset,
        config=config,
        weights=weights[0].parent if weights else None,
        digest=digest_value(digests),
        **sizes["hf"],
    )
    fields: dict[str, Any] = sizes | {"arch": hf.SPEC.name, "hf": model}
    return Shape.model_construct(**fields)


def _folder(sources: Sources, source: str) -> Path | None:
    """The local folder of that name. None means that `source` is an id on the hub."""
    found = sources.locate(source)
    if found and not found.is_dir():
        raise InputError(f"model: {found} is a file. Name the folder that holds config.json")
    return found


def _model_file(source: str, folder: Path | None, name: str) -> Path:
    return folder / name if folder else hub.model_file(source, name)


def _weights(source: str, folder: Path | None) -> list[Path]:
    """The files that hold the model's weights. Empty if none is found."""
    file = _weights_in_folder(folder) if folder else _weights_on_hub(source)
    if file is None:
        return []
    if file.suffix != ".json":
        return [file]
    try:
        names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"model: {file} is not an index of weights") from None
    return [_model_file(source, folder, name) for name in names]


def _weights_in_folder(folder: Path) -> Path | None:
    for name in _WEIGHTS:
        if (folder / name).exists():
            return folder / name
    return None


def _weights_on_hub(source: str) -> Path | None:
    # A cached file in any format wins, so that planning again needs no network.
    for name in _WEIGHTS:
        if path := hub.cached(source, name):
            return path
    for name in _WEIGHTS:
        try:
            return hub.fetch(source, name)
        except hub.AbsentError:
            continue
        except hub.UnavailableError:
            # An outage must not bring in another format's weights, and with them another id.
            return None
    return None


def _cached_digest(path: Path) -> Any:
    """Weights are large, so a file is read again only when its size or its times change."""
    try:
        stat = path.stat()
        key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return cached_json("models", key, lambda: digest_files([path]))
    except OSError as error:
        raise InputError(f"model: cannot read {path}: {error.strerror}") from None
