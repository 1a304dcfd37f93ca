"""The probe job: what the hardware can do when nothing else is in the way."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from shardbench.jobs import health, transport
from shardbench.jobs.rank import Rank
from shardbench.models.factory import DTYPES
from shardbench.records.provenance import filesystem
from shardbench.training.checkpointing import disk
from shardbench.writers.disk_probe import ProbeFiles

Row = dict[str, object]
_SAMPLES = 5
_DISK_SAMPLES = 3
_LARGEST_MESSAGE = 1 << 30


def main(rank: Rank) -> None:
    rows: list[Row] = []
    for probe in (_matmul, _copies, _collectives, _disk):
        rows.extend(probe(rank))
    rows += health.rows(rank)
    rank.write_table("probes", rows)
    transport.report(rank)


def _samples(rank: Rank, work: Callable[[], object], span: float = 0.02) -> list[float]:
    """Seconds for each call. A sample repeats the call for about `span`, after a warm-up."""
    work()
    calls = max(1, min(2000, round(span / rank.time(work))))

    def repeated() -> None:
        for _ in range(calls):
            work()

    return [rank.time(repeated) / calls for _ in range(_SAMPLES)]


def _rows(link: str, size: int, moved: float, seconds: list[float], method: str) -> Iterator[Row]:
    for sample, value in enumerate(seconds):
        yield {
            "link": link,
            "size_bytes": size,
            "sample": sample,
            "seconds": value,
            "bytes_per_second": moved / value,
            "method": method,
        }


def _sizes(rank: Rank) -> list[int]:
    """Message sizes from 4 KiB up, each four times the one before."""
    largest = min(rank.settings.probe_bytes, _LARGEST_MESSAGE)
    return [4**power for power in range(6, 16) if 4**power <= largest]


def _matmul(rank: Rank) -> Iterator[Row]:
    if rank.device.type == "cuda":
        # The samples are long enough for the clocks to settle under the power limit.
        sides, span = (4096, 8192), 0.4
    else:
        sides, span = (256, 1024), 0.05
    dtype = DTYPES[rank.settings.precision]
    for side in sides:
        a, b, out = (torch.randn(side, side, device=rank.device).to(dtype) for _ in range(3))
        for sample, seconds in enumerate(_samples(rank, partial(torch.mm, a, b.T, out=out), span)):
            yield {
                "link": "matmul",
                "size_bytes": a.nbytes,
                "sample": sample,
                "seconds": seconds,
                "flops_per_second": 2 * side**3 / seconds,
                "method": f"{rank.settings.precision}, side {side}",
            }


def _copies(rank: Rank) -> Iterator[Row]:
    if rank.device.type != "cuda":
        return
    sizes = _sizes(rank)
    host = torch.ones(sizes[-1], dtype=torch.uint8, pin_memory=True)
    device = host.to(rank.device)
    for link, source, target in (
        ("host_to_device", host, device),
        ("device_to_host", device, host),
    ):
        for size in sizes:
            copy = partial(target[:size].copy_, source[:size], non_blocking=True)
            yield from _rows(link, size, size, _samples(rank, copy), "pinned")


def _collectives(rank: Rank) -> Iterator[Row]:
    """Bus bandwidth, as nccl-tests defines it: the bytes that cross each rank's link."""
    ranks = rank.settings.ranks
    if ranks == 1:
        return
    for size in _sizes(rank):
        shard = torch.zeros(max(1, size // 4 // ranks), device=rank.device)  # of fp32
        whole = torch.zeros(len(shard) * ranks, device=rank.device)
        for link, passes, work in (
            ("all_gather", 1, partial(dist.all_gather_into_tensor, whole, shard)),
            ("reduce_scatter", 1, partial(dist.reduce_scatter_tensor, shard, whole)),
            ("all_reduce", 2, partial(dist.all_reduce, whole)),
        ):
            moved = whole.nbytes * passes * (ranks - 1) / ranks
            yield from _rows(link, whole.nbytes, moved, _samples(rank, work), dist.get_backend())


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
    yield from _rows("disk_write", total, total, writes, method)
    yield from _rows("disk_read", total, total, reads, method)
