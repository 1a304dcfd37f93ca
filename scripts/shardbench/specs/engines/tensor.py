"""torch's tensor parallelism: each rank has a part of every block's matrices."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs import layouts
from shardbench.specs.architectures import mlp_width
from shardbench.specs.engines.preset import MeshPreset


class TensorPreset(MeshPreset[Settings]):
    name = "tensor"
    axis = "tensor"
    settings = Settings
    colour = "#cc79a7"
    resumes_on_other_ranks = False  # its shards are no consecutive parts of a tensor

    def why_unsupported(self, job: Job, settings: Settings) -> str | None:
        shape, ranks = settings.model, settings.ranks
        if settings.offloads != {"none"}:
            return "the engine tensor does not offload"
        if shape.hf:
            return layouts.why_it_does_not_divide(self.layout(settings), settings)
        heads, mlp = shape.kv_heads or shape.heads, mlp_width(shape)
        if heads % ranks or mlp % ranks:
            return f"{heads} heads and an MLP of {mlp} do not both divide by {ranks} ranks"
        return None


SPEC = TensorPreset()
