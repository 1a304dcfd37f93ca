"""What DeepSpeed's configuration means for the tuning: what it rules out, and its limits."""

from typing import Any

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from shardbench.training import unit_sizes
from shardbench.training.internals import private_deepspeed

# The keys of DeepSpeed's configuration that the tuning has been read against. Some of them rule
# out a part of it, below. Under any other feature DeepSpeed runs as it is.
_KNOWN_KEYS = """
    train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
    managed_gradient_accumulation optimizer scheduler gradient_clipping fp16 bf16 bfloat16
    torch_autocast data_types communication_data_type seq_parallel_communication_data_type
    prescale_gradients gradient_predivide_factor disable_allgather zero_optimization
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer activation_checkpointing aio
    checkpoint dataloader_drop_last disable_python_gc steps_per_print wall_clock_breakdown
    memory_breakdown dump_state log_level timers comms_logger tensorboard wandb csv_monitor comet
    flops_profiler pipeline tensor_parallel expert_parallel sequence_parallel_size
    data_parallel_size use_data_before_expert_parallelism compile hybrid_engine
""".split()  # noqa: SIM905
_KNOWN_ZERO_FIELDS = """
    stage contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
    allgather_partitions allgather_bucket_size overlap_comm load_from_fp32_weights
    elastic_checkpoint offload_param offload_optimizer zenflow reflow sub_group_size
    cpu_offload_param cpu_offload_use_pin_memory cpu_offload prefetch_bucket_size
    param_persistence_threshold model_persistence_threshold max_live_parameters max_reuse_distance
    gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential
    ignore_unused_parameters round_robin_gradients zero_hpz_partition_size zero_quantized_weights
    zero_quantized_nontrainable_weights zero_quantized_gradients memory_efficient_linear
    override_module_apply log_trace_cache_warnings save_muon_momentum_buffer_in_memory leaf_module
""".split()  # noqa: SIM905


def unknown_feature(engine: Any) -> str | None:
    """The key of a feature that is switched on, and that the tuning has not been read against."""
    for key, value in engine.config.items():
        is_on = value.get("enabled", bool(value)) if isinstance(value, dict) else value
        is_a_comment = not key[:1].isalpha()
        if is_on and key not in _KNOWN_KEYS and not is_a_comment:
            return str(key)
    zero_config = private_deepspeed.parsed_config(engine).zero_config
    for name, field in type(zero_config).model_fields.items():
        default = field.get_default(call_default_factory=True)
        if name not in _KNOWN_ZERO_FIELDS and getattr(zero_config, name) != default:
            return f"zero_optimization.{field.alias or name}"
    return None


def why_blocks_stay_stock(engine: Any) -> str | None:
    """Under these, DeepSpeed rewrites the blocks or works inside them."""
    causes = {
        "DeepSpeed's pipeline": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or engine.autotp_size() > 1,
        "sequence parallelism": engine.sequence_parallel_size > 1,
        "expert parallelism": engine.has_moe_layers,
        "DeepCompile": engine.is_deepcompile_enabled(),
        "the hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
        "the FLOPs profiler": engine.flops_profiler_enabled(),
    }
    if engine.zero_optimization_partition_weights():
        causes["ZeRO-3 without an optimizer"] = not hasattr(engine.optimizer, "parameter_offload")
        threshold = private_deepspeed.parsed_config(engine).zero_config.module_granularity_threshold
        causes["stage3_module_granularity_threshold"] = threshold > 0
    return next(filter(causes.get, causes), None)


def why_no_units(engine: Any) -> str | None:
    """These change how DeepSpeed gathers or reduces, so its own code must do it."""
    zero, config = engine.optimizer, private_deepspeed.parsed_config(engine).zero_config
    causes = {
        "offload_param": zero.offload_param,
        "ZenFlow": zero.zenflow,
        type(zero).__name__: type(zero) is not DeepSpeedZeroOptimizer_Stage3,
        "Muon": zero.use_muon,
        "torch_autocast": zero.torch_autocast_enabled,
        "zero_hpz_partition_size": config.zero_hpz_partition_size > 1,
        "zero_quantized_weights": config.zero_quantized_weights,
        "zero_quantized_nontrainable_weights": config.zero_quantized_nontrainable_weights,
        "zero_quantized_gradients": config.zero_quantized_gradients,
        "reduce_scatter: false": not config.reduce_scatter,
        "stage3_allgather_sequential": config.allgather_sequential,
        "stage3_use_all_reduce_for_fetch_params": config.use_all_reduce_for_fetch_params,
    }
    return next(filter(causes.get, causes), None)


class Limits:
    def __init__(self, engine: Any) -> None:
        config = private_deepspeed.parsed_config(engine).zero_config
        self.unit_parameters = unit_sizes.most_parameters(
            config.reduce_bucket_size, config.max_live_parameters
        )
        """The most parameters in a unit, unless one block has more."""
        has_prefetcher = config.prefetch_bucket_size > 0
        # DeepSpeed keeps what it will reuse soon: the way to the loss and back counts each
        # parameter twice. Its prefetcher also keeps all that it holds when the forward pass ends.
        kept_by_prefetcher = config.max_live_parameters if has_prefetcher else 0
        self.kept_parameters: float = max(config.max_reuse_distance / 2, kept_by_prefetcher)
        """So many of the model's last ones stay unsharded from the forward to the backward pass."""
        self.overlaps: bool = config.overlap_comm
        self.prefetches: bool = has_prefetcher and self.overlaps
