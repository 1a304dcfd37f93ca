"""torch's `fully_shard`, with compiled blocks and our own units in place of its hooks."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from shardbench.system.errors import TuningError
from shardbench.training import self_checks, versions
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch, private_transformers
from shardbench.training.tuning import causal_lm, checks, fallbacks
from shardbench.training.tuning.fsdp.flat_state import FlatState
from shardbench.training.tuning.fsdp.optimizer import (
    ShardedOptimizer,
    follow_parameters,
    is_per_weight,
)
from shardbench.training.tuning.fsdp.units import FsdpScheduler, StockHooks
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE, KEEPS_DTYPE, Place, Ranks, places_of
from shardbench.training.tuning.model import Parts, Unpad, check_unpad, tune_blocks, tune_head

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
Values = Callable[[nn.Parameter], Tensor]


def fully_shard(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    masters: bool = True,
    clip: float = 0.0,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int = True,
    offload: bool = False,
    compile: bool | None = None,
    cuda_graphs: bool = True,
    unpad: Unpad = True,
    fuse_head: bool = True,
    auto_recompute: bool = True,
    values: Callable[[nn.Parameter], Tensor] | None = None,
) -> tuple[nn.Module, ShardedOptimizer]:
    """Shards the model in place with FSDP2. Returns it, and the optimizer to use from now on.

    The passes run in `dtype`, by default each weight's own, and the trained parameters become fp32
    masters, unless `masters` is false. The gradients are reduced in `reduce_dtype`, by default
    `dtype`. `clip` limits the gradient's norm. `offload` keeps all shards in host memory.
    `compile` defaults to compiling on a GPU only. The next four switch off a part each.
    `values` gives each parameter's starting value, for a model on the meta device.
    Raises `TuningError`, before anything is changed, for what cannot be tuned safely.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TuningError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    check_unpad(unpad)
    if clip < 0:
        raise TuningError(f"clip must be 0 or more, not {clip}")
    sharding = shard_model(
        model,
        optimizer,
        dtype=dtype,
        reduce_dtype=reduce_dtype,
        masters=masters,
        mesh=mesh,
        reshard_after_forward=reshard_after_forward,
        offload=offload,
        values=values,
        compile=compile,
        cuda_graphs=cuda_graphs,
        unpad=unpad,
        fuse_head=fuse_head,
        auto_recompute=auto_recompute,
    )
    units, ranks = sharding.units, sharding.ranks
    flat_state = FlatState(model, structure.find_blocks(model), optimizer, ranks)
    scaled_in = torch.float16 if sharding.in_fp16 else torch.float32
    sharded_optimizer = ShardedOptimizer(optimizer, units, flat_state, ranks, scaled_in, clip)
    if sharding.is_compiled:
        sharded_optimizer.fuse(fallbacks.attach(model))
    return model, sharded_optimizer


class Sharding(NamedTuple):
    units: FsdpScheduler | StockHooks
    ranks: Ranks
    in_fp16: bool
    is_compiled: bool


def shard_model(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    *,
    dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
    masters: bool,
    mesh: DeviceMesh | None,
    reshard_after_forward: bool | int,
    offload: bool,
    values: Values | None,
    compile: bool | None = None,
    **switches: Any,
) -> Sharding:
    """All of `fully_shard` but the optimizer's step. `switches` are those of `Parts`."""
    check(model, optimizer, values is not None)
    for name, asked in {"dtype": dtype, "reduce_dtype": reduce_dtype}.items():
        if asked not in (None, *_DTYPES):
            raise TuningError(f"{name} must be one of {', '.join(map(str, _DTYPES))}, not {asked}")
    buffer_values = _buffer_values(model, values)
    if mesh is None:
        if not dist.is_initialized():
            raise TuningError("call torch.distributed.init_process_group first")
        on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
        mesh = init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))
    ranks = Ranks(mesh, offload)
    is_a_number = not isinstance(reshard_after_forward, bool)
    if is_a_number and (reshard_after_forward < 1 or ranks.shards % reshard_after_forward):
        raise TuningError(
            f"reshard_after_forward must be True, False or a factor of {ranks.shards}, "
            f"not {reshard_after_forward}"
        )

    compiled = ranks.device.type == "cuda" if compile is None else compile
    of_transformers = bool(causal_lm.pretrained_models(model))
    why_stock = versions.why_fall_back(
        ["torch", *["transformers"] * of_transformers],
        *(self_checks.fsdp2, fully_shard, of_transformers, mesh, compiled),
        ranks=mesh.mesh.flatten().tolist(),
        refusal=TuningError,
    )
    if why_stock and not all(parameter.dim() for parameter in model.parameters()):
        raise TuningError(f"torch's own fully_shard takes no scalar parameter, and {why_stock}")

    for (module, name), value in buffer_values.items():
        setattr(module, name, value)
    model_fallbacks = fallbacks.attach(model)
    in_fp16 = any(_dtype_of_passes(p.dtype, dtype) == torch.float16 for p in model.parameters())
    blocks = structure.find_blocks(model)
    if why_stock:
        model_fallbacks.add("all", why_stock)
        # The trained weights become fp32 masters, so FSDP2 must be told what they came in.
        narrow = [p.dtype for p in model.parameters() if p.requires_grad and p.itemsize == 2]
        dtype = dtype or next(iter(narrow), None)
    shard_parameters(
        model, blocks, values, dtype, ranks, reshard_after_forward, optimizer, reduce_dtype, masters
    )
    if why_stock:
        return Sharding(StockHooks(model), ranks, in_fp16, is_compiled=False)
    parts = Parts(compiled, merge=True, **switches)
    tune_head(model, parts)
    return Sharding(tune(model, blocks, dtype, ranks, parts), ranks, in_fp16, compiled)


def tune(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    dtype: torch.dtype | None,
    ranks: Ranks,
    parts: Parts,
) -> FsdpScheduler:
    """After `shard_parameters`: tunes the blocks, and replaces FSDP2's hooks by our units."""
    on_gpu, model_fallbacks = ranks.device.type == "cuda", fallbacks.attach(model)
    replays = parts.compile and parts.cuda_graphs and on_gpu and not ranks.offloads
    # A block's shared weight belongs to the root, whose memory has no fixed address.
    if replays and not all(isinstance(block, fsdp.FSDPModule) for block in blocks):
        model_fallbacks.add("CUDA graphs", "a block shares a weight with another part of the model")
        replays = False
    if not blocks:
        model_fallbacks.add("blocks", structure.NO_BLOCKS)
    else:
        for block in blocks:
            private_fsdp.compile_as_plain_modules(block)
        tune_blocks(model, blocks, replace(parts, cuda_graphs=replays))
    given = {parameter: getattr(parameter, GIVEN_DTYPE) for parameter in model.parameters()}
    in_passes = {parameter: _dtype_of_passes(own, dtype) for parameter, own in given.items()}
    units = FsdpScheduler(model, blocks, in_passes, ranks, fixed_addresses=replays)

    # As FSDP2's own hooks would.
    cast_to = dtype if in_passes != given else None
    for module in (model, *blocks):
        device = ranks.device if module is model and on_gpu else None
        if cast_to or device:
            hook = partial(_prepare_inputs, device, cast_to)
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    return units


def _prepare_inputs(
    device: torch.device | None, dtype: torch.dtype | None, _module: nn.Module, *inputs: Any
) -> Any:
    has_changed = False

    def prepare(tensor: Tensor) -> Tensor:
        nonlocal has_changed
        result = tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)
        has_changed |= result is not tensor
        return result

    copies = private_fsdp.map_tensors(prepare, inputs)
    return copies if has_changed else None  # a block may write to a dictionary that it is given


def _dtype_of_passes(own: torch.dtype, asked: torch.dtype | None) -> torch.dtype:
    return asked if asked and own.is_floating_point else own


def shard_parameters(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    values: Values | None,
    dtype: torch.dtype | None,
    ranks: Ranks,
    reshard_after_forward: bool | int,
    optimizer: torch.optim.Optimizer | None = None,
    reduce_dtype: torch.dtype | None = None,
    masters: bool = True,
) -> None:
    """Replaces the parameters by DTensors, in the model and in the optimizer."""
    options: dict[str, Any] = {
        "mesh": ranks.mesh,
        "reshard_after_forward": reshard_after_forward,
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype),
    }
    if ranks.has_offload_policy:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=ranks.offloads)
    places, holders = places_of(model), structure.holders(model, blocks)
    replacements: dict[Tensor, nn.Parameter] = {}

    def fill(parameter: nn.Parameter) -> torch.dtype:
        """Puts its starting value in its place, and returns the dtype that the value came in."""
        value = (values(parameter) if values else parameter).detach()
        given_dtype = value.dtype
        value = value.to(ranks.device).contiguous()
        if masters and parameter.requires_grad and value.itemsize < torch.float32.itemsize:
            value = value.float()
        if not value.dim():  # FSDP2 refuses scalars, so every rank keeps them
            value = DTensor.from_local(value.clone(), ranks.mesh, [Replicate()] * ranks.mesh.ndim)
            value = value.cpu() if ranks.offloads else value
        filled = nn.Parameter(value, parameter.requires_grad)
        for module, name in places[parameter]:
            setattr(module, name, filled)
        return given_dtype

    for module in (*blocks, model):  # one at a time, so that no device holds the whole model
        if module is not model and any(holders[p] != [module] for p in module.parameters()):
            continue  # a block that shares a weight is left to the root
        unsharded = [parameter for parameter in module.parameters() if parameter in places]
        given_dtypes = [fill(parameter) for parameter in unsharded]
        scalars = {parameter for parameter in module.parameters() if not parameter.dim()}
        fsdp.fully_shard(module, ignored_params=scalars, **options)
        for parameter, given_dtype in zip(unsharded, given_dtypes, strict=True):
            replacements[parameter] = sharded = getattr(*places.pop(parameter)[0])
            vars(sharded).update(
                vars(parameter), **{GIVEN_DTYPE: given_dtype, KEEPS_DTYPE: not masters}
            )
    if optimizer:
        follow_parameters(optimizer, replacements)


def check(model: nn.Module, optimizer: torch.optim.Optimizer | None, has_values: bool) -> None:
    checks.check_model(model)
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or hasattr(parameter, "ds_id"):
            raise TuningError(f"{name} is sharded or quantised already. Use torch's fully_shard")
        if parameter.is_meta and not has_values:
            raise TuningError(f"{name} is on the meta device. Pass `values`")
    if reason := structure.why_flattening_unties(model):
        raise TuningError(reason)

    if optimizer is None:
        return
    checks.check_parameters(model, optimizer)
    for parameter in model.parameters():
        for name, value in optimizer.state.get(parameter, {}).items():
            is_an_array = isinstance(value, Tensor) and value.dim() > 0
            if is_an_array and not is_per_weight(name, value, parameter):
                raise TuningError(
                    f"the optimizer has state already, and its {name} cannot be sharded like the "
                    "weight. Shard the model before the first step"
                )


def _buffer_values(model: nn.Module, values: Callable[[Any], Tensor] | None) -> dict[Place, Tensor]:
    """For the buffers that are on the meta device. It changes nothing.

    No checkpoint has a buffer that is not persistent, such as rotary frequencies, so the model's
    own code computes those where it can. The others come from `values`, as the parameters do.
    """
    family_of: dict[nn.Module, nn.Module] = {}
    for pretrained in causal_lm.pretrained_models(model):  # the innermost comes last
        family_of |= dict.fromkeys(pretrained.modules(), pretrained)
    found = {}
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if not buffer.is_meta:
                continue
            value = None
            if module in family_of and not private_torch.is_persistent(module, name):
                value = _computed_buffer(family_of[module], module, name)
            if value is None:
                with suppress(LookupError):
                    value = values(buffer) if values else None
                if value is None or value.is_meta or value.shape != buffer.shape:
                    full_name = f"{path}.{name}".lstrip(".")
                    raise TuningError(
                        f"the buffer {full_name} is on the meta device, and `values` does not "
                        "give it"
                    )
            found[module, name] = value.detach()
    return found


@torch.no_grad()
def _computed_buffer(family: nn.Module, module: nn.Module, name: str) -> Tensor | None:
    """None if the family's initialisation does not write all of the buffer."""
    results = []
    for filler in (0, 1):
        trial = copy.deepcopy(module)  # of tensors without storage
        for key, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                setattr(trial, key, torch.full_like(buffer, filler, device="cpu"))
        with torch.random.fork_rng([]):
            private_transformers.initialise_weights(family, trial)
        results.append(trial.get_buffer(name))
    return results[0] if results[0].equal(results[1]) else None
