"""An experiment's `cluster`: hardware that is not at hand, and the rates to expect of it."""

from typing import Annotated

from pydantic import BaseModel, Field

from shardbench.settings.common import Settings
from shardbench.settings.values import Size, Text
from shardbench.specs.communication import Interconnect, Link
from shardbench.specs.constants import FITTED
from shardbench.specs.memory import Machine
from shardbench.specs.work import Rates
from shardbench.system import datasheets
from shardbench.system.datasheets import Datasheet

# Not measured here. Shares of the line rate, as nccl-tests commonly shows them for large messages.
_LINK_SHARE, _NETWORK_SHARE = 0.8, 0.9
# A ring's hops under the protocol for large messages, from NCCL's own tuning model.
LINK_LATENCY, NETWORK_LATENCY = 3.4e-6, 14e-6
_CONTENTION = 20 / 132  # the SMs that communication takes in DeepSeek-V3's report
_USUAL_ACHIEVED = 0.8  # an H100's
_USUAL_HOST_BANDWIDTH = 32e9  # PCIe 4.0
_USUAL_CORES = 12


class Cluster(BaseModel, frozen=True):
    gpu: Text | None = None
    """Without it, the GPU that was probed, or that a rehearsal ran on."""
    device_memory: Size | None = None
    # The bounds catch a number in another unit.
    peak_tflops: Annotated[float, Field(ge=1, le=1e5)] | None = None
    memory_gb_per_second: Annotated[float, Field(ge=50, le=1e5)] | None = None
    link_gb_per_second: Annotated[float, Field(ge=2, le=1e4)] | None = None
    network_gbit: Annotated[float, Field(ge=0.01, le=1e6)] | None = None
    host_memory: Size | None = None
    gpu_hour_price: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    @property
    def missing_numbers(self) -> list[str]:
        """Those that a GPU without a datasheet needs, and lacks."""
        if self.gpu and datasheets.find(self.gpu):
            return []
        needed = ("device_memory", "peak_tflops", "memory_gb_per_second", "link_gb_per_second")
        return [name for name in needed if not getattr(self, name)]

    def datasheet(self, device_name: str | None = None) -> Datasheet | None:
        """Its GPU's, or else that device's, with the numbers that it gives in their place."""
        name = self.gpu or device_name
        sheet = datasheets.find(name) if name else None
        if not sheet and self.missing_numbers:
            return None
        sheet = sheet or Datasheet(name or "the described GPU", {}, 0, 0, None, None, None)
        if self.peak_tflops:  # in 16 bits. The others keep their ratio to that
            peaks = sheet.peak_tflops or {"bf16": 1, "fp16": 1}
            scaled = {own: self.peak_tflops * peak / peaks["fp16"] for own, peak in peaks.items()}
            sheet = sheet._replace(peak_tflops=scaled)
        if self.memory_gb_per_second:
            sheet = sheet._replace(memory_bandwidth=self.memory_gb_per_second * 1e9)
        if self.link_gb_per_second:
            sheet = sheet._replace(link_bandwidth=self.link_gb_per_second * 1e9)
        return sheet._replace(device_bytes=self.device_memory or sheet.device_bytes)

    def has_gpu(self, device_name: str | None) -> bool:
        """Whether what was measured on that device, which is None for a CPU, holds for it."""
        if not self.gpu:
            return not self.peak_tflops and not self.memory_gb_per_second
        if not device_name:
            return False
        sheet = datasheets.find(device_name)
        if not sheet:
            return device_name == self.gpu
        is_changed = self.peak_tflops or self.memory_gb_per_second
        return sheet == datasheets.find(self.gpu) and not is_changed

    def interconnect(
        self, ranks: int, ranks_per_node: int, device_name: str | None = None
    ) -> Interconnect:
        """Of GPUs, without any probe."""
        sheet, inside, between = self.datasheet(device_name), None, None
        if bandwidth := sheet.link_bandwidth if sheet else (self.link_gb_per_second or 0) * 1e9:
            inside = Link({"all_gather": _LINK_SHARE * bandwidth}, LINK_LATENCY)
        if self.network_gbit:
            bandwidth = self.network_gbit * 1e9 / 8
            if sheet and sheet.host_bandwidth:  # each GPU reaches the network cards through PCIe
                bandwidth = min(bandwidth, ranks_per_node * sheet.host_bandwidth)
            between = Link({"all_gather": _NETWORK_SHARE * bandwidth}, NETWORK_LATENCY)
        return Interconnect(ranks, ranks_per_node, inside, between, _CONTENTION, FITTED.spread)

    def rates(self, settings: Settings, machine: Machine) -> Rates | None:
        """Without any probe. None if it names no GPU, or one that lacks the run's precision."""
        sheet = self.datasheet()
        if not sheet or settings.precision not in sheet.peak_tflops:
            return None
        # The formulas scale the rate of bf16 for fp8.
        peak = sheet.peak_tflops["bf16" if settings.precision == "fp8" else settings.precision]
        copies = FITTED.host_copies * (sheet.host_bandwidth or _USUAL_HOST_BANDWIDTH)
        return Rates(
            name=f"{sheet.name}, as described",
            machine=machine,
            cores=_USUAL_CORES,
            matmul=FITTED.sustained * (sheet.achieved or _USUAL_ACHIEVED) * peak * 1e12,
            memory=sheet.memory_bandwidth,
            to_device=copies,
            to_host=copies,
            interconnect=self.interconnect(settings.ranks, settings.ranks_per_node),
            is_probed=False,
        )
