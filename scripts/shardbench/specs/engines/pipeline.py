"""torch's pipeline parallelism: one stage of blocks for each rank."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.settings.layout import Layout
from shardbench.specs import costs, layouts, memory, timing
from shardbench.specs.architectures import ARCHITECTURES
from shardbench.specs.engines.interface import EngineSpec, Row
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.work import Rates, Traffic, Work


def layout_of(settings: Settings) -> Layout:
    return Layout(settings.ranks, pipeline=settings.ranks)


class Pipeline(EngineSpec[PipelineSettings]):
    name = "pipeline"
    constructor = "shardbench.engines.native.pipeline:create"
    settings = PipelineSettings
    colour = "#009e73"
    splits_batch = False
    fits_itself = False
    resumes_on_other_ranks = True
    offers = ("dropout",)

    def why_unsupported(self, job: Job, settings: PipelineSettings) -> str | None:
        shape = settings.model
        if settings.offloads != {"none"}:
            return "the engine pipeline does not offload"
        if settings.stages_per_rank > 1:
            return layouts.why_model_is_not_split(settings, layout_of(settings))
        if reason := ARCHITECTURES[shape.arch].why_not_in_layers(shape):
            return f"the engine pipeline {reason}"
        if settings.ranks > shape.layers:
            return f"{shape.layers} layers are too few for {settings.ranks} pipeline stages"
        return None

    def is_exact(self, settings: PipelineSettings) -> bool:
        return True

    def state_bytes(self, parameters: int, settings: PipelineSettings) -> int:
        return memory.state_bytes(parameters, settings, stage=3)  # taking the stages to be equal

    def device_bytes(self, settings: PipelineSettings, machine: Machine) -> int:
        state = self.state_bytes(costs.parameters_of(settings), settings)
        return int(
            state
            + memory.pass_bytes(settings, machine, layouts.split(settings, layout_of(settings)))
        )

    def host_bytes(self, settings: PipelineSettings, machine: Machine) -> float:
        return memory.process_bytes(machine, self.device_bytes(settings, machine))

    def least_bytes(self, settings: PipelineSettings, machine: Machine) -> LeastBytes:
        return memory.least_bytes(
            settings, machine, stage=3, split=layouts.split(settings, layout_of(settings))
        )

    def traffic(self, settings: PipelineSettings, machine: Machine) -> Traffic:
        """Activations go forward over each cut, and their gradients come back."""
        hidden = settings.micro_batches * memory.hidden_bytes(settings)
        cuts = settings.ranks * settings.stages_per_rank - 1 if settings.ranks > 1 else 0
        between_nodes = layouts.traffic(settings, layout_of(settings)).between_nodes
        return Traffic(2 * hidden * cuts / settings.ranks, reduced=0, between_nodes=between_nodes)

    def step_seconds(self, settings: PipelineSettings, rates: Rates) -> float | None:
        share = 1 / settings.ranks
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.micro_batches,
            updated_share=share,
            host_update_rate=timing.FUSED_ADAM_RATE,
            weight_share=share,
            block_share=share,
            bubble=layouts.bubble(settings, layout_of(settings)),
        )
        return timing.step_seconds(settings, rates, work)

    def remedies(self, row: Row) -> dict[str, str]:
        return {"network": "a larger `accumulation`, which shortens the pipeline's bubble"}


SPEC = Pipeline()
