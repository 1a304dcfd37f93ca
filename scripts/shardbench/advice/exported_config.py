"""A run's DeepSpeed configuration, as a file to train with."""

import json
from typing import Any

from shardbench.analysis.tables import Row
from shardbench.experiment.deepspeed_keys import KEYS
from shardbench.settings.optimizers import OPTIMIZERS
from shardbench.specs import snippets


def of(run: Row) -> dict[str, Any]:
    """The configuration that was in force, without the sections that the run did not use.

    The batch, the clipping and the optimizer's numbers are "auto", for a Trainer to fill in.
    """
    in_force = json.loads(run["deepspeed_config"])
    measured = snippets.left_to_the_program(run)
    config: dict[str, Any] = dict.fromkeys(measured, "auto")
    if own := measured.get("optimizer"):
        config["optimizer"] = own | {"params": dict.fromkeys(own["params"], "auto")}
    else:  # or DeepSpeed would refuse torch's, and Accelerate would replace it
        config |= {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}
    config["zero_optimization"] = zero = {"stage": run["zero_stage"]}
    if run["precision"] != "fp32":
        config["fp16" if run["precision"] == "fp16" else "bf16"] = {"enabled": True}
    for name in ("offload_param", "offload_optimizer"):
        if run[name] != "none":
            zero[name] = {"device": run[name]}
        if run[name] == "nvme":
            zero[name]["nvme_path"] = run["nvme_dir"]
    if run["tensor_parallel"] > 1:
        config["tensor_parallel"] = {"autotp_size": run["tensor_parallel"]}
    if (run["context_parallel"] or 1) > 1:
        config["sequence_parallel_size"] = run["context_parallel"]
    if (run["expert_parallel"] or 1) > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": run["expert_parallel"]}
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


def training_arguments(run: Row, file: str) -> str:
    """The arguments of transformers' Trainer that give the run's speed with that file."""
    arguments = {
        "deepspeed": file,
        "per_device_train_batch_size": run["micro_batch"],
        "gradient_accumulation_steps": run["accumulation"],
    }
    if run["precision"] != "fp32":
        arguments["fp16" if run["precision"] == "fp16" else "bf16"] = True
    if run["recompute"]:
        arguments["gradient_checkpointing"] = True
    spec = OPTIMIZERS[run["optimizer"]]
    if not spec.is_adam and not spec.matrix_moments:  # Trainer is given that one as an object
        arguments["optim"] = run["optimizer"]
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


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
