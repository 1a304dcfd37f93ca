"""Submits jobs or adopts them, and follows them with one query for all."""

import shlex
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import DeploymentMethod

from snakemake_executor_plugin_submitit import private_submitit, request, slurm, submission
from snakemake_executor_plugin_submitit.submission import Submission, Task

_MOST_TRIES = 4
# Slurm can give a reason for never starting in passing, as while it reads a new configuration.
_SECONDS_OF_HOPE = 20
_JOBS_ON_SUBMITTING_HOST = 2
_TICK_SECONDS = 0.5  # Snakemake cannot end while its polling thread sleeps


def _name(job: Any) -> str:
    """Such as measure-<run id>. A later driver recognises the job by it."""
    if job.is_group():
        return str(job.name)
    return "-".join([job.name, *job.wildcards])


class Executor(RemoteExecutor):  # type: ignore[misc]
    def __post_init__(self) -> None:
        self._live: dict[str, Submission] = {}
        self._earlier: dict[str, slurm.SlurmJob] | None = None
        self._reasons_shown: set[str] = set()
        self._polling = slurm.Polling()
        self._submitting_host = ThreadPoolExecutor(_JOBS_ON_SUBMITTING_HOST)

    def get_python_executable(self) -> str:
        return shlex.quote(super().get_python_executable())

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def run_jobs(self, jobs: list[Any]) -> None:
        """Jobs with equal resources go in as arrays."""
        if shutil.which("sbatch") is None:
            raise WorkflowError("sbatch is not on the PATH. To run on this machine, drop --profile")
        by_parameters: dict[str, list[Any]] = defaultdict(list)
        for job in jobs:
            self.run_job_pre(job)
            if job.resources.get("nodes") == 0:
                self._submitting_host.submit(self._run_here, job, self._command(job))
            elif adopted := self._adopt(job):
                self._follow(job, adopted)
            else:
                by_parameters[repr(self._parameters(job))].append(job)
        for group in by_parameters.values():
            for job, submitted in zip(group, self._submit(group), strict=True):
                self._follow(job, submitted)

    def _run_here(self, job: Any, command: str) -> None:
        """For a job that asks for no node."""
        if code := subprocess.run(["bash", "-c", command], check=False).returncode:
            self.report_job_error(SubmittedJobInfo(job), msg=f"It exited with code {code}. ")
        else:
            self.report_job_success(SubmittedJobInfo(job))

    def _follow(self, job: Any, submitted: Submission) -> None:
        self._live[submitted.name] = submitted
        self._polling.note_change()
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=submitted.name))

    def _adopt(self, job: Any) -> Submission | None:
        """The job of a driver that was killed, if it lives or succeeded since this one began."""
        if self._earlier is None:
            self._earlier = submission.left_by_earlier_drivers(self.logger.warning)
        found = None if job.is_group() else self._earlier.pop(_name(job), None)
        if found is None:
            return None
        if not found.is_live:
            began, paths = psutil.Process().create_time(), map(Path, job.output)
            are_new = all(path.exists() and path.stat().st_mtime > began for path in paths)
            if found.state != "COMPLETED" or not are_new:
                return None
        self.logger.info(f"Adopted Slurm job {found.id} for {found.name}")
        return Submission(found.id, found.folder, found.cluster)

    def _parameters(self, job: Any) -> dict[str, Any]:
        return request.parameters(job.name, dict(job.resources.items()), self.executor_settings)

    def _submit(self, jobs: list[Any]) -> Iterator[Submission]:
        tasks = [Task(_name(job), self._command(job), self._is_plain(job)) for job in jobs]
        submissions = submission.submit(self._parameters(jobs[0]), tasks, self.logger.warning)
        for task, submitted in zip(tasks, submissions, strict=True):
            self.logger.info(f"Submitted {task.name} as Slurm job {submitted.name}")
            yield submitted

    def _is_plain(self, job: Any) -> bool:
        """A plain shell rule runs as it is, so a queued job does not depend on the workflow's
        files staying unedited. Anything else needs Snakemake on the node."""
        if job.is_group() or not job.is_shell or job.is_shadow or job.benchmark:
            return False
        methods = self.workflow.deployment_settings.deployment_method
        needs_deployment = {
            DeploymentMethod.CONDA: job.rule.conda_env,
            DeploymentMethod.APPTAINER: job.container_img_url,
            DeploymentMethod.ENV_MODULES: job.env_modules,
        }
        return not any(needs_deployment[method] for method in methods)

    def _command(self, job: Any) -> str:
        if not self._is_plain(job):
            return str(self.format_job_exec(job))
        for path in (*job.output, *job.log):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        return f"set -euo pipefail; {job.shellcmd}"

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Reports the jobs that have ended, and yields the others."""
        self.next_seconds_between_status_checks = _TICK_SECONDS
        queues = {}
        # The first call may come before __post_init__, but then no job is active.
        if active_jobs and self._polling.take_turn(self.executor_settings.min_poll_seconds or 0):
            clusters = {submitted.cluster for submitted in list(self._live.values())}
            queues = {cluster: slurm.queue(cluster) for cluster in clusters}
        for info in active_jobs:
            submitted = self._live[info.external_jobid]
            queue = queues.get(submitted.cluster)
            if queue is None or self._goes_on(info, submitted, queue.get(submitted.job_id)):
                yield info

    def _goes_on(self, info: Any, submitted: Submission, listed: slurm.SlurmJob | None) -> bool:
        """Reports the job if it has ended for good. `listed` is None once Slurm forgets it."""
        ending = self._ending(submitted, listed.state if listed else None)
        if ending is None:
            # Each reason is shown once, since the jobs of a sweep mostly share it.
            why = slurm.explain(listed.reason) if listed and listed.state == "PENDING" else None
            if why and why not in self._reasons_shown:
                self._reasons_shown.add(why)
                self.logger.warning(f"Slurm job {submitted.name} waits: {why}")
            if not (why and listed and slurm.never_starts(listed.reason)):
                submitted.hopeless_since = None
                return True
            submitted.hopeless_since = submitted.hopeless_since or time.monotonic()
            if time.monotonic() - submitted.hopeless_since < _SECONDS_OF_HOPE:
                return True
            slurm.cancel([submitted.job_id], submitted.cluster)
            submitted.remove_files()
            del self._live[submitted.name]
            self.report_job_error(info, msg=f"Slurm job {submitted.name} was cancelled: {why}. ")
            return False
        del self._live[submitted.name]
        self._polling.note_change()
        message = f"Slurm job {submitted.name} ended as {ending}. "
        if ending == "COMPLETED":
            submitted.remove_files()
            self.report_job_success(info)
            return False
        if ending in slurm.CLUSTER_FAULTS and submitted.tries < _MOST_TRIES:
            self.logger.warning(message)  # Slurm did not requeue it
            (again,) = self._submit([info.job])
            again.tries = submitted.tries + 1
            info.external_jobid = again.name
            self._live[again.name] = again
            return True
        self.report_job_error(info, msg=message, aux_logs=[str(submitted.paths.stdout)])
        return False

    def _ending(self, submitted: Submission, state: str | None) -> str | None:
        """The state in which the job ended, or None if it has not.

        Slurm's state comes first. submitit's `done()` is wrong for requeued and cancelled jobs.
        """
        # Slurm says OUT_OF_MEMORY if any process was killed, even if the command dealt with that.
        if state not in (None, "OUT_OF_MEMORY"):
            return state if state in slurm.ENDED else None
        succeeded = private_submitit.succeeded(submitted.paths)
        if succeeded:
            return "COMPLETED"
        if succeeded is not None:
            return state or "FAILED"
        # The result may yet appear on the shared file system.
        submitted.forgotten_at = submitted.forgotten_at or time.monotonic()
        waited = time.monotonic() - submitted.forgotten_at
        if waited > self.workflow.execution_settings.latency_wait:
            return state or "LOST"
        return None

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        # `active_jobs` is empty while a poll is under way.
        self._submitting_host.shutdown(wait=False, cancel_futures=True)
        live = list(self._live.values())
        for cluster in {submitted.cluster for submitted in live}:
            slurm.cancel([job.job_id for job in live if job.cluster == cluster], cluster)
