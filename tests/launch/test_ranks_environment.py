"""What ranks get of the machine, and what they record of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shardbench.launch import containers, processes
from shardbench.system.files import PACKAGE
from shardbench.system.variables import SRUN_OPTIONS
from support import hooks
from support.cluster import wait_until
from support.experiments import TINY, write
from support.ranks import measure
from support.workflow import SHARDBENCH, call, table

QUICK = TINY | {"engine": "fsdp2", "steps": 3}


def stand_in(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}


@pytest.mark.ranks
def test_two_ranks_on_two_cores_have_a_core_and_a_thread_each(here):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    write(
        json.dumps(
            {"studies": {"a": {"set": QUICK | {"ranks_per_node": 2, "device_peak_tflops": 2}}}}
        )
    )
    call("taskset", "-c", f"{first},{second}", SHARDBENCH, "run", "experiment.yaml", "--cores=2")
    (run,) = table("runs").itertuples()
    assert (run.threads_per_rank, run.bound_cores) == (1, f"{first} {second}")
    assert run.mfu == pytest.approx(run.tflops_per_device / 2)


def test_the_users_own_thread_count_outlasts_snakemakes(here):
    rule = f"{sys.executable} -c 'import os; from shardbench.system import variables; "
    rule += "variables.restore_thread_counts(); "
    rule += 'print(os.getenv("OMP_NUM_THREADS"), os.getenv("MKL_NUM_THREADS"))\' > out'
    lines = [
        "from shardbench.system import variables",
        "variables.remember_thread_counts()",
        "rule a:",
    ]
    write(
        "\n".join([*lines, '    output: "out"', "    threads: 2", f"    shell: {rule!r}"]),
        "Snakefile",
    )
    call(sys.executable, "-m", "snakemake", "--cores=2", OMP_NUM_THREADS="1")
    assert Path("out").read_text() == "1 None\n"


@pytest.mark.ranks
def test_a_gpu_that_torch_cannot_use_fails_the_run_and_the_doctor(here):
    path = stand_in("nvidia-smi", "echo 'GPU 0: NVIDIA H100'")["PATH"]
    row = measure(**QUICK | {"device": "auto"}, before=hooks.find_programs_here).row
    assert (row["status"], "cannot use it" in row["reason"]) == ("failed", True)
    assert (
        measure(**QUICK | {"device": "cpu"}, before=hooks.find_programs_here).row["status"] == "ok"
    )
    if not Path("/dev/nvidiactl").exists():
        assert "cannot run a kernel on the GPU" in call(SHARDBENCH, "doctor", expect=1, PATH=path)


def test_a_compiler_in_a_process_group_of_its_own_ends_with_its_rank(here):
    script = "echo $$ > pid; exec sleep 600"
    build = f"import subprocess; subprocess.run({script!r}, shell=True, process_group=0)"
    with processes.child([sys.executable, "-c", build], os.environ):
        pid = wait_until(lambda: Path("pid").exists() and Path("pid").read_text(), "the compiler")
        compiler = psutil.Process(int(pid))
    wait_until(lambda: not compiler.is_running() or compiler.status() == "zombie", "its end", 5)


def test_an_infiniband_port_that_does_not_count_makes_the_traffic_unknown(tmp_path, monkeypatch):
    from shardbench.jobs import network_meter

    counter = tmp_path / "mlx5_0/ports/1/counters/port_xmit_data"
    counter.parent.mkdir(parents=True)
    monkeypatch.setattr(network_meter, "_INFINIBAND", tmp_path)
    counter.write_text(f"{10**15}\n")
    assert network_meter._bytes_sent() >= 4 * 10**15
    counter.write_text("N/A (no PMA)\n")
    assert network_meter._bytes_sent() is None


def test_pyxis_gets_one_list_of_mounts_and_our_code(here, tmp_path, monkeypatch):
    given = ["--container-image=/images/a.sqsh", "--container-mounts=/data:/data"]
    monkeypatch.setenv(SRUN_OPTIONS, json.dumps(given))
    (tmp_path / "scratch").mkdir()
    image, mounts, workdir = containers.srun_options([tmp_path / "scratch", here / "results"])
    assert (image, workdir) == (given[0], f"--container-workdir={here}")
    expected = {f"{path}:{path}" for path in (here, tmp_path / "scratch", PACKAGE, "/data")}
    assert expected <= set(mounts.removeprefix("--container-mounts=").split(","))
    assert containers.name() == "/images/a.sqsh"

    command = containers.python([], here / "notes")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    code = "import shardbench; print(shardbench.__file__)"
    found = subprocess.check_output([*command, "-c", code], env=environment, text=True)
    assert found == f"{here}/notes/shardbench/__init__.py\n"
