"""torch's `fully_shard`, with compiled blocks and our own units in place of its hooks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate

from shardbench.system.errors import TuningError
from shardbench.training import self_checks, versions
from shardbench.training.contract import structure
from shardbench.training.internals import private_fsdp
from shardbench.training.tuning import causal_lm, checks, fallbacks
from shardbench.training.tuning.blocks import CompiledBlocks
from shardbench.training.tuning.fsdp import buffers
from shardbench.training.tuning.fsdp.flat_state import FlatState
from shardbench.training.tuning.fsdp.optimizer import (
    ShardedOptimizer,
    follow_parameters,
    is_per_weight,
)
from shardbench.training.tuning.fsdp.ranks import Ranks
from shardbench.training.tuning.fsdp.units import FsdpScheduler, StockHooks
from shardbench.training.tuning.fsdp.weight import GIVEN_DTYPE, places_of

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fully_shard(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    dtype: torch.dtype | None = None,
    clip: float = 0.0,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int = True,
    offload: bool = False,
    compile: bool | None = None,
    cuda_graphs: bool = True,
    values: Callable[[nn.Parameter], Tensor] | None = None,
) -> tuple[nn.Module, ShardedOptimizer]:
    """Shards the model in place with FSDP2. Returns it, and the optimizer to use from now on.

    The passes run in `dtype`, by default each weight's own, and the trained parameters become fp32
    masters. `clip` limits the gradient's norm. `offload` keeps all shards in host memory.
    `compile` defaults to compiling on a GPU only. `cuda_graphs=False` never replays the blocks.
    `values` gives each parameter's starting value, for a model on the meta device.
    Raises `TuningError`, before anything is changed, for what cannot be tuned safely.
    """
    _check_model(model, values is not None)
    _check_optimizer(model, optimizer)
    if dtype not in (None, *_DTYPES):
        raise TuningError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}")
    if clip < 0:
        raise TuningError(f"clip must be 0 or more, not {clip}")
    buffer_values = buffers.starting_values(model, values)
    ranks = Ranks(mesh or _all_ranks(), offload)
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
        *(self_checks.fsdp2, fully_shard, of_transformers, ranks.mesh, compiled),
        ranks=ranks.mesh.mesh.flatten().tolist(),
        refusal=TuningError,
    )
    if why_stock and not all(parameter.dim() for parameter in model.parameters()):
        raise TuningError(f"torch's own fully_shard takes no scalar parameter, and {why_stock}")

    for (module, name), value in buffer_values.items():
        setattr(module, name, value)
    model_fallbacks = fallbacks.attach(model)
    in_fp16 = any(_dtype_of_passes(p.dtype, dtype) == torch.float16 for p in model.parameters())
    blocks = structure.find_blocks(model)
    sharded: FsdpScheduler | StockHooks
    if why_stock:
        model_fallbacks.add("all", why_stock)
        # The trained weights become fp32 masters, so FSDP2 must be told what they came in.
        narrow = [p.dtype for p in model.parameters() if p.requires_grad and p.itemsize == 2]
        sharder = _Sharder(model, values, dtype or next(iter(narrow), None), ranks)
        sharder.shard_all(blocks, optimizer, reshard_after_forward, offload)
        sharded = StockHooks(model)
    else:
        causal_lm.use_lean_loss(model, compiled, model_fallbacks)
        sharded = shard_in_units(
            model,
            blocks,
            values,
            optimizer=optimizer,
            dtype=dtype,
            mesh=ranks.mesh,
            reshard_after_forward=reshard_after_forward,
            offload=offload,
            compiled=compiled,
            cuda_graphs=cuda_graphs,
        )
    flat_state = FlatState(model, blocks, optimizer, ranks)
    scaled_in = torch.float16 if in_fp16 else torch.float32
    sharded_optimizer = ShardedOptimizer(optimizer, sharded, flat_state, ranks, scaled_in, clip)
    if compiled and not why_stock:
        sharded_optimizer.fuse(model_fallbacks)
    return model, sharded_optimizer


def shard_in_units(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    values: Callable[[nn.Parameter], Tensor] | None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    dtype: torch.dtype | None,
    mesh: DeviceMesh,
    reshard_after_forward: bool | int,
    offload: bool,
    compiled: bool,
    cuda_graphs: bool,
) -> FsdpScheduler:
    """Replaces the parameters by DTensors, in the model and in the optimizer."""
    on_gpu, model_fallbacks = mesh.device_type == "cuda", fallbacks.attach(model)
    ranks = Ranks(mesh, offload)
    sharder = _Sharder(model, values, dtype, ranks)
    sharder.shard_all(blocks, optimizer, reshard_after_forward, offload)

    replays = compiled and cuda_graphs and on_gpu and not offload
    if replays and sharder.has_shared_weights:
        model_fallbacks.add("CUDA graphs", "a block shares a weight with another part of the model")
        replays = False
    if not blocks:
        model_fallbacks.add("blocks", structure.NO_BLOCKS)
    elif compiled:
        for block in blocks:
            private_fsdp.compile_as_plain_modules(block)
        CompiledBlocks(model, blocks, model_fallbacks, cuda_graphs=replays)
    units = FsdpScheduler(model, blocks, sharder.dtypes, ranks, fixed_addresses=replays)

    # As FSDP2's own hooks would.
    cast_to = dtype if sharder.is_mixed else None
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


class _Sharder:
    def __init__(
        self,
        model: nn.Module,
        values: Callable[[nn.Parameter], Tensor] | None,
        dtype: torch.dtype | None,
        ranks: Ranks,
    ) -> None:
        self._model, self._values, self._dtype, self._ranks = model, values, dtype, ranks
        self._places = places_of(model)
        self._replacements: dict[Tensor, nn.Parameter] = {}
        self.dtypes: dict[nn.Parameter, torch.dtype] = {}
        """Of each new parameter in the passes."""
        self.is_mixed = False
        """Whether the passes run in another dtype than the weights came in."""
        self.has_shared_weights = False
        """A block's shared weight belongs to the root, whose memory has no fixed address."""

    def shard_all(
        self,
        blocks: Sequence[nn.Module],
        optimizer: torch.optim.Optimizer | None,
        reshard_after_forward: bool | int,
        offload: bool,
    ) -> None:
        options: dict[str, Any] = {
            "mesh": self._ranks.mesh,
            "reshard_after_forward": reshard_after_forward,
            "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=self._dtype),
        }
        if offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=self._ranks.offloads)
        holders = structure.holders(self._model, blocks)
        for block in blocks:  # one at a time, so that no device holds the whole model
            if all(holders[parameter] == [block] for parameter in block.parameters()):
                self._shard(block, options)
            else:
                self.has_shared_weights = True
        self._shard(self._model, options)
        if optimizer:
            follow_parameters(optimizer, self._replacements)

    def _shard(self, module: nn.Module, options: dict[str, Any]) -> None:
        """Those of the module's parameters that are not sharded yet."""
        given = [parameter for parameter in module.parameters() if parameter in self._places]
        dtypes = [self._fill(parameter) for parameter in given]
        scalars = {parameter for parameter in module.parameters() if not parameter.dim()}
        fsdp.fully_shard(module, ignored_params=scalars, **options)
        for parameter, dtype in zip(given, dtypes, strict=True):
            sharded = getattr(*self._places.pop(parameter)[0])
            vars(sharded).update(vars(parameter), **{GIVEN_DTYPE: dtype})
            self._replacements[parameter] = sharded
            self.dtypes[sharded] = _dtype_of_passes(dtype, self._dtype)
            self.is_mixed |= self.dtypes[sharded] != dtype

    def _fill(self, parameter: nn.Parameter) -> torch.dtype:
        """Puts its starting value in its place, and returns the dtype that the value came in."""
        value = (self._values(parameter) if self._values else parameter).detach()
        dtype, ranks = value.dtype, self._ranks
        value = value.to(ranks.device).contiguous()
        if parameter.requires_grad and value.itemsize < torch.float32.itemsize:
            value = value.float()
        if not value.dim():  # FSDP2 refuses scalars, so every rank keeps them
            value = DTensor.from_local(value.clone(), ranks.mesh, [Replicate()] * ranks.mesh.ndim)
            value = value.cpu() if ranks.offloads else value
        filled = nn.Parameter(value, parameter.requires_grad)
        for module, name in self._places[parameter]:
            setattr(module, name, filled)
        return dtype


def _all_ranks() -> DeviceMesh:
    if not dist.is_initialized():
        raise TuningError("call torch.distributed.init_process_group first")
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    return init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))


def _check_model(model: nn.Module, has_values: bool) -> None:
    checks.check_model(model)
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or hasattr(parameter, "ds_id"):
            raise TuningError(f"{name} is sharded or quantised already. Use torch's fully_shard")
        if parameter.is_meta and not has_values:
            raise TuningError(f"{name} is on the meta device. Pass `values`")
    if reason := structure.why_flattening_unties(model):
        raise TuningError(reason)


def _check_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TuningError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    checks.check_parameters(model, optimizer)
    for parameter in checks.parameters_of(optimizer):
        for name, value in optimizer.state.get(parameter, {}).items():
            is_an_array = isinstance(value, Tensor) and value.dim() > 0
            if is_an_array and not is_per_weight(name, value, parameter):
                raise TuningError(
                    f"the optimizer has state already, and its {name} cannot be sharded like the "
                    "weight. Shard the model before the first step"
                )
