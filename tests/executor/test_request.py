import asyncio
from types import SimpleNamespace

import pytest

from snakemake_executor_plugin_submitit import ExecutorSettings, request, slurm
from snakemake_executor_plugin_submitit.executor import Executor
from snakemake_executor_plugin_submitit.submission import Submission


@pytest.mark.parametrize(
    ("resources", "site", "gres"),
    [
        ({"gpu_if_any": 2}, {}, None),
        ({"gpu_if_any": 2}, {"partition": "big"}, "gpu:2"),
        ({"gpu_if_any": 2}, {"gpu_type": "a100"}, "gpu:a100:2"),
        ({"gpu": 1}, {}, "gpu:1"),
        ({"gpu": 0, "gpu_if_any": 0}, {"partition": "big", "gpu_type": "a100"}, None),
    ],
)
def test_optional_gpus_follow_the_partition(monkeypatch, resources, site, gres):
    monkeypatch.setattr(slurm, "_ask", lambda *_: "cpu* (null)\nbig gpu:a100:4(S:0-1)\n")
    slurm.has_gpus.cache_clear()
    assert request.parameters("job", resources, ExecutorSettings(**site))["gres"] == gres


@pytest.mark.parametrize(
    ("state", "outcome", "patience", "ending"),
    [
        (None, "success", 60, "COMPLETED"),
        (None, "error", 60, "FAILED"),
        (None, None, 60, None),
        (None, None, -1, "LOST"),
        ("OUT_OF_MEMORY", "success", 60, "COMPLETED"),
        ("OUT_OF_MEMORY", "error", 60, "OUT_OF_MEMORY"),
        ("OUT_OF_MEMORY", None, -1, "OUT_OF_MEMORY"),
        ("FAILED", "success", 60, "FAILED"),
    ],
)
def test_a_job_that_slurm_has_forgotten_or_blames_for_a_child(
    tmp_path, state, outcome, patience, ending
):
    import submitit

    job = submitit.SlurmJob(tmp_path, "7")
    if outcome:
        submitit.core.utils.cloudpickle_dump((outcome, 0), job.paths.result_pickle)
    settings = SimpleNamespace(execution_settings=SimpleNamespace(latency_wait=patience))
    executor = SimpleNamespace(workflow=settings)
    assert (
        Executor._ending(executor, Submission("7", tmp_path), {"7": state, "8": "RUNNING"})
        == ending
    )


def test_a_poll_may_come_before_the_executor_is_set_up():
    executor = Executor.__new__(Executor)
    settings = SimpleNamespace(seconds_between_status_checks=10)
    executor.workflow = SimpleNamespace(remote_execution_settings=settings)

    async def poll():
        return [job async for job in executor.check_active_jobs([])]

    assert asyncio.run(poll()) == []
