"""Sends the doctor's job to Slurm as the profile would send a run's, and waits for it."""

import contextlib
import json
import re
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from snakemake.cli import get_profile_dir, parse_args
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from shardbench.doctor import checks
from shardbench.experiment.plan import USUAL_IMAGE
from shardbench.system.errors import InputError
from shardbench.system.files import text_or_empty
from shardbench.system.variables import APPTAINER
from shardbench.workflow.driver import apptainer_arguments
from snakemake_executor_plugin_submitit import request, slurm, submission
from snakemake_executor_plugin_submitit.submission import Submission, Task

_NAME = "shardbench-doctor"
_RESOURCES = {"gpu_if_any": 1, "mem_mb": 8000, "runtime": 10}
_LONG_NAMES = {
    "A": "account",
    "C": "constraint",
    "G": "gpus",
    "M": "clusters",
    "N": "nodes",
    "c": "cpus-per-task",
    "p": "partition",
    "q": "qos",
    "t": "time",
    "w": "nodelist",
    "x": "exclude",
}


def _sbatch_options(text: str) -> list[str]:
    """From a command line's `-N2 -p gpu --gres gpu:1` to the profile's `name=value`."""
    options: list[str] = []
    for word in shlex.split(text):
        short = re.fullmatch(r"-(\w)(.*)", word)
        if word.startswith("--"):
            options.append(word.removeprefix("--"))
        elif short and short[1] in _LONG_NAMES:
            name = _LONG_NAMES[short[1]]
            options.append(f"{name}={short[2]}" if short[2] else name)
        elif options and "=" not in options[-1] and not short:
            options[-1] += f"={word}"
        else:
            raise InputError(
                f"--nodes: cannot read {word!r}. Write sbatch's options as --name=value"
            )
    return options


def check_nodes(scratch: str, options: str, profile: str) -> bool:
    """Returns whether the nodes have no fault."""
    if shutil.which("sbatch") is None:
        raise InputError("--nodes needs sbatch on the PATH")
    if get_profile_dir(profile) is None:
        raise InputError(f"--profile: there is no profile {profile!r}")
    _, arguments = parse_args(["--profile", profile, "--workflow-profile", "none"])
    site = ExecutorPluginRegistry().get_plugin("submitit").get_settings(arguments)
    resources = _RESOURCES | {"overrides": json.dumps({"sbatch": _sbatch_options(options)})}
    with _scratch_folders() as shared:
        command = [sys.executable, "-P", "-m", "shardbench.doctor.in_job", shared, scratch]
        try:
            methods = arguments.software_deployment_method
            if image := apptainer_arguments(methods, arguments.apptainer_args, USUAL_IMAGE):
                command = ["env", f"{APPTAINER}={json.dumps(image)}", *command]
            parameters = request.parameters(_NAME, resources, site)
            task = Task(_NAME, shlex.join(command), forwards_warnings=False)
            (job,) = submission.submit(parameters, [task], print)
        except WorkflowError as error:
            return checks.report([("FAULT", " ".join(str(error).split()))])
        try:
            ending = _wait(job)
            output = text_or_empty(job.paths.stdout)
        finally:
            slurm.cancel([job.job_id], job.cluster)
            shutil.rmtree(job.folder, ignore_errors=True)

    lines = sorted(checks.LINE.findall(output), key=lambda line: line.partition(":")[0])
    for line in lines:
        print(line)
    if ending != "COMPLETED" or not lines:
        advice = "Check the profile, and that nodes see this folder and this Python"
        return checks.report([("FAULT", f"the job is {ending}. {advice}\n{output[-2000:]}")])
    return not any(": FAULT " in line for line in lines)


@contextlib.contextmanager
def _scratch_folders() -> Iterator[str]:
    """A folder that the nodes should see. The executor's own folders go too, if they are new."""
    new = [folder for folder in (slurm.FOLDER, slurm.FOLDER.parent) if not folder.exists()]
    try:
        with tempfile.TemporaryDirectory(prefix=".doctor-", dir=Path.cwd()) as shared:
            yield shared
    finally:
        for folder in new:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _wait(job: Submission) -> str:
    """Returns how it ended, or why it never starts."""
    polling = slurm.Polling()
    shown = None
    while True:
        time.sleep(0.5)
        queue = slurm.queue(job.cluster) if polling.take_turn(1) else None
        if queue is None:
            continue
        listed = queue.get(job.job_id)
        if listed is None:
            return "COMPLETED"  # or its output will show otherwise
        if not listed.is_live:
            return listed.state
        reason = listed.reason if listed.state == "PENDING" else ""
        if slurm.never_starts(reason):
            return f"held back by {reason}"
        if reason not in ("", "None", shown):
            shown = reason
            print(f"Slurm job {job.name} waits: {reason}", flush=True)
