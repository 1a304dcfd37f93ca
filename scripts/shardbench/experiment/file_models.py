"""Finds a person's own model, `py:<file>:<function>`. Only another process imports the file."""

from functools import lru_cache
from typing import Any

from shardbench.data.sources import Sources
from shardbench.experiment import describer
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures import py
from shardbench.system.errors import InputError


@lru_cache
def shape(sources: Sources, source: str, seq_len: int | None) -> Shape:
    """`source` is `<file>:<function>`."""
    name, _, function = source.rpartition(":")
    if not name.endswith(".py") or not function.isidentifier():
        raise InputError(f"model: expected py:<file>.py:<function>, not py:{source}")
    file = sources.locate(name)
    if file is None or not file.is_file():
        raise InputError(f"model: there is no file {name}, here or beside the experiment")
    digest = py.digest(file, function)
    sizes = describer.describe_file(file, function, digest, None)
    counts = sizes["hf"]
    if seq_len is not None:
        counts = counts | describer.describe_file(file, function, digest, seq_len)
        # A token must be one that it can both read and predict.
        sizes = sizes | {"vocab": min(sizes["vocab"], counts.pop("scored_tokens", sizes["vocab"]))}
    model = HfModel(
        source=source, config=file, function=function, weights=None, digest=digest, **counts
    )
    fields: dict[str, Any] = sizes | {"arch": py.SPEC.name, "hf": model}
    return Shape.model_construct(**fields)
