"""`snakemake --profile slurm` on a real Slurm without accounting."""

import contextlib
import re
import time
from pathlib import Path

import psutil
import pytest

from shardbench.experiment import plan
from support import plain
from support.cluster import Cluster, wait_until
from support.experiments import ROOT, write
from support.nightly import MODEL
from support.workflow import SHARDBENCH, SNAKEMAKE, copy_checkout, logs, measured, table

pytestmark = [pytest.mark.ranks, pytest.mark.needs("slurm")]
ENDLESS = "studies: {endless: {set: {steps: 1e6, nodes: %d}}}"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(accounting=False) as running:
        yield running


@pytest.fixture(autouse=True)
def _empty_queue(cluster):
    yield
    cluster.end_drivers_and_jobs()


def start(cluster, *options, experiment="experiment.yaml"):
    return cluster.start(SHARDBENCH, "run", experiment, "--profile", "slurm", *options)


def test_zero3_trains_across_two_nodes(cluster, here):
    copy_checkout(here)
    experiment = Path("workflow/experiments/two-nodes.yaml")
    # One job at a time, since a node's network counters include the traffic of its other jobs.
    options = ("--profile", "slurm", "--jobs=1", "--configfile", experiment)
    done = cluster.run(SNAKEMAKE, *options, check=False)
    assert done.returncode == 0, done.stderr + logs()
    assert len((done.stdout + done.stderr).splitlines()) <= 25, done.stderr

    runs = table("runs", "two-nodes").set_index("job")
    assert list(runs["status"]) == ["ok"] * 3
    assert all(list(hosts) == ["node1", "node2"] for hosts in runs["hosts"])
    assert runs["slurm_job_id"].nunique() == 3
    train = runs.loc["train"]
    assert (train["zero_stage"], train["nodes"], train["device"]) == (3, 2, "cpu")
    # Each of two nodes sends its half of the weights and of the gradients, or with gloo more.
    assert 2 < train["network_bytes_per_step"] / (4 * train["parameters"]) < 8
    assert "gpu:1" in cluster.run("scontrol", "show", "job", train["slurm_job_id"]).stdout

    steps = table("steps", "two-nodes").query("run_id == @train.run_id")
    assert set(steps["rank"]) == {0, 1}
    reference = plain.losses(plan.load(experiment).runs[train["run_id"]])
    assert list(steps.query("rank == 1")["loss"]) == pytest.approx(reference, abs=1e-5)
    assert table("checkpoints", "two-nodes")["verified"].tolist() == [True]
    assert "all_gather" in set(table("probes", "two-nodes")["link"])
    for name in ("training-throughput", "saving-checkpoint-bandwidth"):
        for suffix in ("pdf", "png"):
            assert Path(f"results/reports/two-nodes/figures/{name}.{suffix}").stat().st_size > 5000
    assert "submitit-cpus-per-task: 4" in Path("results/reports/two-nodes/index.html").read_text()
    assert not list(Path("results/scratch").iterdir())


def test_a_rehearsal_of_64_ranks_asks_for_one_node_and_one_gpu(cluster, here):
    copy_checkout(here)
    write("studies: {large: {job: rehearsal, set: {nodes: 8, ranks_per_node: 8}}}")
    cluster.start(SNAKEMAKE, "--profile", "slurm", "--configfile", "experiment.yaml")
    running = ("squeue", "--noheader", "--states=RUNNING", "--format=%i")
    wait_until(lambda: cluster.run(*running).stdout, "the rehearsal's job")
    job = cluster.run("scontrol", "show", "job", cluster.run(*running).stdout.strip()).stdout
    assert {"NumNodes=1", "NumTasks=1", "CPUs/Task=4"} <= set(job.split())
    assert re.search(r"gpu:1\b", job)


def test_a_script_trains_across_two_nodes(cluster, here):
    copy_checkout(here)
    script = ROOT / "examples/plain_script.py"
    write(f"studies: {{mine: {{job: script, set: {{script: {script}, nodes: 2, device: cpu}}}}}}")
    options = ("--profile", "slurm", "--configfile", "experiment.yaml")
    done = cluster.run(SNAKEMAKE, *options, check=False)
    assert done.returncode == 0, done.stderr + logs()
    (run,) = table("runs").to_dict("records")
    assert (run["status"], list(run["hosts"])) == ("ok", ["node1", "node2"])
    assert (run["tokens_per_step"], run["measured_steps"]) == (2 * 4 * 48, 10)
    assert set(table("steps")["rank"]) == {0, 1}


def test_the_time_limit_requeues_a_run_until_it_may_not_restart(cluster, here):
    write(MODEL, "model.py")  # whose steps sleep, and leave the cores to other tests
    settings = "model: 'py:model.py:build', steps: 1e6, max_restarts: 1, engine: fsdp2"
    write(f"studies: {{endless: {{set: {{{settings}}}}}}}")
    driver = start(cluster, "--default-resources", "runtime=1", "mem_mb=2000")
    wait_until(lambda: "Asking Slurm to requeue" in logs(), "the time limit")
    wait_until(lambda: cluster.queue("--states=PD"), "the requeue")
    cluster.start_now(*cluster.queue())
    output = driver.communicate(timeout=120)[0]
    assert driver.returncode == 1
    assert table("runs")[["status", "restarts"]].values.tolist() == [["timeout", 1]], (
        output + logs()
    )
    (log,) = Path().glob("results/runs/*/log.txt")
    assert log.read_text().count("step 1/") == 1
    assert not cluster.queue()


def test_a_warning_preemption_and_a_dead_node_cost_no_step_and_change_no_loss(cluster, here):
    settings = "nodes: 2, steps: 200, checkpoint_every: 50, schedule: cosine, lr: 1e-4"
    path = write(f"studies: {{a: {{set: {{{settings}, model: {{hidden: 32, layers: 1}}}}}}}}")
    driver = start(cluster)
    (log,) = wait_until(lambda: list(Path().glob("results/runs/*/log.txt")), "the job to start")
    (job,) = cluster.queue()
    warning = ["scancel", "--batch", "--signal=USR2", job]
    preemption = ["srun", "--partition=urgent", "--nodes=2", "--exclusive", "true"]
    for line, command in (("step 1/", warning), ("saved step 100", preemption)):
        wait_until(lambda line=line: line in log.read_text(), line)
        cluster.run(*command)
        wait_until(lambda: cluster.queue("--states=PD"), "the requeue")
        cluster.start_now(job)
    wait_until(lambda: "saved step 150" in log.read_text(), "the third save")
    cluster.crash("node2")
    wait_until(lambda: job not in cluster.queue("--states=R"), "the requeue")
    cluster.boot("node2")
    wait_until(lambda: cluster.queue("--states=PD"), "the nodes to be free")
    cluster.start_now(job)
    output = driver.communicate(timeout=120)[0]
    assert driver.returncode == 0, output + logs()
    (run,), steps = table("runs").itertuples(), table("steps").query("rank == 1")
    assert (run.restarts, run.slurm_job_id, run.measured_steps) == (3, job, 200 - 4 * 2)
    assert list(steps["step"]) == list(range(1, 201))
    assert list(steps.query("warmup")["step"])[-2:] == [151, 152]
    expected = plain.losses(plan.load(path).runs[run.run_id])
    assert list(steps["loss"]) == pytest.approx(expected, abs=1e-5)
    assert not list(Path("results/scratch").iterdir())


def test_a_killed_drivers_jobs_are_adopted_by_the_next_and_a_second_live_one_is_refused(
    cluster, here
):
    write("studies: {a: {set: {engine: fsdp2, steps: 1}, repeats: 3}}")
    held = ("--submitit-sbatch", "hold")
    first = start(cluster, *held)
    jobs = wait_until(lambda: len(queue := cluster.queue()) == 3 and queue, "three jobs")
    second = start(cluster, *held)
    assert "cannot be locked" in second.communicate(timeout=60)[0]
    first.kill()
    first.communicate()
    cluster.run("scontrol", "release", jobs[0])
    wait_until(measured, "one job to end without a driver")

    # Ten more runs must wait, since the two that are held fill the limit.
    write(Path("experiment.yaml").read_text().replace("repeats: 3", "repeats: 13"), "more.yaml")
    third = start(cluster, "--jobs=2", "-p", *held, experiment="more.yaml")
    said = (line for line in third.stdout if line.startswith(("Adopted", "Submitted")))
    assert [next(said).split()[0] for _ in range(2)] == ["Adopted"] * 2
    third.kill()
    third.communicate()

    cluster.run(SHARDBENCH, "run", "experiment.yaml", "--profile=slurm", "--detach=--time=5")
    (log,) = wait_until(lambda: list(Path().glob("shardbench-*.log")), "the driver's job")
    wait_until(lambda: log.read_text().count("Adopted") == 2, "the adoption")
    cluster.run("scontrol", "release", ",".join(jobs[1:]))
    wait_until(lambda: not cluster.queue(), "the workflow to end")
    assert table("runs")["slurm_job_id"].nunique() == 3, log.read_text()
    snakemakes_log = max(Path(".snakemake/log").iterdir()).read_text()
    assert ("Adopted" in snakemakes_log, "Submitted" in snakemakes_log) == (True, False)


def test_a_rank_that_is_stuck_on_another_node_is_a_hang(cluster, here):
    write("studies: {endless: {set: {steps: 1e6, nodes: 2, hang_seconds: 35}}}")
    driver = start(cluster)
    (log,) = wait_until(lambda: list(Path().glob("results/runs/*/log.txt")), "the job to start")
    wait_until(lambda: "step 2/" in log.read_text(), "training")
    ranks = cluster.processes("shardbench.jobs")
    next(rank for rank in ranks if rank.environ()["RANK"] == "1").suspend()
    output = driver.communicate(timeout=120)[0]
    assert (driver.returncode, list(table("runs")["status"])) == (1, ["hang"]), output + logs()
    text = log.read_text()  # a rank that is stopped inside a call may show only its last frame
    assert sorted(re.findall(r"The stacks of rank (\d)", text)) == ["0", "1"]
    assert text.count("Fatal Python error: Aborted") == 2
    assert re.search(r'jobs/train.py", line \d+ in train\n', text)
    assert not any(rank.is_running() and rank.status() != "zombie" for rank in ranks)


def test_a_dead_rank_on_a_live_node_ends_its_job_and_is_not_retried(cluster, here):
    write(ENDLESS.replace("nodes", "engine: fsdp2, nodes") % 2)
    driver = start(cluster)
    wait_until(lambda: "tokens/s" in logs(), "training")
    (rank,) = cluster.processes("shardbench.jobs", ["node2"])
    watcher = rank.parent()
    watcher.suspend()  # so that the other node is the first to see a failure
    rank.kill()
    wait_until(lambda: not cluster.processes("shardbench.jobs", ["node1"]), "its peer to fail")
    time.sleep(0.5)
    with contextlib.suppress(psutil.NoSuchProcess):
        watcher.resume()
    wait_until(lambda: not cluster.queue(), "the job to end", 15)
    assert not cluster.processes("shardbench.jobs")
    driver.communicate(timeout=120)
    (run,) = table("runs").itertuples()
    assert (run.status, run.restarts) == ("failed", 0)
    assert run.reason.startswith("rank 1 was ended by signal 9")


def test_a_cancelled_job_is_a_failed_row_and_is_not_remembered(cluster, here):
    write(ENDLESS % 1 + "\npredictions: {size_requests: true}")
    driver = start(cluster)
    wait_until(lambda: list(Path().glob("results/runs/*/log.txt")), "the job to start")
    assert "  1 running\n" in cluster.run(SHARDBENCH, "status").stdout
    assert cluster.queue("--format=%m") == ["10G"]  # and not the profile's 12000M
    cluster.run("scancel", *cluster.queue())
    output = driver.communicate(timeout=120)[0]
    assert driver.returncode == 1
    (run,) = table("runs").itertuples()
    assert run.status == "failed"
    (line,) = re.findall(r"^\[1/1\] .*", output, re.MULTILINE)
    assert re.search(rf"failed: Slurm job \S+ ended as CANCELLED.*{run.run_id}/log.txt", line)
    assert "Error in rule" not in output
    assert not measured()


def test_what_surely_exceeds_the_partitions_nodes_is_not_submitted(cluster, here):
    """They have 16,000 MiB, and GPUs of a kind that no datasheet knows."""
    write("""
        cluster: {gpu: T4}
        studies:
          on-cpus: {set: {device: cpu}, grid: {model: [gpt2, gpt2-xl]}}
          on-gpus: {set: {device: cuda, model: llama2-7b}}
    """)
    output = cluster.run(SHARDBENCH, "run", "experiment.yaml", "--profile=slurm", "-n").stdout
    assert re.search(r"(?m)^measure +2$", output), output
