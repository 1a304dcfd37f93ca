"""torch's FSDP2, which shares the batch and all state as ZeRO's stage 3 does.

Tensor and pipeline parallelism and replicas go on top of it.
"""

from pathlib import Path

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job
from shardbench.settings.layout import AXES, Layout
from shardbench.specs import costs, experts, layouts, memory, timing, traffic
from shardbench.specs.constants import FITTED
from shardbench.specs.engines import mesh_lines
from shardbench.specs.engines.interface import EngineSpec, Row
from shardbench.specs.layouts import PipelineSettings
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.split import Split, block_parameters, parameter_share
from shardbench.specs.work import Rates, Traffic, Work
from shardbench.training import unit_sizes

_UNITS_IN_MEMORY = 3  # the one in use, the next one, and a gradient that is being reduced
# Under context parallelism the head has all tokens' hidden states, and makes their gradient.
_WHOLE_HIDDEN_STATES = 2


class Fsdp2(EngineSpec[PipelineSettings]):
    name = "fsdp2"
    constructor = "shardbench.engines.mesh.engine:MeshEngine"
    settings = PipelineSettings
    colour = "#e69f00"
    splits_batch = True
    fits_itself = False
    resumes_on_other_ranks = True
    offers = (
        "dropout",
        "lora_rank",
        "fp8",
        "tensor_parallel",
        "context_parallel",
        "expert_parallel",
        "pipeline_parallel",
        "replicas",
    )

    def why_unsupported(self, job: Job, settings: PipelineSettings) -> str | None:
        layout = settings.layout
        if settings.offloads not in ({"none"}, {"cpu"}):
            return "fsdp2 offloads parameters and optimizer together, and only to cpu"
        if settings.offloads != {"none"} and layout.tensor * layout.pipeline > 1:
            return "fsdp2 does not offload under tensor_parallel or pipeline_parallel"
        if layout.tensor > 1 and (settings.lora_rank or settings.precision == "fp8"):
            return "tensor_parallel splits plain linear layers, and not those of LoRA or fp8"
        return layouts.why_model_is_not_split(settings, layout)

    def what_hides_matrices(self, settings: PipelineSettings) -> str | None:
        is_cut = settings.layout.tensor > 1 and not settings.tuned
        return "untuned tensor parallelism" if is_cut else None

    def is_exact(self, settings: PipelineSettings) -> bool:
        return settings.precision != "fp8"

    def tuned_parts(self, settings: PipelineSettings) -> tuple[str, ...]:
        if not settings.tuned:
            return ()
        return ("fuse_head",) if settings.layout.pipeline > 1 else ("unpad", "fuse_head")

    def state_bytes(self, parameters: int, settings: PipelineSettings) -> int:
        return layouts.state_bytes(parameters, settings, settings.layout)

    def device_bytes(self, settings: PipelineSettings, machine: Machine) -> int:
        splits = layouts.splits(settings, settings.layout)
        return int(max(_device_bytes(settings, machine, split) for split in splits))

    def host_bytes(self, settings: PipelineSettings, machine: Machine) -> float:
        process = memory.process_bytes(machine, self.device_bytes(settings, machine))
        return process + memory.pinned_bytes(settings, costs.weight_bytes(settings))

    def least_bytes(self, settings: PipelineSettings, machine: Machine) -> LeastBytes:
        split = layouts.splits(settings, settings.layout)[0]
        return memory.least_bytes(settings, machine, stage=3, split=split)

    def traffic(self, settings: PipelineSettings, machine: Machine) -> Traffic:
        return traffic.of_the_mesh(settings, settings.layout, machine, _unit_blocks(settings))

    def step_seconds(self, settings: PipelineSettings, rates: Rates) -> float | None:
        layout = settings.layout
        is_fused = settings.tuned and settings.compiles(rates.machine.device != "cpu")
        splits = layouts.splits(settings, layout)
        largest_part = max(parameter_share(settings, split) for split in splits)
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.accumulation,
            updated_share=largest_part / layout.shards,
            host_update_rate=FITTED.fsdp_fused_rate if is_fused else FITTED.fsdp_unfused_rate,
            splits=splits,
            hook_seconds=0 if settings.tuned else FITTED.fsdp_hook_seconds,
            compiled_block_seconds=FITTED.fsdp_compiled_block_seconds,
            bubble=layouts.bubble(settings, layout),
        )
        return timing.step_seconds(settings, rates, work)

    def remedies(self, row: Row) -> dict[str, str]:
        if (row["pipeline_parallel"] or 1) > 1:
            return {"network": "a larger `accumulation`, or `pipeline_schedule: interleaved`"}
        if (row["replicas"] or 1) < row["nodes"]:
            return {"network": f"`replicas: {row['nodes']}` if it fits, or a larger `micro_batch`"}
        return {}

    def own_training(self, row: Row, ds_config: Path) -> list[str]:
        degrees = {axis: row[name] or 1 for axis, name in AXES.items()}
        return mesh_lines.of(row, Layout(row["nodes"] * row["ranks_per_node"], degrees))


def _device_bytes(settings: PipelineSettings, machine: Machine, split: Split) -> float:
    state = memory.state_bytes(costs.parameters_of(settings), settings, 3, split)
    return state + _gathered_bytes(settings, machine, split) + _pass_bytes(settings, machine, split)


def _pass_bytes(settings: PipelineSettings, machine: Machine, split: Split) -> float:
    at_the_loss = memory.pass_bytes(settings, machine, split, keeps_logits=True)
    if (ranks := settings.context_parallel) > 1:
        at_the_loss += _WHOLE_HIDDEN_STATES * ranks * memory.hidden_bytes(settings)
    copies = 2 * costs.weight_bytes(settings)  # a gradient is copied to be reduced
    reducing = memory.reducing_bytes(settings, machine, split, _unit_blocks(settings), copies)
    peak = max(at_the_loss, reducing)
    if settings.accumulation > 1:
        return peak
    # The gradients, which are counted as state, come only as the activations go.
    gradients = memory.gradient_bytes(costs.trained_parameters(settings), settings, stage=3)
    return max(peak - gradients, reducing - memory.saved_by_blocks(settings, machine, split))


def _unit_blocks(settings: Settings) -> int:
    if not settings.tuned:
        return 1
    whole = block_parameters(settings, Split(settings.tensor_parallel))
    size = int(whole * experts.own_share_of_a_block(settings))
    return unit_sizes.blocks_per_unit(settings.model.layers, size, unit_sizes.MOST_PARAMETERS)


def _gathered_bytes(settings: Settings, machine: Machine, split: Split) -> float:
    layout, shape, size = settings.layout, settings.model, costs.weight_bytes(settings)
    if layout.pipeline > 1:  # the stage and its gradients stay gathered for the whole step
        held = costs.parameters_of(settings) + costs.trained_parameters(settings)
        share = parameter_share(settings, split)
        in_all_stages = costs.parameters_of(settings) * share / split.blocks
        return held * size * share * experts.own_share(settings, in_all_stages)
    in_blocks = shape.layers * costs.block_parameters(shape)
    # What is outside the blocks stays gathered from the forward pass to the backward pass.
    outside = max(0, costs.parameters(shape, settings.task) - in_blocks) / layout.tensor
    units = _UNITS_IN_MEMORY if layout.shards > 1 or settings.offload_param != "none" else 0
    if memory.replays_blocks(settings, machine):  # the units' place is then never freed
        units = max(units, 1)
    in_units = units * _unit_blocks(settings) * block_parameters(settings, split)
    return (outside + in_units * experts.own_share_of_a_block(settings)) * size


SPEC = Fsdp2()
