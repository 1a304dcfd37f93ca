"""How long a rank waits for the others: one model for `plan`, rehearsals and projections.

docs/answers.md has the method.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Literal, NamedTuple

Kind = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "send"]


class Collective(NamedTuple):
    kind: Kind
    size: float
    """The bytes of the whole tensor: a gather's output, a reduction's input, a message."""
    ranks: int
    """Of its group. For a send, those of the chain that it is a link of."""
    stride: int
    """From one rank of the group to the next."""
    calls: float = 1
    """Equal ones, which follow each other."""
    issued: float = 0
    """The seconds for which the rank has computed when it starts."""
    needed: float = 0
    """The same when the rank first waits for it. They are equal if it blocks."""

    @property
    def sent(self) -> float:
        """A rank's bytes for all its calls, as nccl-tests counts for bus bandwidth."""
        if self.ranks == 1:
            return 0
        if self.kind in ("send", "broadcast"):
            return self.calls * self.size
        rounds = 2 if self.kind == "all_reduce" else 1  # a reduce-scatter, then a gather
        return self.calls * rounds * self.size * (self.ranks - 1) / self.ranks

    def nodes(self, ranks_per_node: int) -> int:
        """Those that its group spans."""
        if self.ranks * self.stride <= ranks_per_node:
            return 1
        return min(self.ranks, math.ceil(self.ranks * self.stride / ranks_per_node))

    def leaving_share(self, ranks_per_node: int) -> float:
        """Of what the group sends, the share that goes to another node."""
        nodes = self.nodes(ranks_per_node)
        if nodes == 1:
            return 0
        if self.kind == "all_to_all":
            return (self.ranks - self.ranks / nodes) / (self.ranks - 1)
        if self.kind == "send":
            return (nodes - 1) / (self.ranks - 1)
        return nodes / self.ranks  # a ring leaves each node once


class Link(NamedTuple):
    bandwidths: Mapping[str, float]
    """Bus bandwidth in bytes/s, by kind. That of `all_gather` serves those that are left out."""
    latency: float
    """The seconds of one hop."""

    def bandwidth(self, kind: Kind) -> float:
        return self.bandwidths.get(kind) or self.bandwidths["all_gather"]

    def slowed(self, factor: float) -> "Link":
        rates = {kind: rate / factor for kind, rate in self.bandwidths.items()}
        return Link(rates, self.latency * factor)


class Interconnect(NamedTuple):
    """What joins the ranks of one job. A link is None if it is unknown."""

    ranks: int
    ranks_per_node: int
    inside: Link | None
    """One rank's, to the others of its node."""
    between: Link | None
    """A whole node's, which its ranks share."""
    contention: float
    """The seconds of computation that a second of communication beside it costs."""
    spread: float
    """The devices' standard deviation in speed, as a share."""

    @property
    def slowest(self) -> float:
        """The slowest rank's expected time over the usual one's, by Blom's approximation."""
        return 1 + self.spread * NormalDist().inv_cdf((self.ranks - 0.375) / (self.ranks + 0.25))

    def slowed(self, factor: float) -> "Interconnect":
        """With links that take so many times as long."""
        inside, between = (link and link.slowed(factor) for link in (self.inside, self.between))
        return self._replace(inside=inside, between=between)


def seconds(collective: Collective, interconnect: Interconnect) -> float | None:
    """For all its calls, while every group of that shape does the same.

    None if a link that they need is unknown.
    """
    kind, ranks, on_a_node = collective.kind, collective.ranks, interconnect.ranks_per_node
    if not collective.sent:
        return 0
    nodes, inside, between = collective.nodes(on_a_node), interconnect.inside, interconnect.between
    if (between if nodes > 1 else inside) is None:
        return None

    # A ring passes each piece along all its ranks. Between nodes an all-reduce takes a tree.
    hops_inside, hops_between = float(ranks - nodes), float(nodes - 1)
    if kind == "all_reduce":
        hops_inside, hops_between = 2 * (ranks / nodes - 1), 2 * math.log2(nodes)
    elif kind in ("send", "all_to_all"):
        hops_inside, hops_between = nodes == 1, nodes > 1

    # Both links carry their part at once. In a chain, a node whose ranks all send sets the pace.
    on_the_wire = latency = 0.0
    if between and nodes > 1:
        leaving = collective.sent * collective.leaving_share(on_a_node) * on_a_node
        if kind == "send":
            leaving = collective.sent * min(on_a_node, collective.stride)
        on_the_wire, latency = leaving / between.bandwidth(kind), hops_between * between.latency
    if inside and ranks > nodes:
        on_the_wire = max(on_the_wire, collective.sent / inside.bandwidth(kind))
        latency += hops_inside * inside.latency
    return on_the_wire + collective.calls * latency


def waiting_seconds(collectives: Sequence[Collective], interconnect: Interconnect) -> float | None:
    """The time that these add to a rank's computation. None if a link is unknown.

    It replays the step. Collectives queue for their link as they are issued, and the rank stalls
    wherever it needs one that has not finished.
    """
    events = [(own.issued, False, index) for index, own in enumerate(collectives)]
    events += [(max(own.issued, own.needed), True, index) for index, own in enumerate(collectives)]
    stalled = in_flight = 0.0
    free_at = {False: 0.0, True: 0.0}  # by whether it leaves the node
    done_at: dict[int, float] = {}
    # At one moment of computation, events keep the order in which the rank made them.
    for moment, is_needed, index in sorted(events, key=lambda event: (event[0], event[2])):
        if is_needed:
            stalled = max(stalled, done_at[index] - moment)
            continue
        duration = seconds(collectives[index], interconnect)
        if duration is None:
            return None
        link = collectives[index].nodes(interconnect.ranks_per_node) > 1
        done_at[index] = free_at[link] = max(moment + stalled, free_at[link]) + duration
        in_flight += duration
    return stalled + interconnect.contention * max(0, in_flight - stalled)


def step_seconds(
    computing: float, collectives: Sequence[Collective], interconnect: Interconnect
) -> float | None:
    """A step of all ranks, of which a usual one computes for so many seconds."""
    waiting = waiting_seconds(collectives, interconnect)
    return None if waiting is None else computing * interconnect.slowest + waiting


def sent_bytes(collectives: Iterable[Collective]) -> float:
    return sum(collective.sent for collective in collectives)


def bytes_between_nodes(collectives: Iterable[Collective], ranks_per_node: int) -> float:
    """The part of a rank's `sent_bytes` that leaves its node, on average."""
    return sum(own.sent * own.leaving_share(ranks_per_node) for own in collectives)
