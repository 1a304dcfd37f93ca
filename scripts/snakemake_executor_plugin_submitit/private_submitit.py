"""All that the executor uses of submitit beyond what `import submitit` exports.

tests/executor/test_private_names.py fails when one of these goes or changes.
"""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# FailedJobError is how a refusal by sbatch arrives, with the text that tells whether to try again.
# JobPaths names a job's files from its id alone, which is all we have of an adopted job.
from submitit.core.utils import FailedJobError, JobPaths, pickle_load
from submitit.slurm import slurm as submitit_slurm

__all__ = ["FailedJobError", "JobPaths", "has_submitted_jobs", "succeeded", "without_options"]


def succeeded(paths: JobPaths) -> bool | None:
    """Whether the job's function returned, or None if the job has left no result.

    The public `Job.result()` would wait for a missing result, and ask Slurm's accounting.
    """
    if not paths.result_pickle.exists():
        return None
    outcome, _ = pickle_load(paths.result_pickle)
    return bool(outcome == "success")


def has_submitted_jobs(folder: Path) -> bool:
    """Whether any job still has its pickled call in the folder. submitit cannot list them."""
    return any(folder.glob("*_submitted.pkl"))


@contextmanager
def without_options(names: Collection[str]) -> Iterator[None]:
    """Takes these options out of the batch scripts. submitit always writes some, such as --signal,
    and a subclass would not do: it makes an array with an executor of its own."""
    make_script = submitit_slurm._make_sbatch_string
    unwanted = {f"#SBATCH --{name.replace('_', '-')}" for name in names}

    def make_shorter_script(**parameters: Any) -> str:
        lines = make_script(**parameters).split("\n")
        return "\n".join(line for line in lines if line.partition("=")[0] not in unwanted)

    # submitit reads the valid parameters from this function's signature.
    make_shorter_script.__signature__ = inspect.signature(make_script)  # type: ignore[attr-defined]
    submitit_slurm._make_sbatch_string = make_shorter_script  # type: ignore[assignment]
    try:
        yield
    finally:
        submitit_slurm._make_sbatch_string = make_script
