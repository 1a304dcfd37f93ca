"""Settings as a DeepSpeed configuration."""

import math
import os
from typing import Any

from shardbench.engines.deepspeed import stock_writer
from shardbench.engines.protocol import Setup
from shardbench.specs import costs
from shardbench.specs.engines.deepspeed import SUPEROFFLOAD_SIZES, ZENFLOW_CYCLE, DeepSpeedSettings
from shardbench.system.errors import RunError

_OFFLOADS = ("offload_param", "offload_optimizer")
# The most important tenth of each matrix is updated on the device in every step. The host updates
# the rest while the next steps run.
_ZENFLOW = {
    "topk_ratio": 0.1,
    "select_strategy": "step",
    "select_interval": 100,
    "overlap_step": True,
}
# As in training/DeepSpeed-SuperOffload of DeepSpeedExamples, but for `offload_optimizer.ratio`:
# there a tenth of the optimizer stays on the device.
_SUPEROFFLOAD = SUPEROFFLOAD_SIZES | {
    "overlap_comm": False,
    "offload_optimizer.super_offload": True,
    "offload_optimizer.pin_memory": True,
    "offload_optimizer.cpuadam_cores_perc": 0.9,
}


def flat_config(setup: Setup[DeepSpeedSettings]) -> dict[str, Any]:
    """The configuration with dotted keys. The user's keys win over ours."""
    settings = setup.settings
    keys: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": settings.micro_batch,
        "gradient_accumulation_steps": settings.accumulation,
        "train_batch_size": settings.global_batch,
        "gradient_clipping": settings.clip,  # DeepSpeed's own default is 1.0
        "bf16.enabled": settings.precision in ("bf16", "fp8"),
        "fp16.enabled": settings.precision == "fp16",
        "zero_optimization.stage": settings.zero_stage,
    }
    if settings.tensor_parallel > 1:
        keys["tensor_parallel.autotp_size"] = settings.tensor_parallel
        del keys["train_batch_size"]  # DeepSpeed checks it as if all ranks split the batch
    if settings.context_parallel > 1:
        keys["sequence_parallel_size"] = settings.context_parallel
    if settings.expert_parallel > 1:
        keys["expert_parallel.enabled"] = True
        keys["expert_parallel.autoep_size"] = settings.expert_parallel
    for offload in _OFFLOADS:
        place = getattr(settings, offload)
        if place != "none":
            keys[f"zero_optimization.{offload}.device"] = place
        if place == "nvme":
            keys[f"zero_optimization.{offload}.nvme_path"] = str(setup.swap_folder)
    if settings.offload_param == "nvme":
        keys |= _parameters_on_nvme(settings)
    if settings.offload_method == "reflow":
        keys["zero_optimization.reflow"] = {"main_thread_cores": _reflow_main_cores(settings)}
    if settings.offload_method == "zenflow":
        keys["zero_optimization.zenflow"] = _ZENFLOW | {"update_interval": ZENFLOW_CYCLE}
    if uses_deepspeed_adam(setup):
        keys["optimizer.type"] = "AdamW"
        keys["optimizer.params"] = {"lr": settings.lr, **settings.adamw}
    else:
        keys |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    if settings.offload_method == "superoffload":
        keys |= {f"zero_optimization.{key}": value for key, value in _SUPEROFFLOAD.items()}
    keys |= stock_writer.keys(setup)
    return keys | _users_keys(settings)


def _reflow_main_cores(settings: DeepSpeedSettings) -> int:
    """Reflow keeps three of a rank's cores from the update, which would leave it one of four."""
    cores = len(os.sched_getaffinity(0)) // settings.ranks_per_node
    return max(1, min(3, cores // 4))


def uses_deepspeed_adam(setup: Setup[DeepSpeedSettings]) -> bool:
    """Stock runs and offloaded optimizers on a GPU use DeepSpeed's compiled Adam.

    The others use torch's fused one, which needs no compiler.
    """
    settings = setup.settings
    if settings.offload_method != "plain":
        return True
    wanted = not settings.tuned or settings.offload_optimizer != "none"
    return settings.optimizer_spec.is_adam and setup.device.type == "cuda" and wanted


def _parameters_on_nvme(settings: DeepSpeedSettings) -> dict[str, Any]:
    largest = costs.largest_parameter(settings.model)
    return {
        # By default the first billion parameters of each rank stay in host memory.
        "zero_optimization.offload_param.max_in_cpu": 0,
        # Each gathered parameter holds a buffer, and DeepSpeed fails when they run out. So release
        # parameters after use, and leave room for those fetched ahead.
        "zero_optimization.offload_param.buffer_size": math.ceil(largest / settings.ranks),
        "zero_optimization.offload_param.buffer_count": 8,
        "zero_optimization.stage3_max_reuse_distance": 0,
    }


def _users_keys(settings: DeepSpeedSettings) -> dict[str, Any]:
    """The user's keys, less those for an offload that is off, so that they serve a whole grid."""
    off = [offload for offload in _OFFLOADS if getattr(settings, offload) == "none"]
    unused = tuple(f"zero_optimization.{offload}." for offload in off)
    return {key: value for key, value in settings.deepspeed.items() if not key.startswith(unused)}


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    """Turns {"a.b": 1} into {"a": {"b": 1}}."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    return nested


def check_users_keys(settings: DeepSpeedSettings, in_force: dict[str, Any]) -> None:
    """Fails the run if DeepSpeed has ignored or changed a key that the user set."""
    for key, asked in _users_keys(settings).items():
        actual: Any = in_force
        for part in key.split("."):
            actual = actual.get(part) if isinstance(actual, dict) else None
        if actual != asked:
            raise RunError("failed", f"deepspeed.{key} is {asked!r}, but {actual!r} is in force")
