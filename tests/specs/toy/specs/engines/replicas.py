"""A toy engine's spec: every rank holds the whole model, and they average their gradients."""

from typing import Literal

from shardbench.settings.common import Settings
from shardbench.settings.declaration import setting
from shardbench.settings.layout import Layout
from shardbench.specs import costs, memory, timing, traffic
from shardbench.specs.constants import FITTED
from shardbench.specs.engines.interface import EngineSpec
from shardbench.specs.work import Traffic, Work


class ReplicaSettings(Settings):
    reduce_dtype: Literal["float32", "float64"] = setting("float32", "of the all-reduce")


class Replicas(EngineSpec[ReplicaSettings]):
    name = "replicas"
    constructor = "shardbench.engines.replicas:ReplicaEngine"
    settings = ReplicaSettings
    colour = "#56b4e9"
    splits_batch = True
    fits_itself = False
    resumes_on_other_ranks = False

    def why_unsupported(self, job, settings):
        return None if settings.offloads == {"none"} else "replicas stay on the device"

    def layout(self, settings):
        return Layout(settings.ranks, {"replica": settings.ranks})

    def is_exact(self, settings):
        return True

    def state_bytes(self, parameters, settings):
        return memory.state_bytes(parameters, settings, stage=0)

    def device_bytes(self, settings, machine):
        state = self.state_bytes(costs.parameters_of(settings), settings)
        return int(state + memory.pass_bytes(settings, machine))

    def host_bytes(self, settings, machine):
        return memory.process_bytes(machine, self.device_bytes(settings, machine))

    def least_bytes(self, settings, machine):
        return memory.least_bytes(settings, machine, stage=0)

    def traffic(self, settings, machine):
        return Traffic(beside=traffic.zero(settings, stage=0))

    def step_seconds(self, settings, rates):
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.accumulation,
            updated_share=1,
            host_update_rate=FITTED.fused_adam_rate,
        )
        return timing.step_seconds(settings, rates, work)


SPEC = Replicas()
