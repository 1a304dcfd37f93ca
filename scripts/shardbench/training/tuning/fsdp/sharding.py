"""torch's `fully_shard`, with compiled blocks and our own units in place of its hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardbench.system.errors import TuningError
from shardbench.training import self_checks, versions
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp
from shardbench.training.optim import muon
from shardbench.training.optim.combined import Optimizers, as_one
from shardbench.training.parallel import agreement, layouts, sequence
from shardbench.training.parallel.expert_parallel import IN_PIECES
from shardbench.training.parallel.partition import Partition
from shardbench.training.tuning import causal_lm, fallbacks
from shardbench.training.tuning.experts import fusing
from shardbench.training.tuning.fsdp import parameters
from shardbench.training.tuning.fsdp.flat_state import FlatState
from shardbench.training.tuning.fsdp.optimizer import ShardedOptimizer
from shardbench.training.tuning.fsdp.parameters import Values
from shardbench.training.tuning.fsdp.units import FsdpScheduler, StockHooks
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE, Ranks, device_of
from shardbench.training.tuning.model import (
    Parts,
    Recompute,
    Unpad,
    check_switches,
    tune_blocks,
    tune_head,
)

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fully_shard(
    model: nn.Module,
    optimizer: Optimizers,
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
    auto_recompute: Recompute = True,
    values: Callable[[nn.Parameter], Tensor] | None = None,
    tensor_parallel: int = 1,
    context_parallel: int = 1,
    expert_parallel: int = 1,
    replicas: int = 1,
    sequence_parallel: sequence.Wanted = True,
    example: Mapping[str, Any] | None = None,
) -> tuple[nn.Module, ShardedOptimizer]:
    """Shards the model in place with FSDP2. Returns it, and the optimizer to use from now on.

    Several optimizers in a list become one.
    The passes run in `dtype`, by default each weight's own, and the trained parameters become fp32
    masters, unless `masters` is false. The gradients are reduced in `reduce_dtype`, by default
    `dtype`. `clip` limits the gradient's norm. `offload` keeps all shards in host memory.
    `compile` defaults to compiling on a GPU only. The next four switch off a part each.
    `values` gives each parameter's starting value, for a model on the meta device.
    `tensor_parallel`, `context_parallel`, `expert_parallel` and `replicas` give a layout of all
    ranks, in place of `mesh`. `example` is a micro-batch for tensor parallelism's trial, if the
    model takes more than tokens.
    Raises `TuningError`, before anything is changed, for what cannot be tuned safely.
    """
    optimizer = checked_optimizer(optimizer, clip)
    check_switches(unpad, auto_recompute)
    options: dict[str, Any] = {
        "dtype": dtype,
        "reduce_dtype": reduce_dtype,
        "masters": masters,
        "reshard_after_forward": reshard_after_forward,
        "offload": offload,
        "compile": compile,
        "cuda_graphs": cuda_graphs,
        "unpad": unpad,
        "fuse_head": fuse_head,
        "auto_recompute": auto_recompute,
    }
    degrees = {
        "tensor_parallel": tensor_parallel,
        "context_parallel": context_parallel,
        "expert_parallel": expert_parallel,
        "replicas": replicas,
    }
    if all(degree == 1 for degree in degrees.values()):
        return model, shard(model, optimizer, clip, mesh=mesh, values=values, **options)
    if mesh is not None:
        raise TuningError(f"{', '.join(degrees)} make the mesh. Pass them, or `mesh`")
    layout = layouts.mesh_of(**degrees)
    device = device_of(layout)

    def partition_of() -> Partition:
        divisions = layouts.divisions(model, layout, device, example, sequence_parallel)
        divisions |= layouts.by_context(model, layout, device, context_parallel)
        return Partition(model, layout, divisions, expert_parallel=expert_parallel)

    partition, sharded = shard_checked(model, optimizer, partition_of, values, clip, **options)
    if partition.sharing is not None:
        agreement.check_every_pass(model, partition.sharing, device)
    return model, sharded


def checked_optimizer(given: object, clip: float) -> torch.optim.Optimizer:
    optimizer = as_one(given)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TuningError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    if clip < 0:
        raise TuningError(f"clip must be 0 or more, not {clip}")
    return optimizer


def shard_checked(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    partition_of: Callable[[], Partition],
    values: Values | None,
    clip: float,
    **options: Any,
) -> tuple[Partition, ShardedOptimizer]:
    """`shard` for a person's model under a layout, whose ranks may not start alike."""
    _check(model, optimizer, values, options["dtype"], options["reduce_dtype"])
    for (module, name), value in parameters.buffer_values(model, values).items():
        setattr(module, name, value)  # the trials need them
    start = agreement.StartingWeights(model, values)
    start.require_the_same()
    with layouts.refusals(), fusing.fused(model):
        partition = partition_of()
    watched = start.value_of if values else None
    sharded = shard(model, optimizer, clip, partition=partition, values=watched, **options)
    if values:
        start.require_the_same()
    return partition, sharded


def shard(
    model: nn.Module, optimizer: torch.optim.Optimizer, clip: float, **options: Any
) -> ShardedOptimizer:
    """`options` are those of `shard_model`."""
    units, ranks, in_fp16, is_compiled = shard_model(model, optimizer, **options)
    muon.shard(optimizer)
    flat_state = None
    if ranks.layout is None:
        flat_state = FlatState(model, structure.find_blocks(model), optimizer, ranks)
    scaled_in = torch.float16 if in_fp16 else torch.float32
    sharded_optimizer = ShardedOptimizer(optimizer, units, flat_state, ranks, scaled_in, clip)
    if is_compiled:
        sharded_optimizer.fuse(fallbacks.attach(model))
    return sharded_optimizer


class Sharding(NamedTuple):
    units: Sequence[FsdpScheduler | StockHooks]
    """For each of the rank's pipeline stages, or else for the model."""
    ranks: Ranks
    in_fp16: bool
    is_compiled: bool


def shard_model(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    *,
    dtype: torch.dtype | None,
    values: Values | None,
    reduce_dtype: torch.dtype | None = None,
    masters: bool = True,
    mesh: DeviceMesh | None = None,
    partition: Partition | None = None,
    reshard_after_forward: bool | int = True,
    offload: bool = False,
    compile: bool | None = None,
    cuda_graphs: bool = True,
    **switches: Any,
) -> Sharding:
    """All of `fully_shard` but the optimizer's step. `switches` are those of `Parts`."""
    _check(model, optimizer, values, dtype, reduce_dtype)
    buffer_values = parameters.buffer_values(model, values)
    if partition:
        mesh = partition.data_mesh
    elif mesh is None:
        mesh = init_device_mesh(layouts.device_type(), (dist.get_world_size(),))
    ranks = Ranks(mesh, offload)
    if partition and partition.splits_model:
        ranks = Ranks(mesh, offload, partition.mesh, partition.experts)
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
    if why_stock and ranks.layout is not None:
        raise TuningError(f"a layout that splits the model has no stock path, and {why_stock}")
    if why_stock and not all(parameter.dim() for parameter in model.parameters()):
        raise TuningError(f"torch's own fully_shard takes no scalar parameter, and {why_stock}")

    for (module, name), value in buffer_values.items():
        setattr(module, name, value)
    model_fallbacks = fallbacks.attach(model)
    in_fp16 = any(_dtype_of_passes(p.dtype, dtype) == torch.float16 for p in model.parameters())
    if why_stock:
        model_fallbacks.add("all", why_stock)
        # The trained weights become fp32 masters, so FSDP2 must be told what they came in.
        narrow = [p.dtype for p in model.parameters() if p.requires_grad and p.itemsize == 2]
        dtype = dtype or next(iter(narrow), None)
    parts = Parts(compiled, cuda_graphs, merge=True, **switches)
    roots = partition.roots if partition else {model: structure.find_blocks(model)}
    if partition:
        partition.apply(is_sharded=True, optimizer=optimizer)
        if partition.splits_model:  # a replay holds one pass's activations, and no collective
            parts = replace(parts, cuda_graphs=False, merge=False, group=partition.sharing)
            parts = replace(parts, context=partition.groups.get("context"))
        if partition.experts:
            parts = replace(parts, experts=partition.experts.group)
            if compiled:
                model_fallbacks.add("expert parallelism", IN_PIECES)
        if partition.stages:  # they run many micro-batches in a row, and so stay gathered
            reshard_after_forward = False
    for root, blocks in roots.items():
        options = reshard_after_forward, optimizer, reduce_dtype, masters
        parameters.shard_parameters(root, blocks, values, dtype, ranks, *options)
    if partition:
        partition.finish()
    if why_stock:
        return Sharding([StockHooks(model)], ranks, in_fp16, is_compiled=False)
    tune_head(model, parts)
    units = [_tune(root, blocks, dtype, ranks, parts) for root, blocks in roots.items()]
    if partition:
        partition.wrap_blocks()
    return Sharding(units, ranks, in_fp16, compiled)


def _check(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    values: Values | None,
    dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
) -> None:
    parameters.check(model, optimizer, values is not None)
    for name, asked in {"dtype": dtype, "reduce_dtype": reduce_dtype}.items():
        if asked not in (None, *_DTYPES):
            raise TuningError(f"{name} must be one of {', '.join(map(str, _DTYPES))}, not {asked}")


def _tune(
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
