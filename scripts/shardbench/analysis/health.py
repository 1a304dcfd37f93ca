"""Compares a probe's ranks and pairs of nodes with each other, and names those that lag.

Noise only ever slows a sample down, so each is judged by its best sample.
"""

import math
from collections import Counter, defaultdict
from statistics import median, median_high
from typing import NamedTuple

from shardbench.analysis.labels import number
from shardbench.analysis.tables import Row, Tables

# For each probe of a rank: what it does, and the least share of the usual rank's rate on a GPU.
_RANK_PROBES = {
    "rank_matmul": ("multiplies matrices", 0.85),  # healthy GPUs differ by 10% under a power limit
    "rank_host_to_device": ("copies to its GPU", 0.7),
    "host_optimizer": ("runs the host's optimizer", 0.5),
    "kernel_launch": ("launches kernels", 0.5),
}
_LEAST_ON_A_CPU = 0.4  # its ranks share their cores with everything else
_LEAST_FOR_A_PAIR = 0.7

Pair = tuple[str, str]


class Outlier(NamedTuple):
    nodes: tuple[str, ...]
    """Those to exclude. Empty if it is not known which is at fault."""
    text: str
    share: float
    """Of the usual rate."""


def node_of(run: Row, rank: float) -> str:
    """pandas reads a column of ranks with gaps as floats."""
    return str(run["rank_places"][int(rank)].partition(" ")[0])


def best_seconds(run: Row, tables: Tables, link: str) -> dict[int, float]:
    """By rank."""
    seconds: dict[int, float] = {}
    for row in tables.of(run, "probes"):
        if row["link"] == link:
            rank = int(row["rank"])
            seconds[rank] = min(row["seconds"], seconds.get(rank, math.inf))
    return seconds


def pair_rates(run: Row, tables: Tables) -> dict[Pair, float]:
    """The bytes a second that all ranks of a node send to another, at the slowest rank's pace."""
    best: dict[Pair, dict[float, float]] = defaultdict(dict)
    for row in tables.of(run, "probes"):
        if row["link"] == "node_pair":
            first, second = sorted([node_of(run, row["rank"]), node_of(run, row["peer_rank"])])
            by_rank = best[first, second]
            by_rank[row["rank"]] = max(row["bytes_per_second"], by_rank.get(row["rank"], 0))
    return {pair: run["ranks_per_node"] * min(rates.values()) for pair, rates in best.items()}


def slow_pairs(rates: dict[Pair, float]) -> dict[Pair, float]:
    """Each with its share of the usual rate, which is that of the faster half of the pairs."""
    if not rates:
        return {}
    # One bad node in three or four has a part in half of the pairs or more.
    usual = median_high(sorted(rates.values())[len(rates) // 2 :])
    return {pair: rate / usual for pair, rate in rates.items() if rate < _LEAST_FOR_A_PAIR * usual}


def outliers(run: Row, tables: Tables) -> list[Outlier]:
    """The slow ranks, nodes and links, with the worst first."""
    found = []
    for link, (words, least_on_a_gpu) in _RANK_PROBES.items():
        seconds = best_seconds(run, tables, link)
        if len(seconds) < 2:
            continue
        usual = median_high(1 / own for own in seconds.values())
        least = least_on_a_gpu if run["device"] == "cuda" else _LEAST_ON_A_CPU
        for rank, own in seconds.items():
            share = 1 / own / usual
            if share < least:
                place = run["rank_places"][rank]
                text = f"Rank {rank} on {place} {words} at {share:.0%} of the usual speed"
                found.append(Outlier((node_of(run, rank),), text, share))

    # A node that is slow with all of its partners is at fault. Otherwise the path between is.
    rates = pair_rates(run, tables)
    slow = slow_pairs(rates)
    meetings = Counter(node for pair in rates for node in pair)
    slow_meetings = Counter(node for pair in slow for node in pair)
    bad_nodes = {node for node, count in slow_meetings.items() if 1 < count == meetings[node]}
    for node in sorted(bad_nodes):
        share = median(share for pair, share in slow.items() if node in pair)
        partners = f"all {meetings[node]} nodes that it met"
        text = f"{node} has {share:.0%} of the usual bandwidth to {partners}"
        found.append(Outlier((node,), text, share))
    for pair, share in slow.items():
        if bad_nodes.isdisjoint(pair):
            speed = f"{number(rates[pair] / 1e9)} GB/s, {share:.0%} of the usual"
            text = f"The link between {pair[0]} and {pair[1]} has {speed}"
            found.append(Outlier((), text, share))
    return sorted(found, key=lambda outlier: outlier.share)
