import asyncio
import itertools
import json
import os
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake_interface_common.exceptions import WorkflowError

from snakemake_executor_plugin_submitit import ExecutorSettings, request, slurm, submission
from snakemake_executor_plugin_submitit.executor import Executor
from snakemake_executor_plugin_submitit.submission import Submission, Task

JOB = {"nodes": 2, "tasks_per_node": 4, "gpu": 4, "mem_mb": 8000, "runtime": 30}
USUAL = {"cpus-per-task": "2", "gres": "gpu:4", "mem": "8000M", "ntasks-per-node": "4"}


@pytest.fixture
def submitted(here, monkeypatch):
    """The options that a stand-in for sbatch finds in the script, and its SBATCH_ variables."""
    script = 'cp "$1" script; env > variables; echo Submitted batch job 7'
    for name, text in {"sbatch": script, "srun": ""}.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}:{os.environ['PATH']}")
    limits = {"%P %m": "main* 100000\n", "%P %l": "main* 1-00:00:00\n"}
    monkeypatch.setattr(slurm, "ask", lambda *words: limits.get(words[-1].partition("=")[2], ""))
    for function in (slurm.most_memory, slurm.most_minutes, slurm.largest_array):
        function.cache_clear()

    def submit(resources, **site):
        parameters = request.parameters("x", resources, ExecutorSettings(cpus_per_task=2, **site))
        list(submission.submit(parameters, [Task("x", "true", True)], print))
        found = re.findall(r"^#SBATCH --([\w-]+)=?(.*)", Path("script").read_text(), re.MULTILINE)
        assert len(dict(found)) == len(found)
        variables = re.findall(r"^SBATCH_\w+", Path("variables").read_text(), re.MULTILINE)
        return {name: " ".join(shlex.split(value)) for name, value in found}, set(variables)

    return submit


@pytest.mark.parametrize(
    ("site", "gone", "new"),
    [
        ({}, [], {}),
        ({"sbatch": ["mem=0", "time=1-0"]}, [], {"mem": "0", "time": "1-0"}),
        ({"sbatch": ["mem-per-cpu=2000"]}, ["mem"], {"mem-per-cpu": "2000"}),
        ({"sbatch": ["--mem-per-cpu={mem_mb_per_cpu}"]}, ["mem"], {"mem-per-cpu": "1000"}),
        ({"sbatch": ["mem-per-gpu={mem_mb_per_gpu}M"]}, ["mem"], {"mem-per-gpu": "2000M"}),
        ({"sbatch": ["cpus-per-gpu=8"]}, ["cpus-per-task"], {"cpus-per-gpu": "8"}),
        ({"sbatch": ["gpus=a100:{gpus}"]}, ["gres"], {"gpus": "a100:8"}),
        ({"sbatch": ["gpus-per-node={gpus_per_node}"]}, ["gres"], {"gpus-per-node": "4"}),
        ({"sbatch": ["ntasks={tasks}"]}, ["ntasks-per-node"], {"ntasks": "8"}),
        ({"sbatch": ["no-requeue", "comment={x}"]}, ["requeue"], {"comment": "{x}"}),
        ({"omit": ["mem", "--gres", "signal", "time"]}, ["mem", "gres", "signal", "time"], {}),
    ],
)
def test_our_options_give_way_to_a_sites(submitted, site, gone, new):
    options, _ = submitted(JOB, **site)
    expected = {name: value for name, value in (USUAL | new).items() if name not in gone}
    assert {name: options.get(name) for name in expected} == expected
    assert not options.keys() & set(gone)


def test_a_job_without_gpus_goes_without_the_options_that_count_by_them(submitted):
    site = ["gpus-per-node={gpus_per_node}", "mem-per-gpu=9G", "cpus-per-gpu=8"]
    options, _ = submitted(JOB | {"gpu": 0}, sbatch=site)
    assert (options["mem"], options["cpus-per-task"]) == ("8000M", "2")
    assert not [name for name in options if "gpu" in name or name == "gres"]


@pytest.mark.parametrize(
    ("site", "message"),
    [({"omit": ["memory"]}, "no option 'memory'"), ({"sbatch": ["clusters=a,b"]}, "one cluster")],
)
def test_a_mistake_in_the_profile_is_named(submitted, site, message):
    with pytest.raises(WorkflowError, match=message):
        submitted(JOB, **site)


def test_variables_count_only_for_options_that_the_job_lacks(submitted, monkeypatch):
    for name in ("PARTITION", "ACCOUNT", "QOS", "TIMELIMIT", "MEM_PER_CPU", "GPUS", "ARRAY_INX"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    assert submitted(JOB, partition="main", sbatch=["account=a"])[1] == {"SBATCH_QOS"}
    assert "SBATCH_MEM_PER_CPU" in submitted(JOB, omit=["mem"])[1]
    assert os.environ["SBATCH_PARTITION"] == "1"


@pytest.mark.parametrize(
    ("further", "sizes", "memory", "minutes"),
    [
        ({"needed_mem_mb": 40000, "needed_runtime": 90}, True, "40000M", "90"),
        ({"needed_mem_mb": 40000, "needed_runtime": 90}, False, "8000M", "30"),
        ({"needed_mem_mb": 2000, "needed_runtime": 0}, True, "8000M", "30"),
        ({"needed_mem_mb": 10**6, "needed_runtime": 10**4}, True, "90000M", "1440"),
        ({"needed_mem_mb": 40000, "overrides": json.dumps({"mem_mb": 500})}, True, "500M", "30"),
    ],
)
def test_requests_grow_to_the_prediction_within_the_partition(
    submitted, further, sizes, memory, minutes
):
    options, _ = submitted(JOB | further, size_requests=sizes)
    assert (options["mem"], options["time"]) == (memory, minutes)


def test_a_studys_resources_replace_the_profiles(submitted):
    overrides = json.dumps({"partition": "big", "cpus_per_task": 8, "sbatch": ["comment=b"]})
    site = {"sbatch": ["partition=small", "reservation=r", "comment=a"]}
    options, _ = submitted(JOB | {"overrides": overrides}, **site)
    names = ("partition", "cpus-per-task", "comment", "reservation")
    assert [options[name] for name in names] == ["big", "8", "b", "r"]


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", None),
        ("Resources", None),
        ("QOSMaxJobsPerUserLimit", "QOSMaxJobsPerUserLimit"),
        ("QOSMaxWallDurationPerJobLimit", "cannot start"),
        ("PartitionNodeLimit", "cannot start"),
    ],
)
def test_reasons_for_waiting(reason, words):
    explanation = slurm.explain(reason)
    assert explanation is None if words is None else words in explanation


@pytest.mark.parametrize(("floor", "most_in_first_minute"), [(1, 30), (20, 4)])
def test_squeue_is_asked_ever_less_often(monkeypatch, floor, most_in_first_minute):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(slurm, "time", clock)
    now, polls = 0, []
    schedule = slurm.Polling()
    for now in range(3 * 3600):
        if now % 100 == 0:
            schedule.note_change()
        if schedule.take_turn(floor):
            polls.append(now)
    pauses = [later - earlier for earlier, later in itertools.pairwise(polls)]
    assert (min(pauses), max(pauses), pauses[-1]) == (floor, 60, 60)
    assert len([time for time in polls if time < 60]) <= most_in_first_minute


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
    monkeypatch.setattr(slurm, "ask", lambda *_: "cpu* (null)\nbig gpu:a100:4(S:0-1)\n")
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
    assert Executor._ending(executor, Submission("7", tmp_path), state) == ending


def test_a_poll_may_come_before_the_executor_is_set_up():
    executor = Executor.__new__(Executor)

    async def poll():
        return [job async for job in executor.check_active_jobs([])]

    assert asyncio.run(poll()) == []
