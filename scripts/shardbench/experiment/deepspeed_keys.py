"""The keys that the `deepspeed` setting accepts.

DeepSpeed ignores most unknown keys without a word, and planning cannot import it, so the keys are
listed here. A test holds the list to the installed DeepSpeed, and each run reads them back from
the engine. Keys that change the mathematics or the meaning of a column are left out on purpose,
except for ZeRO++'s two, whose runs are marked as not exact.
"""

from typing import Annotated, Any, Literal

from shardbench.settings.values import Real, Switch, Whole, spelled
from shardbench.system.errors import unknown

_DTYPE = Annotated[Literal["fp32", "bf16", "fp16"], spelled()]
# For each section's prefix: a type, and the names of the keys that have it.
_SECTIONS: dict[str, list[tuple[Any, str]]] = {
    "": [
        (Switch, "prescale_gradients wall_clock_breakdown"),
        (Real, "gradient_predivide_factor"),
        (_DTYPE, "communication_data_type"),
    ],
    "zero_optimization.": [
        (
            Switch,
            "contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce overlap_comm "
            "allgather_partitions round_robin_gradients memory_efficient_linear "
            "stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential "
            "stage3_gather_16bit_weights_on_model_save "
            "zero_quantized_weights zero_quantized_gradients",
        ),
        (
            Whole,
            "reduce_bucket_size allgather_bucket_size sub_group_size zero_hpz_partition_size "
            "stage3_prefetch_bucket_size stage3_param_persistence_threshold "
            "stage3_model_persistence_threshold stage3_max_live_parameters "
            "stage3_max_reuse_distance stage3_module_granularity_threshold",
        ),
    ],
    "zero_optimization.offload_param.": [
        (Switch, "pin_memory"),
        (Whole, "buffer_count buffer_size max_in_cpu"),
    ],
    "zero_optimization.offload_optimizer.": [
        (Switch, "pin_memory pipeline_read pipeline_write fast_init"),
        (Whole, "buffer_count"),
        (Real, "ratio cpuadam_cores_perc"),
    ],
    "aio.": [
        (Switch, "single_submit overlap_events"),
        (Whole, "block_size queue_depth intra_op_parallelism"),
    ],
    "fp16.": [
        (Switch, "consecutive_hysteresis"),
        (Whole, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
        (Real, "loss_scale"),
    ],
    "data_types.": [(_DTYPE, "grad_accum_dtype")],
}


KEYS = {
    section + name: kind
    for section, groups in _SECTIONS.items()
    for kind, names in groups
    for name in names.split()
}
"""The type of each dotted key."""

# The keys that one of our own settings decides, and that setting.
OWNERS = {
    "train_batch_size": "global_batch",
    "train_micro_batch_size_per_gpu": "micro_batch",
    "gradient_accumulation_steps": "accumulation",
    "gradient_clipping": "clip",
    "optimizer": "optimizer",
    "scheduler": "schedule",
    "bf16.enabled": "precision",
    "fp16.enabled": "precision",
    "zero_optimization.stage": "zero_stage",
    "zero_optimization.offload_param.device": "offload_param",
    "zero_optimization.offload_param.nvme_path": "nvme_dir",
    "zero_optimization.offload_optimizer.device": "offload_optimizer",
    "zero_optimization.offload_optimizer.nvme_path": "nvme_dir",
    "zero_optimization.offload_optimizer.super_offload": "offload_method",
}
ALL = [*KEYS, *OWNERS]


def name_in(section: str, key: str) -> str:
    """The part of a dotted key that follows the section's prefix: `b` for `a.` and `a.b.c`."""
    return key.removeprefix(section).partition(".")[0]


def why_invalid(key: str) -> str:
    """For a dotted key that is not among `KEYS`. It lists the valid neighbours."""
    for owned, setting in OWNERS.items():
        if key == owned or key.startswith(f"{owned}."):
            return f"DeepSpeed's {key} is set by the setting `{setting}`"
    enclosing = [section for section in _SECTIONS if key.startswith(section)]
    section = max(enclosing, key=len)  # the innermost
    name = name_in(section, key)
    if section + name in KEYS:
        return f"{name} takes a single value"
    valid = [name_in(section, known) for known in KEYS if known.startswith(section)]
    if name in valid:
        return f"{name} takes `key: value` pairs"
    where = f" in {section.removesuffix('.')}" if section else ""
    return unknown(f"or unsupported DeepSpeed key{where}", name, dict.fromkeys(valid))
