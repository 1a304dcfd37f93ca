"""Gives a model's tensors their starting values, and has FSDP2 shard the parameters."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardbench.system.errors import TuningError
from shardbench.training.checkpointing.state import chunk
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp, private_torch, private_transformers
from shardbench.training.parallel import placement
from shardbench.training.parallel.placement import Placement
from shardbench.training.tuning import causal_lm, checks
from shardbench.training.tuning.fsdp.optimizer import (
    follow_parameters,
    is_per_weight,
    refuse_other_optimizers,
)
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE, KEEPS_DTYPE, Place, Ranks, places_of
from shardbench.training.unit_sizes import is_sharded_by_rows

Values = Callable[[nn.Parameter], Tensor]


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
    stacks, by_rows = structure.stacks_of(blocks), set()
    placed: set[nn.Parameter] = set()
    """Those that are DTensors by our own doing, and that FSDP2 leaves alone."""
    options: dict[str, Any] = {
        "mesh": ranks.mesh,
        "shard_placement_fn": lambda parameter: Shard(int(parameter in by_rows)),
        "reshard_after_forward": reshard_after_forward,
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype),
    }
    if ranks.has_offload_policy:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=ranks.offloads)
    places, holders = places_of(model), structure.holders(model, blocks)
    replacements: dict[Tensor, nn.Parameter] = {}
    tensor_mesh, of_scalars = None, ranks.mesh
    if ranks.layout is not None and ranks.layout["tensor"].size() > 1:
        tensor_mesh = ranks.layout["tensor"]
        of_scalars = ranks.layout[*ranks.mesh.mesh_dim_names or (), "tensor"]

    def fill(parameter: nn.Parameter) -> torch.dtype:
        """Puts its starting value in its place, and returns the dtype that the value came in."""
        value = (values(parameter) if values else parameter).detach()
        given_dtype = value.dtype
        own = placement.of(parameter)
        # Experts that all shards divide are stored as any weight is, whoever computes them.
        is_placed = bool(own and own.experts and len(value) % ranks.shards)
        if own and (own.cut or is_placed):
            value = own.own_part(value)
        value = value.to(ranks.device).contiguous()
        if masters and parameter.requires_grad and value.itemsize < torch.float32.itemsize:
            value = value.float()
        if not value.dim():  # FSDP2 refuses scalars, so every rank keeps them
            value = DTensor.from_local(value.clone(), of_scalars, [Replicate()] * of_scalars.ndim)
            value, is_placed = value.cpu() if ranks.offloads else value, True
        elif own and is_placed:
            value = _shard_own_experts(value, own, ranks)
        elif tensor_mesh is not None and own:  # so that it keeps its shape
            by_rank = [Shard(own.cut.dim) if own.cut else Replicate()]
            whole = torch.empty(parameter.shape, device="meta")
            value = DTensor.from_local(
                value, tensor_mesh, by_rank, shape=whole.shape, stride=whole.stride()
            )
        filled = nn.Parameter(value, parameter.requires_grad)
        if is_placed:
            placed.add(filled)
        elif parameter in stacks and is_sharded_by_rows(len(value), value.shape[1], ranks.shards):
            by_rows.add(filled)
        for module, name in places[parameter]:
            setattr(module, name, filled)
        return given_dtype

    for module in (*blocks, model):  # one at a time, so that no device holds the whole model
        if module is not model and any(holders[p] != [module] for p in module.parameters()):
            continue  # a block that shares a weight is left to the root
        unsharded = [parameter for parameter in module.parameters() if parameter in places]
        given_dtypes = [fill(parameter) for parameter in unsharded]
        fsdp.fully_shard(module, ignored_params=placed & set(module.parameters()), **options)
        by_rows.clear()  # it would keep their unsharded values
        for parameter, given_dtype in zip(unsharded, given_dtypes, strict=True):
            replacements[parameter] = sharded = getattr(*places.pop(parameter)[0])
            vars(sharded).update(
                vars(parameter), **{GIVEN_DTYPE: given_dtype, KEEPS_DTYPE: not masters}
            )
    if optimizer:
        follow_parameters(optimizer, replacements)
        given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        refuse_other_optimizers(
            {
                old: new
                for old, new in replacements.items()
                if new.requires_grad and new not in given
            }
        )


def _shard_own_experts(experts: Tensor, own: Placement, ranks: Ranks) -> Tensor:
    """Among the ranks that compute them, which no placement on FSDP2's mesh describes."""
    assert ranks.experts is not None
    shard = chunk(experts, own.shard_dim, ranks.experts.shards, ranks.experts.shard_index).clone(
        memory_format=torch.contiguous_format
    )
    mesh, whole = ranks.experts.mesh_of_weights, torch.empty(own.shape, device="meta")
    along = {"expert": Shard(0), "expert_shard": Shard(own.shard_dim)}
    placements = [along.get(axis, Replicate()) for axis in mesh.mesh_dim_names or ()]
    sharded = DTensor.from_local(shard, mesh, placements, shape=whole.shape, stride=whole.stride())
    return (
        private_fsdp.sharded_like(sharded, shard.cpu().pin_memory()) if ranks.offloads else sharded
    )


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


def buffer_values(model: nn.Module, values: Callable[[Any], Tensor] | None) -> dict[Place, Tensor]:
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
