"""Submits jobs, and follows them with one query for all."""

import contextlib
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_submitit import request, runner, slurm

_FOLDER = Path(".snakemake", "submitit")


@dataclass
class _Submission:
    folder: Path
    """Its own, since Slurm reuses job ids and submitit names its files by them."""
    job: submitit.Job[None]
    forgotten_at: float | None = None


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        self._live: dict[str, _Submission] = {}
        self._interval = 1.0

    def get_python_executable(self) -> str:
        return shlex.quote(super().get_python_executable())

    def run_job(self, job: Any) -> None:
        if shutil.which("sbatch") is None:
            raise WorkflowError("sbatch is not on the PATH. To run on this machine, drop --profile")
        _FOLDER.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=_FOLDER, prefix=f"{job.name}-")).absolute()
        name = "-".join([job.name, *([] if job.is_group() else job.wildcards)])
        # Without exec, a signal for the batch process would kill the shell around it.
        executor = submitit.SlurmExecutor(folder, python=f"exec {shlex.quote(sys.executable)}")
        resources = dict(job.resources.items())
        executor.update_parameters(**request.parameters(name, resources, self.executor_settings))
        try:
            with _outside_any_allocation():
                submitted = executor.submit(
                    runner.run, self._command(job), os.getcwd(), self._is_plain(job)
                )
        except submitit.core.utils.FailedJobError as error:
            raise WorkflowError(f"sbatch refused the job; check the profile.\n{error}") from None
        self._live[submitted.job_id] = _Submission(folder, submitted)
        self._interval = 1.0
        self.logger.info(f"Submitted {name} as Slurm job {submitted.job_id}")
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=submitted.job_id))

    def _is_plain(self, job: Any) -> bool:
        """A plain shell rule runs as it is, so a queued job does not depend on the workflow's
        files staying unedited. Anything else needs Snakemake on the node."""
        plain = not job.is_group() and job.is_shell and not (job.is_shadow or job.benchmark)
        return plain and not self.workflow.deployment_settings.deployment_method

    def _command(self, job: Any) -> str:
        if not self._is_plain(job):
            return str(self.format_job_exec(job))
        for path in (*job.output, *job.log):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        return f"set -euo pipefail; {job.shellcmd}"

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        states = slurm.job_states() if active_jobs else None
        for info in active_jobs:
            submission = self._live[info.external_jobid]
            ending = None if states is None else self._ending(submission, states)
            if ending is None:
                yield info
                continue
            del self._live[info.external_jobid]
            self._interval = 1.0
            if ending == "COMPLETED":
                shutil.rmtree(submission.folder, ignore_errors=True)
                self.report_job_success(info)
            else:
                log = str(submission.job.paths.stdout)
                message = f"Slurm job {info.external_jobid} ended as {ending}. "
                self.report_job_error(info, msg=message, aux_logs=[log])
        longest = self.workflow.remote_execution_settings.seconds_between_status_checks
        self.next_seconds_between_status_checks = min(self._interval, longest)
        self._interval = min(1.2 * self._interval, longest)

    def _ending(self, submission: _Submission, states: dict[str, str]) -> str | None:
        """Slurm's word counts. submitit's `done()` is wrong for requeued and cancelled jobs."""
        state = states.get(submission.job.job_id)
        if state is not None:
            return state if state in slurm.ENDED else None
        result = submission.job.paths.result_pickle
        if result.exists():
            outcome, _ = submitit.core.utils.pickle_load(result)
            return "COMPLETED" if outcome == "success" else "FAILED"
        submission.forgotten_at = submission.forgotten_at or time.monotonic()
        waited = time.monotonic() - submission.forgotten_at
        return "LOST" if waited > self.workflow.execution_settings.latency_wait else None

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        # `active_jobs` is empty while a poll is under way.
        slurm.cancel(list(self._live))


@contextlib.contextmanager
def _outside_any_allocation() -> Iterator[None]:
    """Hides the variables of a job that Snakemake itself runs in, which new jobs would inherit."""
    inside = "SLURM_JOB_ID" in os.environ
    names = [n for n in os.environ if inside and n.startswith("SLURM") and n != "SLURM_CONF"]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
