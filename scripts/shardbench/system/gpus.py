"""What is known of GPUs without torch: datasheet peaks, and whether this process was given any."""

import os
import re
import subprocess
from pathlib import Path

_PRECISIONS = ("bf16", "fp16", "fp32")
# Dense TFLOP/s in those precisions, with fp32 accumulation, which halves a GeForce's rate. fp32 is
# without tensor cores, since TF32 stays off. A name must match in whole, but for its maker's: a
# MIG slice or an unlisted variant has an unknown peak.
_PEAKS: dict[str, tuple[float | None, float, float]] = {
    r"GB[23]00": (2500, 2500, 80),
    r"B[23]00( SXM6( AC)?)?": (2250, 2250, 75),
    r"H100( 80GB HBM3| SXM5.*)?|H800|H200|GH200 \d+GB?( HBM3e?)?": (989, 989, 67),
    r"H[18]00 PCIe": (756, 756, 51),
    r"H[12]00 NVL": (835, 835, 60),
    r"H20(-3e)?": (148, 148, 44),
    r"A[18]00[- ](SXM4-\d0GB|PCIE-\d0GB|80GB PCIe)": (312, 312, 19.5),
    r"A30": (165, 165, 10.3),
    r"A40": (149.7, 149.7, 37.4),
    r"A10": (125, 125, 31.2),
    r"A10G": (70, 70, 35),
    r"L40S": (362, 362, 91.6),
    r"L40": (181, 181, 90.5),
    r"L20": (119.5, 119.5, 59.8),
    r"L4": (121, 121, 30.3),
    r"RTX PRO 6000 Blackwell Workstation Edition": (503.8, 503.8, 126),
    r"RTX 6000 Ada Generation": (364.2, 364.2, 91.1),
    r"RTX A6000": (154.8, 154.8, 38.7),
    r"RTX A5000": (111.1, 111.1, 27.8),
    r"RTX A4000": (76.7, 76.7, 19.2),
    r"GeForce RTX 5090": (209.5, 209.5, 104.8),
    r"GeForce RTX 5080": (112.6, 112.6, 56.3),
    r"GeForce RTX 4090": (165.2, 165.2, 82.6),
    r"GeForce RTX 4080": (97.5, 97.5, 48.7),
    r"GeForce RTX 3090 Ti": (80, 80, 40),
    r"GeForce RTX 3090": (71, 71, 35.6),
    r"GeForce RTX 3080": (59.5, 59.5, 29.8),
    r"V100-SXM2-\d\dGB": (None, 125, 15.7),
    r"V100S-PCIE-32GB": (None, 130, 16.4),
    r"V100-PCIE-\d\dGB": (None, 112, 14),
    r"T4": (None, 65, 8.1),
    # AMD's matrix cores take fp32 as it is, so these are their fp32 figures.
    r"MI355X": (2516.6, 2516.6, 157.3),
    r"MI350X": (2306.9, 2306.9, 144.2),
    r"MI3(00|25)X": (1307.4, 1307.4, 163.4),
    r"MI300A": (980.6, 980.6, 122.6),
    r"MI210": (181, 181, 45.3),
    r"MI100": (92.3, 184.6, 46.1),
    # torch sees each of these cards' two dies as a device.
    r"MI250X": (191.5, 191.5, 47.9),
    r"MI250": (181, 181, 45.3),
}
# Of the GPUs above that have fp8, those whose dense rate in it is twice that in bf16.
_DOUBLED_IN_FP8 = r"G?[BH]\d00.*|H20.*|L40S?|L20|L4|MI3\d\d[AX]"
_MAKER = r"(NVIDIA |Tesla |AMD Instinct )?"
_PACKAGING = r"( OAM| VF)?"


def peak_tflops(device_name: str, precision: str) -> float | None:
    if precision == "fp8":
        in_bf16 = peak_tflops(device_name, "bf16")
        is_doubled = re.fullmatch(f"{_MAKER}({_DOUBLED_IN_FP8}){_PACKAGING}", device_name)
        return 2 * in_bf16 if in_bf16 and is_doubled else None
    for pattern, peaks in _PEAKS.items():
        if re.fullmatch(f"{_MAKER}({pattern}){_PACKAGING}", device_name):
            return peaks[_PRECISIONS.index(precision)]
    return None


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
    import pynvml  # slow to import, and only `shardbench init` asks

    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    try:
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return 1


def _has_nvidia_gpu() -> bool:
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.stdout.startswith(b"GPU ")


# In bytes/s. The first pattern that occurs in a device's name counts.
_MEMORY_BANDWIDTH = {
    "B[23]00|MI35[05]X": 8e12,
    "MI325X": 6e12,
    "MI300": 5.3e12,
    "H200|H20-3e": 4.8e12,
    "H20": 4e12,
    "H100 NVL": 3.9e12,
    "H[18]00 PCIe": 2.0e12,
    "H[18]00": 3.35e12,
    "A[18]00-SXM4-80GB": 2.04e12,
    "A[18]00 80GB": 1.94e12,
    "MI2[15]0": 1.64e12,
    "A[18]00": 1.55e12,
    r"\b(L4|T4)\b": 3e11,
}
_OTHER_GPU_BANDWIDTH = 9e11
_CPU_RANK_BANDWIDTH = 2e10


def memory_bandwidth(device_name: str | None) -> float:
    """Bytes/s, for predictions only. An unlisted GPU and a CPU's rank get a round figure."""
    if device_name is None:
        return _CPU_RANK_BANDWIDTH
    for pattern, bandwidth in _MEMORY_BANDWIDTH.items():
        if re.search(pattern, device_name):
            return bandwidth
    return _OTHER_GPU_BANDWIDTH
