"""Completes one grid cell into Settings, and refuses combinations that cannot run."""

import contextlib
from collections.abc import Callable
from typing import Any

from shardbench.errors import InputError
from shardbench.experiment.layers import Layer
from shardbench.experiment.settings import Job, Settings, applies
from shardbench.experiment.shapes import Shape

DEFAULTS = Settings()
_WORDS_VOCAB = 32768


def resolve(cell: Layer, job: Job, vocab_of: Callable[[str], int | None]) -> Settings:
    """`vocab_of` gives a tokenizer's size, or None for one that adapts to the model."""
    engine = cell.get("engine", DEFAULTS.engine)
    given = {key: v for key, v in cell.items() if v is not None and applies(key, job, engine)}
    values = DEFAULTS.__dict__ | {key: value for key, value in given.items() if "." not in key}
    if job == "probe":
        return Settings.model_construct(**values)
    values["deepspeed"] = _within("deepspeed", given)
    values["model"] = _shape(given, values["seq_len"], values["tokenizer"], vocab_of)
    values |= _batch(given, values["nodes"] * values["ranks_per_node"])
    if "warmup_steps" not in given:
        values["warmup_steps"] = min(DEFAULTS.warmup_steps, values["steps"] - 1)
    if "nvme" not in (values["offload_param"], values["offload_optimizer"]):
        values["nvme_dir"] = DEFAULTS.nvme_dir
    if values["checkpoint_every"] == values["steps"]:
        values["checkpoint_every"] = 0
    settings = Settings.model_construct(**values)
    _check(settings)
    return settings


def completed(cell: Layer, vocab_of: Callable[[str], int | None]) -> Layer:
    """The cell with its defaults and, as far as they follow, its derived values.

    Unlike `resolve` it accepts a cell that cannot run, which is what `exclude` is for.
    """
    given = {key: value for key, value in cell.items() if value is not None}
    values: Layer = DEFAULTS.__dict__ | dict.fromkeys(("accumulation", "global_batch")) | given
    values["model"] = DEFAULTS.model.model_dump() | given.get("model", {})
    with contextlib.suppress(InputError):
        values |= _batch(given, values["nodes"] * values["ranks_per_node"])
    with contextlib.suppress(InputError):
        values["model"] |= _shape(given, values["seq_len"], values["tokenizer"], vocab_of).__dict__
    return values


def _within(name: str, given: Layer) -> dict[str, Any]:
    prefix = f"{name}."
    return {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}


def _shape(
    given: Layer, seq_len: int, tokenizer: str, vocab_of: Callable[[str], int | None]
) -> Shape:
    fields = given.get("model", {}) | _within("model", given)
    needed = vocab_of(tokenizer)
    fields.setdefault("vocab", needed or _WORDS_VOCAB)
    fields.setdefault("positions", max(seq_len, fields.pop("min_positions", 0)))
    fields.setdefault("tied", fields.get("arch", "gpt2") == "gpt2")
    shape = Shape(**fields)
    # A value spelled out and the same value left unset are one measurement.
    usual = {"mlp": shape.usual_mlp, "kv_heads": shape.heads}
    shape = shape.model_copy(update={key: None for key in usual if fields.get(key) == usual[key]})
    _check_heads(shape)
    if shape.vocab < (needed or 2):
        raise InputError(
            f"model.vocab {shape.vocab} is too small for the tokenizer {tokenizer}, "
            f"which needs {needed or 2}"
        )
    if shape.arch == "gpt2" and shape.positions < seq_len:
        raise InputError(f"seq_len {seq_len} exceeds model.positions {shape.positions}")
    return shape


def _check_heads(shape: Shape) -> None:
    unit = {"gpt2": 1, "gptj": 8, "llama": 2}[shape.arch]  # rotary positions turn whole pairs
    if shape.hidden % (shape.heads * unit):
        valid = [str(n) for n in range(1, 257) if shape.hidden % (n * unit) == 0]
        size = f" into multiples of {unit}, as {shape.arch} needs" if unit > 1 else ""
        raise InputError(
            f"model.heads {shape.heads} does not divide model.hidden {shape.hidden}{size}. "
            f"Valid: {', '.join(valid) or 'none for this width'}"
        )
    if shape.kv_heads and shape.arch != "llama":
        raise InputError(f"model.kv_heads needs the arch llama, not {shape.arch}")
    if shape.kv_heads and shape.heads % shape.kv_heads:
        valid = [str(n) for n in range(1, 257) if shape.heads % n == 0]
        raise InputError(
            f"model.kv_heads {shape.kv_heads} does not divide model.heads {shape.heads}. "
            f"Valid: {', '.join(valid)}"
        )


def _batch(given: Layer, ranks: int) -> dict[str, int]:
    """Solves global_batch = micro_batch x accumulation x ranks."""
    micro, accumulation, total = map(given.get, ("micro_batch", "accumulation", "global_batch"))
    if total and accumulation and not micro:
        micro = _divide(total, accumulation * ranks, f"accumulation {accumulation}", ranks)
    micro = micro or DEFAULTS.micro_batch
    if total and not accumulation:
        accumulation = _divide(total, micro * ranks, f"micro_batch {micro}", ranks)
    accumulation = accumulation or DEFAULTS.accumulation
    product = micro * accumulation * ranks
    if total and total != product:
        raise InputError(
            f"global_batch {total} is not micro_batch {micro} x accumulation {accumulation} x "
            f"{ranks} rank(s) = {product}. Give only two of the three settings"
        )
    if product >= 2**31:
        raise InputError(f"a global batch of {product:,} samples is too large")
    return {"micro_batch": micro, "accumulation": accumulation, "global_batch": product}


def _divide(total: int, unit: int, factor: str, ranks: int) -> int:
    quotient, remainder = divmod(total, unit)
    if remainder:
        nearest = " or ".join(str(n * unit) for n in (quotient, quotient + 1) if n)
        raise InputError(
            f"global_batch {total} does not divide by {factor} x {ranks} rank(s) = {unit}. "
            f"Nearest valid: {nearest}"
        )
    return quotient


def _check(s: Settings) -> None:
    if s.offload_param != "none" and s.zero_stage != 3:
        raise InputError(f"offload_param: {s.offload_param} needs zero_stage 3, not {s.zero_stage}")
    if s.offload_optimizer == "nvme" and s.zero_stage != 3:
        raise InputError(f"offload_optimizer: nvme needs zero_stage 3, not {s.zero_stage}")
    if s.offload_optimizer == "cpu" and s.zero_stage == 0:
        raise InputError("offload_optimizer: cpu needs zero_stage 1, 2 or 3, not 0")
    if s.warmup_steps >= s.steps:
        raise InputError(
            f"warmup_steps {s.warmup_steps} leaves none of the {s.steps} steps to measure. "
            f"Valid: 0 to {s.steps - 1}"
        )
    if s.checkpoint_every > s.steps:
        raise InputError(
            f"checkpoint_every {s.checkpoint_every} never saves in {s.steps} steps. "
            f"Valid: 1 to {s.steps}"
        )
