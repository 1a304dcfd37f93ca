"""The memory, disk and step time of a whole run: its engine's and its writer's."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from shardbench.runs.run import Run
from shardbench.runs.variants import micro_batch_choices
from shardbench.settings.common import Settings
from shardbench.settings.declaration import SAVING_JOBS, SPEED_JOBS, Job
from shardbench.specs import long_context, memory, storage
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import GIB, Machine
from shardbench.specs.split import Split
from shardbench.specs.work import Rates
from shardbench.specs.writers import WRITERS

_FILLED_BY_AUTO = 0.9  # of a device


def device_bytes(settings: Settings, machine: Machine) -> int:
    """A rank's predicted peak on its device."""
    formula = partial(ENGINES[settings.engine].device_bytes, machine=machine)
    return int(_as_recomputed(formula, settings, machine))


def leanest_device_bytes(settings: Settings, machine: Machine) -> int:
    """The same if the run, where it adapts to the memory, saves all that it can."""
    if settings.recompute == "auto":
        settings = _steps_of_auto(settings, machine)[-1]
    return ENGINES[settings.engine].leanest_device_bytes(settings, machine)


def step_seconds(settings: Settings, rates: Rates) -> float | None:
    """None if a rate that the engine needs is unknown."""
    formula = partial(ENGINES[settings.engine].step_seconds, rates=rates)
    if formula(settings) is None:
        return None
    return _as_recomputed(lambda own: formula(own) or 0, settings, rates.machine)


def _as_recomputed(
    formula: Callable[[Settings], float], settings: Settings, machine: Machine
) -> float:
    """`recompute: auto` lies between two of its steps, as near to the first as memory allows."""
    if settings.recompute != "auto":
        return formula(settings)
    room = _FILLED_BY_AUTO * (machine.usable_device_bytes(settings) or math.inf)
    for ends in pairwise(_steps_of_auto(settings, machine)):
        most, least = (ENGINES[settings.engine].device_bytes(end, machine) for end in ends)
        if least <= room:
            break
    share = min(1, max(0, most - room) / max(1, most - least))
    return (1 - share) * formula(ends[0]) + share * formula(ends[1])


def _steps_of_auto(settings: Settings, machine: Machine) -> list[Settings]:
    """Each takes less of the device than the one before."""
    offloads = machine.device == "cuda" and long_context.may_offload(settings)
    values = [False, "auto", *["offload"] * offloads]
    return [settings.model_copy(update={"recompute": value}) for value in values]


def host_bytes(job: Job, settings: Settings, machine: Machine) -> int:
    """A rank's predicted peak in host memory."""
    if job == "storage":
        return int(memory.CPU_PROCESS_BYTES) + storage.held_bytes(settings)

    def formula(own: Settings) -> float:
        activations = memory.offloaded_activation_bytes(own, machine, Split(own.tensor_parallel))
        return ENGINES[own.engine].host_bytes(own, machine) + activations

    total = _as_recomputed(formula, settings, machine)
    if job in SAVING_JOBS:
        total += WRITERS[settings.writer].host_bytes(settings)
    return int(total)


def checkpoint_bytes(settings: Settings) -> int:
    """What one save puts on the disk."""
    writer = WRITERS[settings.writer]
    return writer.checkpoint_bytes(settings) if writer.writes_files else 0


def disk_bytes(job: Job, settings: Settings) -> int:
    """All ranks' saves and swap files."""
    if job in (*SPEED_JOBS, "rehearsal"):  # a save stays until the next one is complete
        saves = 2 if settings.checkpoint_every else 0
    elif job == "storage":
        saves = settings.saves
    elif job == "resume":
        saves = 1
    else:
        saves = settings.steps // (settings.checkpoint_every or settings.steps)
    return saves * checkpoint_bytes(settings) + memory.swap_bytes(settings)


def why_run_cannot_fit(run: Run, machine: Machine) -> str | None:
    """The reason why the run surely exceeds the memory, even at its smallest micro-batch."""
    if run.job in ("probe", "script") or run.unsupported:
        return None
    if run.job == "storage":
        return storage.why_it_cannot_fit(run.settings, machine.host_bytes)
    if run.job == "rehearsal":  # the node's other ranks are not there
        machine = machine._replace(host_bytes=None)
    smallest = micro_batch_choices(run.settings)[-1]
    if smallest.device == "auto" and not machine.device_bytes:
        # The run may land on a CPU, which would ignore the limit.
        smallest = smallest.model_copy(update={"device_memory_limit": None})
    return why_it_cannot_fit(smallest, machine)


def why_it_cannot_fit(settings: Settings, machine: Machine) -> str | None:
    """A reason if even a lower bound on the run's memory exceeds the machine's."""
    if not settings.steps:  # the optimizer's state comes with the first update
        return None
    least = ENGINES[settings.engine].least_bytes(settings, machine)
    for place, needed, size in (
        ("GPU", least.device, machine.usable_device_bytes(settings)),
        ("node", least.node, machine.host_bytes),
    ):
        if size and needed > size:
            return f"it needs at least {needed / GIB:.3g} GiB on a {place} of {size / GIB:.3g} GiB"
    return None
