"""Probes of each rank and of pairs of nodes, which tell a bad one from the others.

All ranks measure at once, and each by its own clock, so the time does not grow with the cluster.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

from shardbench.jobs.rank import Rank
from shardbench.models.factory import DTYPES
from shardbench.specs.timing import HOST_STATE_BYTES, HOST_UPDATE_BYTES

Row = dict[str, object]
MOST_ROUNDS = 8
_SAMPLES = 5
_LARGEST_MESSAGE = 32 << 20
_LAUNCHES = 5000


def rows(rank: Rank) -> list[Row]:
    """All ranks' rows."""
    own: list[Row] = []
    for probe in (_matmul, _copy, _host_optimizer, _kernel_launch, _node_pairs):
        own += [row | {"rank": rank.index} for row in probe(rank)]
    return [row for of_rank in rank.gather(own) for row in of_rank]


def _own_seconds(rank: Rank, work: Callable[[], object], calls: int = 1) -> list[float]:
    """Samples of this rank's seconds for a call, after a warm-up."""
    seconds = []
    for _ in range(1 + _SAMPLES):
        rank.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rank.synchronize()
        seconds.append((time.perf_counter() - start) / calls)
    return seconds[1:]


def _rows(link: str, size: int, seconds: list[float], method: str, **amounts: int) -> Iterator[Row]:
    """`amounts` are a call's `bytes` or `flops`."""
    for sample, value in enumerate(seconds):
        row: Row = {"link": link, "size_bytes": size, "sample": sample, "seconds": value}
        rates = {f"{name}_per_second": amount / value for name, amount in amounts.items()}
        yield row | rates | {"method": method}


def _matmul(rank: Rank) -> Iterator[Row]:
    side, calls = (8192, 50) if rank.device.type == "cuda" else (512, 4)
    dtype = DTYPES[rank.settings.precision]
    a, b, out = (torch.randn(side, side, device=rank.device).to(dtype) for _ in range(3))
    if dtype == torch.float32 and rank.device.type == "cuda":  # without tensor cores
        calls = 5
    seconds = _own_seconds(rank, partial(torch.mm, a, b.T, out=out), calls)
    method = f"{rank.settings.precision}, side {side}"
    return _rows("rank_matmul", a.nbytes, seconds, method, flops=2 * side**3)


def _copy(rank: Rank) -> Iterator[Row]:
    if rank.device.type != "cuda":
        return
    size = min(rank.settings.probe_bytes, _LARGEST_MESSAGE)
    host = torch.ones(size, dtype=torch.uint8, pin_memory=True)
    copy = partial(host.to(rank.device).copy_, host, non_blocking=True)
    seconds = _own_seconds(rank, copy, calls=20)
    yield from _rows("rank_host_to_device", size, seconds, "pinned", bytes=size)


def _host_optimizer(rank: Rank) -> Iterator[Row]:
    count = max(1, min(rank.settings.probe_bytes, HOST_STATE_BYTES) // 16)
    weights = torch.nn.Parameter(torch.ones(count))
    weights.grad = torch.ones(count)
    seconds = _own_seconds(rank, torch.optim.AdamW([weights], fused=True).step)
    method = f"torch's fused AdamW, {torch.get_num_threads()} thread(s)"
    return _rows("host_optimizer", 16 * count, seconds, method, bytes=HOST_UPDATE_BYTES * count)


def _kernel_launch(rank: Rank) -> Iterator[Row]:
    """So small a kernel takes no time, which leaves that of Python and the driver."""
    one = torch.zeros(1, device=rank.device)
    seconds = _own_seconds(rank, partial(one.add_, 1), _LAUNCHES)
    return _rows("kernel_launch", one.nbytes, seconds, "add_ from Python")


def rounds(nodes: int) -> list[dict[int, int]]:
    """Each node's partner in each round, as in a round-robin tournament. A node may sit one out.

    Up to eight nodes, all pairs meet. Beyond that, each node meets up to eight others, which is
    enough to tell a bad node from its partners.
    """
    places = nodes + nodes % 2
    circle = places - 1  # the last place stays, and the others turn around it
    schedule = []
    for turn in range(min(circle, MOST_ROUNDS)):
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
    size = min(settings.probe_bytes, _LARGEST_MESSAGE)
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
