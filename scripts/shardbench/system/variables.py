"""The environment variables through which a run's processes tell each other where they are."""

import json
import os

APPTAINER = "SHARDBENCH_APPTAINER"
"""From the workflow: Apptainer's further arguments and then the image, as a JSON list."""
CONDA = "SHARDBENCH_CONDA"
"""From the workflow: set if the run is in Snakemake's conda environment."""
DEADLINE = "SHARDBENCH_DEADLINE"
"""From `shardbench run`: when the workflow must stop, in seconds since the epoch."""
STUDIES = "SHARDBENCH_STUDIES"
"""From `shardbench run`: the only studies to run, as a JSON list."""
LIVE_VIEW = "SHARDBENCH_LIVE_VIEW"
"""From the workflow: set while it draws on the terminal, where nothing else may then print."""
SRUN_OPTIONS = "SUBMITIT_SRUN_OPTIONS"
"""From the executor: the profile's `submitit-srun`, as a JSON list."""
CLAIMED_NODES = "SHARDBENCH_NODES"
"""From the launcher: the nodes that a run has to itself in an allocation that runs share."""
SIGTERM_IS_A_WARNING = "SHARDBENCH_SIGTERM_IS_A_WARNING"
"""From the launcher: set in a job step, where Slurm announces a preemption with that signal."""
THREADS_ARE_OUR_CHOICE = "SHARDBENCH_CHOSE_THREADS"
"""From the launcher: set for ranks whose OMP_NUM_THREADS is not the user's."""

_USERS_THREADS = "SHARDBENCH_USERS_THREADS"
_THREAD_COUNTS = [
    f"{library}_NUM_THREADS" for library in ("GOTO", "MKL", "NUMEXPR", "OMP", "OPENBLAS")
] + ["VECLIB_MAXIMUM_THREADS"]
_OURS = (
    "CROSS_RANK CROSS_SIZE LOCAL_RANK LOCAL_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT RANK "
    "WORLD_SIZE PATH PYTHONFAULTHANDLER PYTHONUNBUFFERED CUFILE_ALLOW_COMPAT_MODE "
    "DS_PIN_MEMORY_BACKEND"
)
_CHOOSING_DEVICES = "CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES DS_ACCELERATOR"


def why_reserved(name: str) -> str | None:
    """Why an experiment's `env` may not set the variable."""
    if name in _CHOOSING_DEVICES.split():
        return "each run is given devices of its own. See `device` and `ranks_per_node`"
    if name in _OURS.split() or name.startswith(("SHARDBENCH_", "SUBMITIT_")):
        return "shardbench sets it"
    if name.startswith("SLURM_"):
        return "Slurm sets it"
    return None


def remember_thread_counts() -> None:
    """Call it inside Snakemake, whose shell sets them all to the rule's `threads`."""
    own = {name: os.environ[name] for name in _THREAD_COUNTS if name in os.environ}
    os.environ[_USERS_THREADS] = json.dumps(own)


def restore_thread_counts() -> None:
    """Call it in a command that Snakemake's shell has started."""
    if _USERS_THREADS in os.environ:
        for name in _THREAD_COUNTS:
            os.environ.pop(name, None)
        os.environ.update(json.loads(os.environ.pop(_USERS_THREADS)))
