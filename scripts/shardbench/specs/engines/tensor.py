"""torch's tensor parallelism: each rank has a part of every block's matrices."""

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.specs import costs, memory, timing
from shardbench.specs.architectures import mlp_width
from shardbench.specs.engines.interface import EngineSpec
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.work import Rates, Traffic, Work


class TensorParallel(EngineSpec[Settings]):
    name = "tensor"
    constructor = "shardbench.engines.native.tensor:TensorEngine"
    settings = Settings
    colour = "#cc79a7"
    splits_batch = False
    fits_itself = False
    resumes_on_other_ranks = False  # its shards are no consecutive parts of a tensor

    def why_unsupported(self, job: Job, settings: Settings) -> str | None:
        shape, ranks = settings.model, settings.ranks
        if settings.offloads != {"none"}:
            return "the engine tensor does not offload"
        if shape.hf:
            return "the engine tensor splits our own models only: use model.arch for the same shape"
        heads, mlp = shape.kv_heads or shape.heads, mlp_width(shape)
        if heads % ranks or mlp % ranks:
            return f"{heads} heads and an MLP of {mlp} do not both divide by {ranks} ranks"
        return None

    def is_exact(self, settings: Settings) -> bool:
        return True

    def state_bytes(self, parameters: int, settings: Settings) -> int:
        return memory.state_bytes(parameters, settings, stage=3)  # the norms are small

    def device_bytes(self, settings: Settings, machine: Machine) -> int:
        state = self.state_bytes(costs.parameters_of(settings), settings)
        return int(
            state + memory.pass_bytes(settings, machine, memory.Split(tensor=settings.ranks))
        )

    def host_bytes(self, settings: Settings, machine: Machine) -> float:
        return memory.process_bytes(machine, self.device_bytes(settings, machine))

    def least_bytes(self, settings: Settings, machine: Machine) -> LeastBytes:
        split = memory.Split(tensor=settings.ranks)
        return memory.least_bytes(settings, machine, stage=3, split=split)

    def traffic(self, settings: Settings, machine: Machine) -> Traffic:
        """A block all-reduces twice in each pass, and that is a reduce-scatter and a gather."""
        passes = 3 if settings.recompute else 2
        all_reduces = 2 * passes * settings.model.layers * settings.micro_batches
        moved = all_reduces * memory.hidden_bytes(settings) * (settings.ranks - 1) / settings.ranks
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


SPEC = TensorParallel()
