"""Measures how much memory a rank uses: its peaks, and its tensors by kind."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from shardbench.engines.protocol import Engine
from shardbench.jobs.rank import Rank
from shardbench.specs.engines import ENGINES
from shardbench.specs.writers import WRITERS
from shardbench.training import saved_activations
from shardbench.training.optim.master import local
from shardbench.training.step import Mark, Phase
from shardbench.watch.notes import host_peak


def _report_highest(rank: Rank, name: str, sizes: Mapping[str, int]) -> None:
    """Reports each size as its maximum over ranks."""
    all_ranks = rank.gather(sizes)
    rank.report(name, {column: max(own.get(column, 0) for own in all_ranks) for column in sizes})


def _held_by_cuda_graphs() -> int:
    """A replay writes its activations into the graphs' own pool, and the allocator sees none."""
    held = 0
    for segment in torch.cuda.memory_snapshot():
        if tuple(segment["segment_pool_id"]) != (0, 0):  # the allocator's usual pool
            held += segment["total_size"] - segment["allocated_size"]
    return held


def end_warmup(rank: Rank) -> dict[str, int]:
    """Returns the GPU's peaks so far, and starts them anew.

    While CUDA graphs are recorded, their activations do count as allocated. So the graphs' pool
    may be added only to the peak of later steps.
    """
    if rank.device.type != "cuda":
        return {}
    peaks = _device_peaks()
    torch.cuda.reset_peak_memory_stats()
    return peaks


def _device_peaks(unseen: int = 0) -> dict[str, int]:
    reserved = torch.cuda.max_memory_reserved()
    used = min(torch.cuda.max_memory_allocated() + unseen, reserved)
    return {"peak_device_bytes": used, "peak_device_reserved_bytes": reserved}


def report_peaks(
    rank: Rank, prefix: str = "", host: bool = True, in_warmup: Mapping[str, int] | None = None
) -> None:
    """Reports the peaks since the process began, or since `reset_peaks`."""
    settings, peaks = rank.settings, {}
    resident = host_peak()
    is_elsewhere = ENGINES[settings.engine].has_state_in_another_process(settings)
    if resident and host and not is_elsewhere and not WRITERS[settings.writer].has_second_process:
        peaks["peak_host_bytes"] = resident
    if rank.device.type == "cuda":
        peaks |= _device_peaks(unseen=_held_by_cuda_graphs())
    for name, size in (in_warmup or {}).items():
        peaks[name] = max(peaks[name], size)
    _report_highest(rank, f"{prefix}peaks", {prefix + name: size for name, size in peaks.items()})


def reset_peaks(rank: Rank) -> bool:
    """Returns whether the kernel let the host's peak be reset as well."""
    if rank.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, which psutil cannot do
    except OSError:
        return False
    return True


def report_kinds(rank: Rank, engine: Engine, step: Callable[[Mark], object]) -> None:
    """Takes one more step, untimed, and adds up the storage of its tensors after each phase."""
    prefix_by_device = {rank.device.type: ""}
    if rank.device.type == "cuda":
        prefix_by_device["cpu"] = "host_"
    # Weak references, so that watching keeps no activation alive.
    activations: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
    highest: dict[str, int] = {}

    def note_saved_tensor(tensor: Tensor) -> None:
        (storage,) = _storages([tensor])
        if all(storage is not weights for weights in _storages(engine.network.parameters())):
            activations.add(storage)

    def count(_phase: Phase) -> None:
        held = {
            kind: _storages(tensors) for kind, tensors in engine.held_tensors()._asdict().items()
        }
        held["activation"] = list(activations)
        # A storage counts once, for the first kind that has it: in fp32 a weight may be its own
        # master copy.
        counted: set[tuple[str, int]] = set()
        for kind, storages in held.items():
            sizes = {(s.device.type, s.data_ptr()): s.nbytes() for s in storages}
            uncounted = sizes.keys() - counted
            for device, prefix in prefix_by_device.items():
                size = sum(sizes[place, address] for place, address in uncounted if place == device)
                column = f"{prefix}{kind}_bytes"
                highest[column] = max(highest.get(column, 0), size)
            counted |= uncounted

    with saved_activations.watched(note_saved_tensor):
        step(count)
    highest.pop("host_activation_bytes", None)  # a kernel's seeds, at most
    if ENGINES[rank.settings.engine].has_state_in_another_process(rank.settings):
        highest.pop("host_optimizer_bytes", None)
    _report_highest(rank, "kinds", highest)


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    with torch.no_grad():
        return [local(tensor).untyped_storage() for tensor in tensors]
