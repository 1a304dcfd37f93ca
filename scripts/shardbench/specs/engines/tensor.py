"""torch's tensor parallelism: each rank has a part of every block's matrices."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs import layouts, memory, timing
from shardbench.specs.architectures import mlp_width
from shardbench.specs.engines.preset import MeshPreset
from shardbench.specs.memory import Machine
from shardbench.specs.work import Rates, Traffic, Work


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

    def traffic(self, settings: Settings, machine: Machine) -> Traffic:
        """An all-reduce is a reduce-scatter and a gather."""
        all_reduces = layouts.all_reduces_in_blocks(settings) * settings.micro_batches
        moved = (
            all_reduces
            * memory.usual_hidden_bytes(settings)
            * (settings.ranks - 1)
            / settings.ranks
        )
        return Traffic(gathered=moved, reduced=moved)

    def step_seconds(self, settings: Settings, rates: Rates) -> float | None:
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.micro_batches,
            updated_share=1 / settings.ranks,
            host_update_rate=timing.FUSED_ADAM_RATE,
            weight_share=1 / settings.ranks,
        )
        return timing.step_seconds(settings, rates, work)


SPEC = TensorPreset()
