"""Any DeepSpeed engine's state as named pieces. Each of its optimizers has a layout of its own."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.system.errors import CheckpointError
from shardbench.training.checkpointing import optimizers, pretrained, restoring, state
from shardbench.training.checkpointing.state import Names, Unit, persistent_buffers
from shardbench.training.contract.structure import full_size
from shardbench.training.internals import deepspeed_workarounds as workarounds
from shardbench.training.internals import private_zero_state

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_SCALAR_TYPES = (bool, int, float, str)
_COMPARED_AT_ONCE = 1 << 24  # elements

# The classes in which DeepSpeed wraps the basic optimizer, by name.
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_PARTITIONED = ("DeepSpeedZeroOptimizer", "BF16_Optimizer")  # each rank has a part of the masters
_REPLICATED = ("FP16_Optimizer", "FP16_UnfusedOptimizer")  # each rank has all of them
_UNWRAPPED = ""  # as in fp32 at stage 0, where the parameters are their own masters
# Where a master is flat: the attributes with the masters, and with the parameters of each.
_FLAT = {
    _STAGE_3: ("fp32_partitioned_groups_flat", "fp16_groups"),
    "DeepSpeedZeroOptimizer": ("single_partition_of_fp32_groups", "bit16_groups"),
    "BF16_Optimizer": ("fp32_groups_flat_partition", "bf16_groups"),
    "FP16_Optimizer": ("fp32_groups_flat", "fp16_groups"),
}


def _is_dynamic(scaler: Mapping[str, Any]) -> bool:
    return bool(scaler.get("dynamic") or scaler.get("dynamic_loss_scale"))


class DeepSpeedSource:
    def __init__(self, engine: Any, with_frozen: bool = True) -> None:
        self._engine, self._zero = engine, engine.optimizer
        self._with_frozen = with_frozen
        self._kind = type(self._zero).__name__
        if engine.optimizer is engine.basic_optimizer:
            self._kind = _UNWRAPPED
        if reason := self._why_unsupported():
            raise CheckpointError(f"this writer cannot save {reason}")
        self._names = Names(engine.module)
        self._model = {
            "tied": state.tied_names(engine.module),
            "pretrained": pretrained.describe(engine.module, self._names.all()),
        }
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self.device = torch.device(engine.device)
        self.transient = self._kind == _STAGE_3 and bool(
            self._zero.swap_optimizer or self._zero.params_in_nvme_and_cpu
        )

    def _why_unsupported(self) -> str | None:
        engine, zero = self._engine, self._zero
        if engine.basic_optimizer is None:
            return "an engine without an optimizer"
        if engine.mp_world_size > 1 or engine.pipeline_parallelism or engine.has_moe_layers:
            return "DeepSpeed's pipeline, tensor or expert parallelism"
        if engine.zenflow:
            return "the state of ZenFlow"
        if self._kind not in (_UNWRAPPED, _STAGE_3, *_PARTITIONED, *_REPLICATED):
            return f"the state of {self._kind}"
        if private_zero_state.has_second_optimizer(zero):
            return "an optimizer that is offloaded in part, or Muon"
        return None

    def _stepping(self) -> Any:
        """The one with the state. ZeRO makes an Adagrad anew, and the engine keeps the old."""
        return self._zero if self._kind == _UNWRAPPED else self._zero.optimizer

    def why_stock(self) -> str | None:
        """Why this rank's state cannot be saved in pieces, as it is now."""
        module, optimizer = self._engine.module, self._stepping()
        for name, tensor in (*module.named_parameters(), *self.buffers().items()):
            if not state.is_plain(tensor):
                return f"{name} is no plain tensor ({type(tensor).__name__})"
        if self._kind != _UNWRAPPED and optimizers.writes_outside_its_step(optimizer):
            # The model's weights then differ from the masters, and a load makes them from those.
            return f"{type(optimizer).__name__} changes its weights between steps"
        try:
            list(self._frozen() if self._kind == _STAGE_3 else self.units())
        except CheckpointError as error:
            return str(error)
        # State that is swapped out has no shapes, and DeepSpeed swaps only that of its own Adam.
        return None if self.transient else optimizers.why_not_in_pieces(optimizer)

    @torch.no_grad()
    def has_edited_weights(self) -> bool:
        """Whether the model's weights are not their masters' rounding, in this rank's part.

        DeepSpeed saves both below stage 3. At stage 3 it saves only the masters, as we do.
        """
        if self._kind in (_UNWRAPPED, _STAGE_3):
            return False
        differs = torch.zeros((), dtype=torch.bool, device=self.device)
        for master, parameters in self._masters():
            spans = self._unit(master, parameters).spans
            for parameter, (_, _, start, length, offset) in zip(parameters, spans, strict=True):
                weights = parameter.reshape(-1)[start : start + length]
                masters = master.reshape(-1)[offset : offset + length]
                for first in range(0, length, _COMPARED_AT_ONCE):
                    part = slice(first, first + _COMPARED_AT_ONCE)
                    rounded = masters[part].to(weights.dtype).to(weights.device)
                    differs |= (weights[part] != rounded).any()
        return bool(differs)  # the only wait for the device

    def _masters(self) -> list[tuple[Tensor, list[Any]]]:
        """This rank's master tensors, each with the parameters that it holds a fragment of."""
        zero = self._zero
        if self._kind in _FLAT:
            masters_name, groups_name = _FLAT[self._kind]
            return list(zip(getattr(zero, masters_name), getattr(zero, groups_name), strict=True))
        masters = []
        for group in self._engine.basic_optimizer.param_groups:
            masters += group["params"]
        weights = masters
        if self._kind != _UNWRAPPED:
            weights = list(chain.from_iterable(zero.fp16_groups))
        return [(master, [weight]) for master, weight in zip(masters, weights, strict=True)]

    def _unit(self, master: Tensor, parameters: list[Any]) -> Unit:
        spans, offset = [], 0
        for parameter in parameters:
            if self._kind == _STAGE_3:  # this rank's shards, end to end
                length = parameter.partition_numel()
                start = self._rank * length
            elif self._kind in _PARTITIONED:
                start, length, offset = private_zero_state.own_fragment(parameter)
            else:  # whole parameters, end to end
                start, length = 0, parameter.numel()
            spans.append(self._names.span(parameter, start, length, offset))
            offset += length
        unit = Unit(master, spans, self._stepping(), is_exposed=self._kind == _UNWRAPPED)
        if self._kind in (_STAGE_3, *_PARTITIONED):
            return unit
        return unit._replace(copy=(self._rank, self._ranks))

    def units(self) -> Iterator[Unit]:
        for index, (master, parameters) in enumerate(self._masters()):
            if self._kind == _STAGE_3:
                with private_zero_state.subgroup_readable(self._zero, index):
                    yield self._unit(master, parameters)
            else:
                yield self._unit(master, parameters)
        yield from self._frozen()

    def units_to_fill(self) -> Iterator[list[Unit]]:
        """After each list, the model's weights follow the masters that were just loaded."""
        zero = self._zero
        if self._kind == _STAGE_3:
            zero.checkpoint_event_prologue()
            units = [self._unit(*pair) for pair in self._masters()]
            swapped = [i for i in range(len(units)) if private_zero_state.is_on_nvme(zero, i)]
            resident = [i for i in range(len(units)) if i not in swapped]
            yield [*(units[index] for index in resident), *self._frozen()]
            for index in resident:
                private_zero_state.publish_subgroup(zero, index)
            for index in swapped:  # one at a time, as each needs the swap buffers
                with private_zero_state.subgroup_to_fill(zero, index):
                    yield [units[index]]
            zero.checkpoint_event_epilogue()
        else:
            yield list(self.units())
            with torch.no_grad():
                if self._kind in _PARTITIONED:
                    private_zero_state.publish_partitions(zero)
                elif self._kind in _REPLICATED:
                    for master, weights in self._masters():
                        parts = master.reshape(-1).split([weight.numel() for weight in weights])
                        for weight, part in zip(weights, parts, strict=True):
                            weight.copy_(part.view_as(weight))
        workarounds.replay_cpu_adam(self._engine.basic_optimizer)

    def _groups(self) -> list[list[Tensor]]:
        """The model's parameters in each of the optimizer's groups."""
        zero, own = self._zero, self._engine.basic_optimizer.param_groups
        if self._kind == _UNWRAPPED:
            return [group["params"] for group in own]
        if self._kind in _PARTITIONED:
            return [parameters for _, parameters in self._masters()]
        if self._kind != _STAGE_3:
            return list(zero.fp16_groups)
        groups: list[list[Tensor]] = [[] for _ in own]
        for index, parameters in enumerate(zero.fp16_groups):
            groups[zero.sub_group_to_group_id[index]] += parameters
        return groups

    def _frozen(self) -> Iterator[Unit]:
        """The parameters that no optimizer has."""
        if not self._with_frozen:
            return
        zero = self._zero
        trained = set(chain.from_iterable(self._groups()))
        for parameter in self._engine.module.parameters():
            if parameter in trained:
                continue
            if not hasattr(parameter, "ds_tensor"):  # it is not sharded
                span = self._names.span(parameter, 0, parameter.numel())
                yield Unit(parameter.data, [span], copy=(self._rank, self._ranks))
                continue
            size, shard = parameter.partition_numel(), parameter.ds_tensor.data
            if len(shard) != size or shard.dtype != parameter.dtype or zero.params_in_nvme_and_cpu:
                raise CheckpointError("this writer cannot save frozen weights on NVMe or quantised")
            yield Unit(shard, [self._names.span(parameter, self._rank * size, size)])

    def buffers(self) -> dict[str, Tensor]:
        return persistent_buffers(self._engine.module)

    def size(self) -> int:
        trained_bytes = 4 * optimizers.expected_vectors(self._engine.basic_optimizer)
        total = 0
        for parameter in self._engine.module.parameters():
            if parameter.requires_grad:
                total += full_size(parameter) * trained_bytes
            elif self._with_frozen:
                total += full_size(parameter) * parameter.itemsize
        return total // self._ranks + (1 << 20)

    def header(self) -> dict[str, Any]:
        engine, scaler = self._engine, private_zero_state.loss_scaler(self._zero)
        scaling = {}
        if scaler:
            scaling = {k: v for k, v in vars(scaler).items() if isinstance(v, _SCALAR_TYPES)}
        return self._model | {
            "counters": {name: getattr(engine, name) for name in _COUNTERS},
            "optimizer": optimizers.algorithm(engine.basic_optimizer),
            "groups": state.group_settings(engine.basic_optimizer),
            "group_of": self._names.group_of(self._groups()),
            "loss_scaler": scaling,
            "lr_scheduler": engine.lr_scheduler.state_dict() if engine.lr_scheduler else None,
            "buffers": list(self.buffers()),
            "extra_state": state.extra_states(engine.module),
        }

    def restore(self, header: Mapping[str, Any]) -> None:
        self.restore_progress(header)
        restoring.restore_groups(self._engine.basic_optimizer, header)  # the others may refuse

    def restore_progress(self, header: Mapping[str, Any]) -> None:
        """All of it that is not the optimizer's."""
        engine, scaler = self._engine, private_zero_state.loss_scaler(self._zero)
        state.restore_extra_states(engine.module, header.get("extra_state", {}))
        for name, value in header.get("counters", {}).items():
            setattr(engine, name, value)
        saved = header.get("loss_scaler", {})
        if scaler and _is_dynamic(saved) == _is_dynamic(vars(scaler)):
            keys = _SCALER_STATE if _is_dynamic(saved) else ["cur_iter"]  # a fixed scale stays
            vars(scaler).update({key: saved[key] for key in keys if key in saved})
        if engine.lr_scheduler and header.get("lr_scheduler"):
            engine.lr_scheduler.load_state_dict(header["lr_scheduler"])
