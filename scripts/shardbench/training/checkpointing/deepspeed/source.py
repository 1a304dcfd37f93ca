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
from shardbench.training.internals.private_zero_state import (
    PARTITIONED,
    REPLICATED,
    STAGE_3,
    UNWRAPPED,
)

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_SCALAR_TYPES = (bool, int, float, str)
_COMPARED_AT_ONCE = 1 << 24  # elements


def _is_dynamic(scaler: Mapping[str, Any]) -> bool:
    return bool(scaler.get("dynamic") or scaler.get("dynamic_loss_scale"))


class DeepSpeedSource:
    def __init__(self, engine: Any, with_frozen: bool = True) -> None:
        self._engine, self._zero = engine, engine.optimizer
        self._with_frozen = with_frozen
        self._kind = private_zero_state.kind_of(engine)
        if reason := private_zero_state.why_masters_are_unknown(engine):
            raise CheckpointError(f"this writer cannot save {reason}")
        self._names = Names(engine.module)
        self._model = {
            "tied": state.tied_names(engine.module),
            "pretrained": pretrained.describe(engine.module, self._names.all()),
        }
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self.device = torch.device(engine.device)
        self.transient = self._kind == STAGE_3 and bool(
            self._zero.swap_optimizer or self._zero.params_in_nvme_and_cpu
        )

    def _stepping(self) -> Any:
        """The one with the state. ZeRO makes an Adagrad anew, and the engine keeps the old."""
        return self._zero if self._kind == UNWRAPPED else self._zero.optimizer

    def why_stock(self) -> str | None:
        """Why this rank's state cannot be saved in pieces, as it is now."""
        module, optimizer = self._engine.module, self._stepping()
        for name, tensor in (*module.named_parameters(), *self.buffers().items()):
            if not state.is_plain(tensor):
                return f"{name} is no plain tensor ({type(tensor).__name__})"
        if self._kind != UNWRAPPED and optimizers.writes_outside_its_step(optimizer):
            # The model's weights then differ from the masters, and a load makes them from those.
            return f"{type(optimizer).__name__} changes its weights between steps"
        try:
            list(self._frozen() if self._kind == STAGE_3 else self.units())
        except CheckpointError as error:
            return str(error)
        # State that is swapped out has no shapes, and DeepSpeed swaps only that of its own Adam.
        return None if self.transient else optimizers.why_not_in_pieces(optimizer)

    @torch.no_grad()
    def has_edited_weights(self) -> bool:
        """Whether the model's weights are not their masters' rounding, in this rank's part.

        DeepSpeed saves both below stage 3. At stage 3 it saves only the masters, as we do.
        """
        if self._kind in (UNWRAPPED, STAGE_3):
            return False
        differs = torch.zeros((), dtype=torch.bool, device=self.device)
        for master, parameters in private_zero_state.masters(self._engine):
            spans = self._unit(master, parameters).spans
            for parameter, (_, _, start, length, offset) in zip(parameters, spans, strict=True):
                weights = parameter.reshape(-1)[start : start + length]
                masters = master.reshape(-1)[offset : offset + length]
                for first in range(0, length, _COMPARED_AT_ONCE):
                    part = slice(first, first + _COMPARED_AT_ONCE)
                    rounded = masters[part].to(weights.dtype).to(weights.device)
                    differs |= (weights[part] != rounded).any()
        return bool(differs)  # the only wait for the device

    def _unit(self, master: Tensor, parameters: list[Any]) -> Unit:
        spans, offset = [], 0
        for parameter in parameters:
            if self._kind == STAGE_3:  # this rank's shards, end to end
                length = parameter.partition_numel()
                start = self._rank * length
            elif self._kind in PARTITIONED:
                start, length, offset = private_zero_state.own_fragment(parameter)
            else:  # whole parameters, end to end
                start, length = 0, parameter.numel()
            spans.append(self._names.span(parameter, start, length, offset))
            offset += length
        unit = Unit(master, spans, self._stepping(), is_exposed=self._kind == UNWRAPPED)
        if self._kind in (STAGE_3, *PARTITIONED):
            return unit
        return unit._replace(copy=(self._rank, self._ranks))

    def units(self) -> Iterator[Unit]:
        for index, (master, parameters) in enumerate(private_zero_state.masters(self._engine)):
            if self._kind == STAGE_3:
                with private_zero_state.subgroup_readable(self._zero, index):
                    yield self._unit(master, parameters)
            else:
                yield self._unit(master, parameters)
        yield from self._frozen()

    def units_to_fill(self) -> Iterator[list[Unit]]:
        """After each list, the model's weights follow the masters that were just loaded."""
        zero = self._zero
        if self._kind == STAGE_3:
            zero.checkpoint_event_prologue()
            units = [self._unit(*pair) for pair in private_zero_state.masters(self._engine)]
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
                if self._kind in PARTITIONED:
                    private_zero_state.publish_partitions(zero)
                elif self._kind in REPLICATED:
                    for master, weights in private_zero_state.masters(self._engine):
                        parts = master.reshape(-1).split([weight.numel() for weight in weights])
                        for weight, part in zip(weights, parts, strict=True):
                            weight.copy_(part.view_as(weight))
        workarounds.replay_cpu_adam(self._engine.basic_optimizer)

    def _groups(self) -> list[list[Tensor]]:
        """The model's parameters in each of the optimizer's groups."""
        zero, own = self._zero, self._engine.basic_optimizer.param_groups
        if self._kind == UNWRAPPED:
            return [group["params"] for group in own]
        if self._kind in PARTITIONED:
            return [parameters for _, parameters in private_zero_state.masters(self._engine)]
        if self._kind != STAGE_3:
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
