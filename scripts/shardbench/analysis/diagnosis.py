"""Why a run is no faster, and what is wrong with the cluster. docs/diagnosis.md has the rules.

A cause is named only if it takes a large share of the step in every repeat, and more than the
steps vary by themselves.
"""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from shardbench.analysis import health, samples, stalls
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Row, Tables
from shardbench.specs.engines import ENGINES

_LEAST_SHARE = 0.2
_LEAST_THROTTLING = 0.05  # of the step; a clock is read exactly, so less of it counts
# On a CPU the cores that compute also move the bytes, so even a perfect link shows waiting.
_LEAST_NETWORK_SHARE_ON_A_CPU = 0.4
_STALL = 1.5  # times the median step
_MOST_OUTLIERS = 8
_LOW_MFU = 0.2
HINT = "`profile_steps: 2` would show why"


class Bottleneck(NamedTuple):
    cause: str
    evidence: str
    remedy: str
    gain: float
    """How many times as fast the step would be without the cause."""

    def __str__(self) -> str:
        gain = f"The most that removing this cause could gain is about {self.gain:.2f}x"
        return f"{self.cause}: {self.evidence}. Try {self.remedy}. {gain}"


class _LostTime(NamedTuple):
    """What one cause costs one run's step."""

    seconds: float
    cause: str
    evidence: str
    """It follows the seconds and the share, as in "0.3 s of a step (40%) <evidence>"."""
    remedy: str
    least_share: float = _LEAST_SHARE


def of_cell(cell: Cell, tables: Tables) -> list[Bottleneck]:
    """The largest gain first."""
    runs = [run for run in cell.timed if run["step_seconds"]]
    if not runs or cell.key["job"] not in ("train", "script"):
        return []
    findings = list(_stalls(cell, tables))
    if cell.key["job"] == "script":  # the other causes' remedies are settings of our engines
        return findings
    for check in _CHECKS:
        losses = []
        for run in runs:
            loss = check(run, tables)
            noise = run["step_seconds_p75"] - run["step_seconds_p25"]
            if loss and loss.seconds > max(loss.least_share * run["step_seconds"], noise):
                losses.append((min(loss.seconds / run["step_seconds"], 0.99), loss))
        # A bad node or GPU is in only some of the repeats.
        if len(losses) == len(runs) or (losses and check in (_straggler, _throttling)):
            share, loss = sorted(losses)[(len(losses) - 1) // 2]
            evidence = f"{number(loss.seconds)} s of a step ({share:.0%}) {loss.evidence}"
            if len(losses) < len(runs):
                evidence += f", in {len(losses)} of {len(runs)} repeats"
            findings.append(Bottleneck(loss.cause, evidence, loss.remedy, 1 / (1 - share)))
    return sorted(findings, key=lambda finding: finding.gain, reverse=True)


def _stalls(cell: Cell, tables: Tables) -> Iterator[Bottleneck]:
    """Steps far slower than their run's median. They count together, in whichever repeat."""
    count, total, lost, slow = 0, 0.0, 0.0, []
    for seconds in samples.step_seconds(cell, tables):
        if not seconds:
            continue
        usual = median(seconds)
        own = [value for value in seconds if value > _STALL * usual]
        count += len(seconds)
        total += sum(seconds)
        lost += sum(own) - usual * len(own)
        slow += own
    if not slow or lost <= _LEAST_SHARE * total:
        return
    speeds = stalls.speeds(cell, tables)
    if speeds and speeds.sustained > (1 - _LEAST_SHARE) * speeds.median:
        return  # those steps had more tokens
    evidence = (
        f"{len(slow) * cell.cycle:,} of {count * cell.cycle:,} steps take {number(median(slow))} s "
        f"instead of {number(median(cell.values('step_seconds')))} s, which costs "
        f"{lost / total:.0%} of the time"
    )
    if speeds and speeds.counts_tokens:
        evidence += (
            f", so {number(speeds.sustained)} tokens/s are sustained, not {number(speeds.median)}"
        )
    remedy = (
        "looking in steps.parquet for their rank and phase, and on that node for other processes, "
        "a busy file system or Python's garbage collector"
    )
    yield Bottleneck("Stalls", evidence, remedy, total / (total - lost))


def wants_a_profile(cell: Cell) -> bool:
    """Whether it leaves most of a GPU unused, and nothing has measured why."""
    mfu = samples.median(samples.column(cell, "mfu"))
    is_low = cell.key["device"] == "cuda" and mfu is not None and mfu < _LOW_MFU
    return is_low and cell.key["job"] == "train" and not cell.key["profile_steps"]


def _remedy(run: Row, cause: str, usual: str) -> str:
    return ENGINES[run["engine"]].remedies(run).get(cause, usual)


def _place(run: Row, rank: int) -> str:
    places = run["rank_places"]
    return f"rank {rank} on {places[rank]}" if places else f"rank {rank}"


def _timed_seconds_by_rank(run: Row, tables: Tables, column: str) -> dict[int, float]:
    """The median over the timed steps."""
    seconds: dict[int, list[float]] = {}
    for row in tables.of(run, "steps"):
        is_timed = row["phase"] == "train" and not (row["warmup"] or row["skipped"])
        if is_timed and not row["saving"] and row[column] is not None:
            seconds.setdefault(row["rank"], []).append(row[column])
    return {rank: median(values) for rank, values in seconds.items()}


def _data(run: Row, tables: Tables) -> _LostTime | None:
    by_rank = _timed_seconds_by_rank(run, tables, "data_seconds")
    if not by_rank:
        return None
    rank = max(by_rank, key=by_rank.__getitem__)
    evidence = "go to fetching samples"
    if len(by_rank) > 1:
        evidence += f", at {_place(run, rank)}"
    remedy = (
        "a faster file system for results/cache, which holds the tokens, or fewer and longer "
        "samples, since Python prepares each by itself"
    )
    return _LostTime(by_rank[rank], "Slow data", evidence, remedy)


def _straggler(run: Row, _tables: Tables) -> _LostTime | None:
    rank = run["straggler_rank"]
    if rank is None:
        return None
    remedy = "a probe job on that node, and look for other processes on it"
    if run["nodes"] > 1:
        remedy = f"--submitit-sbatch exclude={health.node_of(run, rank)}, or {remedy}"
    seconds = _in_a_timed_step(run, run["straggler_seconds"])
    return _LostTime(seconds, "A slow rank", f"go to waiting for {_place(run, rank)}", remedy)


def _in_a_timed_step(run: Row, seconds: float) -> float:
    """The profiler makes a step longer, so what it has measured keeps only its share."""
    return float(seconds * min(1, run["step_seconds"] / run["profiled_step_seconds"]))


def _network(run: Row, _tables: Tables) -> _LostTime | None:
    """What even the rank that waits least must wait. The rest is waiting for slower ranks."""
    on_gpu = run["device"] == "cuda"
    if run["rank_waiting_seconds"] is None or (not on_gpu and run["nodes"] == 1):
        return None
    seconds = _in_a_timed_step(run, min(run["rank_waiting_seconds"]))
    evidence = "go to communication that no computation hides, on every rank"
    if sent := run["network_bytes_per_step"]:
        evidence += f", while the nodes send {number(sent / 1e6)} MB"
    cause = "A slow link between the nodes" if run["nodes"] > 1 else "A slow link between the GPUs"
    remedy = _remedy(run, "network", "a larger `micro_batch`")
    if not ENGINES[run["engine"]].splits_batch or run["pipeline_parallel"] > 1:
        cause = "Ranks that wait for each other's part of the model"
    least = _LEAST_SHARE if on_gpu else _LEAST_NETWORK_SHARE_ON_A_CPU
    return _LostTime(seconds, cause, evidence, remedy, least)


def _python(run: Row, _tables: Tables) -> _LostTime | None:
    if run["device"] != "cuda" or run["python_seconds"] is None:
        return None
    remedy = "a larger `micro_batch` or `seq_len`"
    if not run["tuned"]:
        remedy = "`tuned: true`"
    elif not run["compile"]:
        remedy = "`compile: true`"
    evidence = "pass with an idle GPU, while Python prepares its kernels"
    return _LostTime(run["python_seconds"], "Bound by Python", evidence, remedy)


def _host_optimizer(run: Row, tables: Tables) -> _LostTime | None:
    if run["device"] != "cuda":
        return None
    seconds = run["host_optimizer_seconds"]
    if seconds is None and run["offload_optimizer"] != "none":
        by_rank = _timed_seconds_by_rank(run, tables, "optimizer_seconds")
        seconds = min(by_rank.values(), default=None)
    if seconds is None:
        return None
    remedy = _remedy(run, "host optimizer", "`engine: mobius`, or a larger `global_batch`")
    if run["offload_optimizer"] == "nvme":
        remedy = "`offload_optimizer: cpu`, or a larger `global_batch`"
    evidence = "pass while the GPU waits for the update on the host"
    return _LostTime(seconds, "Bound by the host's optimizer", evidence, remedy)


def _copies(run: Row, _tables: Tables) -> _LostTime | None:
    if not run["exposed_copy_seconds"]:
        return None
    evidence = "go to copies between the host and the GPU that no computation hides"
    remedy = _remedy(run, "copies", "a larger `micro_batch`, or less offload")
    return _LostTime(run["exposed_copy_seconds"], "Bound by the link to the host", evidence, remedy)


def _throttling(run: Row, _tables: Tables) -> _LostTime | None:
    rank, clock, highest = run["throttled_rank"], run["gpu_clock_mhz"], run["gpu_highest_clock_mhz"]
    if rank is None or not clock or not highest or run["throttled_share"] < _LEAST_SHARE:
        return None
    evidence = (
        f"may be lost at {_place(run, rank)}, which ran at {number(clock)} of {number(highest)} "
        f"MHz ({run['throttle_reasons']})"
    )
    remedy = (
        f"another node than {health.node_of(run, rank)}, and have its cooling and power checked"
    )
    seconds = run["step_seconds"] * (1 - clock / highest)
    return _LostTime(seconds, "A throttled GPU", evidence, remedy, _LEAST_THROTTLING)


_CHECKS = (_data, _straggler, _network, _python, _host_optimizer, _copies, _throttling)


def of_clusters(tables: Tables) -> Iterator[str]:
    """A joined report has the probes of several clusters, whose nodes may have the same names."""
    for source in dict.fromkeys(run["source"] for run in tables.probe_runs):
        prefix = f"{source}: " if source else ""
        probes = [run for run in tables.probe_runs if run["source"] == source]
        if any(
            run["has_infiniband"] and "Socket" in (run["nccl_transport"] or "") for run in probes
        ):
            yield (
                f"{prefix}NCCL uses TCP sockets, although the nodes have InfiniBand. Check that "
                "libibverbs is installed, also in a container, and that NCCL_IB_DISABLE and "
                "NCCL_NET are not set"
            )
        outliers = [outlier for run in probes for outlier in health.outliers(run, tables)]
        outliers.sort(key=lambda outlier: outlier.share)
        yield from (prefix + outlier.text for outlier in outliers[:_MOST_OUTLIERS])
        if len(outliers) > _MOST_OUTLIERS:
            yield f"{prefix}{len(outliers) - _MOST_OUTLIERS:,} more are slow, by less"
        if nodes := ",".join(sorted({node for outlier in outliers for node in outlier.nodes})):
            options = f"sbatch --exclude={nodes} and shardbench --submitit-sbatch exclude={nodes}"
            yield f"{prefix}To avoid the slow nodes, give {options}"
