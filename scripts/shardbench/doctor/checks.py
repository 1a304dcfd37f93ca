"""The checks of one machine, and how they are printed."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal

from shardbench.records.layout import RESULTS
from shardbench.records.provenance import filesystem
from shardbench.system import gpus
from shardbench.system.files import expanded, nearest_existing

TRY_TORCH = [sys.executable, "-P", "-m", "shardbench.doctor.try_torch"]
LINE = re.compile(r"^\S+: (?:ok   |note |FAULT) .*", re.MULTILINE)
"""Finds the printed checks in a job's output."""
Check = tuple[Literal["ok", "note", "FAULT"], str]
"""Its result, and what it found. A note limits what can be measured. A fault stops every run."""


def run(
    *command: str, source: str = "", environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, input=source, env=environment, capture_output=True, text=True, check=False
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def last_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines()
    return lines[-1] if lines else f"exit code {done.returncode}"


def report(checks: Iterable[Check]) -> bool:
    """Prints them, and returns whether none is a fault."""
    host = socket.gethostname()
    passed = True
    for level, text in checks:
        print(f"{host}: {level:5} {text}\n", end="", flush=True)  # one write, as nodes share a log
        passed = passed and level != "FAULT"
    return passed


def _devices() -> Iterator[Check]:
    done = run(*TRY_TORCH, "kernel")
    answers = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("torch ")]
    if not answers:
        yield "FAULT", f"torch does not load: {last_line(done)}. Install shardbench again"
        return
    version, count = answers[0]
    if count == "0" and not gpus.is_given_a_gpu():
        yield "note", f"torch {version} sees no GPU. Ask Slurm for one, or install a CUDA build"
        return
    if done.returncode:
        yield (
            "FAULT",
            f"torch {version} cannot run a kernel on the GPU: {last_line(done)}. Install a build "
            "of torch that fits the driver and the GPU",
        )
        return
    yield "ok", f"torch {version} runs a kernel on {count} GPU(s)"
    homes = (os.environ.get("CUDA_HOME", ""), "/usr/local/cuda")
    if not shutil.which("nvcc") and not any(Path(home, "bin/nvcc").exists() for home in homes):
        yield "note", "no nvcc, which DeepSpeed's AdamW needs. Load CUDA under submitit-setup"


def _compiler() -> Iterator[Check]:
    build = (*shlex.split(os.environ.get("CXX", "c++")), "-x", "c++", "-", "-o", os.devnull)
    flags = shlex.split(f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}")
    if run(*build, source="int main() {}").returncode:
        yield "note", "no C++ compiler, which offload and `compile` need. Install or load g++"
    elif run(*build, *flags, "-laio", source="#include <libaio.h>\nint main() {}").returncode:
        yield "note", "no libaio, which NVMe offload and `fast` need. Install libaio-dev"
    else:
        yield "ok", "a C++ compiler and libaio"


def _folder(name: str, path: Path) -> Check:
    existing = nearest_existing(path.absolute())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return "FAULT", f"{name}: cannot write in {existing} ({error.strerror}). Choose another"
    kind, free = filesystem(existing), shutil.disk_usage(existing).free
    if kind == "tmpfs":
        return "note", f"{name}: {existing} is in memory. Use a disk for storage figures"
    return "ok", f"{name}: {free / 1e9:,.0f} GB free on {kind}"


def of_machine(scratch: str) -> Iterator[Check]:
    yield from _devices()
    yield from _compiler()
    yield _folder("results", RESULTS)
    yield _folder("scratch", expanded(scratch))


def of_slurm() -> Check:
    if not shutil.which("sbatch"):
        return "note", "no sbatch, so runs stay on this machine. Use a cluster's login node"
    done = run("sinfo", "--noheader", "--format=%P")
    if done.returncode:
        return "FAULT", f"Slurm does not answer: {last_line(done)}. Ask its administrators"
    return "ok", f"Slurm has the partitions {', '.join(done.stdout.split())}"
