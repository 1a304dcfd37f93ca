"""DeepSpeed's ZeRO, at any stage, with its offloads."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator

from shardbench.settings.common import Scalar, Settings
from shardbench.settings.declaration import Job, setting
from shardbench.settings.optimizers import OPTIMIZERS
from shardbench.settings.values import Natural, spelled
from shardbench.specs import costs, experts, memory, snippets, timing, traffic
from shardbench.specs.communication import Collective
from shardbench.specs.constants import FITTED
from shardbench.specs.engines.interface import EngineSpec, Row
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.split import Split
from shardbench.specs.work import Rates, Traffic, Work
from shardbench.system.errors import InputError
from shardbench.training import unit_sizes

AUTO_EP_FAMILIES = (
    "deepseek_v2",
    "deepseek_v3",
    "minimax_m3_vl_text",
    "mixtral",
    "qwen2_moe",
    "qwen3_5_moe_text",
    "qwen3_moe",
)
"""Those for which DeepSpeed's expert parallelism has a preset."""
GPU_METHODS = ("reflow", "superoffload")
QUANTISING_NEEDS = "ZeRO++ quantises only on a GPU, at zero_stage 3, and in bf16 or fp16"
QUANTISING_KEYS = (
    "zero_optimization.zero_quantized_weights",
    "zero_optimization.zero_quantized_gradients",
)
ZENFLOW_CYCLE = 4
"""ZenFlow updates most weights in every fourth step only."""
_ZERO_DEFAULTS = {  # DeepSpeed's own. The sizes are in parameters
    "zero_hpz_partition_size": 1,
    "zero_quantized_weights": False,
    "zero_quantized_gradients": False,
    "reduce_bucket_size": 5 * 10**8,
    "stage3_max_live_parameters": 10**9,
    "stage3_max_reuse_distance": 10**9,
    "sub_group_size": 10**9,
}
SUPEROFFLOAD_SIZES = {"reduce_bucket_size": 4 * 10**8, "sub_group_size": 4 * 10**8}
"""Its authors'. A sub-group is updated as soon as its gradients are there."""
_GPU_PROCESS_BYTES = 6 * memory.GIB


def _check_stage(value: int) -> int:
    if value > 3:
        raise ValueError("expected 0, 1, 2 or 3")
    return value


class DeepSpeedSettings(Settings):
    zero_stage: Annotated[Natural, AfterValidator(_check_stage)] = setting(
        3,
        "the ZeRO stage, 0 to 3",
        searched=(0, 1, 2, 3),
        label="ZeRO-{}".format,
        always_labelled=True,
    )
    offload_method: Annotated[
        Literal["plain", "reflow", "superoffload", "zenflow"],
        spelled(none="plain", null="plain", super_offload="superoffload"),
    ] = setting(
        "plain",
        "plain, or [reflow, superoffload or zenflow](#engines), which turn "
        "`offload_optimizer: cpu` on",
        searched_to_offload=("reflow", "superoffload", "zenflow"),
        label=lambda method: "" if method == "plain" else method,
        always_labelled=True,
        column_before="device_memory_limit",
    )
    deepspeed: dict[str, Scalar] = setting(
        {},
        "[further DeepSpeed keys](#further-deepspeed-keys)",
        default_text="",
        column_before="writer",
    )
    """By dotted name."""

    @property
    def quantises(self) -> bool:
        return any(self.deepspeed.get(key) for key in QUANTISING_KEYS)

    @property
    def is_built_sharded(self) -> bool:
        """Not with ZenFlow, which transposes each matrix before it shards it, or with AutoTP, which
        cuts it."""
        is_whole_at_first = self.offload_method == "zenflow" or self.tensor_parallel > 1
        return self.zero_stage == 3 and not is_whole_at_first

    def zero_key(self, name: str) -> int:
        defaults = _ZERO_DEFAULTS
        if self.offload_method == "superoffload":
            defaults = _ZERO_DEFAULTS | SUPEROFFLOAD_SIZES
        return int(self.deepspeed.get(f"zero_optimization.{name}", defaults[name]))


def blocks_per_unit(settings: DeepSpeedSettings) -> int:
    """How many blocks the tuning gathers together."""
    limit = unit_sizes.most_parameters(
        settings.zero_key("reduce_bucket_size"), settings.zero_key("stage3_max_live_parameters")
    )
    shape = settings.model
    return unit_sizes.blocks_per_unit(shape.layers, costs.block_parameters(shape), limit)


class DeepSpeed(EngineSpec[DeepSpeedSettings]):
    name = "deepspeed"
    constructor = "shardbench.engines.deepspeed.engine:DeepSpeedEngine"
    settings = DeepSpeedSettings
    colour = "#0072b2"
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
    )

    def complete(self, settings: DeepSpeedSettings, given: Mapping[str, Any]) -> DeepSpeedSettings:
        if settings.offload_method != "plain" and "offload_optimizer" not in given:
            settings = settings.model_copy(update={"offload_optimizer": "cpu"})
        stage = settings.zero_stage
        if settings.offload_param != "none" and stage != 3:
            place = settings.offload_param
            raise InputError(f"offload_param: {place} needs zero_stage 3, not {stage}")
        if settings.offload_optimizer == "nvme" and stage != 3:
            raise InputError(f"offload_optimizer: nvme needs zero_stage 3, not {stage}")
        if settings.offload_optimizer == "cpu" and stage == 0:
            raise InputError("offload_optimizer: cpu needs zero_stage 1, 2 or 3, not 0")
        return settings

    def why_unsupported(self, job: Job, settings: DeepSpeedSettings) -> str | None:
        can_quantise = settings.zero_stage == 3 and settings.precision in ("bf16", "fp16")
        if settings.quantises and (not can_quantise or settings.device == "cpu"):
            return QUANTISING_NEEDS
        if settings.quantises and job == "rehearsal":
            return "ZeRO++ finds its groups by counting a node's GPUs, and a rehearsal has one"
        adapts_experts = costs.expert_widths(settings.model).keys() & settings.lora_layers
        if adapts_experts and settings.zero_stage == 3 and not settings.tuned:
            return "PEFT's own adapters on stacked experts fail under stock ZeRO-3's hooks"
        if settings.expert_parallel > 1:
            return _why_no_auto_ep(job, settings)
        if settings.context_parallel > 1:
            return _why_no_ulysses(job, settings)
        if settings.tensor_parallel > 1:
            return _why_no_auto_tp(job, settings)
        method = settings.offload_method
        if method == "plain":
            return None
        if job != "train":
            return f"{method} is measured by the train job only"
        if settings.offload_optimizer != "cpu" or not settings.optimizer_spec.is_adam:
            return f"{method} needs the optimizer adamw, with offload_optimizer: cpu"
        if settings.zero_stage != 3:
            return f"{method} is measured at zero_stage 3 only"
        if method == "reflow" and settings.precision == "fp32":
            return "reflow needs bf16 or fp16"
        if method in GPU_METHODS and settings.device == "cpu":
            return f"{method} needs a GPU"
        if settings.accumulation > 1 and not self.can_accumulate(settings):
            return "zenflow updates after every micro-batch, so it cannot accumulate"
        return None

    def what_hides_matrices(self, settings: DeepSpeedSettings) -> str | None:
        is_cut = settings.tensor_parallel * settings.expert_parallel > 1
        return "DeepSpeed's tensor or expert parallelism" if is_cut else None

    def is_exact(self, settings: DeepSpeedSettings) -> bool:
        is_rounded = settings.quantises or settings.precision == "fp8"
        return settings.offload_method != "zenflow" and not is_rounded

    def tuned_parts(self, settings: DeepSpeedSettings) -> tuple[str, ...]:
        if not settings.tuned or settings.layout.is_composed:
            return ()
        # DeepSpeed's own hooks release the head's weight before the loss could use it.
        return ("unpad",) if _is_blockwise(settings) else ("unpad", "fuse_head")

    def why_not_packed(self, settings: DeepSpeedSettings) -> str | None:
        if settings.context_parallel > 1:
            return "DeepSpeed's Ulysses drops the mask that keeps records apart"
        return None

    def cycle(self, settings: DeepSpeedSettings) -> int:
        return ZENFLOW_CYCLE if settings.offload_method == "zenflow" else 1

    def can_accumulate(self, settings: DeepSpeedSettings) -> bool:
        return settings.offload_method != "zenflow"

    def can_restart(self, settings: DeepSpeedSettings) -> bool:
        return settings.offload_method == "plain" and not settings.layout.is_composed

    def binds_cores_itself(self, settings: DeepSpeedSettings) -> bool:
        return settings.offload_method in ("reflow", "zenflow")

    def has_state_in_another_process(self, settings: DeepSpeedSettings) -> bool:
        return settings.offload_method == "superoffload"

    def state_bytes(self, parameters: int, settings: DeepSpeedSettings) -> int:
        return memory.state_bytes(parameters, settings, settings.zero_stage, _split(settings))

    def device_bytes(self, settings: DeepSpeedSettings, machine: Machine) -> int:
        state = self.state_bytes(costs.parameters_of(settings), settings)
        in_passes = _gathered_bytes(settings) + _pass_bytes(settings, machine)
        bucket = _bucket_bytes(settings, machine)
        # ZeRO++ keeps a second copy of the weights, which so many neighbouring ranks share.
        secondary = settings.zero_key("zero_hpz_partition_size")
        if settings.zero_stage == 3 and secondary > 1:
            state += costs.parameters_of(settings) * costs.weight_bytes(settings) // secondary
        training = state + bucket + max(in_passes, _update_bytes(settings, machine))
        return int(max(training, _starting_bytes(settings)))

    def host_bytes(self, settings: DeepSpeedSettings, machine: Machine) -> float:
        on_device = self.device_bytes(settings, machine)
        process = memory.process_bytes(machine, on_device, _GPU_PROCESS_BYTES)
        gradient = costs.weight_bytes(settings) + 4  # as it arrives, and in fp32
        return process + memory.pinned_bytes(settings, gradient)

    def least_bytes(self, settings: DeepSpeedSettings, machine: Machine) -> LeastBytes:
        partly = "zero_optimization.offload_optimizer.ratio" in settings.deepspeed
        stage, split = settings.zero_stage, Split(tensor=settings.tensor_parallel)
        least = memory.least_bytes(settings, machine, stage, split, on_host=not partly)
        if machine.device == "cpu":
            return least
        return least._replace(device=max(least.device, _starting_bytes(settings)))

    def traffic(self, settings: DeepSpeedSettings, machine: Machine) -> Traffic:
        copies = traffic.offloaded(settings, machine)
        within = traffic.under_auto_tp(settings) + traffic.to_experts(settings, settings.layout)
        within += traffic.between_heads(settings, settings.layout)
        if settings.zero_stage < 3:
            return copies._replace(
                beside=traffic.zero(settings, settings.zero_stage), within=within
            )
        if copies.to_host:
            # The gradients' sum stays on the host: each micro-batch's go down, and it comes back.
            size = costs.trained_parameters(settings) * costs.weight_bytes(settings)
            each_way = settings.accumulation * size / settings.ranks
            up, down = copies.to_device + each_way, copies.to_host + each_way
            copies = copies._replace(to_device=up, to_host=down)
        return copies._replace(beside=_zero3_collectives(settings, machine), within=within)

    def step_seconds(self, settings: DeepSpeedSettings, rates: Rates) -> float | None:
        is_stock_zero3 = settings.zero_stage == 3 and not settings.tuned
        undoes_updates = settings.offload_method == "superoffload" and settings.clip > 0
        work = Work(
            traffic=self.traffic(settings, rates.machine),
            passes=settings.accumulation,
            updated_share=1 / settings.ranks if settings.zero_stage else 1,
            host_update_rate=FITTED.undone_update_rate if undoes_updates else FITTED.cpu_adam_rate,
            splits=[_split(settings)],
            module_seconds=FITTED.zero3_module_seconds if is_stock_zero3 else 0,
            compiled_block_seconds=FITTED.zero_compiled_block_seconds,
            hides_host_update=settings.offload_method != "plain" and not undoes_updates,
        )
        return timing.step_seconds(settings, rates, work)

    def remedies(self, row: Row) -> dict[str, str]:
        network = "a larger `accumulation`, since ranks then talk less often"
        if row["zero_stage"] > 1:  # these stages talk in every micro-batch
            network = "`zero_stage: 1` if it fits, or a larger `micro_batch`"
        if row["zero_stage"] > 1 and row["nodes"] > 1:
            network += f", or `engine: fsdp2` with `replicas: {row['nodes']}`"
        remedies = {"network": network}
        if row["offload_method"] == "plain":
            remedies["host optimizer"] = "`engine: mobius`, or `offload_method: reflow`"
        return remedies

    def own_training(self, row: Row, ds_config: Path) -> list[str]:
        lines = ["import json, deepspeed, torch"]
        if row["tuned"]:
            lines = ["import json, torch", "from shardbench import tuned"]
        lines += snippets.changes_to_the_model(row)
        arguments = ["model=model"]
        if snippets.has_torchs_optimizer(row):
            has_experts = (row["expert_parallel"] or 1) > 1
            lines += ["import deepspeed.moe.utils"] * has_experts
            lines.append(snippets.optimizer(row, for_auto_ep=has_experts))
            arguments.append("optimizer=optimizer")
        else:
            arguments.append("model_parameters=model.parameters()")
        lines.append(f"config = json.load(open({str(ds_config)!r}))")
        lines.append(f'config |= {snippets.left_to_the_program(row)}  # in place of its "auto"')
        arguments.append("config=config")
        if (tensor := row["tensor_parallel"] or 1) > 1:
            shares = row["nodes"] * row["ranks_per_node"] // tensor
            share = f'{shares}, int(os.environ["RANK"]) // {tensor}'
            lines += ["import os", f"share = {share}  # for DistributedSampler(dataset, *share)"]
        if (context := row["context_parallel"] or 1) > 1:
            given = f'model, "sdpa", {context}, {row["micro_batch"]}'
            lines += [
                "from deepspeed import init_distributed",
                "from deepspeed.runtime.sequence_parallel import ulysses_sp",
                "init_distributed()",
                f"mpu = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers({given})",
                "# ulysses_sp.UlyssesSPDataLoaderAdapter gives each rank its tokens of a batch",
            ]
            arguments.append("mpu=mpu")
        if row["tuned"]:
            arguments += snippets.switches(row)
            return [*lines, f"engine, *_ = tuned.initialize({', '.join(arguments)})"]
        if row["compile"]:
            lines += snippets.COMPILE_BLOCKS
        lines.append(f"engine, *_ = deepspeed.initialize({', '.join(arguments)})")
        if OPTIMIZERS[row["optimizer"]].matrix_moments:
            lines.append("optimizer.follow(engine)")
        return lines


def _why_no_auto_tp(job: Job, settings: DeepSpeedSettings) -> str | None:
    model = settings.model.hf
    if not model:
        return "DeepSpeed's tensor parallelism needs a model of transformers. Use engine: fsdp2"
    if model.why_no_tensor_plan:
        return f"no tensor parallelism for this model: {model.why_no_tensor_plan}"
    if "rowwise_split_input" in model.tensor_styles:
        return "DeepSpeed cannot follow this family's tp_plan. Use engine: fsdp2"
    is_plain = not settings.lora_rank and settings.precision != "fp8" and settings.task == "lm"
    if job not in ("train", "rehearsal") or not is_plain or settings.offloads != {"none"}:
        return (
            "DeepSpeed's tensor parallelism is measured by the train job on the task lm, without "
            "offload, LoRA or fp8. Use engine: fsdp2"
        )
    return None


def _why_no_ulysses(job: Job, settings: DeepSpeedSettings) -> str | None:
    model = settings.model.hf
    assert model is not None
    if model.is_eager or settings.attention == "eager":
        return "DeepSpeed's Ulysses takes no eager attention. Use engine: fsdp2"
    if model.is_balanced:
        return "under DeepSpeed's Ulysses the balancing loss would miss tokens. Use engine: fsdp2"
    is_plain = settings.task == "lm" and not settings.dropout and settings.tensor_parallel == 1
    if job not in ("train", "rehearsal") or not is_plain or settings.offload_method != "plain":
        return (
            "DeepSpeed's Ulysses is measured by the train job on the task lm, without another "
            "axis, dropout or an offload_method. Use engine: fsdp2"
        )
    return None


def _why_no_auto_ep(job: Job, settings: DeepSpeedSettings) -> str | None:
    model = settings.model.hf
    if not model or model.family not in AUTO_EP_FAMILIES:
        known = ", ".join(AUTO_EP_FAMILIES)
        return f"DeepSpeed's expert parallelism knows only {known}. Use engine: fsdp2"
    if model.is_balanced:
        return "AutoEP replaces the routers that the balancing loss reads. Use engine: fsdp2"
    is_plain = not settings.lora_rank and settings.precision != "fp8" and not settings.quantises
    is_alone = math.prod(settings.layout.degrees.values()) == settings.expert_parallel
    is_on_device = settings.offloads == {"none"}
    if job not in ("train", "rehearsal") or not (is_plain and is_alone and is_on_device):
        return (
            "DeepSpeed's expert parallelism is measured by the train job, without another axis, "
            "offload, ZeRO++, LoRA or fp8. Use engine: fsdp2"
        )
    return None


def _zero3_collectives(settings: DeepSpeedSettings, machine: Machine) -> list[Collective]:
    """ZeRO++ gathers weights in 8 bits, and reduces gradients in 4."""
    secondary = settings.zero_key("zero_hpz_partition_size")
    # The distance to a parameter's next use counts the later ones in both passes.
    kept = settings.zero_key("stage3_max_reuse_distance") / 2
    plain = traffic.fully_sharded(
        settings, settings.layout, machine, _unit_blocks(settings), secondary, kept
    )
    shrunk = {
        "all_gather": 2 if settings.zero_key("zero_quantized_weights") else 1,
        "reduce_scatter": 4 if settings.zero_key("zero_quantized_gradients") else 1,
    }
    return [own._replace(size=own.size / shrunk.get(own.kind, 1)) for own in plain]


def _starting_bytes(settings: DeepSpeedSettings) -> int:
    """Unless it is sharded as it is made, each device first holds the whole model in fp32."""
    return 0 if settings.is_built_sharded else 4 * costs.parameters(settings.model, settings.task)


def _split(settings: DeepSpeedSettings) -> Split:
    return Split(tensor=settings.tensor_parallel, splits_vocabulary=False)


def _unit_parameters(settings: DeepSpeedSettings) -> int:
    block = costs.block_parameters(settings.model) * experts.own_share_of_a_block(settings)
    return _unit_blocks(settings) * int(block)


def _unit_blocks(settings: DeepSpeedSettings) -> int:
    return blocks_per_unit(settings) if settings.tuned and not _is_blockwise(settings) else 1


def _pass_bytes(settings: DeepSpeedSettings, machine: Machine) -> float:
    split = _split(settings)
    at_the_loss = memory.pass_bytes(settings, machine, split, keeps_logits=True)
    for_a_weight: float = costs.weight_bytes(settings)
    if settings.offload_optimizer != "none" and machine.device == "cuda":
        for_a_weight = FITTED.offloaded_gradient_bytes
    blocks = _unit_blocks(settings)
    return max(at_the_loss, memory.reducing_bytes(settings, machine, split, blocks, for_a_weight))


def _is_blockwise(settings: DeepSpeedSettings) -> bool:
    """Whether DeepSpeed's own hooks gather and reduce a tuned model, a block at a time."""
    return settings.offload_param != "none" or settings.offload_method != "plain"


def _gathered_bytes(settings: DeepSpeedSettings) -> int:
    """A lone rank's partition is the whole parameter, so it gathers only what is offloaded."""
    if settings.zero_stage < 3 or (settings.ranks == 1 and settings.offload_param == "none"):
        return 0
    live = min(costs.parameters_of(settings), settings.zero_key("stage3_max_live_parameters"))
    return (live + _unit_parameters(settings)) * costs.weight_bytes(settings)


def _bucket_bytes(settings: DeepSpeedSettings, machine: Machine) -> int:
    """The buffer in which gradients wait to be reduced."""
    reduces_in_place = settings.tuned and settings.zero_stage == 3 and not _is_blockwise(settings)
    if reduces_in_place or settings.zero_stage == 0:
        return 0
    size = settings.zero_key("reduce_bucket_size")
    if machine.device == "cpu":  # pages that are never touched take no memory
        size = min(size, costs.parameters_of(settings))
    return size * costs.weight_bytes(settings)


def _update_bytes(settings: DeepSpeedSettings, machine: Machine) -> float:
    """The copies of the gradients that the update makes. The fused one makes none."""
    is_fused = settings.tuned and settings.zero_stage == 3 and settings.optimizer_spec.is_adam
    is_fused = is_fused and settings.compiles(machine.device == "cuda")
    if settings.offload_optimizer != "none" or is_fused:
        return 0
    updated: float = costs.trained_parameters(settings)
    if settings.zero_stage:
        updated /= settings.ranks
    if settings.zero_stage == 3:  # a group is closed by the parameter that overfills it
        updated = min(updated, settings.zero_key("sub_group_size") + _unit_parameters(settings) / 2)
    return updated * (4 if settings.precision == "fp32" else 6)


SPEC = DeepSpeed()
