"""The model of communication, on round numbers."""

import random

import pytest

from shardbench.specs.communication import (
    Collective,
    Interconnect,
    Link,
    bytes_between_nodes,
    seconds,
    waiting_seconds,
)

NVLINK, NETWORK = Link({"all_gather": 100}, 0), Link({"all_gather": 10}, 0)
LINKS = Interconnect(16, 4, NVLINK, NETWORK, contention=0, spread=0)


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (Collective("all_gather", 400, 4, 1), 3),
        (Collective("all_reduce", 400, 4, 1), 6),
        (Collective("reduce_scatter", 160, 16, 1), 15),  # one ring leaves a node once
        (Collective("reduce_scatter", 40, 4, 4), 12),  # four rings share its network
        (Collective("all_to_all", 160, 16, 1), 48),
        (Collective("send", 100, 4, 1), 1),
        (Collective("send", 100, 4, 4), 40),
        (Collective("all_reduce", 400, 1, 1), 0),
    ],
)
def test_a_collective_pays_for_the_links_that_its_group_spans(collective, expected):
    assert seconds(collective, LINKS) == pytest.approx(expected)


def test_only_a_link_that_is_needed_must_be_known():
    no_network = LINKS._replace(between=None)
    assert seconds(Collective("all_gather", 400, 4, 1), no_network) == 3
    assert waiting_seconds([Collective("all_gather", 400, 8, 1)], no_network) is None


def test_latency_grows_with_a_rings_ranks_and_with_the_calls():
    links = LINKS._replace(inside=NVLINK._replace(latency=1), between=NETWORK._replace(latency=10))
    assert seconds(Collective("all_gather", 1e-9, 16, 1, calls=2), links) == pytest.approx(84)
    assert seconds(Collective("all_reduce", 1e-9, 16, 1), links) == pytest.approx(46)


def test_collectives_queue_for_their_link_and_hide_until_they_are_needed():
    def gather(issued, needed, ranks=4):
        return Collective("all_gather", 400, ranks, 1, 1, issued, needed)

    assert waiting_seconds([gather(1, 1)], LINKS) == 3
    assert waiting_seconds([gather(0, 2)], LINKS) == 1
    assert waiting_seconds([gather(0, 4), gather(1, 4)], LINKS) == 2
    assert waiting_seconds([gather(0, 4), gather(0, 40, ranks=8)], LINKS) == 0
    assert waiting_seconds([gather(0, 4)], LINKS._replace(contention=0.5)) == 1.5


def test_the_slowest_of_many_is_slower():
    alone, two, many = (LINKS._replace(ranks=n, spread=0.1).slowest for n in (1, 2, 1000))
    assert [alone, two, many] == pytest.approx([1, 1.056, 1.324], abs=0.004)


@pytest.mark.parametrize("seed", range(20))
def test_waiting_lies_between_none_and_all_and_grows_on_slower_links(seed):
    draw, step = random.Random(seed), []
    for _ in range(30):
        kind = draw.choice(["all_gather", "all_reduce", "all_to_all", "send"])
        group = draw.choice([(2, 1), (4, 1), (8, 2), (4, 4), (16, 1), (3, 2)])
        issued = draw.uniform(0, 100)
        needed = issued + draw.choice([0, draw.uniform(0, 30)])
        step.append(Collective(kind, draw.uniform(1, 50), *group, 1, issued, needed))
    step.sort(key=lambda own: own.issued)
    blocking = sum(seconds(own, LINKS) for own in step if own.needed == own.issued)
    total, waiting = sum(seconds(own, LINKS) for own in step), waiting_seconds(step, LINKS)
    assert blocking - 1e-9 <= waiting <= total + 1e-9
    assert waiting_seconds(step, LINKS.slowed(2)) >= waiting
    assert waiting_seconds(step, LINKS._replace(contention=1)) == pytest.approx(total)
    assert 0 <= bytes_between_nodes(step, 4) <= sum(own.sent for own in step)
