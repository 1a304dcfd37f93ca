"""Completes a cell's model, and the settings whose defaults follow from it."""

from functools import lru_cache
from typing import Any

from shardbench.data.sources import Sources
from shardbench.experiment import describer, hf_models
from shardbench.experiment.overlays import Overlay, within
from shardbench.runs.catalog import DEFAULTS
from shardbench.settings.shapes import HfModel, Shape
from shardbench.specs.architectures import ARCHITECTURES, OWN_ARCHITECTURES, py
from shardbench.system.errors import InputError

_WORDS_VOCAB = 32768
_SMALLEST_VOCAB = 2  # for a tokenizer that adapts to the model
# Models that no `model.` setting can change: their key, their prefix, and what to edit instead.
_FIXED_MODELS = (("source", "hf", "a copy of its config.json"), ("file", "py", "that file"))


def workload(given: Overlay, sources: Sources) -> dict[str, Any]:
    """The final values of `model`, `pretrained`, `task`, `data` and `tokenizer`."""
    fields = _model_fields(given)
    is_causal = ARCHITECTURES[fields.get("arch", DEFAULTS.model.arch)].is_causal
    task = given.get("task") or (DEFAULTS.task if is_causal else "mlm")
    source, usual_tokenizer = fields.get("source"), DEFAULTS.tokenizer
    if source and hf_models.has_tokenizer(sources, source):
        usual_tokenizer = f"hf:{source}"
    tokenizer = given.get("tokenizer", usual_tokenizer)
    seq_len = given.get("seq_len", DEFAULTS.seq_len)
    if given.get("pretrained") and not source:
        raise InputError("`pretrained` needs a model of the form hf:<id or folder>")

    shape = _counted_shape(fields, sources, given.get("pretrained"), seq_len)
    if shape is None:
        # By default, the first architecture that can do the task.
        causal = task != "mlm"
        able = [name for name, spec in OWN_ARCHITECTURES.items() if spec.is_causal == causal]
        shape = _own_shape({"arch": able[0]} | fields, seq_len, sources.vocab(tokenizer, task))
    if shape.hf and given.get("dropout"):
        with_dropout = shape.hf.model_copy(update={"dropout": given["dropout"]})
        shape = shape.model_copy(update={"hf": with_dropout})

    needed_vocab = sources.vocab(tokenizer, task) or _SMALLEST_VOCAB
    if shape.vocab < needed_vocab:
        raise InputError(
            f"model.vocab {shape.vocab} is too small for the tokenizer {tokenizer}, "
            f"which needs {needed_vocab}"
        )
    if ARCHITECTURES[shape.arch].limits_positions and shape.positions < seq_len:
        raise InputError(f"seq_len {seq_len} exceeds model.positions {shape.positions}")
    usual_data = "qqp" if task == "qqp" else DEFAULTS.data
    return {
        "model": shape,
        "pretrained": shape.hf.weights is not None if shape.hf else None,
        "task": task,
        "data": given.get("data", usual_data),
        "tokenizer": tokenizer,
    }


def shape_alone(given: Overlay, sources: Sources) -> Shape:
    """The model of a job that never runs it. No weights or tokenizer are fetched."""
    fields, usual = _model_fields(given), DEFAULTS.model
    shape = _counted_shape(fields, sources, pretrained=False, seq_len=None)
    return shape or _own_shape({"arch": usual.arch} | fields, DEFAULTS.seq_len, usual.vocab)


def _model_fields(given: Overlay) -> dict[str, Any]:
    """The `model.` settings, and the `source`, `file` or `preset` that `model` names."""
    fields: dict[str, Any] = given.get("model", {}) | within("model", given)
    for key, prefix, edit in _FIXED_MODELS:
        if key in fields and len(fields) > 1:
            changed = next(name for name in fields if name != key)
            raise InputError(f"model.{changed} cannot change {prefix}:{fields[key]}. Edit {edit}")
    return fields


def _counted_shape(
    fields: dict[str, Any], sources: Sources, pretrained: bool | None, seq_len: int | None
) -> Shape | None:
    """That of a model which another process builds and counts. None for one of our own."""
    if "file" in fields:
        return _file_shape(sources, fields["file"], seq_len)
    if "source" in fields:
        return hf_models.shape(sources, fields["source"], pretrained, seq_len)
    if "preset" in fields:
        changes = tuple(sorted(item for item in fields.items() if item[0] != "preset"))  # hashable
        return hf_models.preset_shape(sources, fields["preset"], changes, seq_len)
    return None


@lru_cache
def _file_shape(sources: Sources, source: str, seq_len: int | None) -> Shape:
    """A person's own model. `source` is `<file>:<function>`."""
    name, _, function = source.rpartition(":")
    if not name.endswith(".py") or not function.isidentifier():
        raise InputError(f"model: expected py:<file>.py:<function>, not py:{source}")
    file = sources.locate(name)
    if file is None or not file.is_file():
        raise InputError(f"model: there is no file {name}, here or beside the experiment")
    digest = py.digest(file, function)
    sizes = describer.describe(file, None, function, digest)
    counts = sizes["hf"]
    if seq_len is not None:
        counts = counts | describer.describe(file, seq_len, function, digest)
        # A token must be one that it can both read and predict.
        sizes = sizes | {"vocab": min(sizes["vocab"], counts.pop("scored_tokens", sizes["vocab"]))}
    model = HfModel(
        source=source, config=file, function=function, weights=None, digest=digest, **counts
    )
    fields: dict[str, Any] = sizes | {"arch": py.SPEC.name, "hf": model}
    return Shape.model_construct(**fields)


def _own_shape(fields: dict[str, Any], seq_len: int, vocab: int | None) -> Shape:
    architecture = OWN_ARCHITECTURES[fields["arch"]]
    fields.setdefault("vocab", vocab or _WORDS_VOCAB)
    fields.setdefault("positions", max(seq_len, fields.pop("min_positions", 0)))
    fields.setdefault("tied", architecture.is_tied)
    shape = Shape(**fields)
    # The usual value is stored as None, so that spelling it out does not change the run's id.
    usual = {"mlp": architecture.usual_mlp(shape), "kv_heads": shape.heads}
    shape = shape.model_copy(update={key: None for key in usual if fields.get(key) == usual[key]})

    unit = architecture.head_size_multiple
    if shape.hidden % (shape.heads * unit):
        valid = _head_counts(shape.hidden, unit) or "none for this width"
        size = f" into multiples of {unit}, as {shape.arch} needs" if unit > 1 else ""
        raise InputError(
            f"model.heads {shape.heads} does not divide model.hidden {shape.hidden}{size}. "
            f"Valid: {valid}"
        )
    if shape.kv_heads and not architecture.can_group_heads:
        able = " or ".join(name for name, spec in OWN_ARCHITECTURES.items() if spec.can_group_heads)
        raise InputError(f"model.kv_heads needs the arch {able}, not {shape.arch}")
    if shape.kv_heads and shape.heads % shape.kv_heads:
        raise InputError(
            f"model.kv_heads {shape.kv_heads} does not divide model.heads {shape.heads}. "
            f"Valid: {_head_counts(shape.heads)}"
        )
    return shape


def _head_counts(total: int, unit: int = 1) -> str:
    """Lists the counts up to 256 that divide `total` into multiples of `unit`."""
    return ", ".join(str(count) for count in range(1, 257) if total % (count * unit) == 0)
