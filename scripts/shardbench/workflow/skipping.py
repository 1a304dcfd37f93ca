"""Finds the runs that surely cannot fit the machine that they would go to.

A probe may be of another partition, and a `cluster` of hardware that is not here. So this asks
Slurm, or this machine, for the most memory that a run could get.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cache

import psutil

from shardbench.experiment.plan import Plan
from shardbench.launch import placement
from shardbench.records.layout import RESULTS, RunFolder
from shardbench.runs import footprint
from shardbench.runs.run import Run
from shardbench.specs.memory import GIB, Machine
from shardbench.system import datasheets, gpus
from snakemake_executor_plugin_submitit import ExecutorSettings, request, slurm

# Slurm is not asked about a run that fits these.
_SMALLEST = [Machine("cpu", None, GIB), Machine("cuda", GIB, GIB)]
_DRIVERS_DIFFER = 1.02  # in how much of a GPU they keep for themselves


def skipped(plan: Plan, find_site: Callable[[], ExecutorSettings | None]) -> dict[str, str]:
    """The reason for each such run. There is no site unless jobs are submitted."""
    options, reasons = plan.predictions, {}
    if options.skip is False:
        return {}
    probed = None
    if options.skip:  # the person vouches for the probes, and for the sizes that they give
        from shardbench.advice import forecast  # which imports pandas

        probed = forecast.from_reports(options)
    for run_id, run in plan.runs.items():
        is_large = any(footprint.why_run_cannot_fit(run, machine) for machine in _SMALLEST)
        reason = probed.cannot_fit(run) if probed else None
        if is_large and not reason:
            site = find_site()
            found = _in_slurm(run, plan, site) if site or placement.is_needed() else _here(run)
            machine = Machine(
                found.device,
                found.device_bytes or options.device_memory,
                found.host_bytes or options.host_memory,
            )
            reason = footprint.why_run_cannot_fit(run, machine)
        if reason and not RunFolder.of(RESULTS, run_id).record.exists():
            reasons[run_id] = reason
    return reasons


def _here(run: Run) -> Machine:
    device, (has_gpu, device_bytes, host_bytes) = run.settings.device, _this_machine()
    if device == "auto":
        device = "cuda" if has_gpu else "cpu"
    if run.as_launched.nodes > 1 or (device == "cuda" and not has_gpu):
        return Machine(device, None, None)  # it is meant for another machine
    return Machine(device, device_bytes, host_bytes)


@cache
def _this_machine() -> tuple[bool, int | None, int]:
    has_gpu = gpus.is_given_a_gpu() or os.path.exists("/dev/kfd")  # the latter is AMD's
    largest = max((size for _, size in gpus.installed()), default=None)
    return has_gpu, largest, psutil.virtual_memory().total + psutil.swap_memory().total


def _in_slurm(run: Run, plan: Plan, site: ExecutorSettings | None) -> Machine:
    partition, cluster, gpu_type = os.environ.get("SLURM_JOB_PARTITION"), None, None
    if site:
        overrides = {"overrides": json.dumps(plan.resources.get(run.id, {}))}
        partition, cluster, gpu_type = request.destination(overrides, site)
    device = run.settings.device
    if device == "auto":
        device = "cuda" if gpu_type or slurm.has_gpus(partition, cluster) else "cpu"
    sizes = [_gpu_bytes(kind) for kind in slurm.gpu_kinds(partition, cluster)]
    if gpu_type:
        sizes = [_gpu_bytes(f"gpu:{gpu_type}:1")]
    device_bytes = max(sizes) if sizes and all(sizes) else None
    host_bytes = (slurm.most_memory(partition, cluster) or 0) * 2**20
    # A site that does not schedule memory leaves each node's at 1 MiB.
    return Machine(device, device_bytes, host_bytes if host_bytes > GIB else None)


def _gpu_bytes(kind: str) -> int:
    """The most that a GPU of these nodes can have, or 0 if they do not name it.

    `kind` is their resources and features. The features count only if the GPUs have no type.
    """
    resources, _, features = kind.partition(" ")
    types = re.findall(r"(?:^|,)gpu:([^:,()]+):\w", resources)
    found = [datasheets.called(name) for name in types]
    if not types:
        found = [[sheet for name in features.split(",") for sheet in datasheets.called(name)]]
    if not all(found):
        return 0
    return int(_DRIVERS_DIFFER * max(sheet.device_bytes for sheets in found for sheet in sheets))
