"""A preset of the mesh: one axis over all ranks, and no FSDP2. Each rank gets the whole batch."""

from pathlib import Path
from typing import TypeVar

from shardbench.settings.common import Settings
from shardbench.settings.layout import Layout
from shardbench.specs import costs, layouts, memory, timing, traffic
from shardbench.specs.constants import FITTED
from shardbench.specs.engines import mesh_lines
from shardbench.specs.engines.interface import EngineSpec, Row
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.work import Rates, Traffic, Work

Own = TypeVar("Own", bound=Settings)


class MeshPreset(EngineSpec[Own]):
    constructor = "shardbench.engines.mesh.engine:MeshEngine"
    splits_batch = False
    fits_itself = False
    offers = ("dropout",)
    axis: str

    def layout(self, settings: Own) -> Layout:
        return Layout(settings.ranks, {self.axis: settings.ranks})

    def is_exact(self, settings: Own) -> bool:
        return True

    def state_bytes(self, parameters: int, settings: Own) -> int:
        return layouts.state_bytes(parameters, settings, self.layout(settings))

    def device_bytes(self, settings: Own, machine: Machine) -> int:
        peaks = []
        for split in layouts.splits(settings, self.layout(settings)):
            state = memory.state_bytes(costs.parameters_of(settings), settings, 3, split)
            peaks.append(state + memory.pass_bytes(settings, machine, split))
        return int(max(peaks))

    def host_bytes(self, settings: Own, machine: Machine) -> float:
        return memory.process_bytes(machine, self.device_bytes(settings, machine))

    def traffic(self, settings: Own, machine: Machine) -> Traffic:
        return traffic.of_the_mesh(settings, self.layout(settings), machine, unit_blocks=1)

    def step_seconds(self, settings: Own, rates: Rates) -> float | None:
        layout = self.layout(settings)
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.micro_batches,
            updated_share=1 / settings.ranks,
            host_update_rate=FITTED.fused_adam_rate,
            splits=layouts.splits(settings, layout),
            bubble=layouts.bubble(settings, layout),
        )
        return timing.step_seconds(settings, rates, work)

    def least_bytes(self, settings: Own, machine: Machine) -> LeastBytes:
        split = layouts.splits(settings, self.layout(settings))[0]
        return memory.least_bytes(settings, machine, stage=3, split=split)

    def own_training(self, row: Row, ds_config: Path) -> list[str]:
        ranks = row["nodes"] * row["ranks_per_node"]
        return mesh_lines.of(row, Layout(ranks, {self.axis: ranks}))
