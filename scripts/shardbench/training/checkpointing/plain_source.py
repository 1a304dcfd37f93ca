"""The state of a plain, DDP or FSDP2 model and its torch optimizer, as named pieces."""

import math
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import optimizers, pretrained, restoring, state
from shardbench.training.checkpointing.state import Names, Unit
from shardbench.training.optim.master import MasterOptimizer, local
from shardbench.training.parallel import partition, placement


class Shards:
    """Stands for an optimizer of DTensors, with this rank's shards of its state."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameter: Tensor, shard: Tensor) -> None:
        self._optimizer, self._parameter, self._shard = optimizer, parameter, shard
        held = optimizer.state.get(parameter, {})
        self.state = {shard: {key: local(value) for key, value in held.items()}}

    def give_back(self) -> None:
        """After a load, which may have made new tensors."""
        parameter: Any = self._parameter
        shard = self._shard
        per_weight = state.tensors_of(Unit(shard, [], self))
        loaded = {}
        for key, value in self.state.get(shard, {}).items():
            if key in per_weight:
                layout = {"shape": parameter.shape, "stride": parameter.stride()}
                loaded[key] = DTensor.from_local(
                    value, parameter.device_mesh, parameter.placements, **layout
                )
            else:
                loaded[key] = restoring.scalar(self._optimizer, shard, key, value)
        self._optimizer.state[parameter] = loaded


class TorchSource:
    """What the sources of all torch optimizers share. `units` says where each master lies."""

    transient = False
    optimizer: Any

    def units(self) -> Iterator[Unit]:
        raise NotImplementedError

    @property
    def _inner(self) -> Any:
        """The optimizer that runs the algorithm."""
        is_tuned = isinstance(self.optimizer, MasterOptimizer)
        return self.optimizer.inner if is_tuned else self.optimizer

    def units_to_fill(self) -> Iterator[list[Unit]]:
        units = list(self.units())
        yield units
        for unit in units:
            if isinstance(unit.optimizer, Shards):
                unit.optimizer.give_back()
        if isinstance(self.optimizer, MasterOptimizer):
            self.optimizer.write_weights()

    def size(self) -> int:
        vectors = optimizers.expected_vectors(self._inner)
        total = 0
        for unit in self.units():
            total += unit.master.nbytes * (vectors if unit.optimizer else 1) // unit.copy[1]
        return total


class PlainSource(TorchSource):
    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any = None) -> None:
        self._rank, self._ranks = 0, 1
        if dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        self.stock_optimizer: Any = None
        """The one whose `state_dict` has all the state."""
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            # Accelerate and Lightning wrap the optimizer, and add no state.
            libraries = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
            is_a_trainers = any(name == "accelerate" or "lightning" in name for name in libraries)
            if not is_a_trainers and optimizers.has_its_own_state_dict(optimizer):
                self.stock_optimizer = self.stock_optimizer or optimizer
            optimizer = optimizer.optimizer
        self.stock_optimizer = self.stock_optimizer or optimizer
        self._partition = partition.find(model)
        if self._partition and self._partition.stages:
            model = self._partition.holder
        self._model, self.optimizer, self._scheduler = model, optimizer, scheduler
        self.omits_optimizer_state = False
        self._parameters: list[Tensor] = []
        self.refresh()
        devices = {parameter.device for parameter in self._parameters}
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))

    def refresh(self, saved_ranks: int | None = None) -> None:
        """Call it before each save and load, since a merge or a new adapter changes the model.

        For a load, give the number of ranks that saved.
        """
        state.reshard(self._model)
        self._saved_ranks = saved_ranks
        before, self._parameters = self._parameters, list(self._model.parameters())
        if reason := self._why_unsupported():
            raise CheckpointError(f"this writer cannot save {reason}")
        inside, trained = set(self._parameters), self._masters()
        self._outside = dict.fromkeys(tensor for tensor in trained if tensor not in inside)
        if trained and len(self._outside) == len(trained):
            raise CheckpointError("none of the optimizer's parameters is part of the model")
        self._parameters += self._outside
        names = Names(self._model, state.unwrapped_name, self._outside)
        then, now = ([(id(p), p.shape) for p in own] for own in (before, self._parameters))
        if then != now or names.all() != self._names.all():
            inside_names = Names(self._whole_model, state.unwrapped_name).all()
            self._pretrained = pretrained.describe(self._whole_model, inside_names)
        self._names: Names = names
        if not all(map(state.is_plain, self._outside)):
            raise CheckpointError("the optimizer has a tensor subclass that is not in the model")

    @property
    def _whole_model(self) -> nn.Module:
        """Under a pipeline this rank has values for only some of its parameters."""
        return self._partition.model if self._partition and self._partition.stages else self._model

    def _why_unsupported(self) -> str | None:
        if self._whole_model is not self._model and state.extra_states(self._whole_model):
            return "a pipeline whose modules have extra state"
        if not self._parameters:
            return "a model without parameters"
        if any(hasattr(parameter, "ds_id") for parameter in self._parameters):
            return "a model under ZeRO-3. Use `attach` on its engine"
        if any(isinstance(module, FullyShardedDataParallel) for module in self._model.modules()):
            return "a model under the first FSDP. Use `fully_shard`"
        if len({parameter.device for parameter in self._parameters if parameter.is_cuda}) > 1:
            return "a model that one process spreads over several GPUs"
        if not isinstance(self.optimizer, torch.optim.Optimizer):
            return f"a {type(self.optimizer).__name__} as the optimizer"
        if hasattr(self.optimizer, "consolidate_state_dict"):
            return f"{type(self.optimizer).__name__}, whose state is spread over the ranks"
        return None

    @property
    def is_sharded(self) -> bool:
        """Whether the ranks' state dicts differ."""
        has_shards = any(isinstance(parameter, DTensor) for parameter in self._parameters)
        return has_shards or isinstance(self.optimizer, MasterOptimizer)

    def why_not_the_optimizer(self) -> str | None:
        """Why its state cannot be saved in pieces, as it is now."""
        if self.stock_optimizer is not self.optimizer:
            return f"{type(self.stock_optimizer).__name__} keeps its state in a way of its own"
        if not all(state.is_plain(p) for p in self._masters() if p.requires_grad):
            return "the optimizer trains tensors that are not plain"
        return optimizers.why_not_in_pieces(self._inner)

    def odd_tensors(self, with_frozen: bool) -> dict[str, Tensor]:
        """The parameters and buffers that are not plain, and so in no unit."""
        tensors = state.persistent_buffers(self._model)
        for name, parameter in self._model.named_parameters():
            if with_frozen or parameter.requires_grad:
                tensors[name] = parameter
        odd = {name: tensor for name, tensor in tensors.items() if not state.is_plain(tensor)}
        return {state.unwrapped_name(name): tensor for name, tensor in odd.items()}

    def shapes(self) -> list[Any]:
        """All ranks must have the same."""
        for parameter in self._parameters:
            self._place(parameter)  # it refuses layouts that we cannot save
        if self._whole_model is not self._model:
            return [(name, *own.shape) for name, own in self._whole_model.named_parameters()]
        return [self._names.all(), [tuple(parameter.shape) for parameter in self._parameters]]

    def _masters(self) -> dict[Tensor, Tensor]:
        """Each trained parameter, and the tensor that the optimizer updates for it."""
        if isinstance(self.optimizer, MasterOptimizer):
            return {parameter: master for parameter, master, _ in self.optimizer.masters()}
        groups = self.optimizer.param_groups
        return {parameter: parameter for group in groups for parameter in group["params"]}

    def group_of(self) -> dict[str, int]:
        parameters = {master: parameter for parameter, master in self._masters().items()}
        groups = [group["params"] for group in self.optimizer.param_groups]
        own = self._names.group_of(map(parameters.__getitem__, masters) for masters in groups)
        return self._partition.group_of | own if self._partition else own

    def trained_elsewhere(self) -> list[str]:
        """The names of the parameters that need gradients and are not in the optimizer."""
        masters = self._masters()
        others = [p for p in self._parameters if p.requires_grad and p not in masters]
        return list(self._names.group_of([others]))

    def units(self) -> Iterator[Unit]:
        masters, inner = self._masters(), self._inner
        for parameter in filter(state.is_plain, self._parameters):
            master = masters.get(parameter, parameter)
            may_have_state = self._saved_ranks or parameter.requires_grad or master in inner.state
            shard = local(master.detach()) if isinstance(master, DTensor) else master
            optimizer: Any = inner
            if parameter not in masters or not may_have_state:
                optimizer = None
            elif self.omits_optimizer_state:
                optimizer = SimpleNamespace(state={})  # torch.save writes it
            elif shard is not master:
                optimizer = Shards(inner, master, shard)
            start, copy = self._place(parameter)
            whole = self._names.span(parameter, 0, 0)
            spans = state.spans_of(whole.name, whole.shape, start, shard)
            if (own := placement.of(parameter)) and own.cut:
                spans = own.spans(shard)
            if parameter in self._outside and not isinstance(parameter, DTensor):
                copy = (0, 1)
                if self._rank and self._saved_ranks in (None, self._ranks):
                    spans = [spans[0]._replace(name=f"{whole.name}{state.OF_RANK}{self._rank}")]
            is_own_master = master.dtype == parameter.dtype
            is_exposed = is_own_master or optimizers.writes_outside_its_step(inner)
            yield Unit(shard, spans, optimizer, copy, is_exposed)
        if self._partition:
            yield from self._partition.buffer_units()

    def _place(self, parameter: Tensor) -> tuple[int, tuple[int, int]]:
        """Where this rank's part starts, and its index among the ranks with the same part."""
        if own := placement.of(parameter):
            return own.start, own.copy
        if not isinstance(parameter, DTensor):
            return 0, (self._rank, self._ranks)
        mesh, placements = parameter.device_mesh, parameter.placements
        sharded = [along for along in placements if along != Replicate()]
        is_known = sharded in ([], [Shard(0)]) or (sharded == [Shard(1)] and parameter.dim() > 2)
        if mesh.size() != self._ranks or not is_known:
            raise CheckpointError(
                "this writer cannot save tensor, pipeline or expert parallelism that is not "
                "shardbench.tuned's: a parameter has "
                f"the placements {placements} on {mesh.size()} of {self._ranks} rank(s)"
            )
        start, index, copies = 0, 0, 1
        for dimension, along in enumerate(placements):
            coordinate, size = mesh.get_local_rank(dimension), mesh.size(dimension)
            if along == Replicate():
                index, copies = index * size + coordinate, copies * size
            else:  # as torch.chunk splits
                length, *rest = parameter.shape[int(along == Shard(1)) :]
                start = coordinate * math.ceil(length / size) * math.prod(rest)
        return start, (index, copies)

    def buffers(self) -> dict[str, Tensor]:
        if self._whole_model is not self._model:  # each stage has units for its own
            return {}
        buffers = state.persistent_buffers(self._model).items()
        return {state.unwrapped_name(name): own for name, own in buffers if state.is_plain(own)}

    def header(self) -> dict[str, Any]:
        header = {
            "optimizer": optimizers.algorithm(self._inner),
            "groups": state.group_settings(self.optimizer),
            "group_of": self.group_of(),
            "lr_scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "buffers": list(self.buffers()),
            "extra_state": state.extra_states(self._model),
            "pretrained": self._pretrained,
        }
        if isinstance(self.optimizer, MasterOptimizer):
            header["scaling"] = self.optimizer.loss_scale.state
        if self._partition and self._partition.cuts:
            header |= self._partition.header()
        return header

    def require_the_same_cuts(self, header: Mapping[str, Any]) -> None:
        own = self._partition.header() if self._partition else {}
        there, here = (
            max((cut["parts"] for cut in one.get("cuts", {}).values()), default=1)
            for one in (header, own)
        )
        if there != here:
            raise CheckpointError(f"it was saved with tensor_parallel {there}, and this is {here}")

    def restore(self, header: Mapping[str, Any]) -> None:
        state.restore_extra_states(self._model, header.get("extra_state", {}))
        if isinstance(self.optimizer, MasterOptimizer):
            self.optimizer.loss_scale.restore(header.get("scaling"))
        if self._scheduler and header.get("lr_scheduler"):
            self._scheduler.load_state_dict(header["lr_scheduler"])
        restoring.restore_groups(self.optimizer, header)  # last, since the others may refuse
