"""What a process learns of its node: cores, memory and GPUs."""

import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.system import datasheets, gpus, host, topology

SOCKETS = [{0, 1, 2, 3, 8, 9, 10, 11}, {4, 5, 6, 7, 12, 13, 14, 15}]


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    """Of four cores each, with two hardware threads."""
    monkeypatch.setattr(topology, "_SYS", tmp_path)
    for socket, cores in enumerate(SOCKETS):
        put(tmp_path / f"bus/pci/devices/gpu{socket}/local_cpulist", topology.as_list(cores) + "\n")
        for core in cores:
            folder = tmp_path / f"devices/system/cpu/cpu{core}"
            put(folder / "topology/thread_siblings_list", f"{core % 8},{core % 8 + 8}\n")
            (folder / f"node{socket}").mkdir()


@pytest.mark.usefixtures("two_sockets")
@pytest.mark.parametrize(
    ("allowed", "sockets", "expected"),
    [
        (range(16), [1, 1, 0, 0], "4-5,12-13 6-7,14-15 0-1,8-9 2-3,10-11"),
        (range(16), [1], "4-7,12-15"),
        (range(16), [None, None], "0-3,8-11 4-7,12-15"),
        ([0, 1, 2, 3, 4], [1], "0-4"),  # Slurm gave it mostly the far socket
        ([0], [0, 0], "0 0"),
    ],
)
def test_ranks_get_whole_cores_next_to_their_gpus(allowed, sockets, expected):
    near = [topology.cores_near(f"gpu{socket}") for socket in sockets]
    assert " ".join(map(topology.as_list, topology.share_cores(set(allowed), near))) == expected
    assert topology.memory_nodes([4, 12]) == {1}


@given(st.sets(st.integers(0, 15), min_size=1), st.lists(st.sampled_from(SOCKETS), min_size=1))
def test_every_rank_gets_allowed_cores_and_its_own_if_there_are_enough(allowed, near):
    shares = topology.share_cores(allowed, near)
    assert all(share and share <= allowed for share in shares)
    if len(allowed) >= len(near):
        assert sum(map(len, shares)) == len(set.union(*shares))


@pytest.mark.parametrize(
    ("variables", "groups", "files", "mebibytes"),
    [
        ({"MEM_PER_NODE": "300"}, "", {}, 300),
        ({"MEM_PER_CPU": "50", "CPUS_ON_NODE": "4"}, "", {}, 200),
        ({"MEM_PER_GPU": "70", "GPUS_ON_NODE": "2"}, "", {}, 140),
        (
            {"MEM_PER_NODE": "0"},
            "0::/job/step",
            {"job/memory.max": 90, "job/step/memory.max": 0},
            90,
        ),
        ({"MEM_PER_NODE": "300"}, "4:memory:/hidden", {"memory/memory.limit_in_bytes": 80}, 80),
    ],
)
def test_the_memory_is_the_jobs(tmp_path, monkeypatch, variables, groups, files, mebibytes):
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_OWN_CGROUPS", tmp_path / "own")
    put(tmp_path / "own", groups)
    for name, size in files.items():
        put(tmp_path / name, str(size << 20 or "max"))
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert host.memory() == mebibytes << 20


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA B200", 2250),
        ("NVIDIA GH200 144G HBM3e", 989),
        ("NVIDIA A800-SXM4-80GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", 181),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("AMD Instinct MI300X", 1307.4),
        ("AMD Instinct MI250X", 191.5),
        ("Tesla T4", None),  # it has no bf16
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA H200 + NVIDIA H100 PCIe", None),
    ],
)
def test_peaks(name, peak):
    assert datasheets.peak_tflops(name, "bf16") == peak


@pytest.mark.parametrize(
    ("variables", "is_given"),
    [
        ({}, True),
        ({"CUDA_VISIBLE_DEVICES": ""}, False),
        ({"SLURM_JOB_ID": "1"}, False),
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "2"}, True),
    ],
)
def test_whether_a_process_was_given_the_nodes_gpu(here, monkeypatch, variables, is_given):
    put(Path("nvidia-smi"), "#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(here)} | variables)
    assert gpus.is_given_a_gpu() == is_given


@pytest.mark.parametrize(
    ("name", "terabytes"),
    [
        ("NVIDIA B200", 8),
        ("NVIDIA GB200", 8),
        ("AMD Instinct MI300X", 5.3),
        ("NVIDIA GH200 480GB", 4),
        ("NVIDIA GH200 144G HBM3e", 4.9),
        ("NVIDIA H100 NVL", 3.9),
        ("NVIDIA H100 80GB HBM3", 3.35),
        ("NVIDIA H800", 3.35),
        ("NVIDIA H20", 4),
        ("NVIDIA A800-SXM4-80GB", 2.04),
        ("NVIDIA L4", 0.3),
    ],
)
def test_a_gpus_memory_bandwidth_is_its_datasheets(name, terabytes):
    assert datasheets.find(name).memory_bandwidth == pytest.approx(terabytes * 1e12)
