"""torch's `fully_shard`, applied to flat units of compiled blocks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardbench.internals import private_transformers
from shardbench.system.errors import TuningError
from shardbench.tuning import causal_lm, checks, notes, structure
from shardbench.tuning.blocks import CompiledBlocks
from shardbench.tuning.fsdp import flat
from shardbench.tuning.fsdp.flat import FlatUnit
from shardbench.tuning.fsdp.staging import Stage
from shardbench.tuning.optimizer import MasterOptimizer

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
) -> tuple[nn.Module, MasterOptimizer]:
    """Shards the model in place with FSDP2. Returns it, and the optimizer to use from now on.

    Weights and gradients have `dtype`, by default the model's, and the optimizer keeps fp32
    masters. `clip` limits the gradient's norm. `offload` keeps all shards in host memory.
    `compile` defaults to compiling on a GPU only. `cuda_graphs=False` never replays the blocks.
    `values` gives each parameter's starting value, for a model on the meta device.
    Raises `TuningError`, before anything is changed, for what cannot be tuned safely.
    """
    _check(model, optimizer, values is not None)
    dtype = _precision(model, dtype)
    if clip < 0:
        raise TuningError(f"clip must be 0 or more, not {clip}")
    mesh = mesh or _all_ranks()
    device = torch.device(mesh.device_type)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())

    model_notes = notes.attach(model)
    model_notes.is_sharded = True
    compiled = device.type == "cuda" if compile is None else compile
    causal_lm.use_lean_loss(model, compiled, model_notes)

    def value_of(parameter: nn.Parameter) -> Tensor:
        value = values(parameter) if values else parameter
        return value.detach().to(device, dtype)

    units = shard_in_units(
        model,
        structure.find_blocks(model),
        optimizer.param_groups,
        value_of,
        mesh=mesh,
        reshard_after_forward=reshard_after_forward,
        offload=offload,
        compiled=compiled,
        cuda_graphs=cuda_graphs,
    )
    # FSDP2 shards along the mesh's last dimension, and replicates along any before it.
    shard_group = mesh.get_group(mesh.ndim - 1)
    master_optimizer = MasterOptimizer(optimizer, device, dtype, clip, group=shard_group)
    if compiled:
        master_optimizer.fuse(model_notes)
    follow_passes(model, master_optimizer, units)
    if hasattr(model, "generate") and model not in causal_lm.pretrained_models(model):
        fsdp.register_fsdp_forward_method(model, "generate")  # PEFT's never calls its `forward`
    return model, master_optimizer


def shard_in_units(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    param_groups: list[dict[str, Any]],
    value_of: Callable[[nn.Parameter], Tensor],
    *,
    mesh: DeviceMesh,
    reshard_after_forward: bool | int,
    offload: bool,
    compiled: bool,
    cuda_graphs: bool,
) -> list[FlatUnit]:
    """Replaces the parameters, in the model and in the groups. No flat one spans two groups."""
    on_gpu, model_notes = mesh.device_type == "cuda", notes.attach(model)
    options: dict[str, Any] = {"mesh": mesh}
    if offload:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=on_gpu)

    stage = Stage(is_needed=lambda: False)
    if not blocks:
        model_notes.add("blocks", "the model has no ModuleList or Sequential of layers")
    elif compiled:
        # The graphs can hold a copy of every block's weights, which would undo an offload.
        replays = cuda_graphs and on_gpu and not offload
        if replays and _shares_weights(model, blocks):
            model_notes.add("CUDA graphs", "a block shares a weight with another part of the model")
            replays = False
        compiled_blocks = CompiledBlocks(model, blocks, model_notes, cuda_graphs=replays)
        stage = Stage(is_needed=compiled_blocks.replays_this_pass)

    sharder = _Sharder(model, blocks, param_groups, value_of, stage)
    groups = structure.group_blocks(blocks) if blocks else []
    for group in groups:
        if sharder.flatten(group):  # one unit at a time, so no device holds the whole model
            fsdp.fully_shard(group, reshard_after_forward=reshard_after_forward, **options)
    sharder.fill_the_rest()
    fsdp.fully_shard(model, **options)
    sharder.update_groups()
    return sharder.units


def _shares_weights(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    """A weight that a block shares is in no flat parameter, so it has no fixed address."""
    holders = structure.holders(model, blocks)
    for block in blocks:
        for parameter in block.parameters():
            if holders[parameter] != [block]:
                return True
    return False


def _all_ranks() -> DeviceMesh:
    if not dist.is_initialized():
        raise TuningError("call torch.distributed.init_process_group first")
    on_gpu = torch.cuda.is_available() and dist.get_backend() != "gloo"
    return init_device_mesh("cuda" if on_gpu else "cpu", (dist.get_world_size(),))


def _check(model: nn.Module, optimizer: torch.optim.Optimizer, has_values: bool) -> None:
    checks.check_model(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TuningError(f"expected a torch optimizer, not {type(optimizer).__name__}")
    checks.check_parameters(model, optimizer)
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or hasattr(parameter, "ds_id"):
            raise TuningError(f"{name} is sharded or quantised already, so it cannot be flattened")
        if not parameter.is_floating_point():
            raise TuningError(f"{name} is of {parameter.dtype}, so it cannot be flattened")
        if parameter.is_meta and not has_values:
            raise TuningError(f"{name} is on the meta device. Pass `values`")
    if reason := structure.why_flattening_unties(model):
        raise TuningError(reason)
    for module in model.modules():
        if private_transformers.recomputes_reentrantly(module):
            raise TuningError(flat.REENTRANT)
    if not any(parameter.requires_grad for parameter in checks.parameters_of(optimizer)):
        raise TuningError("the optimizer has no parameter that requires a gradient")
    if optimizer.state:
        raise TuningError("the optimizer has state already, which flattening would lose")
    needs_matrices = checks.needs_whole_matrices(optimizer)
    if needs_matrices:
        raise checks.matrix_optimizer_error(optimizer)
    if needs_matrices is None:
        raise TuningError(
            f"{type(optimizer).__name__} failed on a small trial matrix, so it is not known "
            "whether it updates each weight by itself, as flat shards need"
        )


def _precision(model: nn.Module, dtype: torch.dtype | None) -> torch.dtype:
    if not dtype:
        dtypes = {parameter.dtype for parameter in model.parameters()}
        if len(dtypes) > 1:
            names = " and ".join(sorted(map(str, dtypes)))
            raise TuningError(f"the model mixes {names}. Pass `dtype`")
        (dtype,) = dtypes
    if dtype not in _DTYPES:
        raise TuningError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}")
    return dtype


class _Sharder:
    """Replaces the model's parameters, and remembers the optimizer's group of each."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        param_groups: list[dict[str, Any]],
        value_of: Callable[[nn.Parameter], Tensor],
        stage: Stage,
    ) -> None:
        self.units: list[FlatUnit] = []
        self._param_groups, self._value_of, self._stage = param_groups, value_of, stage
        self._parts = flat.parts_of(model)
        self._holders = structure.holders(model, blocks)
        self._model = model
        self._paths = {module: path for path, module in model.named_modules()}
        self._group_of: dict[Tensor, int] = {}
        """The index of each trained parameter's group in the optimizer."""
        for index, group in enumerate(param_groups):
            self._group_of |= {p: index for p in group["params"] if p.requires_grad}
        self._members: dict[int, list[tuple[nn.Module, str]]] = defaultdict(list)
        """By group: the module and attribute at which each of its new parameters is found."""

    def flatten(self, blocks: Sequence[nn.Module]) -> bool:
        """Makes a unit of the blocks. Returns False if they have no weights of their own."""
        by_group = defaultdict(list)
        for block in blocks:
            for parameter in block.parameters():
                if self._holders[parameter] == [block]:
                    by_group[self._group_of.get(parameter)].append(parameter)
        flats: list[flat.Flat] = []
        for index, parameters in by_group.items():
            path = f"{self._paths[blocks[0]]}.{flat.ATTRIBUTE}.{len(flats)}"
            trained = index is not None
            flats.append(flat.flatten(parameters, self._parts, self._value_of, trained, path))
            if index is not None:
                self._members[index].append((flats[-1], "flat"))
            for parameter in parameters:
                del self._parts[parameter]
                parameter.data = parameter.new_empty(0)  # the user may still hold a list of them
        if flats:
            self.units.append(FlatUnit(blocks, flats, self._stage))
            flat.accept_state_dicts(self._model, [self._paths[block] for block in blocks], flats)
        return bool(flats)

    def fill_the_rest(self) -> None:
        """Gives the parameters that are in no unit their starting values, device and dtype."""
        for parameter, part in self._parts.items():
            index = self._group_of.get(parameter)
            filled = nn.Parameter(self._value_of(parameter), requires_grad=index is not None)
            for module, name in part.places:
                setattr(module, name, filled)
            if index is not None:
                self._members[index].append(part.places[0])

    def update_groups(self) -> None:
        """Points the optimizer at the new parameters, once FSDP2 has put its own in place."""
        for index, group in enumerate(self._param_groups):
            group["params"] = [getattr(module, name) for module, name in self._members[index]]
            group.pop("param_names", None)


def follow_passes(model: nn.Module, optimizer: MasterOptimizer, units: list[FlatUnit]) -> None:
    def begin(_model: nn.Module, _args: object) -> None:
        for unit in units:
            unit.expects_backward = torch.is_grad_enabled()

    def before_step(*_: object) -> None:
        for unit in units:
            unit.hide_weights()

    for entry in {model, *causal_lm.pretrained_models(model)}:
        entry.register_forward_pre_hook(begin)
    optimizer.register_step_pre_hook(before_step)
