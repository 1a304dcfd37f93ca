"""One experiment at four kinds of site, each with its profile from docs/cluster.md."""

import contextlib
import json
import operator
import re
import time
from pathlib import Path

import humanfriendly
import psutil
import pytest

from shardbench.experiment import plan
from support import plain
from support.cluster import Cluster, wait_until
from support.experiments import ROOT, TINY, write
from support.workflow import SHARDBENCH, logs, table

pytestmark = [pytest.mark.ranks, pytest.mark.needs("slurm")]

PARTITIONS = """
NodeName=large[1-2] NodeAddr=10.77.0.[3-4] CPUs=64 RealMemory=500000 State=DOWN
PartitionName=large Nodes=large[1-2]
PartitionName=percpu Nodes=node[1-2]
PartitionName=bygpu Nodes=node[1-2] DefCpuPerGPU=3 DefMemPerGPU=4000
PartitionName=whole Nodes=node[1-2] OverSubscribe=EXCLUSIVE GraceTime=30
PartitionName=short Nodes=node[1-2] MaxTime=5
"""


@pytest.fixture(scope="module")
def cluster():
    rules = (ROOT / "tests/support/sites.lua").read_text()
    with Cluster(accounting=False, further_conf=PARTITIONS, submit_filter=rules) as running:
        yield running


@pytest.fixture(autouse=True)
def _empty_queue(cluster):
    yield
    cluster.end_drivers_and_jobs()


def experiment(**changes):
    studies = {
        "across": {"set": {"nodes": 2} | changes},
        "impossible": {"set": {"engine": "tensor", "ranks_per_node": 3}},
    }
    return write(json.dumps({"defaults": TINY | {"engine": "fsdp2"}, "studies": studies}))


def profile(heading, partition):
    """The shipped profile, with the lines that the manual gives under that heading."""
    section = (ROOT / "docs/cluster.md").read_text().partition(f"### {heading}\n")[2]
    lines = re.search(r"```yaml\n(.*?)```", section, re.DOTALL)[1]
    Path("site").mkdir()
    shipped = (ROOT / "profiles/slurm/config.yaml").read_text()
    write(f"{shipped}{lines}submitit-partition: {partition}\n", "site/config.yaml")
    return "--profile=site"


def finished(driver, path):
    """The run across two nodes, once the workflow has ended well."""
    output = driver.communicate(timeout=300)[0]
    assert driver.returncode == 0, output + logs()
    runs = table("runs").set_index("study")
    assert list(runs["status"][:2]) == ["ok", "unsupported"], logs()
    run = runs.loc["across"]
    assert list(run["hosts"]) == ["node1", "node2"]
    losses = table("steps").query("rank == 0 and run_id == @run.run_id")["loss"]
    assert list(losses) == pytest.approx(plain.losses(plan.load(path).runs[run.run_id]), abs=1e-5)
    return run


def job_of(cluster, run):
    return cluster.run("scontrol", "show", "job", run["slurm_job_id"]).stdout


@pytest.mark.parametrize("partition", ["percpu", "bygpu", "whole"])
def test_each_site_refuses_our_usual_request(cluster, partition):
    usual = ("--mem=1000M", "--cpus-per-task=4", "--gres=gpu:1", "--wrap=true", "--test-only")
    assert cluster.run("sbatch", "-p", "main", *usual, check=False).returncode == 0
    assert cluster.run("sbatch", "-p", partition, *usual, check=False).returncode == 1


def test_a_site_that_demands_memory_per_core(cluster, here):
    path = experiment()
    options = profile("Memory by the core", "percpu")
    # The profile wins over the shell's variables.
    variables = {"SBATCH_PARTITION": "bygpu", "SBATCH_MEM_PER_NODE": "1G"}
    run = finished(cluster.start(SHARDBENCH, "run", path, options, **variables), path)
    assert run["slurm_partition"] == "percpu"
    assert "MinMemoryCPU=3000M" in job_of(cluster, run)
    assert table("runs")["slurm_job_id"].isna().tolist() == [False, True]


def test_a_site_that_allots_by_gpu(cluster, here):
    path = experiment(ranks_per_node=2, steps=5000)
    driver = cluster.start(SHARDBENCH, "run", path, profile("Cores and memory by the GPU", "bygpu"))
    wait_until(lambda: len(cluster.processes("shardbench.jobs")) == 4, "the ranks")
    steps = {rank.parent() for rank in cluster.processes("shardbench.jobs")}
    assert [step.environ()["CUDA_VISIBLE_DEVICES"] for step in steps] == ["0,1", "0,1"]
    cluster.run("scancel", *cluster.queue())
    driver.communicate(timeout=120)

    path = experiment()
    run = finished(cluster.start(SHARDBENCH, "run", path, "--profile=site"), path)
    assert "NumCPUs=6 " in job_of(cluster, run)


def test_a_site_with_whole_nodes_and_a_grace_time(cluster, here):
    path = experiment(steps=80)
    driver = cluster.start(
        SHARDBENCH, "run", path, profile("Whole nodes, with preemption", "whole")
    )
    wait_until(lambda: "step 2/" in logs(), "training")
    (job,) = cluster.queue()
    cluster.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    wait_until(lambda: cluster.queue("--states=PD"), "the requeue")
    cluster.start_now(job)
    run = finished(driver, path)
    assert (run["restarts"], run["slurm_job_id"]) == (1, job)
    log = Path("results/runs", run["run_id"], "log.txt").read_text()
    assert "going on after step" in log  # it saved in its grace time


def test_a_sweep_inside_one_allocation(cluster, here):
    path = experiment()
    document = json.loads(path.read_text())
    document["studies"]["alone"] = {"repeats": 2}
    write(json.dumps(document))
    section = (ROOT / "docs/cluster.md").read_text().partition("### One allocation\n")[2]
    assert "--profile local" in re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    allocation = ("salloc", "-N2", "--ntasks-per-node=2", "--gpus-per-task=1", "--time=10")
    driver = cluster.start(*allocation, SHARDBENCH, "run", path, "--profile", "local")
    seen_together = False
    while driver.poll() is None and not Path("results/reports/experiment/runs.parquet").exists():
        on_node = {node: ranks_on(cluster, node) for node in ("node1", "node2")}
        assert all(len(runs) <= 1 for runs in on_node.values()), on_node
        for rank in cluster.processes("shardbench.jobs"):
            with contextlib.suppress(psutil.NoSuchProcess):
                assert rank.parent().environ().get("CUDA_VISIBLE_DEVICES", "0,1") == "0,1"
        seen_together |= len(set.union(*on_node.values())) == 2
        time.sleep(0.3)
    run = finished(driver, path)
    alone = table("runs").query("study == 'alone'")
    assert list(alone["status"]) == ["ok", "ok"]
    assert sorted(hosts[0] for hosts in alone["hosts"]) == ["node1", "node2"]
    assert set(alone["slurm_job_id"]) == {run["slurm_job_id"]}
    assert seen_together


def ranks_on(cluster, node):
    """The settings files of the runs that have a rank there."""
    ranks = cluster.processes("shardbench.jobs", [node])
    return {rank.info["cmdline"][-2] for rank in ranks}


def test_a_study_has_its_own_partition_and_a_job_that_cannot_start_says_why(cluster, here):
    resources = {"partition": "short", "runtime": 20, "mem_mb": 700, "sbatch": ["comment=mine"]}
    write(json.dumps({"studies": {"a": {"resources": resources}}}))
    driver = cluster.start(SHARDBENCH, "run", "experiment.yaml", "--profile=slurm")
    said = next(line for line in driver.stdout if "waits" in line or "rror" in line)
    # Slurm says the first until its scheduler has looked at the job.
    reason = "Partition(Config|TimeLimit)"
    assert re.search(f"{reason}, so it cannot start", said)
    assert re.search(reason, cluster.run(SHARDBENCH, "status").stdout)
    assert cluster.queue("--format=%P %l %m %k") == ["short", "20:00", "700M", "mine"]
    driver.terminate()
    driver.communicate(timeout=120)
    assert (driver.returncode, cluster.queue()) == (1, [])


def test_a_job_for_more_nodes_than_there_are_fails_the_sweep(cluster, here):
    path = write("studies: {a: {set: {nodes: 3}}}")
    driver = cluster.start(SHARDBENCH, "run", path, "--profile=slurm")
    output = driver.communicate(timeout=120)[0]
    assert re.search(r"was cancelled: Partition\w+, so it cannot start", output), output
    assert (driver.returncode, cluster.queue()) == (1, [])
    assert list(table("runs")["status"]) == ["failed"]


def test_a_large_model_asks_for_what_plan_predicts(cluster, here):
    path = write("""
        defaults: {model: gpt2-large, seq_len: 1024, precision: bf16, ranks_per_node: 4}
        studies:
          placement: {grid: {offload_optimizer: [none, cpu], nodes: [1, 2]}, repeats: 3}
          saving: {job: checkpoint}
          ceilings: {job: probe}
    """)
    predicted = json.loads(cluster.run(SHARDBENCH, "plan", path, "--json").stdout)
    # Slurm forgets an array's cancelled tasks, whose results the driver then awaits for that long.
    options = ("--submitit-partition=large", "--latency-wait=1", "--resources", "timed_storage=9")
    driver = cluster.start(SHARDBENCH, "run", path, "--profile=slurm", *options)
    wait_until(lambda: len(cluster.queue()) == len(predicted), "all of its jobs")
    sizes = [humanfriendly.parse_size(size, binary=True) for size in cluster.queue("-o%m")]
    cluster.run("scancel", "--user=root")
    driver.communicate(timeout=120)
    needed = [4 * (run["predicted_host_bytes"] or 0) for run in predicted]
    assert max(needed) > 12000 * 2**20
    assert all(map(operator.ge, sorted(sizes), sorted(needed)))


def test_the_doctor_uses_the_profile_and_tries_the_collectives(cluster, here):
    options = profile("Memory by the core", "percpu")
    with Path("site/config.yaml").open("a") as file:
        file.write("submitit-setup: [export CXX=no-such-compiler]\n")
    Path("file").touch()
    # As on Debian, the first node's own name leads to its loopback.
    write("127.0.1.1 node1\n10.77.0.2 node2\n10.77.0.100 head\n127.0.0.1 localhost\n", "hosts")
    cluster.run("mount", "--bind", "hosts", "/etc/hosts", host="node1")
    try:
        asked = (options, "--nodes=-N 2", "--scratch=file/x")
        done = cluster.run(SHARDBENCH, "doctor", *asked, check=False)
    finally:
        cluster.run("umount", "/etc/hosts", host="node1")
    assert done.returncode == 1
    for line in (
        "ok    2 nodes meet",
        "note  no C++ compiler",
        "FAULT scratch: cannot write",
        "ok    2 rank(s) add up a tensor through gloo",
    ):
        assert f"node2: {line}" in done.stdout, done.stdout + done.stderr
    done = cluster.run(SHARDBENCH, "doctor", "--nodes=-p nowhere", check=False)
    assert (done.returncode, "invalid partition" in done.stdout) == (1, True)
    assert {path.name for path in here.iterdir()} == {"file", "hosts", "site"}
