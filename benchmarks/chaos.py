"""Fifty real runs under seeded kills, requeues and warnings, with two deaths of the driver."""

import contextlib
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil

from shardbench.experiment import plan
from support import plain
from support.cluster import Cluster
from support.experiments import write
from support.workflow import SHARDBENCH, measured, table

RUNS, STEPS = 50, 60
EXPERIMENT = f"""
    defaults: {{model: {{layers: 1, hidden: 32, heads: 2}}, steps: {STEPS}, checkpoint_every: 10}}
    studies: {{chaos: {{set: {{engine: fsdp2, lr: 1e-4}}, grid: {{seed: {list(range(RUNS))}}}}}}}
"""


def start(cluster, *options):
    command = [SHARDBENCH, "run", "experiment.yaml", "--profile=slurm", "--jobs=3", *options]
    command += ["--submitit-cpus-per-task=1", "--resources", "timed_storage=3"]
    with Path("driver.log").open("a") as log:
        return subprocess.Popen(cluster.on("head", *command), env=cluster.environment, stderr=log)


def strike(cluster, draw, seen):
    """One run in four is struck once, after its first save. Returns how."""
    for rank in cluster.processes("shardbench.jobs"):
        with contextlib.suppress(psutil.Error, OSError, LookupError):
            log, variables = Path(rank.cmdline()[-2]).with_name("log.txt"), rank.environ()
            if log in seen or "saved step" not in log.read_text():
                continue
            seen.add(log)
            kind = draw.choice(["kill", "requeue", "warning", *[None] * 9])
            job = variables["SLURM_JOB_ID"]
            if "SLURM_ARRAY_JOB_ID" in variables:
                job = f"{variables['SLURM_ARRAY_JOB_ID']}_{variables['SLURM_ARRAY_TASK_ID']}"
            if kind == "kill":
                rank.kill()
            elif kind:
                how = {"requeue": "scontrol requeue", "warning": "scancel --batch --signal=USR2"}
                cluster.run(*how[kind].split(), job, check=False)
            yield kind


def main():
    path, draw, seen, events = write(EXPERIMENT), random.Random(0), set(), Counter()
    with Cluster(accounting=False) as cluster:
        driver, deaths, hurried = start(cluster), [RUNS // 3, 2 * RUNS // 3], time.monotonic()
        pending = []
        while driver.poll() is None:
            events.update(strike(cluster, draw, seen))
            if deaths and len(measured()) >= deaths[0]:
                driver.kill()
                driver.wait()
                driver, deaths = start(cluster), deaths[1:]
            if time.monotonic() > hurried + 3:  # Slurm holds a requeued job for two minutes
                hurried, before, pending = time.monotonic(), pending, cluster.queue("--states=PD")
                # A node refuses a job in the second in which it ended there.
                for job in set(before) & set(pending):
                    cluster.run("scontrol", "update", f"job={job}", "StartTime=now", check=False)
            time.sleep(0.2)
        assert start(cluster, "--retry=failed").wait() == 0  # a killed rank is a row, not a restart
    runs, steps = table("runs"), table("steps").groupby("run_id")
    assert list(runs["status"]) == ["ok"] * RUNS
    for run_id, run in plan.load(path).runs.items():
        own = steps.get_group(run_id)
        assert list(own["step"]) == list(range(1, STEPS + 1))
        assert (own["loss"] - plain.losses(run)).abs().max() < 1e-5
    log = Path("driver.log").read_text()
    retried = int((runs["attempt"] - 1).sum())
    print(f"{dict(events)}; {runs['restarts'].sum()} restarts, {retried} retried")
    print(f"{log.count('Adopted')} adopted, {log.count('Submitted')} submitted")
    assert log.count("Submitted") == RUNS + retried


if __name__ == "__main__":
    main()
