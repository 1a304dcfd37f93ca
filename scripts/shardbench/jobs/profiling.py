"""Takes further, untimed steps under torch's profiler: where a step goes, and who waits for whom.

Whatever goes wrong with the profiler costs its columns, and never the run.
"""

import contextlib
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch.profiler import profile, record_function

from shardbench.jobs.rank import Rank
from shardbench.records import traces
from shardbench.training.internals.private_torch import profiler_is_running
from shardbench.training.step import Mark, Phase

# Without `profile_steps`, ranks take so many steps to find a straggler, or so many seconds' worth.
_STEPS_FOR_WAITING = 3
_SECONDS_FOR_WAITING = 10
_STRAGGLING = 0.2  # of a step

Parts = dict[str, float]


@contextlib.contextmanager
def _costing_only_the_profile() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"shardbench: no profile of these steps: {error}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def recording(read: Callable[[profile], None]) -> Iterator[None]:
    """Profiles the block, and then calls `read`. If the profiler fails, the block still runs."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself in the log
    profiler = None
    with _costing_only_the_profile():  # as where another profiler is running
        starting = profile()
        starting.start()
        profiler = starting
    yield
    if profiler:
        with _costing_only_the_profile():
            if not profiler_is_running():  # reading it now would crash the process
                raise RuntimeError("the model's own profiler has ended ours")
            profiler.stop()
            read(profiler)


def report_profile(rank: Rank, step: Callable[[Mark], object], last_seconds: float) -> None:
    """`last_seconds` is the time that this rank's last step took."""
    count = rank.settings.profile_steps
    if not count and rank.settings.ranks == 1:
        return
    if not count:
        count, seconds = _STEPS_FOR_WAITING, max(rank.gather(last_seconds))
        if count * seconds > _SECONDS_FOR_WAITING:
            count = math.ceil(_SECONDS_FOR_WAITING / seconds)

    own: list[Parts] = []
    with recording(lambda profiler: own.extend(_read(rank, profiler))):
        if rank.settings.profile_steps:  # so that updates in the background are under way
            step(lambda _: None)
        rank.barrier(own_stream=True)
        for _ in range(count):
            with record_function(traces.STEP):
                step(_mark)
                rank.barrier(own_stream=True)  # here a rank that ends early waits for the others

    by_rank = rank.gather(own)
    if any(len(steps) != count for steps in by_rank):
        return
    columns: dict[str, object] = {}
    if rank.settings.profile_steps:
        all_steps = [parts for steps in by_rank for parts in steps]
        columns |= {name: statistics.fmean(s[name] for s in all_steps) for name in traces.PARTS}
    columns["profiled_step_seconds"] = statistics.fmean(sum(s.values()) for s in by_rank[0])
    if len(by_rank) > 1:
        columns["rank_waiting_seconds"] = [
            statistics.median(parts["exposed_communication_seconds"] for parts in steps)
            for steps in by_rank
        ]
    # The stages of a pipeline have different work.
    if len(by_rank) > 1 and rank.layout.pipeline == 1 and (found := straggler(by_rank)):
        columns["straggler_rank"], columns["straggler_seconds"] = found
    rank.report("profile", columns)


def _mark(phase: Phase) -> None:
    with record_function(traces.END_OF + phase):
        pass


def _read(rank: Rank, profiler: profile) -> list[Parts]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        profiler.export_chrome_trace(str(path))
        keep_as = rank.folder.trace(rank.index) if rank.settings.profile_steps else None
        events = traces.read(path, keep_as)
    on_gpu = rank.device.type == "cuda"
    steps = traces.parts_of_steps(events, on_gpu, rank.settings.offload_optimizer != "none")
    if not steps:
        raise ValueError("the profiler recorded none of the device's work")
    return steps


def straggler(by_rank: Sequence[Sequence[Parts]]) -> tuple[int, float] | None:
    """The rank whose own work took clearly longer than the others' in every step, and how much.

    Its own work is all but waiting for other ranks and for data.
    """
    extras = []  # [step][rank]: the seconds of its own work beyond the usual rank's
    for ranks in zip(*by_rank, strict=True):
        own = []
        for parts in ranks:
            waiting = parts["exposed_communication_seconds"] + parts["data_wait_seconds"]
            own.append(sum(parts.values()) - waiting)
        usual = statistics.median_low(own)  # up to half of the ranks may be slow
        extras.append([seconds - usual for seconds in own])
    index = max(range(len(by_rank)), key=lambda rank: min(step[rank] for step in extras))
    for step, parts in zip(extras, by_rank[index], strict=True):
        if step[index] < _STRAGGLING * sum(parts.values()):
            return None
    return index, statistics.median(step[index] for step in extras)
