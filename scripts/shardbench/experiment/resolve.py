"""Completes one grid cell into Settings, and refuses combinations that cannot run."""

import contextlib
from typing import Any

from shardbench.data.sources import Sources
from shardbench.experiment.overlays import LARGEST, Overlay, with_ds_config, within
from shardbench.experiment.resolve_model import shape_alone, workload
from shardbench.runs import variants
from shardbench.runs.catalog import DEFAULTS, SETTINGS, AllSettings, applies
from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.settings.layout import Layout
from shardbench.specs import costs, storage
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import InputError, unknown, why_not_installed


def resolve(cell: Overlay, job: Job, sources: Sources) -> Settings:
    if job == "storage":
        return _storage(cell, sources)
    given = _applicable(_with_file(cell), job)
    values = dict(DEFAULTS)
    # Dotted keys are parts of `model`, `env` and `deepspeed`, which are put together below.
    values |= {key: value for key, value in given.items() if "." not in key}
    values["env"] = within("env", given)
    if job == "probe":
        return AllSettings.model_construct(**values)
    if job == "script":
        return _script(values, given)

    values["deepspeed"] = within("deepspeed", given)
    values |= workload(given, sources)
    values |= _batch(given, _layout(values))
    if "steps" in given and "epochs" in given:
        raise InputError("give either steps or epochs, not both")
    engine = ENGINES[values["engine"]]
    settings: Settings = engine.complete(AllSettings.model_construct(**values), given)

    changes = _canonical_values(settings, job)
    if "warmup_steps" not in given or not settings.steps:
        usual = max(DEFAULTS.warmup_steps, engine.cycle(settings))
        changes["warmup_steps"] = max(0, min(usual, settings.steps - 1))  # leave a step to measure
    settings = settings.model_copy(update=changes)
    _check(settings, job)
    return settings


def _script(values: Overlay, given: Overlay) -> Settings:
    if not values["script"]:
        raise InputError("a script job needs `script`, the path of a Python file")
    words = [values["arguments"], *within("arguments", given).values()]
    values["arguments"] = " ".join(filter(None, words))
    values["python"] = values["python"] or None
    if "warmup_steps" not in given:
        values["warmup_steps"] = min(values["warmup_steps"], values["steps"] - 1)
    if not 0 < values["warmup_steps"] < values["steps"]:
        raise InputError(
            "a script's first step has no beginning to time it from, so it needs warmup_steps of 1 "
            "or more, and more steps than that"
        )
    return AllSettings.model_construct(**values)


def _storage(cell: Overlay, sources: Sources) -> Settings:
    """A storage job needs no data, no batch and no GPU, and has some defaults of its own."""
    chosen = {key: value for key, value in _with_file(cell).items() if value is not None}
    given = _applicable(storage.DEFAULTS | chosen, "storage")
    values = dict(DEFAULTS) | {key: value for key, value in given.items() if "." not in key}
    values |= {"model": shape_alone(given, sources), "env": within("env", given), "device": "cpu"}
    ranks, total_ranks = values["nodes"] * values["ranks_per_node"], values["total_ranks"]
    if total_ranks == ranks:  # so that one measurement has one id
        values["total_ranks"] = None
    elif total_ranks and total_ranks < ranks:
        raise InputError(
            f"total_ranks {total_ranks} is fewer than the run's own {ranks} ranks. "
            f"Valid: {ranks} or more"
        )
    return AllSettings.model_construct(**values)


def _with_file(cell: Overlay) -> Overlay:
    """The cell over its `ds_config`, with DeepSpeed's rule for a `train_batch_size` that stands
    alone: each rank takes its whole share in one micro-batch."""
    merged = with_ds_config(cell)
    from_file = cell.get("ds_config") or {}
    stands_alone = from_file.get("global_batch") and "micro_batch" not in from_file
    if stands_alone and not merged.get("micro_batch") and not merged.get("accumulation"):
        merged["accumulation"] = 1
    return merged


def _applicable(cell: Overlay, job: Job) -> Overlay:
    """The values that are set and that apply to this job, engine and writer."""
    engine = cell.get("engine", DEFAULTS.engine)
    writer = cell.get("writer", DEFAULTS.writer)
    given = {}
    for key, value in cell.items():
        if value is not None and applies(key, job, engine, writer):
            given[key] = value
    return given


def _canonical_values(settings: Settings, job: Job) -> dict[str, Any]:
    """Defaults in place of values that ask for the same, so that one measurement has one id."""
    changes: dict[str, Any] = {}
    for name, entry in SETTINGS.items():
        if not entry.setting.used_if(vars(settings)):
            changes[name] = entry.default
    if not settings.uses_nvme:
        changes["nvme_dir"] = DEFAULTS.nvme_dir
    usual_save = settings.steps // 2 if job == "resume" else settings.steps
    if settings.checkpoint_every == usual_save and not settings.epochs:
        changes["checkpoint_every"] = 0
    if settings.resume_ranks_per_node == settings.ranks_per_node:
        changes["resume_ranks_per_node"] = None
    return changes


def _check(settings: Settings, job: Job) -> None:
    trains_further = settings.overhead_steps or settings.profile_steps
    if not settings.steps and (not settings.eval_data or trains_further):
        raise InputError(
            "steps: 0 only evaluates, so it needs eval_data, and no overhead_steps or profile_steps"
        )
    if settings.lora_rank:
        if reason := why_not_installed("peft", "lora"):
            raise InputError(reason)
        layers = ARCHITECTURES[settings.model.arch].linear_widths(settings.model)
        if not layers:
            raise InputError("lora_rank: the model's blocks have no linear layer")
        layers |= costs.expert_widths(settings.model)
        for name in settings.lora_layers:
            if name not in layers:
                raise InputError(f"lora_targets: {unknown('linear layer', name, layers)}")
    if settings.precision == "fp8" and (reason := why_not_installed("torchao", "fp8")):
        raise InputError(reason)
    variants.resumed(settings)  # it refuses a batch that the other ranks cannot share
    if settings.steps and not settings.epochs:
        variants.check_steps(settings, job)


def completed(cell: Overlay, sources: Sources) -> Overlay:
    """The cell with its defaults and, as far as they follow, its derived values.

    Unlike `resolve` it accepts a cell that cannot run, which is what `exclude` is for.
    """
    given = {key: value for key, value in _with_file(cell).items() if value is not None}
    # If these two cannot be derived, their defaults must not match a pattern.
    values: Overlay = dict(DEFAULTS) | {"accumulation": None, "global_batch": None} | given
    values["model"] = DEFAULTS.model.model_dump() | given.get("model", {})
    with contextlib.suppress(InputError):
        if given.get("micro_batch") != LARGEST:
            values |= _batch(given, _layout(values))
    with contextlib.suppress(InputError):
        derived = workload(given, sources)
        derived["model"] = values["model"] | dict(derived["model"])
        values |= derived
    return values


def _layout(values: Overlay) -> Layout:
    return AllSettings.model_construct(**values).layout


def _batch(given: Overlay, layout: Layout) -> dict[str, int]:
    """Solves global_batch = micro_batch x accumulation x the ranks that split the batch."""
    ranks = layout.data
    micro = given.get("micro_batch")
    accumulation = given.get("accumulation")
    total = given.get("global_batch")
    if micro == LARGEST:
        if not total or accumulation:
            raise InputError(
                "micro_batch: max needs global_batch, and derives accumulation. "
                "`accumulation: null` unsets an earlier one"
            )
        # The search starts with a rank's whole share in one micro-batch, or one for each stage.
        start = _batch({"global_batch": total, "accumulation": layout.pipeline}, layout)
        return start | {"largest_micro_batch": True}
    if total and accumulation and not micro:
        micro = _divide(total, accumulation * ranks, f"accumulation {accumulation}", ranks)
    micro = micro or DEFAULTS.micro_batch
    if total and not accumulation:
        accumulation = _divide(total, micro * ranks, f"micro_batch {micro}", ranks)
    # With this default, every layout of the same ranks has the same global batch.
    accumulation = accumulation or layout.sharing * layout.pipeline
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
    """Divides the global batch exactly. `factor` names, for the error, what `unit` is made of."""
    quotient, remainder = divmod(total, unit)
    if remainder:
        below, above = quotient * unit, (quotient + 1) * unit
        nearest = f"{below} or {above}" if below else str(above)
        raise InputError(
            f"global_batch {total} does not divide by {factor} x {ranks} rank(s) = {unit}. "
            f"Nearest valid: {nearest}"
        )
    return quotient
