"""torch's pipeline parallelism: one stage of blocks for each rank."""

from shardbench.settings.declaration import Job
from shardbench.specs import layouts
from shardbench.specs.engines.interface import Row
from shardbench.specs.engines.preset import MeshPreset
from shardbench.specs.layouts import PipelineSettings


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

    def remedies(self, row: Row) -> dict[str, str]:
        return {"network": "a larger `accumulation`, which shortens the pipeline's bubble"}


SPEC = PipelinePreset()
