"""A run's DeepSpeed configuration, as a file to train with."""

import json
from typing import Any

from shardbench.analysis.tables import Row
from shardbench.experiment.deepspeed_keys import KEYS
from shardbench.settings.optimizers import OPTIMIZERS


def of(run: Row) -> dict[str, Any]:
    """The configuration that was in force, without the sections that the run did not use."""
    in_force = json.loads(run["deepspeed_config"])
    optimizer = OPTIMIZERS[run["optimizer"]]
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": run["micro_batch"],
        "gradient_accumulation_steps": run["accumulation"],
        "gradient_clipping": run["clip"],
        "optimizer": {
            "type": optimizer.class_name,
            "params": in_force["optimizer"]["params"] | {"lr": run["lr"]},
        },
        "zero_optimization": {"stage": run["zero_stage"]},
    }
    zero = config["zero_optimization"]
    if not optimizer.is_adam:  # DeepSpeed then takes the class of that name from torch
        config["optimizer"]["params"] |= optimizer.options
        config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    if run["precision"] != "fp32":
        config["fp16" if run["precision"] == "fp16" else "bf16"] = {"enabled": True}
    for name in ("offload_param", "offload_optimizer"):
        if run[name] != "none":
            zero[name] = {"device": run[name]}
        if run[name] == "nvme":
            zero[name]["nvme_path"] = run["nvme_dir"]
    if run["tensor_parallel"] > 1:
        config["tensor_parallel"] = {"autotp_size": run["tensor_parallel"]}
    method = run["offload_method"]
    if method in ("reflow", "zenflow"):
        zero[method] = in_force["zero_optimization"][method]
    if method == "superoffload":
        zero["offload_optimizer"]["super_offload"] = True

    unused = []  # the beginnings of the dotted keys that have no effect on this run
    if "nvme" not in (run["offload_param"], run["offload_optimizer"]):
        unused.append("aio.")
    if run["precision"] != "fp16":
        unused.append("fp16.")
    if run["zero_stage"] < 3:
        unused.append("zero_optimization.stage3_")
    if method != "superoffload":
        unused.append("zero_optimization.offload_optimizer.cpuadam_cores_perc")
    for key in KEYS:
        if not key.startswith(tuple(unused)):
            _copy_key(key, in_force, config)
    return config


def _copy_key(dotted_key: str, source: dict[str, Any], target: dict[str, Any]) -> None:
    """Copies a value between nested dictionaries, unless it or its section is unset."""
    *sections, name = dotted_key.split(".")
    for section in sections:
        source = source[section]
        if not source:
            return
        target = target.setdefault(section, {})
    if source.get(name) is not None:
        target[name] = source[name]
