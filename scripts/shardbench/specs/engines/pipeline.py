"""torch's pipeline parallelism: one stage of blocks for each rank."""

from shardbench.settings.declaration import Job
from shardbench.specs import layouts, memory, timing
from shardbench.specs.engines.interface import Row
from shardbench.specs.engines.preset import MeshPreset
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.memory import Machine
from shardbench.specs.work import Rates, Traffic, Work


class PipelinePreset(MeshPreset[PipelineSettings]):
    name = "pipeline"
    axis = "stage"
    settings = PipelineSettings
    colour = "#009e73"
    resumes_on_other_ranks = True

    def why_unsupported(self, job: Job, settings: PipelineSettings) -> str | None:
        if settings.offloads != {"none"}:
            return "the engine pipeline does not offload"
        return layouts.why_model_is_not_split(settings, self.layout(settings))

    def traffic(self, settings: PipelineSettings, machine: Machine) -> Traffic:
        """Activations go forward over each cut, and their gradients come back."""
        hidden = settings.micro_batches * memory.usual_hidden_bytes(settings)
        cuts = settings.ranks * settings.stages_per_rank - 1 if settings.ranks > 1 else 0
        between_nodes = layouts.traffic(settings, self.layout(settings)).between_nodes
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
            bubble=layouts.bubble(settings, self.layout(settings)),
        )
        return timing.step_seconds(settings, rates, work)

    def remedies(self, row: Row) -> dict[str, str]:
        return {"network": "a larger `accumulation`, which shortens the pipeline's bubble"}


SPEC = PipelinePreset()
