"""`deepspeed.initialize`, and then the tuning. DeepSpeed is imported only once it is called."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.training import self_checks, versions
from shardbench.training.contract import structure
from shardbench.training.internals import private_deepspeed, private_zero
from shardbench.training.optim import adam, muon, zero_muon
from shardbench.training.optim.clipping import global_norm, squared_norms
from shardbench.training.optim.combined import Combined, Optimizers, as_one
from shardbench.training.tuning import causal_lm, checks, fallbacks, patches
from shardbench.training.tuning.model import (
    Parts,
    Recompute,
    Unpad,
    check_switches,
    tune_blocks,
    tune_head,
)


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizers | Callable[..., torch.optim.Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: str | dict[str, Any] | None = None,
    mesh_param: Any = None,
    config_params: str | dict[str, Any] | None = None,
    *,
    compile: bool | None = None,
    cuda_graphs: bool = True,
    unpad: Unpad = True,
    fuse_head: bool = True,
    auto_recompute: Recompute = True,
) -> tuple[Any, Any, Any, Any]:
    """Takes and returns what `deepspeed.initialize` does: engine, optimizer, loader and scheduler.

    Several optimizers in a list become one.
    `compile` defaults to compiling on a GPU only. The other keywords switch off a part each.
    Raises `TuningError`, before anything is changed, for what cannot be tuned safely.
    """
    import deepspeed
    from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config

    check_switches(unpad, auto_recompute)
    checks.check_model(model)
    assert model is not None
    optimizer = as_one(optimizer)
    if config is None:
        config = config_params
    # DeepSpeed refuses a configuration in two places, and says so itself.
    for name in ("deepspeed_config", "deepscale_config"):
        if config is None and getattr(args, name, None) is not None:
            config, args = getattr(args, name), copy.copy(args)  # the caller's `args` keeps it
            setattr(args, name, None)
    why_stock = None
    if config is not None:
        parsed: dict[str, Any] = copy.deepcopy(load_ds_config(config))
        # This timer waits for the device twice in every pass.
        parsed.setdefault("timers", {}).setdefault("throughput", {}).setdefault("enabled", False)
        config, kind = parsed, _kind_of(parsed, args)
        if isinstance(optimizer, torch.optim.Optimizer):
            if kind.stage == 3:
                checks.check_parameters(model, optimizer)
            if muon.among(optimizer):
                zero_muon.check(model, optimizer, parsed)
            if muon.among(optimizer) or isinstance(optimizer, Combined):
                parsed.setdefault("zero_allow_untested_optimizer", True)
                parsed.setdefault("zero_force_ds_cpu_optimizer", False)
            for member in muon.members_of(optimizer) if kind.stage else []:
                if not (muon.among(member) or type(member).__module__.startswith("deepspeed.")):
                    checks.refuse_matrix_optimizer(member)
        deepspeed.init_distributed(
            distributed_port=distributed_port, dist_init_required=dist_init_required
        )
        of_transformers = bool(causal_lm.pretrained_models(model))
        packages = ["torch", "deepspeed", *["transformers"] * of_transformers]
        check = self_checks.zero, initialize, of_transformers, kind, compile
        why_stock = versions.why_fall_back(packages, *check)
    patches.remove_from(model)  # those of an earlier engine, which this one replaces
    results: tuple[Any, Any, Any, Any] = deepspeed.initialize(
        args=args,
        model=model,
        optimizer=optimizer,
        model_parameters=model_parameters,
        training_data=training_data,
        lr_scheduler=lr_scheduler,
        distributed_port=distributed_port,
        mpu=mpu,
        dist_init_required=dist_init_required,
        collate_fn=collate_fn,
        config=config,
        mesh_param=mesh_param,
    )
    engine = results[0]
    zero_muon.follow(engine)
    if why_stock:
        fallbacks.attach(model).add("all", why_stock)
        return results
    on_gpu = engine.device.type == "cuda"
    compiled = on_gpu if compile is None else compile
    replays = cuda_graphs and compiled and on_gpu
    _tune(engine, Parts(compiled, replays, unpad, fuse_head, auto_recompute))
    return results


def _kind_of(config: dict[str, Any], args: Any) -> self_checks.ZeroKind:
    zero = config.get("zero_optimization") or {}
    if not isinstance(zero, dict):  # `true` once meant stage 1
        zero = {"stage": zero}
    offloaded = []
    for key in ("offload_optimizer", "offload_param"):
        if (zero.get(key) or {}).get("device", "none") != "none":
            offloaded.append(key)
    stage = int(zero.get("stage", 0))
    return self_checks.ZeroKind(stage, tuple(offloaded), getattr(args, "device_rank", None))


def _tune(engine: Any, parts: Parts) -> None:
    from deepspeed.utils import nvtx

    from shardbench.training.tuning.zero import blockwise, configuration, units

    model, zero = engine.module, engine.optimizer
    not_tuned = fallbacks.attach(model)
    model_patches = patches.of(model)
    if engine.zero_optimization_partition_weights():  # a parameter can have only one such engine
        model_patches.on_removal(engine.destroy)
    private_deepspeed.call_before(engine, "destroy", model_patches.remove)
    nvtx.enable_nvtx = False  # a profiler's range around every small function
    if feature := configuration.unknown_feature(engine):
        for part in ("blocks", "loss", "update"):
            not_tuned.add(part, f"the tuning does not know DeepSpeed's {feature}")
        return
    blocks = structure.find_blocks(model)
    why_stock = configuration.why_blocks_stay_stock(engine)
    is_sharded = engine.zero_optimization_partition_weights()
    cause = configuration.why_no_units(engine) if is_sharded else None
    # DeepSpeed's own hooks release the head's weight before the loss could use it.
    has_weight = not why_stock and not (is_sharded and (cause or not blocks))
    tune_head(model, replace(parts, fuse_head=parts.fuse_head and has_weight))
    if why_stock:
        not_tuned.add("blocks", f"with {why_stock}, DeepSpeed runs them in its own way")
        return
    if not blocks:
        not_tuned.add("blocks", structure.NO_BLOCKS)
        return
    has_units = is_sharded and not cause
    # Under offload, DeepSpeed adds a later micro-batch's gradient to whatever its buffer holds.
    merges = has_units and not zero.offload_optimizer
    parts = replace(parts, cuda_graphs=parts.cuda_graphs and has_units, merge=merges)
    tune_blocks(model, blocks, parts)
    if not is_sharded:  # below stage 3 nothing is gathered
        return

    def norm(_original: object, gradients: list[Tensor], _parameters: object) -> Tensor:
        """DeepSpeed's own copies each gradient to fp64, whether or not it clips."""
        total = global_norm(squared_norms(gradients).sum(), zero.dp_process_group)
        return total.nan_to_num(nan=-1.0, posinf=-1.0)  # -1 is DeepSpeed's mark for overflow

    private_deepspeed.replace(zero, "get_grad_norm_direct", norm)
    if cause:
        not_tuned.add("units", f"with {cause}, DeepSpeed's own hooks gather one block at a time")
        blockwise.install(engine, blocks)
        return
    units.ZeroScheduler(engine, blocks, fixed_addresses=parts.cuda_graphs)
    if parts.compile and not zero.offload_optimizer:
        _fuse_update(zero, not_tuned)


def _fuse_update(zero: Any, not_tuned: fallbacks.Fallbacks) -> None:
    """Replaces DeepSpeed's update by the fused one, or notes why it cannot.

    DeepSpeed keeps the loss scale, which its configuration and its checkpoints describe, and so it
    also turns the norm into the divisor of the gradients.
    """
    reason = adam.why_not_fused(zero.optimizer)
    if zero.master_weights_and_grads_dtype != torch.float32:
        reason = "the master weights are not in fp32"
    if reason:
        not_tuned.add("update", reason)
        return
    fused = adam.FusedAdam(zero.optimizer, not_tuned)

    def update(index: int, divisor: Tensor | float) -> None:
        master = zero.fp32_partitioned_groups_flat[index]
        # A sub-group's gradient partitions lie end to end, so a view from the first spans them all.
        parameters, partitions = zero.fp16_groups[index], private_zero.gradient_partitions(zero)
        first_partition = partitions[parameters[0].ds_id]
        for parameter in parameters:
            if not parameter.requires_grad:  # frozen since, which DeepSpeed counts as zero
                partitions[parameter.ds_id].zero_()
        operands = adam.Operands(
            group=zero.optimizer.param_groups[zero.sub_group_to_group_id[index]],
            master=master,
            gradient=first_partition.as_strided(master.shape, (1,)),
            weights=zero.fp16_partitioned_groups_flat[index],
        )
        fused.step([operands], 1 / torch.as_tensor(divisor, dtype=torch.float64))

    def applies() -> bool:
        """The program may add a hook, or change a group's options, at any time."""
        if reason := adam.why_not_fused(zero.optimizer):
            not_tuned.add("update", reason)
        return not reason

    private_zero.replace_update(zero, applies, update)
