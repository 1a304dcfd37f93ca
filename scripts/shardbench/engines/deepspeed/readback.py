"""Reads from a live DeepSpeed engine what it really does."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch

from shardbench.engines.deepspeed import auto_ep, auto_tp
from shardbench.engines.protocol import HeldTensors
from shardbench.engines.updater import optimizer_in_force
from shardbench.models.factory import PRECISIONS, precision_of
from shardbench.training.contract.structure import full_size, parameter_count
from shardbench.training.internals import private_deepspeed, private_zero_state


def configuration(engine: Any) -> dict[str, Any]:
    """DeepSpeed's parsed configuration with its defaults filled in, in the shape of its JSON."""
    parsed = private_deepspeed.parsed_config(engine)

    def dump(model: Any) -> Any:
        return model.model_dump(mode="json", by_alias=True, warnings=False)

    group = engine.basic_optimizer.param_groups[0]
    return {
        "train_batch_size": engine.train_batch_size(),
        "train_micro_batch_size_per_gpu": engine.train_micro_batch_size_per_gpu(),
        "gradient_accumulation_steps": engine.gradient_accumulation_steps(),
        "gradient_clipping": engine.gradient_clipping(),
        "prescale_gradients": parsed.prescale_gradients,
        "gradient_predivide_factor": parsed.gradient_predivide_factor,
        "wall_clock_breakdown": parsed.wall_clock_breakdown,
        "communication_data_type": PRECISIONS[engine.communication_data_type],
        "data_types": {"grad_accum_dtype": PRECISIONS[engine.get_data_types()[1]]},
        "optimizer": {
            "type": type(engine.basic_optimizer).__name__,
            "params": {k: group[k] for k in ("lr", "betas", "eps", "weight_decay") if k in group},
        },
        "bf16": dump(parsed.bfloat16_config),
        "fp16": dump(parsed.float16_config),
        "zero_optimization": dump(parsed.zero_config),
        "aio": dict(parsed.aio_config),
        "timers": {"throughput": dump(parsed.timers_config)},
    }


def columns(engine: Any) -> dict[str, object]:
    """Columns of the run's row."""
    in_force = {
        "zero_stage": int(engine.zero_optimization_stage()),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        # ZenFlow keeps its update interval in gradient_accumulation_steps.
        "accumulation": 1 if engine.zenflow else engine.gradient_accumulation_steps(),
        "global_batch": engine.train_batch_size(),
        "clip": engine.gradient_clipping(),
        "lr": engine.get_lr()[0],
        "precision": precision_of(engine.module),
        "parameters": parameter_count(engine.module),
        "trained_parameters": sum(
            full_size(p) for p in engine.module.parameters() if p.requires_grad
        ),
        "deepspeed_config": json.dumps(configuration(engine), sort_keys=True),
    }
    if engine.autotp_size() > 1:
        count = auto_tp.parameter_count(engine)
        in_force |= {"parameters": count, "trained_parameters": count}
        in_force["global_batch"] = engine.train_batch_size() // engine.autotp_size()
    for count_of in ("parameters", "trained_parameters"):
        in_force[count_of] += auto_ep.parameters_elsewhere(engine.module)
    in_force["expert_parallel"] = auto_ep.size_in_force(engine.module)
    in_force["context_parallel"] = engine.sequence_parallel_size
    in_force["tensor_parallel"] = max(1, engine.autotp_size())
    return in_force | _offloads(engine.optimizer) | optimizer_in_force(engine.basic_optimizer)


def _offloads(zero: Any) -> dict[str, str]:
    """From the ZeRO optimizer's own flags, not from the configuration it was given."""
    if private_zero_state.is_zenflow(zero):
        method = "zenflow"
    elif type(zero).__name__.startswith("Reflow"):
        method = "reflow"
    elif type(zero).__name__.startswith("SuperOffload"):
        method = "superoffload"
    else:
        method = "plain"
    return {
        "offload_method": method,
        "offload_param": private_zero_state.place_of_parameters(zero),
        "offload_optimizer": private_zero_state.place_of_optimizer(zero),
    }


def held_tensors(engine: Any) -> HeldTensors:
    zero, parameters = engine.optimizer, list(engine.module.parameters())
    masters = _tensors(private_zero_state.master_weights(zero))
    gradients = private_zero_state.gradients(zero, (*parameters, *masters))
    optimizers, moments = [engine.basic_optimizer, private_zero_state.selective_optimizer(zero)], []
    for optimizer in filter(None, optimizers):
        moments += optimizer.state.values()
    return HeldTensors(
        # At stage 3, `ds_tensor` is this rank's shard of a parameter.
        model=[getattr(parameter, "ds_tensor", parameter) for parameter in parameters],
        gradient=_tensors(gradients),
        optimizer=[*masters, *_tensors(moments)],
    )


def _tensors(nested: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in _leaves("", nested) if isinstance(leaf, torch.Tensor)]


def state(engine: Any) -> Iterator[tuple[str, object]]:
    """All that a checkpoint must restore, by name. Each value is valid until the next."""
    yield "step count", engine.global_steps
    for name, parameter in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([parameter]):
            yield name, parameter.data
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        state = {key: value for key, value in zero.state_dict().items() if key != "overflow"}
        yield from _leaves("optimizer", state)
        return
    yield from _leaves("loss scale", zero.loss_scaler)
    for index, master in enumerate(zero.fp32_partitioned_groups_flat):
        with private_zero_state.subgroup_readable(zero, index):
            yield f"fp32 weights of group {index}", master
            yield from _leaves(f"optimizer state of group {index}", zero.optimizer.state[master])


def _leaves(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """The tensors and numbers in a nested value, each named by its path."""
    if isinstance(value, Mapping):
        for key, child in value.items():
            yield from _leaves(f"{name}/{key}", child)
    elif isinstance(value, list | tuple):
        for index, child in enumerate(value):
            yield from _leaves(f"{name}/{index}", child)
    elif isinstance(value, torch.Tensor | int | float):
        yield name, value
    elif hasattr(value, "cur_scale"):  # a loss scaler
        yield name, float(value.cur_scale)
        if value.dynamic:
            yield f"{name}'s age", (value.cur_iter, value.last_overflow_iter, value.cur_hysteresis)
