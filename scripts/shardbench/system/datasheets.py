"""GPUs' figures, from the table beside this file.

Its column `source` names the maker's document to check a row against, which has not been done. The
memory of the data centres' main GPUs agrees with the tables in Stas Bekman's "Machine Learning
Engineering Open Book", and that of the H100 and the H200 with stored runs.

`reported_as` must match the whole name that the driver reports, but for its maker's: a MIG slice
or an unlisted variant is unknown. torch sees each of an MI250's two dies as a device.
"""

import csv
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

_MAKER = r"(NVIDIA |Tesla |AMD Instinct |AMD )?"
_PACKAGING = r"( OAM| VF)?"


class Datasheet(NamedTuple):
    name: str
    peak_tflops: Mapping[str, float]
    """Dense, by precision, with fp32 accumulation, which halves a GeForce's rate. NVIDIA's fp32 is
    without tensor cores, since TF32 stays off. AMD's matrix cores take fp32 as it is."""
    device_bytes: int
    """About what a program can allocate, which is less than the size in the GPU's name."""
    memory_bandwidth: float
    link_bandwidth: float | None
    """Bytes/s in one direction, to the node's other GPUs. Bridges between pairs do not count."""
    host_bandwidth: float | None
    achieved: float | None
    """The share of the peak in bf16 that the best matmul reaches, from the table of maximum
    achievable matmul FLOPS in that book."""


@cache
def _table() -> dict[str, Datasheet]:
    """By the pattern of the reported name."""
    table = {}
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            precisions = [name for name in ("bf16", "fp16", "fp8", "fp32") if row[name]]
            table[row["reported_as"]] = Datasheet(
                name=row["name"],
                peak_tflops={name: float(row[name]) for name in precisions},
                device_bytes=int(float(row["memory_gib"]) * 2**30),
                memory_bandwidth=float(row["memory_gb_per_second"]) * 1e9,
                link_bandwidth=float(row["link_gb_per_second"]) * 1e9,
                host_bandwidth=float(row["host_gb_per_second"]) * 1e9,
                achieved=float(row["achieved"]) if row["achieved"] else None,
            )
    return table


def names() -> list[str]:
    return [sheet.name for sheet in _table().values()]


@cache
def find(name: str) -> Datasheet | None:
    """By the driver's name for the GPU, or by the table's, in any case and spacing."""

    def squeezed(text: str) -> str:
        return re.sub(r"[\s_-]", "", re.sub(f"^{_MAKER}", "", text, flags=re.IGNORECASE)).lower()

    for pattern, sheet in _table().items():
        is_reported = re.fullmatch(f"{_MAKER}({pattern}){_PACKAGING}", name, re.IGNORECASE)
        if is_reported or squeezed(name) == squeezed(sheet.name):
            return sheet
    return None


def called(name: str) -> list[Datasheet]:
    """All that a name may stand for, such as Slurm's type a100 or nvidia_h100_80gb_hbm3."""
    word = re.sub(r"^(nvidia|tesla|amd)?[\s_-]*", "", name.lower())
    family = [sheet for sheet in _table().values() if sheet.name.lower().split()[0] == word]
    sheet = find(name) or find(name.replace("_", " "))
    return family or ([sheet] if sheet else [])


def peak_tflops(device_name: str, precision: str) -> float | None:
    sheet = find(device_name)
    return sheet.peak_tflops.get(precision) if sheet else None
