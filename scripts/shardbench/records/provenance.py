"""What software and machine made a run. Only named facts and variables are kept."""

import json
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from shardbench import __version__
from shardbench.records import inherited
from shardbench.system import fingerprint
from shardbench.system.files import PACKAGE
from shardbench.system.host import cpu_info

MEASURING_FOLDERS = ("jobs", "launch")
"""A run's processes start in these. No code that they do not import can change a measurement."""


def code_fingerprint() -> str:
    return fingerprint.of_code(*MEASURING_FOLDERS)


def describe() -> dict[str, object]:
    return {
        "shardbench_version": __version__,
        "commit": commit(),
        "code_fingerprint": code_fingerprint(),
        "python_version": platform.python_version(),
        "torch_version": version("torch"),
        "deepspeed_version": version("deepspeed"),
        "transformers_version": version("transformers"),
        "cpu_name": cpu_name(),
        "host_bytes": psutil.virtual_memory().total,
        "slurm_job_id": os.environ.get("SLURM_JOB_ID"),
        "slurm_partition": os.environ.get("SLURM_JOB_PARTITION"),
        "inherited_env": inherited.describe(os.environ),
    }


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def commit() -> str | None:
    """The checkout's commit, with `-dirty` if the code is edited, or the one pip installed."""
    package = PACKAGE.resolve()
    if _git(package, "ls-files", "__init__.py"):
        edited = _git(package, "status", "--porcelain", ".")
        head = _git(package, "rev-parse", "HEAD")
        return f"{head}-dirty" if edited else head
    try:
        origin = metadata.distribution("shardbench").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    found: str | None = json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
    return found


def _git(folder: Path, *arguments: str) -> str:
    """The command's output, which is empty if it fails or git is missing."""
    command = ["git", "--no-optional-locks", *arguments]  # else `status` locks the index
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""


def cpu_name() -> str:
    return cpu_info("model name") or platform.machine()


def filesystem(path: Path) -> str | None:
    """The type of the file system that holds `path`, such as ext4, lustre or tmpfs."""
    target = path.resolve()
    fstype = None
    longest = 0
    for mount in psutil.disk_partitions(all=True):
        # Of two mounts at one place, the later hides the earlier.
        if target.is_relative_to(mount.mountpoint) and len(mount.mountpoint) >= longest:
            fstype = mount.fstype
            longest = len(mount.mountpoint)
    return fstype
