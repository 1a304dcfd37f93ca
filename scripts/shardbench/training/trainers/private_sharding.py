"""Trainer's own FSDP2, by our `fully_shard`.

Accelerate has no hook between its settings and torch's `fully_shard`, so we stand in for the
private method that prepares a model for FSDP2. The optimizer stays the one that Trainer made, on
DTensors. So Accelerate's loss scale works on it, and the checkpoints are the stock Trainer's.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import fsdp_utils
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from shardbench.system.errors import TuningError
from shardbench.system.patching import replaced
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch
from shardbench.training.optim import adam, clipping, muon
from shardbench.training.tuning import causal_lm, fallbacks
from shardbench.training.tuning.fsdp.optimizer import follow_parameters
from shardbench.training.tuning.fsdp.parameters import check
from shardbench.training.tuning.fsdp.sharding import Sharding, shard_model

_ATTRIBUTE = "_shardbench_sharding"
"""Of a model that we have sharded, and of an optimizer whose step is ours."""


@contextmanager
def our_sharding(trainer: Any, options: Mapping[str, Any]) -> Iterator[None]:
    """Inside it, Trainer shards as our `fully_shard` does. `options` are switches of that."""
    accelerator = trainer.accelerator
    with ExitStack() as stack:
        if trainer.is_fsdp_enabled and not accelerator.is_fsdp2:
            fallbacks.attach(trainer.model).add("all", "only version 2 of FSDP is tuned")
        elif trainer.is_fsdp_enabled and not trainer._is_stock:
            prepare = partial(_prepare, accelerator, options, accelerator._prepare_fsdp2)
            stack.enter_context(replaced(accelerator, "_prepare_fsdp2", prepare))
            clip = partial(_clip_grad_norm, trainer, accelerator.clip_grad_norm_)
            stack.enter_context(replaced(accelerator, "clip_grad_norm_", clip))
        yield


def _prepare(
    accelerator: Any,
    options: Mapping[str, Any],
    stock: Callable[..., Any],
    *objects: Any,
) -> Any:
    """Trainer passes the model, and to train it the optimizer, which may be new in each `train`."""
    model, *optimizers = objects
    only_optimizers = all(isinstance(other, torch.optim.Optimizer) for other in optimizers)
    if not isinstance(model, nn.Module) or not only_optimizers:
        return stock(*objects)
    before = dict(model.named_parameters())
    if _ATTRIBUTE not in vars(model):
        try:
            switches = {"cuda_graphs": True, **options}
            vars(model)[_ATTRIBUTE] = _shard(model, accelerator, switches)
        except TuningError as error:
            fallbacks.attach(model).add("all", str(error))
            del before  # Accelerate frees each weight as it shards it
            return stock(*objects)
    replacements: dict[Tensor, nn.Parameter] = {
        old: model.get_parameter(name) for name, old in before.items()
    }
    for optimizer in optimizers:
        if not isinstance(optimizer, AcceleratedOptimizer):  # as it is in a second `train`
            follow_parameters(optimizer, replacements)
            _replace_step(optimizer, model, fuses=accelerator.scaler is None)
    accelerator._models.append(model)
    return [model, *map(accelerator.prepare_optimizer, optimizers)]


def _shard(model: nn.Module, accelerator: Any, options: Mapping[str, Any]) -> Sharding:
    """As Accelerate would. Raises `TuningError` on all ranks if that cannot be."""
    plugin, device = accelerator.state.fsdp_plugin, accelerator.device
    try:
        check(model, None, has_values=bool(plugin.cpu_ram_efficient_loading))
        reason = _why_stock(model, accelerator)
    except TuningError as error:
        reason = str(error)
    reasons: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(reasons, reason)  # perhaps only rank 0 has the weights that show it
    if reason := next(filter(None, reasons), None):
        raise TuningError(reason)

    def of_rank_0(tensor: Tensor) -> Tensor:
        value = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        if accelerator.is_main_process:
            value.copy_(tensor.detach())
        dist.broadcast(value, src=0)
        return value

    def values(parameter: Tensor) -> Tensor:
        value = of_rank_0(parameter) if plugin.cpu_ram_efficient_loading else parameter
        is_upcast = parameter.requires_grad and accelerator.mixed_precision != "no"
        return value.to(device).float() if is_upcast else value

    if plugin.cpu_ram_efficient_loading:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if private_torch.is_persistent(module, name):
                    setattr(module, name, of_rank_0(buffer))
    if plugin.activation_checkpointing:  # by transformers' switch, which the tuning takes over
        family = causal_lm.pretrained_models(model)[0]
        newer_name = getattr(family, "activation_checkpointing_enable", None)
        (newer_name or family.gradient_checkpointing_enable)({"use_reentrant": False})
    if accelerator.torch_device_mesh is None:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    else:
        mesh = accelerator.torch_device_mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)]
    policy = plugin.mixed_precision_policy or fsdp.MixedPrecisionPolicy()
    return shard_model(
        model,
        None,
        dtype=policy.param_dtype,
        reduce_dtype=policy.reduce_dtype,
        masters=False,
        mesh=mesh,
        reshard_after_forward=plugin.reshard_after_forward,
        offload=isinstance(plugin.cpu_offload, fsdp.CPUOffloadPolicy),
        values=values,
        **options,
    )


def _why_stock(model: nn.Module, accelerator: Any) -> str | None:
    plugin, parallelism = accelerator.state.fsdp_plugin, accelerator.parallelism_config
    policy = plugin.mixed_precision_policy or fsdp.MixedPrecisionPolicy()
    blocks = structure.find_blocks(model)
    causes = {
        "FSDP is combined with another kind of parallelism": (
            parallelism and parallelism.non_data_parallel_size > 1
        ),
        "torch_compile is on. Leave it out: the tuning compiles the blocks": (
            accelerator.state.dynamo_plugin.backend != "NO"
        ),
        "Accelerate trains in fp8": accelerator.fp8_enabled or accelerator.has_fp8_handler,
        "FSDP has ignored_modules": plugin.ignored_modules,
        # Before 1.16, Accelerate sets the passes' dtype for the outputs. That only rounds the loss.
        "the mixed precision policy casts outputs to another dtype, or leaves inputs uncast": (
            policy.output_dtype not in (None, policy.param_dtype) or not policy.cast_forward_inputs
        ),
        "FSDP offloads the checkpointed activations": plugin.activation_checkpointing_offload,
        "FSDP checkpoints the activations of blocks for which transformers cannot": (
            plugin.activation_checkpointing and not _has_own_checkpointing(model, blocks)
        ),
    }
    for cause, applies in causes.items():
        if applies:
            return cause
    if is_wrapped := fsdp_utils.fsdp2_prepare_auto_wrap_policy(plugin, model):
        for module in structure.descendants(model):
            if is_wrapped(module) and module not in blocks and not isinstance(module, nn.Embedding):
                return (
                    f"the wrap policy gathers each {type(module).__name__} by itself, which takes "
                    "less memory than the tuning's gathering of blocks"
                )
    return None


def _has_own_checkpointing(model: nn.Module, blocks: list[nn.Module]) -> bool:
    families = causal_lm.pretrained_models(model)
    if not families or not families[0].supports_gradient_checkpointing:
        return False
    return all(isinstance(block, GradientCheckpointingLayer) for block in blocks)


def _replace_step(optimizer: torch.optim.Optimizer, model: nn.Module, fuses: bool) -> None:
    """Under a loss scale the step stays torch's, which knows how to skip an overflow."""
    if _ATTRIBUTE in vars(optimizer):
        return
    muon.shard(optimizer)
    stock, units = optimizer.step, vars(model)[_ATTRIBUTE].units[0]
    if reason := adam.why_not_fused(optimizer):
        fallbacks.attach(model).add("update", reason)

    fused_step = torch.optim.Optimizer.profile_hook_step(adam.step_shards)  # runs global hooks

    @wraps(stock)
    def step(self: Any, closure: Any = None) -> Any:
        units.before_update()
        if closure or not fuses or not adam.can_step_shards(self):
            return stock(closure) if closure else stock()
        self._opt_called = True  # or a scheduler that has wrapped the stock step would warn
        return fused_step(self, None)

    vars(optimizer).update({"step": MethodType(step, optimizer), _ATTRIBUTE: True})


@torch.no_grad()
def _clip_grad_norm(
    trainer: Any,
    stock: Callable[..., Tensor],
    parameters: Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2,
) -> Tensor:
    """On the shards, since DTensor's dispatch for each gradient takes longer than the update."""
    parameters = list(parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    sharding = vars(trainer.model).get(_ATTRIBUTE)
    are_sharded = all(isinstance(g, DTensor) and g.placements[-1].is_shard() for g in gradients)
    if sharding is None or norm_type != 2 or not gradients or not are_sharded:
        return stock(parameters, max_norm, norm_type)
    trainer.accelerator.unscale_gradients()
    shards = [private_fsdp.shard_of(gradient) for gradient in gradients]
    squares = clipping.squared_norms(shards).sum().to(sharding.ranks.device)
    norm = clipping.global_norm(squares, sharding.ranks.shard_group).float()
    if max_norm != math.inf:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)  # as in torch's clip_grad_norm_
        private_torch.foreach_mul_(shards, factor.to(shards[0]))
    return norm
