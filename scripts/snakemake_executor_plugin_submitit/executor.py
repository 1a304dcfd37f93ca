"""Submits jobs or adopts them, and follows them with one query for all."""

import shlex
import shutil
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import psutil
import submitit
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from snakemake_executor_plugin_submitit import request, slurm, submission
from snakemake_executor_plugin_submitit.submission import Submission, Task

_CLUSTERS_FAULTS = ("BOOT_FAIL", "NODE_FAIL", "PREEMPTED")
_MOST_TRIES = 4


def _name(job: Any) -> str:
    return "-".join([job.name, *([] if job.is_group() else job.wildcards)])


class Executor(RemoteExecutor):  # type: ignore[misc]
    # Snakemake's polling thread starts before __post_init__, and dies unseen if this is missing.
    _interval = 1.0

    def __post_init__(self) -> None:
        self._live: dict[str, Submission] = {}
        self._earlier: dict[str, slurm.Job] | None = None

    def get_python_executable(self) -> str:
        return shlex.quote(super().get_python_executable())

    def run_job(self, job: Any) -> None:
        self.run_jobs([job])

    def run_jobs(self, jobs: list[Any]) -> None:
        """Jobs with equal resources go in as arrays."""
        if shutil.which("sbatch") is None:
            raise WorkflowError("sbatch is not on the PATH. To run on this machine, drop --profile")
        alike: dict[str, list[Any]] = defaultdict(list)
        for job in jobs:
            self.run_job_pre(job)
            if adopted := self._adopt(job):
                self._follow(job, adopted)
            else:
                alike[repr(self._parameters(job))].append(job)
        for group in alike.values():
            for job, own in zip(group, self._submit(group), strict=True):
                self._follow(job, own)

    def _follow(self, job: Any, own: Submission) -> None:
        self._live[own.job_id] = own
        self._interval = 1.0
        self.report_job_submission(SubmittedJobInfo(job, external_jobid=own.job_id))

    def _adopt(self, job: Any) -> Submission | None:
        """The job of a driver that was killed, if it lives or succeeded since this one began."""
        if self._earlier is None:
            self._earlier = submission.left_by_earlier_drivers(self.logger.warning)
        found = None if job.is_group() else self._earlier.pop(_name(job), None)
        if found is None:
            return None
        began = psutil.Process().create_time()
        made = (path.exists() and path.stat().st_mtime > began for path in map(Path, job.output))
        if found.state in slurm.ENDED and (found.state != "COMPLETED" or not all(made)):
            return None
        self.logger.info(f"Adopted Slurm job {found.id} for {found.name}")
        return Submission(found.id, found.folder)

    def _parameters(self, job: Any) -> dict[str, Any]:
        return request.parameters(job.name, dict(job.resources.items()), self.executor_settings)

    def _submit(self, jobs: list[Any]) -> Iterator[Submission]:
        tasks = [Task(_name(job), self._command(job), self._is_plain(job)) for job in jobs]
        submitted = submission.submit(self._parameters(jobs[0]), tasks, self.logger.warning)
        for task, own in zip(tasks, submitted, strict=True):
            self.logger.info(f"Submitted {task.name} as Slurm job {own.job_id}")
            yield own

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
            own = self._live[info.external_jobid]
            ending = None if states is None else self._ending(own, states)
            if ending is None:
                yield info
                continue
            del self._live[own.job_id]
            self._interval = 1.0
            message = f"Slurm job {own.job_id} ended as {ending}. "
            if ending == "COMPLETED":
                own.remove_files()
                self.report_job_success(info)
            elif ending in _CLUSTERS_FAULTS and own.tries < _MOST_TRIES:  # Slurm did not requeue it
                self.logger.warning(message)
                (again,) = self._submit([info.job])
                again.tries, info.external_jobid = own.tries + 1, again.job_id
                self._live[again.job_id] = again
                yield info
            else:
                self.report_job_error(info, msg=message, aux_logs=[str(own.paths.stdout)])
        longest = self.workflow.remote_execution_settings.seconds_between_status_checks
        self.next_seconds_between_status_checks = min(self._interval, longest)
        self._interval = min(1.2 * self._interval, longest)

    def _ending(self, own: Submission, states: dict[str, str]) -> str | None:
        """Slurm's word counts. submitit's `done()` is wrong for requeued and cancelled jobs."""
        state = states.get(own.job_id)
        # Slurm says OUT_OF_MEMORY if any process was killed, even if the command dealt with that.
        if state not in (None, "OUT_OF_MEMORY"):
            return state if state in slurm.ENDED else None
        result = own.paths.result_pickle
        if result.exists():
            outcome, _ = submitit.core.utils.pickle_load(result)
            return "COMPLETED" if outcome == "success" else state or "FAILED"
        own.forgotten_at = own.forgotten_at or time.monotonic()
        waited = time.monotonic() - own.forgotten_at
        return (state or "LOST") if waited > self.workflow.execution_settings.latency_wait else None

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        # `active_jobs` is empty while a poll is under way.
        slurm.cancel(list(self._live))
