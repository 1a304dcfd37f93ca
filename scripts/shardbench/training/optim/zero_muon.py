"""Tells Muon where its matrices lie in DeepSpeed's flat masters.

DeepSpeed has a Muon of its own, for which every holder gathers and orthogonalises a matrix, with
other coefficients and rules than torch's.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardbench.system.errors import TuningError
from shardbench.training.contract import structure
from shardbench.training.internals import private_zero_state
from shardbench.training.optim import muon, owners
from shardbench.training.optim.muon import Held


def check(model: torch.nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any]) -> None:
    """Before the engine is made."""
    zero = config.get("zero_optimization")
    zero = zero if isinstance(zero, dict) else {"stage": zero}
    offload = zero.get("offload_optimizer") or {}
    is_plain = offload.get("device") != "nvme" and offload.get("ratio", 1) == 1
    if not is_plain or offload.get("super_offload") or zero.keys() & {"zenflow", "reflow"}:
        raise TuningError(
            "DeepSpeed offloads only Adam to NVMe, in part, or by a method of its own"
        )
    sections = {"tensor_parallel": "autotp_size", "expert_parallel": "autoep_size"}
    for section, size in sections.items():
        if (config.get(section) or {}).get(size, 1) > 1:
            raise TuningError(
                f"Muon cannot find its matrices under DeepSpeed's {section}. Use tuned.fully_shard"
            )
    given = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in given:
            raise TuningError(
                f"{name} is not in the optimizer, and beside DeepSpeed's no other can train it. "
                "Pass both, as in optimizer=[muon, adamw], or freeze it"
            )


def follow(engine: Any) -> None:
    if not muon.among(engine.basic_optimizer):
        return
    if reason := private_zero_state.why_masters_are_unknown(engine):
        raise TuningError(f"Muon cannot find its matrices under {reason}")
    found: dict[Tensor, list[Held]] = {}
    parameters_of = dict(private_zero_state.masters(engine))

    def locate(master: Tensor) -> list[Held]:
        if master not in found:
            found[master] = _held_in(engine, parameters_of[master])
        return found[master]

    muon.shard(engine.basic_optimizer, locate)


def _held_in(engine: Any, parameters: list[Any]) -> list[Held]:
    kind, group = private_zero_state.kind_of(engine), engine.seq_data_parallel_group
    ranks, index = dist.get_process_group_ranks(group), dist.get_rank(group)
    held, offset = [], 0
    for parameter in parameters:
        shape = tuple(structure.shape_in_passes(parameter))
        if kind == private_zero_state.STAGE_3:  # an equal share of each parameter
            length = parameter.partition_numel()
            starts = [place * length for place in range(len(ranks))]
        elif kind in private_zero_state.PARTITIONED:  # of the one buffer that all are views of
            length = parameter.untyped_storage().nbytes() // parameter.itemsize // len(ranks)
            starts = [place * length - parameter.storage_offset() for place in range(len(ranks))]
            start, size, offset = private_zero_state.own_fragment(parameter)
            expected = range(parameter.numel())[
                max(0, starts[index]) : max(0, starts[index] + length)
            ]
            if range(start, start + size) != expected:
                raise RuntimeError("DeepSpeed has divided the weights in a way that we do not know")
        else:
            length, starts = parameter.numel(), [0] * len(ranks)
        ranges = tuple(
            (rank, range(at, at + length)) for rank, at in zip(ranks, starts, strict=True)
        )
        held.append(
            Held(owners.in_ranges(shape, ranges, group), offset, torch.device(engine.device))
        )
        offset += length
    return held
