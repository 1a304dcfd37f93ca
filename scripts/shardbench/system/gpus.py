"""Whether this process was given any GPU, and how many, found without torch."""

import os
import subprocess
from pathlib import Path


def is_given_a_gpu() -> bool:
    """Whether this process is meant to have a GPU, whether or not torch can use it."""
    if "SLURM_JOB_ID" in os.environ:
        allotted = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")
        if not any(os.environ.get(name) for name in allotted):
            return False
        if _has_nvidia_gpu() or Path("/dev/kfd").exists():
            return True
        # The PCI bus shows one of NVIDIA or AMD even if its driver has not loaded.
        vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
        return any(path.read_text().strip() in ("0x10de", "0x1002") for path in vendors)
    # Outside Slurm only NVIDIA's driver counts: many laptops have AMD's, for their display.
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and _has_nvidia_gpu()


def count() -> int:
    """The NVIDIA GPUs that this process may use."""
    if not is_given_a_gpu():
        return 0
    import pynvml  # slow to import, and seldom needed

    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 1


def installed() -> list[tuple[str, int]]:
    """The name and the bytes of each NVIDIA GPU here. Empty if the driver does not tell."""
    if not is_given_a_gpu():
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [
            (pynvml.nvmlDeviceGetName(handle), int(pynvml.nvmlDeviceGetMemoryInfo(handle).total))
            for handle in handles
        ]
    except pynvml.NVMLError:
        return []


def _has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.stdout.startswith(b"GPU ")
