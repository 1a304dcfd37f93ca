"""Reads a user's ds_config.json as settings, and says what becomes of every other key."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import hjson

from shardbench.experiment import deepspeed_keys, document
from shardbench.runs.catalog import SETTINGS
from shardbench.settings.optimizers import OPTIMIZERS
from shardbench.settings.values import Switch, Whole, convert
from shardbench.specs.engines.deepspeed import QUANTISING_KEYS
from shardbench.system.errors import InputError

# A test holds these two lists to the installed DeepSpeed.
READ = """
    activation_checkpointing aio autotuning bf16 bfloat16 checkpoint comet comms_logger
    communication_data_type compile csv_monitor data_efficiency data_types dataloader_drop_last
    datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state
    expert_parallel flops_profiler fp16 gradient_accumulation_steps gradient_allreduce_op
    gradient_clipping gradient_predivide_factor hybrid_engine log_level
    managed_gradient_accumulation memory_breakdown optimizer pipeline prescale_gradients
    quantization scheduler seq_parallel_communication_data_type sequence_parallel_size
    steps_per_print tensor_parallel tensorboard timers torch_autocast train_batch_size
    train_micro_batch_size_per_gpu use_data_before_expert_parallelism vocabulary_size
    wall_clock_breakdown wandb weight_quantization zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer zero_optimization
"""
REFUSED = """
    amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula
    progressive_layer_drop quantize_training sparse_attention sparse_gradients
"""
_LENIENT = {  # DeepSpeed reads these keys of these sections, and passes over any other
    "": READ + REFUSED,
    "aio.": "block_size queue_depth intra_op_parallelism single_submit overlap_events use_gds",
    "checkpoint.": "tag_validation load_universal use_node_local_storage parallel_write writer "
    "checkpoint_serialization",
    "checkpoint.writer.": "type io_buffer_size io_buffer_double io_multiplier show_statistics "
    "data_parallel decoupled",
    "data_types.": "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
    "optimizer.": "type params legacy_fusion",
}
_ZERO = "zero_optimization."
# Other names that DeepSpeed accepts for a key.
_SPELLINGS = {key.replace("stage3_", ""): key for key in deepspeed_keys.KEYS if "stage3_" in key}
_SPELLINGS["bfloat16.enabled"] = "bf16.enabled"
# Boolean keys, and the setting and value that each stands for when it is true.
_SWITCHES = {
    "bf16.enabled": ("precision", "bf16"),
    "fp16.enabled": ("precision", "fp16"),
    f"{_ZERO}cpu_offload": ("offload_optimizer", "cpu"),
    f"{_ZERO}cpu_offload_param": ("offload_param", "cpu"),
    f"{_ZERO}offload_optimizer.super_offload": ("offload_method", "superoffload"),
}
_METHODS = (f"{_ZERO}reflow", f"{_ZERO}zenflow")
# Sections that turn something on. DeepSpeed refuses a single value in their place.
_SECTIONS = ("bf16", "bfloat16", "fp16", f"{_ZERO}offload_param", f"{_ZERO}offload_optimizer")
_OPTIMIZERS = {"adam": "adamw"} | {name: name for name in OPTIMIZERS}
_ADAMW_ONLY = ("weight_decay", "betas", "eps")
_HYPERPARAMETERS = {f"optimizer.params.{name}": name for name in ("lr", *_ADAMW_ONLY)}
_IGNORED = "DeepSpeed would silently ignore"


class FileValue(NamedTuple):
    """What the file says of one setting."""

    key: str
    """The file's key for it. Empty if the value is DeepSpeed's default."""
    value: object


# What a file means by its silence, where that differs from our own defaults.
_DEFAULTS = {
    "zero_stage": FileValue("", 0),
    "clip": FileValue("", 1.0),
    "tuned": FileValue("", False),
}


def read(path: Path, notes: list[str]) -> dict[str, FileValue]:
    """The file's settings by name. Warnings about its other keys are appended to `notes`."""
    entries = dict(_DEFAULTS)
    warnings, left_out, automatic = [], [], []
    for written_key, value in _flatten(_parse(path), ""):
        key = _SPELLINGS.get(written_key, written_key)
        if warning := _warning(key, value):
            warnings.append(warning)
        elif value == "auto":
            automatic.append(key)
        elif _asks_for_nothing(path, key, value):
            continue
        elif setting := _as_setting(key, value):
            name, setting_value = setting
            earlier = entries.get(name)
            if earlier and earlier.key and earlier.value != setting_value:
                raise InputError(f"{path}: {earlier.key} and {key} contradict each other")
            entries[name] = FileValue(key, setting_value)
            if key in _METHODS and isinstance(value, dict):  # a method runs with our own values
                left_out += [f"{key}.{own}" for own in value]
        else:
            left_out.append(key)

    is_torchs_decay = (
        "optimizer.params.torch_adam" in left_out or "optimizer.params.weight_decay" in automatic
    )
    if "optimizer" in entries:
        spec = OPTIMIZERS[str(entries["optimizer"].value)]
        unused = [name for name in _ADAMW_ONLY if name in entries and name not in spec.settings]
        left_out += [entries.pop(name).key for name in unused]
        if spec.is_adam and not is_torchs_decay:
            entries.setdefault("weight_decay", FileValue("", 0))  # as in DeepSpeed's own Adam
    warnings += _drop_what_the_stage_ignores(path, entries)
    warnings += _leave_to_the_experiment(automatic, entries)
    if left_out:
        warnings.append(f"measured without {', '.join(left_out)}")
    notes.extend(f"{path.name}: {warning}" for warning in dict.fromkeys(warnings))
    return entries


def _parse(path: Path) -> dict[str, Any]:
    """Parses the file as DeepSpeed does: comments are allowed, and duplicate keys are not."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"{path}: duplicate key {name!r}")
        return dict(pairs)

    try:
        found = hjson.loads(document.read_text(path, "ds_config"), object_pairs_hook=unique)
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except (RecursionError, IndexError):
        raise InputError(
            f"{path}: not valid JSON: it ends early, or is nested too deeply"
        ) from None
    if not isinstance(found, dict) or not found.keys() & set(READ.split()):
        raise InputError(f"{path} is no JSON object with any of DeepSpeed's keys")
    return found


def _flatten(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, object]]:
    """Each value with its dotted key. The section of an offload method counts as one value."""
    for name, value in section.items():
        if "." in name:
            # DeepSpeed does not split a name at its dots. Slashes keep it from passing for a path.
            yield prefix + name.replace(".", "/"), value
        elif isinstance(value, dict) and name not in ("reflow", "zenflow"):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _warning(key: str, value: object) -> str | None:
    """What to tell the user if DeepSpeed refuses or ignores the key, or we cannot follow it."""
    top = key.partition(".")[0]
    if top in REFUSED.split():
        return f"this DeepSpeed refuses {top}; measured without it"
    for section, known in _LENIENT.items():
        name = deepspeed_keys.name_in(section, key)
        if key.startswith(section) and name not in known.split():
            ignored = f"{_IGNORED} {section}{name.replace('/', '.')}"
            for right in deepspeed_keys.ALL:  # the name may be misplaced, or else mistyped
                if name in right.split(".")[1:]:
                    return f"{ignored}. It belongs under {right.partition(f'.{name}')[0]}"
            close = difflib.get_close_matches(name, known.split(), n=1, cutoff=0.75)
            return f"{ignored}. Did you mean {close[0]}?" if close else ignored
    if key == "optimizer.type" and str(value).lower() not in _OPTIMIZERS:
        return f"the optimizer {value} cannot be measured; adamw stands in"
    return None


def _asks_for_nothing(path: Path, key: str, value: object) -> bool:
    """Whether the value is null or off. It refuses one that is neither on nor off."""
    if value is None:
        return True
    if key in _SWITCHES or key in QUANTISING_KEYS:
        return not _typed(path, key, Switch, value)
    if key in (*_SECTIONS, *_METHODS) and not isinstance(value, dict):
        if value is not False:
            raise InputError(f"{path} ({key}): expected keys in braces, not {value!r}")
        return True
    return False


def _typed(path: Path, key: str, kind: Any, value: object) -> Any:
    try:
        return convert(kind, str(value))
    except InputError as error:
        message = f"{path} ({key}): {error}"
        if str(value).endswith(","):  # a word without quotes runs to the end of its line
            message += ". JSON spells true, false and null in lower case"
        raise InputError(message) from None


def _as_setting(key: str, value: object) -> tuple[str, object] | None:
    """The name and value of the setting that a key stands for. None if there is no such setting."""
    if key in deepspeed_keys.KEYS:
        return f"deepspeed.{key}", value
    if key in _SWITCHES:
        return _SWITCHES[key]
    if key in _METHODS:
        return "offload_method", key.removeprefix(_ZERO)
    if key == "optimizer.type":
        return "optimizer", _OPTIMIZERS[str(value).lower()]
    if key in _HYPERPARAMETERS:
        return _HYPERPARAMETERS[key], value
    # The optimizer and the scheduler are sections, so a single value there means nothing.
    if key in deepspeed_keys.OWNERS and key not in ("optimizer", "scheduler"):
        return deepspeed_keys.OWNERS[key], value
    return None


def _drop_what_the_stage_ignores(path: Path, entries: dict[str, FileValue]) -> list[str]:
    """Removes the offloads that the ZeRO stage ignores. Warns of them, and of stage 3's keys."""
    stage = _typed(path, f"{_ZERO}stage", Whole, entries["zero_stage"].value)
    warnings = []
    for name, least_stage in (("offload_param", 3), ("offload_optimizer", 1)):
        if stage < least_stage and name in entries and entries[name].value != "none":
            dropped = entries.pop(name)
            warnings.append(f"{_IGNORED} {dropped.key} at stage {stage}")
    stage3_keys = [entry.key for entry in entries.values() if "stage3_" in entry.key]
    if stage < 3 and stage3_keys:
        warnings.append(f"{_IGNORED} {', '.join(stage3_keys)} at stage {stage}")
    return warnings


def _leave_to_the_experiment(automatic: list[str], entries: dict[str, FileValue]) -> list[str]:
    """Says what stands in for the keys that are "auto", which transformers' Trainer fills in.

    The precision and the micro-batch get entries instead, for `notes_on_auto`.
    """
    stand_ins = []
    for key in automatic:
        setting = _as_setting(key, "auto")
        if setting is None:
            continue
        name = setting[0]
        if name == "precision":
            entries.setdefault(name, FileValue(key, "fp32"))
        elif name == "micro_batch":
            entries[name] = FileValue(key, "auto")
        elif name.startswith("deepspeed."):
            stand_ins.append(f"the default {key}")
        elif name not in ("global_batch", "accumulation"):
            value = entries[name].value if name in entries else SETTINGS[name].default
            stand_ins.append(f"{name} {value}")
    if not stand_ins:
        return []
    return [f'unless the experiment sets them, "auto" means {", ".join(stand_ins)}']


def notes_on_auto(cell: dict[str, Any]) -> list[str]:
    """Says what is measured where the cell's file has "auto", and the cell does not decide."""
    from_file = cell.get("ds_config") or {}
    notes = []
    # A file can only turn bf16 or fp16 on, so fp32 comes from "auto".
    if from_file.get("precision") == "fp32" and "precision" not in cell:
        notes.append(
            'the ds_config leaves the precision to "auto", so fp32 is measured. '
            "For mixed precision, set `precision: bf16` or `precision: fp16`"
        )
    is_auto = "micro_batch" in from_file and from_file["micro_batch"] is None
    settings = from_file | cell
    is_derived = settings.get("global_batch") and settings.get("accumulation")
    if is_auto and not settings["micro_batch"] and not is_derived:
        size = SETTINGS["micro_batch"].default
        notes.append(
            f'the ds_config leaves the micro-batch to "auto", so {size} is measured. '
            "For another size, set `micro_batch`"
        )
    return notes
