"""The real launcher, with its processes killed under it."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from shardbench.launch import allocation, supervisor
from shardbench.records import parquet
from shardbench.workflow import status
from support.cgroup import memory_limit
from support.cluster import wait_until
from support.experiments import TINY, one_run, run_folder, write


@pytest.fixture
def endless(here):
    """A launcher, its folder and its two ranks."""
    folder = run_folder(one_run(**TINY | {"steps": 10**6, "ranks_per_node": 2}))
    with folder.log.open("w") as log:
        command = [sys.executable, "-m", "shardbench.launch", folder.settings, "2"]
        launcher = subprocess.Popen(command, stdout=log, stderr=log)

    def ranks():
        family = psutil.Process(launcher.pid).children(recursive=True)
        found = [process for process in family if "shardbench.jobs" in command_line(process)]
        return len(found) == 2 and found

    yield launcher, folder, wait_until(ranks, "two ranks")
    launcher.kill()
    launcher.wait()


def command_line(process):
    """Empty once the process has ended."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


@pytest.mark.ranks
def test_a_killed_rank_ends_the_run_as_a_row(endless):
    launcher, folder, ranks = endless
    wait_until(lambda: "step 2/" in folder.log.read_text(), "training")
    (state,) = status.states(folder.results, {"only": [folder.path.name]}, {})
    assert re.search(r"\(only\) running: step \d+ of 1000000", status.describe("x", [state]))
    shared = [m.path for r in ranks for m in r.memory_maps() if m.path.startswith("/dev/shm/")]
    ranks[1].kill()
    assert launcher.wait(15) == 0
    (row,) = parquet.read(folder.record, "runs").to_pylist()
    assert row["status"] == "failed"
    assert "was ended by signal 9" in row["reason"]
    assert not command_line(ranks[0])
    assert not any(map(os.path.exists, shared))
    assert {p.name for p in folder.path.iterdir()} == {"log.txt", "run.parquet", "settings.json"}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("atexit.register(os.abort)", ("ok", None, 10)),
        ("sys.exit('no licence')", ("failed", "SystemExit: no licence", None)),
    ],
)
def test_a_rank_that_exits_by_itself(here, monkeypatch, fault, outcome):
    """An abort after the last barrier costs nothing, and an earlier exit gives its message."""
    hook = f"""
        import atexit, os, resource, sys
        if os.environ.get("RANK") == "1":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            from shardbench.jobs import train
            original = train.main
            def main(rank):
                {fault}
                original(rank)
            train.main = main
    """
    write(hook, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(here), prepend=os.pathsep)
    folder = run_folder(one_run(**TINY | {"engine": "fsdp2", "steps": 12, "ranks_per_node": 2}))
    subprocess.run([sys.executable, "-m", "shardbench.launch", folder.settings, "2"], check=True)
    (row,) = parquet.read(folder.record, "runs").to_pylist()
    assert (row["status"], row["reason"], row["measured_steps"]) == outcome


@pytest.mark.ranks
@pytest.mark.needs("cgroup")
def test_a_rank_that_the_kernel_kills_for_its_memory_is_out_of_memory(endless):
    launcher, folder, ranks = endless
    with memory_limit(ranks[1].pid, 32 << 20):
        assert launcher.wait(60) == 0
    (row,) = parquet.read(folder.record, "runs").to_pylist()
    assert (row["status"], "lack of host memory" in row["reason"]) == ("out_of_memory", True)


@pytest.mark.ranks
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_launcher_leaves_no_rank_and_no_record(endless, number):
    launcher, folder, ranks = endless
    launcher.send_signal(number)
    assert launcher.wait(60) != 0
    wait_until(lambda: not any(map(command_line, ranks)), "the ranks to end")
    assert not folder.record.exists()
    assert not folder.launcher_is_alive()


def test_the_cause_is_not_a_peers_lost_connection():
    def cause(*faults):
        keys = ("status", "reason", "sudden", "time")
        return str(supervisor.first_cause([dict(zip(keys, f, strict=True)) for f in faults], 1))

    peer = ("failed", "connection reset", False, 1)
    assert cause(peer, ("failed", "killed", True, 2)) == "killed"
    assert cause(peer, ("out_of_memory", "full", False, 2)) == "full"
    assert cause(peer, ("failed", "earlier", False, 0)) == "earlier"


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0:59", 59), ("1:02:03", 3723), ("2-00:00:01", 172801), ("UNLIMITED", None)],
)
def test_slurms_durations(text, seconds):
    assert allocation.parse_duration(text) == seconds
