"""The probe job: what the hardware can do when nothing else is in the way.

The ceilings are timed until the slowest rank is done. The probes of each rank and of pairs of nodes
tell a bad one from the others: all ranks measure at once, and each by its own clock, so the time
does not grow with the cluster.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from shardbench.jobs.rank import Rank
from shardbench.models.factory import DTYPES
from shardbench.records.layout import RunFolder
from shardbench.records.provenance import filesystem
from shardbench.runs.run import Run
from shardbench.specs.timing import HOST_STATE_BYTES, HOST_UPDATE_BYTES
from shardbench.system import disk
from shardbench.system.files import text_or_empty
from shardbench.writers.disk_probe import ProbeFiles

Row = dict[str, object]
_SAMPLES = 5
_DISK_SAMPLES = 3
_LARGEST_MESSAGE = 1 << 30
_OWN_MESSAGE = 32 << 20  # of the probes of each rank and of pairs of nodes
_LAUNCHES = 5000
_MOST_ROUNDS = 8
_INFINIBAND = Path("/sys/class/infiniband")


def main(rank: Rank) -> None:
    rows = [*_matmul(rank), *_copies(rank), *_collectives(rank), *_disk(rank)]
    own = [row | {"rank": rank.index} for row in (*_own_speeds(rank), *_node_pairs(rank))]
    for rows_of_rank in rank.gather(own):
        rows += rows_of_rank
    rank.write_table("probes", rows)
    if rank.settings.nodes > 1:
        _report_transport(rank)


def _rows(link: str, size: int, seconds: list[float], method: str, **work: float) -> Iterator[Row]:
    """A row for each sample. `work` is a call's `bytes` or `flops`."""
    for sample, value in enumerate(seconds):
        row: Row = {"link": link, "size_bytes": size, "sample": sample, "seconds": value}
        rates = {f"{name}_per_second": amount / value for name, amount in work.items()}
        yield row | rates | {"method": method}


def _slowest_seconds(rank: Rank, work: Callable[[], object], span: float = 0.02) -> list[float]:
    """Samples of the seconds for a call. Each repeats it for about `span`, after a warm-up."""
    work()
    calls = max(1, min(2000, round(span / rank.time(work))))

    def repeated() -> None:
        for _ in range(calls):
            work()

    return [rank.time(repeated) / calls for _ in range(_SAMPLES)]


def _own_seconds(rank: Rank, work: Callable[[], object], calls: int = 1) -> list[float]:
    """The same by this rank's own clock."""
    seconds = []
    for _ in range(1 + _SAMPLES):
        rank.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rank.synchronize()
        seconds.append((time.perf_counter() - start) / calls)
    return seconds[1:]


def _sizes(rank: Rank) -> list[int]:
    """Message sizes from 4 KiB up, each four times the one before."""
    largest = min(rank.settings.probe_bytes, _LARGEST_MESSAGE)
    return [4**power for power in range(6, 16) if 4**power <= largest]


def _matmul_rows(
    rank: Rank, link: str, side: int, sample: Callable[[Callable[[], object]], list[float]]
) -> Iterator[Row]:
    dtype = DTYPES[rank.settings.precision]
    a, b, out = (torch.randn(side, side, device=rank.device).to(dtype) for _ in range(3))
    seconds = sample(partial(torch.mm, a, b.T, out=out))
    method = f"{rank.settings.precision}, side {side}"
    return _rows(link, a.nbytes, seconds, method, flops=2 * side**3)


def _matmul(rank: Rank) -> Iterator[Row]:
    # A GPU's samples are long enough for its clocks to settle under the power limit.
    sides, span = ((4096, 8192), 0.4) if rank.device.type == "cuda" else ((256, 1024), 0.05)
    for side in sides:
        yield from _matmul_rows(rank, "matmul", side, partial(_slowest_seconds, rank, span=span))


def _copies(rank: Rank) -> Iterator[Row]:
    if rank.device.type != "cuda":
        return
    sizes = _sizes(rank)
    host = torch.ones(sizes[-1], dtype=torch.uint8, pin_memory=True)
    gpu = host.to(rank.device)
    for link, source, target in (("host_to_device", host, gpu), ("device_to_host", gpu, host)):
        for size in sizes:
            copy = partial(target[:size].copy_, source[:size], non_blocking=True)
            yield from _rows(link, size, _slowest_seconds(rank, copy), "pinned", bytes=size)


def _collectives(rank: Rank) -> Iterator[Row]:
    """Bus bandwidth, as nccl-tests defines it: the bytes that cross each rank's link."""
    ranks = rank.settings.ranks
    if ranks == 1:
        return
    for size in _sizes(rank):
        shard = torch.zeros(max(1, size // 4 // ranks), device=rank.device)  # of fp32
        unsharded = torch.zeros(len(shard) * ranks, device=rank.device)
        for link, passes, work in (
            ("all_gather", 1, partial(dist.all_gather_into_tensor, unsharded, shard)),
            ("reduce_scatter", 1, partial(dist.reduce_scatter_tensor, shard, unsharded)),
            ("all_reduce", 2, partial(dist.all_reduce, unsharded)),
        ):
            moved = unsharded.nbytes * passes * (ranks - 1) / ranks
            seconds = _slowest_seconds(rank, work)
            yield from _rows(link, unsharded.nbytes, seconds, dist.get_backend(), bytes=moved)


def _disk(rank: Rank) -> Iterator[Row]:
    """All ranks write their share of `probe_bytes` at once, as they would a checkpoint."""
    settings = rank.settings
    root = rank.folder.scratch(settings.checkpoint_dir, "disk")
    folder = root / f"rank{rank.index}"
    disk.prepare(folder, settings.probe_bytes, "checkpoint_dir")
    rank.report("disk", {"filesystem": filesystem(root)})
    files = ProbeFiles(folder, settings.probe_bytes // settings.ranks)
    writes, reads = [], []
    for _ in range(_DISK_SAMPLES):
        writes.append(rank.time(files.write))
        disk.evict(folder)
        reads.append(rank.time(files.read))
        files.remove()
    total, method = files.size * settings.ranks, "direct" if files.direct else "buffered"
    yield from _rows("disk_write", total, writes, method, bytes=total)
    yield from _rows("disk_read", total, reads, method, bytes=total)


def _own_speeds(rank: Rank) -> Iterator[Row]:
    settings, on_gpu = rank.settings, rank.device.type == "cuda"
    side, calls = (8192, 50) if on_gpu else (512, 4)
    if on_gpu and DTYPES[settings.precision] == torch.float32:  # without tensor cores
        calls = 5
    yield from _matmul_rows(rank, "rank_matmul", side, partial(_own_seconds, rank, calls=calls))

    if on_gpu:
        size = min(settings.probe_bytes, _OWN_MESSAGE)
        host = torch.ones(size, dtype=torch.uint8, pin_memory=True)
        copy = partial(host.to(rank.device).copy_, host, non_blocking=True)
        seconds = _own_seconds(rank, copy, calls=20)
        yield from _rows("rank_host_to_device", size, seconds, "pinned", bytes=size)

    # An optimizer on the host. A weight, its gradient and its two moments take 16 bytes.
    count = max(1, min(settings.probe_bytes, HOST_STATE_BYTES) // 16)
    weights = torch.nn.Parameter(torch.ones(count))
    weights.grad = torch.ones(count)
    seconds = _own_seconds(rank, torch.optim.AdamW([weights], fused=True).step)
    method = f"torch's fused AdamW, {torch.get_num_threads()} thread(s)"
    yield from _rows("host_optimizer", 16 * count, seconds, method, bytes=HOST_UPDATE_BYTES * count)

    # So small a kernel takes no time, which leaves that of Python and the driver.
    one = torch.zeros(1, device=rank.device)
    seconds = _own_seconds(rank, partial(one.add_, 1), _LAUNCHES)
    yield from _rows("kernel_launch", one.nbytes, seconds, "add_ from Python")


def rounds(nodes: int) -> list[dict[int, int]]:
    """Each node's partner in each round, as in a round-robin tournament. A node may sit one out.

    Up to eight nodes, all pairs meet. Beyond that, each node meets up to eight others, which is
    enough to tell a bad node from its partners.
    """
    places = nodes + nodes % 2
    circle = places - 1  # the last place stays, and the others turn around it
    schedule = []
    for turn in range(min(circle, _MOST_ROUNDS)):
        partners: dict[int, int] = {}
        for node in range(circle):
            other = circle if node == turn else (2 * turn - node) % circle
            if other < nodes:
                partners |= {node: other, other: node}
        schedule.append(partners)
    return schedule


def _node_pairs(rank: Rank) -> Iterator[Row]:
    """Every rank trades a message with its twin on the other node, so all network cards work."""
    settings = rank.settings
    if settings.nodes == 1:
        return
    node, local = divmod(rank.index, settings.ranks_per_node)
    size = min(settings.probe_bytes, _OWN_MESSAGE)
    sent, received = torch.zeros((2, size), dtype=torch.uint8, device=rank.device)

    def trade(peer: int) -> None:
        both = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        for request in dist.batch_isend_irecv(both):
            request.wait()

    for partners in rounds(settings.nodes):
        if node not in partners:
            _own_seconds(rank, lambda: None)  # the others' barriers need this rank too
            continue
        peer = partners[node] * settings.ranks_per_node + local
        seconds = _own_seconds(rank, partial(trade, peer))
        for row in _rows("node_pair", size, seconds, dist.get_backend(), bytes=size):
            yield row | {"peer_rank": peer}


def ask_nccl_to_log(run: Run, folder: RunFolder) -> None:
    """NCCL tells only in its log which network it chose. Call this before the ranks connect."""
    is_users = os.environ.get("NCCL_DEBUG", "").upper() in ("INFO", "TRACE")
    is_users = is_users or "NCCL_DEBUG_FILE" in os.environ  # who asked for the log keeps it
    if run.job == "probe" and run.settings.nodes > 1 and not is_users:
        path = folder.nccl_log(int(os.environ["RANK"]))
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(path))


def networks_in(log: str) -> set[str]:
    return {name.strip() for name in re.findall(r"NCCL INFO Using network (.+)", log)}


def has_infiniband() -> bool | None:
    """Whether an RDMA port of this node is up. None if one cannot be read."""
    states = _INFINIBAND.glob("*/ports/*/state")
    try:
        return any(state.read_text().strip().endswith(": ACTIVE") for state in states)
    except OSError:
        return None


def _report_transport(rank: Rank) -> None:
    log = text_or_empty(rank.folder.nccl_log(rank.index))  # none under gloo, or if it is the user's
    networks, ports = zip(*rank.gather((networks_in(log), has_infiniband())), strict=True)
    columns = {
        "nccl_transport": "+".join(sorted(set().union(*networks))) or None,
        "has_infiniband": None if None in ports else any(ports),
    }
    rank.report("transport", columns)
