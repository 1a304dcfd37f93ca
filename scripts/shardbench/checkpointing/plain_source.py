"""The state of a plain, DDP or FSDP2 model and its torch optimizer, as named pieces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardbench.checkpointing import extra_state, json_values, pretrained, restoring, state
from shardbench.checkpointing.state import Names, Unit
from shardbench.system.errors import CheckpointError
from shardbench.tuning.optimizer import MasterOptimizer, local


class _Shards:
    """Stands for an optimizer of DTensors, with this rank's shards of its state."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameter: Tensor, shard: Tensor) -> None:
        self._optimizer, self._parameter, self._shard = optimizer, parameter, shard
        held = optimizer.state.get(parameter, {})
        self.state = {shard: {key: local(value) for key, value in held.items()}}

    def give_back(self) -> None:
        """After a load, which may have made new tensors."""
        whole: Any = self._parameter
        shard = self._shard
        per_weight = state.tensors_of(Unit(shard, [], self))
        loaded = {}
        for key, value in self.state.get(shard, {}).items():
            if key in per_weight:
                layout = {"shape": whole.shape, "stride": whole.stride()}
                loaded[key] = DTensor.from_local(
                    value, whole.device_mesh, whole.placements, **layout
                )
            else:
                loaded[key] = restoring.scalar(self._optimizer, shard, key, value)
        self._optimizer.state[whole] = loaded


class PlainSource:
    transient = False

    def __init__(self, model: nn.Module, optimizer: Any, scheduler: Any = None) -> None:
        self._rank, self._ranks = 0, 1
        if dist.is_initialized():
            self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        # Accelerate and Lightning wrap the optimizer.
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            optimizer = optimizer.optimizer
        self._model, self.optimizer, self._scheduler = model, optimizer, scheduler
        state.reshard(self._model)
        self._parameters = list(model.parameters())
        if reason := self._why_unsupported():
            raise CheckpointError(f"this writer cannot save {reason}")
        self._names = Names(model, state.unwrapped_name)
        self._pretrained = pretrained.describe(model, self._names.all())
        devices = {parameter.device for parameter in self._parameters}
        self.device = next((d for d in devices if d.type == "cuda"), torch.device("cpu"))
        for unit in self.units():  # what cannot be saved is refused now, and not at a save
            json_values.dumps(state.describe(unit))

    def _why_unsupported(self) -> str | None:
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
        usual = (torch.optim.Optimizer.state_dict, MasterOptimizer.state_dict)
        if type(self.optimizer).state_dict not in usual:
            return f"{type(self.optimizer).__name__}, which keeps its state in a way of its own"
        return None

    def shapes(self) -> list[Any]:
        """All ranks must have the same."""
        return [[span.name, span.shape] for unit in self.units() for span in unit.spans]

    def _masters(self) -> dict[Tensor, Tensor]:
        """Each trained parameter, and the tensor that the optimizer updates for it."""
        if isinstance(self.optimizer, MasterOptimizer):
            return {parameter: master for parameter, master, _ in self.optimizer.masters()}
        groups = self.optimizer.param_groups
        return {parameter: parameter for group in groups for parameter in group["params"]}

    def _group_of(self) -> dict[str, int]:
        parameters = {master: parameter for parameter, master in self._masters().items()}
        groups = [group["params"] for group in self.optimizer.param_groups]
        return self._names.group_of(map(parameters.__getitem__, masters) for masters in groups)

    def units(self) -> Iterator[Unit]:
        masters = self._masters()
        inner = self.optimizer
        if isinstance(inner, MasterOptimizer):
            inner = inner.inner
        for parameter in dict.fromkeys([*self._parameters, *masters]):
            master = masters.get(parameter, parameter)
            is_trained = parameter in masters and (parameter.requires_grad or master in inner.state)
            optimizer = inner if is_trained else None
            if isinstance(master, DTensor):
                master = local(master.detach())
                optimizer = _Shards(inner, parameter, master) if is_trained else None
            start, copy = self._place(parameter)
            spans = self._names.spans(parameter, start, master.numel(), 0)
            yield Unit(master, spans, optimizer, copy)

    def _place(self, parameter: Tensor) -> tuple[int, tuple[int, int]]:
        """Where this rank's part starts, and its index among the ranks with the same part."""
        if not isinstance(parameter, DTensor):
            return 0, (self._rank, self._ranks)
        mesh, placements = parameter.device_mesh, parameter.placements
        sharded = [placement for placement in placements if placement != Replicate()]
        if mesh.size() != self._ranks or sharded not in ([], [Shard(0)]):
            raise CheckpointError(
                "this writer cannot save tensor, pipeline or expert parallelism: a parameter has "
                f"the placements {placements} on {mesh.size()} of {self._ranks} rank(s)"
            )
        start, index, copies = 0, 0, 1
        for dimension, placement in enumerate(placements):
            coordinate, size = mesh.get_local_rank(dimension), mesh.size(dimension)
            if placement == Replicate():
                index, copies = index * size + coordinate, copies * size
            else:  # by rows, as torch.chunk splits them
                start = coordinate * math.ceil(len(parameter) / size) * parameter.shape[1:].numel()
        return start, (index, copies)

    def units_to_fill(self) -> Iterator[list[Unit]]:
        state.reshard(self._model)
        units = list(self.units())
        yield units
        for unit in units:
            if isinstance(unit.optimizer, _Shards):
                unit.optimizer.give_back()
        if isinstance(self.optimizer, MasterOptimizer):
            self.optimizer.write_weights()

    def buffers(self) -> dict[str, Tensor]:
        buffers = state.persistent_buffers(self._model)
        return {state.unwrapped_name(name): buffer for name, buffer in buffers.items()}

    def size(self) -> int:
        vectors = 2 if isinstance(self.optimizer, torch.optim.SGD) else 3
        total = 0
        for unit in self.units():
            total += unit.master.nbytes * (vectors if unit.optimizer else 1) // unit.copy[1]
        return total

    def header(self) -> dict[str, Any]:
        header = {
            "groups": state.group_settings(self.optimizer),
            "group_of": self._group_of(),
            "lr_scheduler": self._scheduler.state_dict() if self._scheduler else None,
            "buffers": list(self.buffers()),
            "extra_state": extra_state.capture(self._model),
            "pretrained": self._pretrained,
        }
        if isinstance(self.optimizer, MasterOptimizer):
            header["scaling"] = self.optimizer.loss_scale.state
        return header

    def restore(self, header: Mapping[str, Any]) -> None:
        restoring.restore_groups(self.optimizer, header)
        extra_state.restore(self._model, header.get("extra_state", {}))
        if isinstance(self.optimizer, MasterOptimizer):
            self.optimizer.loss_scale.restore(header.get("scaling"))
        if self._scheduler and header.get("lr_scheduler"):
            self._scheduler.load_state_dict(header["lr_scheduler"])
