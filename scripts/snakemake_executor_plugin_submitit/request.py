"""A job's resources and the profile's options, as submitit's parameters."""

import dataclasses
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_submitit import slurm
from snakemake_executor_plugin_submitit.settings import ExecutorSettings

SRUN_VARIABLE = "SUBMITIT_SRUN_OPTIONS"
"""Holds the profile's `submitit-srun` as a JSON list, for the command to give to its job steps."""

_DEFAULT_MINUTES = 60
USABLE_NODE_SHARE = 0.9  # sites keep some of a node's memory from jobs
# Each of our options, and those of a site that it gives way to.
EQUIVALENTS = {
    "mem": ("mem_per_cpu", "mem_per_gpu"),
    "cpus_per_task": ("cpus_per_gpu",),
    "gres": ("gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket"),
    "ntasks_per_node": ("ntasks", "ntasks_per_gpu"),
    "requeue": ("no_requeue",),
}
_OPTION_OF_RESOURCE = {"mem_mb": "mem", "runtime": "time"}
_PER_GPU = ("mem_per_gpu", "cpus_per_gpu", "ntasks_per_gpu")
_WRITTEN_BY_SUBMITIT = ("array", "open_mode", "output")
Options = dict[str, Any]


def parameters(name: str, resources: Mapping[str, Any], site: ExecutorSettings) -> Options:
    """Beside submitit's own, `omit` names the options to take out of its script."""
    partition, cluster, _ = destination(resources, site)
    site, resources = _with_overrides(site, resources)
    theirs = dict(_sbatch_option(text) for text in site.sbatch)

    # Our own options.
    memory = _sized("mem_mb", resources, site, lambda: _usable_memory(partition, cluster))
    minutes = _sized("runtime", resources, site, lambda: slurm.most_minutes(partition, cluster))
    gpus, optional_gpus = resources.get("gpu", 0), resources.get("gpu_if_any", 0)
    if not gpus and optional_gpus and (site.gpu_type or slurm.has_gpus(partition, cluster)):
        gpus = optional_gpus
    gres = f"gpu:{site.gpu_type}:{gpus}" if site.gpu_type else f"gpu:{gpus}"
    ours = {
        "job_name": name,
        "nodes": resources.get("nodes", 1),
        "ntasks_per_node": resources.get("tasks_per_node", 1),
        "cpus_per_task": site.cpus_per_task,
        "time": minutes or _DEFAULT_MINUTES,
        "mem": None if memory is None else f"{memory}M",
        "gres": gres if gpus else None,
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "constraint": site.constraint,
        "exclusive": site.exclusive or None,
        "wckey": None,  # a cluster that tracks these refuses submitit's default
    }
    # By default submitit has USR2 sent to the job's steps before the time limit, which kills them.
    further: Options = {"signal": "B:CONT@0", "requeue": True}

    # Those that the site forbids, or that give way to its own.
    valid, omitted = [*ours, *further, *_WRITTEN_BY_SUBMITIT], set()
    for text in site.omit:
        option = text.removeprefix("--").replace("-", "_")
        if option not in valid:
            listed = ", ".join(sorted(valid)).replace("_", "-")
            raise WorkflowError(f"submitit-omit: we set no option {text!r}. Ours are {listed}")
        omitted.add(option)
    theirs = _filled_in(theirs, ours, gpus, memory or 0)
    if cluster:
        theirs["clusters"] = cluster
    for option, equivalents in EQUIVALENTS.items():
        if theirs.keys() & equivalents:
            omitted.add(option)
    omitted -= theirs.keys()
    further |= theirs
    for key, value in (ours | further).items():
        # submitit quotes each value, but a line break would still end the #SBATCH comment.
        if re.search(r"[\x00-\x1f]", str(value)):
            raise WorkflowError(f"the Slurm option {key} must be one line of text, not {value!r}")

    # A line that fails ends the job. The line break lets it end in a comment.
    setup = [f"{{ {line}\n}} || exit" for line in site.setup]
    if site.srun:
        srun = [option if option.startswith("-") else f"--{option}" for option in site.srun]
        setup.append(f"export {SRUN_VARIABLE}={shlex.quote(json.dumps(srun))}")
    return ours | {
        "additional_parameters": further,
        "omit": sorted(omitted),
        "setup": setup,
        "stderr_to_stdout": True,
        "use_srun": False,  # the command runs once, and starts its own job steps
    }


def destination(
    resources: Mapping[str, Any], site: ExecutorSettings
) -> tuple[str | None, str | None, str | None]:
    """The job's partition, cluster and type of GPU. Each is None where Slurm chooses."""
    site, _ = _with_overrides(site, resources)
    theirs = dict(_sbatch_option(text) for text in site.sbatch)
    partition = theirs.get("partition") or site.partition or os.environ.get("SBATCH_PARTITION")
    asks_for_gpus_itself = theirs.keys() & {"gres", *EQUIVALENTS["gres"]}
    return partition, _cluster(theirs), None if asks_for_gpus_itself else site.gpu_type


def _cluster(sbatch_options: Options) -> str | None:
    """The cluster that the job goes to, if that is not the submitting host's own."""
    from_environment = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    name = sbatch_options.get("clusters") or sbatch_options.get("cluster") or from_environment
    if name and (name is True or "," in name or name == "all"):
        raise WorkflowError(f"name one cluster, not {name!r}: job ids are unique only within one")
    return name or None


def _with_overrides(
    site: ExecutorSettings, resources: Mapping[str, Any]
) -> tuple[ExecutorSettings, Mapping[str, Any]]:
    """Applies the job's resource `overrides`. Its lists add to the profile's."""
    overrides = json.loads(resources.get("overrides") or "{}")
    replaced = {_OPTION_OF_RESOURCE.get(name, name) for name in overrides}
    kept = [text for text in site.sbatch if _sbatch_option(text)[0] not in replaced]
    site = dataclasses.replace(site, sbatch=kept)
    changes: Options = {}
    resources = dict(resources)
    for name, value in overrides.items():
        if name in _OPTION_OF_RESOURCE:
            resources[f"sized_{name}"] = value
        elif isinstance(value, list):
            changes[name] = [*getattr(site, name), *value]
        else:
            changes[name] = value
    return dataclasses.replace(site, **changes), resources


def _sized(
    name: str, resources: Mapping[str, Any], site: ExecutorSettings, limit: Callable[[], int | None]
) -> Any:
    """The memory or the time to ask for. `limit` finds the most that the partition gives."""
    if exact := resources.get(f"sized_{name}"):
        return exact
    usual, needed = resources.get(name), resources.get(f"needed_{name}")
    # A usual 0 means all that there is.
    if not site.size_requests or not needed or usual == 0:
        return usual
    # A prediction has a wide margin, which must not make the job one that can never start.
    return max(usual or 0, min(needed, limit() or needed))


def _usable_memory(partition: str | None, cluster: str | None) -> int:
    return int(USABLE_NODE_SHARE * (slurm.most_memory(partition, cluster) or 0))


def _filled_in(theirs: Options, ours: Options, gpus: int, memory: int) -> Options:
    """Puts the job's sizes into a site's options, such as `gpus-per-node={gpus_per_node}`.

    A job goes without the options that would give it none of something.
    """
    cpus = ours["ntasks_per_node"] * (ours["cpus_per_task"] or 1)
    if gpus and str(theirs.get("cpus_per_gpu")).isdigit():
        cpus = gpus * int(theirs["cpus_per_gpu"])
    sizes = {
        "gpus": gpus * ours["nodes"],
        "gpus_per_node": gpus,
        "tasks": ours["ntasks_per_node"] * ours["nodes"],
        "mem_mb_per_cpu": math.ceil(memory / cpus),
        "mem_mb_per_gpu": math.ceil(memory / max(1, gpus)),
    }
    placeholder = re.compile(r"\{(" + "|".join(sizes) + r")\}")
    filled: Options = {}
    for name, value in theirs.items():
        if value is True:
            filled[name] = value
        elif all(sizes[size] for size in placeholder.findall(value)):
            filled[name] = placeholder.sub(lambda match: str(sizes[match[1]]), value)
    if sizes["gpus"] or filled.keys() & {"gres", *EQUIVALENTS["gres"]}:
        return filled
    return {name: value for name, value in filled.items() if name not in _PER_GPU}


def _sbatch_option(text: str) -> tuple[str, Any]:
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.*))?", text, re.DOTALL)
    if not match:
        raise WorkflowError(f"submitit-sbatch takes name=value or name, not {text!r}")
    return match[1].replace("-", "_"), True if match[2] is None else match[2]  # True is a flag
