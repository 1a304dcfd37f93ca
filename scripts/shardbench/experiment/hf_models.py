"""Finds a Hugging Face model's files and sizes, on the submitting host and without torch."""

import contextlib
import json
import subprocess
import sys
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any

from shardbench.data import hub
from shardbench.data.sources import Sources
from shardbench.errors import InputError
from shardbench.experiment.shapes import HfModel, Shape
from shardbench.files import PACKAGE, digest_files, digest_value, remembered

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def has_tokenizer(sources: Sources, source: str) -> bool:
    folder = _folder(sources, source)
    return folder is None or (folder / "tokenizer.json").exists()


@lru_cache
def shape(sources: Sources, source: str, pretrained: bool | None) -> Shape:
    """With `pretrained` unset, only a folder that holds no weights starts from random ones."""
    folder = _folder(sources, source)
    config = folder / "config.json" if folder else hub.model_file(source, "config.json")
    if not config.is_file():
        raise InputError(f"model: {folder} has no config.json")
    describer = digest_files([PACKAGE / "models" / "describe.py"])
    key = [digest_files([config]), metadata.version("transformers"), describer]
    sizes = remembered("models", key, lambda: _describe(config))
    weights = [] if pretrained is False else _weights(source, folder)
    if not weights and (pretrained or (pretrained is None and not folder)):
        place = folder or f"the hub's {source}, or the hub cannot be reached"
        raise InputError(
            f"model: there is no {_WEIGHTS[0]} in {place}. Fetch the weights and config.json into "
            "a folder and name that as hf:<folder>, or set `pretrained: false`"
        )
    found = HfModel(
        source=source,
        config=config,
        weights=weights[0].parent if weights else None,
        digest=digest_value([key[0], *map(_digest, weights)]),
        **sizes["hf"],
    )
    return Shape.model_construct(**sizes | {"arch": "hf", "hf": found})


def _folder(sources: Sources, source: str) -> Path | None:
    found = sources.locate(source)
    if found and not found.is_dir():
        raise InputError(f"model: {found} is a file. Name the folder that holds config.json")
    return found


def _weights(source: str, folder: Path | None) -> list[Path]:
    if folder:
        first = next((folder / name for name in _WEIGHTS if (folder / name).exists()), None)
    else:
        first = next(filter(None, (hub.cached(source, name) for name in _WEIGHTS)), None)
        for name in _WEIGHTS:
            with contextlib.suppress(hub.UnavailableError):
                first = first or hub.fetch(source, name)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    try:
        names = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"model: {first} is not an index of weights") from None
    return [folder / name if folder else hub.model_file(source, name) for name in names]


def _digest(path: Path) -> Any:
    try:
        stat = path.stat()
        key = [str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        return remembered("models", key, lambda: digest_files([path]))
    except OSError as error:
        raise InputError(f"model: cannot read {path}: {error.strerror}") from None


def _describe(config: Path) -> Any:
    command = [sys.executable, "-P", "-m", "shardbench.models.describe", str(config)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise InputError(f"model: transformers cannot build a causal LM from {config}: {cause}")
    return json.loads(done.stdout.splitlines()[-1])
