"""The partition and the order of devices."""

import math
from dataclasses import dataclass, replace
from itertools import product
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.training.mobius import planning, search
from shardbench.training.mobius.passes import plan_prefetches
from shardbench.training.mobius.planning import StageLayout
from shardbench.training.mobius.schedule import (
    Layer,
    Problem,
    StagePlan,
    limit_prefetch,
    predict,
    step_seconds,
    visits,
)
from shardbench.training.mobius.slabs import Group


def layer(seconds=1.0, weights=0, activations=0):
    return Layer(seconds, 2 * seconds, weights, 0, 6 * weights, 0.0, 0, activations, 0)


LAYERS = st.builds(layer, st.floats(0.1, 3), st.integers(1, 50), st.integers(0, 30))
PROBLEMS = st.builds(
    Problem,
    st.lists(LAYERS, min_size=3, max_size=8),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(100, 900),
    st.floats(1, 50),
    st.booleans(),
)


def test_inputs_that_wait_on_the_host_count_at_their_pinned_size():
    problem = Problem([layer()._replace(output=80)] * 5, 1, 3, 1000, 1.0, True)
    for offloads, expected in ((True, [0, 3 * 128, 3 * 128, 0, 0]), (False, [0] * 5)):
        layout = StageLayout(
            problem, StagePlan((1, 2, 3, 4), kept=2, offloads_inputs=offloads), [0], [], 0
        )
        assert list(map(layout.offloaded_input_bytes, range(5))) == expected


def brute_force(problem):
    choices = product([False, True], repeat=len(problem.layers) - 1)
    every = (tuple(n for n, cut in enumerate(choice, 1) if cut) for choice in choices)
    return min(
        step_seconds(problem, StagePlan(cuts)) for cuts in every if len(cuts) + 1 >= problem.devices
    )


@given(PROBLEMS)
def test_the_search_equals_brute_force_and_its_descent_beats_even_cuts(problem):
    def found(**options):
        finest = StagePlan(tuple(range(1, len(problem.layers))))
        return step_seconds(problem, search.best_cuts(problem, finest, **options))

    assert found() == brute_force(problem)
    with mock.patch.object(search, "_MOST_LAYERS_FOR_ALL_CUTS", 0):
        assert brute_force(problem) <= found() <= found(uniform=True)


@given(PROBLEMS)
def test_a_plan_fits_and_spare_memory_never_costs_time(problem):
    plan = search.best_plan(problem)
    if plan is None:
        assert brute_force(problem) == math.inf
    else:
        assert all(visit.free_bytes >= 0 for visit in visits(problem, plan))
        assert step_seconds(problem, plan) <= brute_force(problem)


@dataclass(eq=False)
class FakeSlab:
    group: Group
    streamed_bytes: int
    resident: bool


@given(PROBLEMS, st.data())
def test_what_is_fetched_ahead_always_fits_and_is_never_stale(problem, data):
    count = len(problem.layers)
    cuts = data.draw(st.sets(st.integers(1, count - 1), min_size=problem.devices - 1))
    plan = StagePlan(tuple(sorted(cuts)), *data.draw(st.tuples(*[st.integers(0, count)] * 2)))
    short = min(0, *(visit.free_bytes for visit in visits(problem, plan)))
    everyones = visits(replace(problem, memory=problem.memory - short), plan)
    made = [
        FakeSlab(Group((n,), True, []), own.weights * (n >= plan.resident), n < plan.resident)
        for n, own in enumerate(problem.layers)
    ]
    slabs = {n: made[stage.start : stage.stop] for n, stage in enumerate(plan.stages(count))}
    for device in range(problem.devices):
        own = [visit for visit in everyones if visit.stage % problem.devices == device]
        held = set()
        planned = plan_prefetches(limit_prefetch(own), slabs, True)
        for visit, weights in [*zip(own, planned, strict=True)] * 2:
            held |= {*weights.needed, *weights.prefetch}
            assert sum(slab.streamed_bytes for slab in held - {*weights.needed}) <= visit.free_bytes
            held -= {*weights.needed} - {*weights.prefetch}
            assert not (
                visit.backward and held & {*weights.needed}
            )  # those are about to be updated


def test_the_link_works_ahead_while_resident_stages_compute():
    # An upload takes 2 s, and a forward visit 1 s. Given room to fetch ahead, the step is still
    # only its compute: 6 s forward, and 3 s for each stage on the way back.
    layers, plan = [layer(weights=2)] * 7, StagePlan(tuple(range(1, 7)), resident=3)
    problem = Problem(layers, 1, 1, 100, 1.0, False)
    assert step_seconds(problem, plan) == 6 + 21
    assert step_seconds(replace(problem, memory=3 * 14 + 6), plan) > 6 + 21


def test_long_stages_below_short_ones_make_room_for_more_resident_layers():
    block = Layer(2.0, 4.0, 150, 0, 900, 25.0, 40, 650, 200, cast=150)
    problem = Problem([block] * 32, 1, 1, 10_650, 30.0, False)
    plan = search.best_plan(problem)
    assert plan.resident > search.best_plan(problem, uniform=True).resident
    assert len(plan.stages(32)[0]) > len(plan.stages(32)[-2])


def test_schedules_worked_by_hand():
    # GPipe's (micro-batches + stages - 1) x (forward + backward), less the last stage's head start.
    pipeline = Problem([layer()] * 2, 2, 4, math.inf, 1.0, False)
    assert step_seconds(pipeline, StagePlan((1,), kept=2)) == 1 + 4 * 3 + 2
    # 10 s up, 1 + 1 s forward, 3 s for each stage backward, and 10 s down. Of the four other
    # uploads, only what the visit before lasts is hidden.
    streamed = Problem([layer(weights=10)] * 3, 1, 1, 100, 1.0, False)
    assert step_seconds(streamed, StagePlan((1, 2))) == 10 + 2 + 9 + 10 + (9 + 9 + 7 + 7)
    assert step_seconds(replace(streamed, memory=29), StagePlan((1, 2))) == math.inf


def test_the_device_takes_the_share_of_updates_that_evens_out_host_and_link():
    # Each layer is 7 bytes of weights and state, and 35 s of the host's. Five uploads take 5 s,
    # and the last stage is away for 2 s more. So 105 (1 - share) = (5 + 21 share) / 0.85.
    layers, plan = [layer(0.0, weights=1)._replace(update=35.0)] * 3, StagePlan((1, 2))
    alone = Problem(layers, 1, 1, 100, 1.0, False)
    assert predict(alone, plan) == (107, 0, ())
    assert predict(replace(alone, device_updates=True), plan)[:2] == pytest.approx((27.2, 0.76))
    assert predict(replace(alone, device_updates=True, bandwidth=0.01), plan).share == 0


def test_with_clipping_the_backward_pass_hides_the_moments_that_fit_into_it():
    # Backward visits take 3 s each, and late moments 3.5 s. Stage 3's have no time before its
    # visit. Stage 2's are stored at 3.5 s of the 6 before it, 1's at 7 of 9, and 0's at 10.5 of 12.
    layers, plan = [layer(1.0)._replace(update=5.0)] * 5, StagePlan((1, 2, 3, 4))
    clipped = Problem(layers, 1, 1, 100, 1.0, waits_for_norm=True)
    split = replace(clipped, splits_updates=True)
    assert predict(clipped, plan) == (15 + 25, 0, ())
    assert predict(split, plan) == (15 + 25 - 3 * 1.5, 0, (0, 1, 2))
    assert predict(replace(split, waits_for_norm=False), plan).late_moments == ()


@pytest.mark.parametrize("devices", [1, 2])
def test_gradients_that_wait_for_the_norm_take_memory_only_once_they_exist(devices):
    layers, plan = [layer(weights=10)] * 8, StagePlan(tuple(range(1, 8)), resident=6)
    unclipped = Problem(layers, devices, 1, 1000, 1.0, waits_for_norm=False)
    pairs = zip(
        visits(unclipped, plan), visits(replace(unclipped, waits_for_norm=True), plan), strict=True
    )
    extra = [without.free_bytes - clipped.free_bytes for without, clipped in pairs]
    # Those of the visit before are counted in any case. The last visits are of the stages 3 to 0.
    last = [10, 20, 30, 40] if devices == 1 else [0, 0, 10, 10]
    assert extra == [0] * 11 + last


def test_contention_is_the_papers_and_cross_mapping_minimises_it():
    found = [planning.contention(order, 4) for order in ("AABB", "ABBA", "ABAB")]
    assert found == pytest.approx([4, 8 / 3, 2])
    assert planning.cross_order("AABB", 4) == [0, 2, 1, 3]
    assert planning.cross_order([None] * 3, 7) == [0, 1, 2]
    many = "AAAAABBBBB"
    assert "".join(many[rank] for rank in planning.cross_order(many, 20)) in ("AB" * 5, "BA" * 5)


def test_the_root_complex_comes_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_PCI_DEVICES", tmp_path)
    for address, root in (("0000:3b:00.0", "3a"), ("0000:3d:00.0", "3a"), ("0000:86:00.0", "85")):
        (tmp_path / address).symlink_to(f"devices/pci0000:{root}/0000:{root}:00.0/{address}")
    a, b, c, unknown = (planning.complex_at(f"0000:{bus}:00.0") for bus in ("3b", "3d", "86", "99"))
    assert a == b != c
    assert unknown is None


def test_a_deep_model_takes_no_more_predictions_than_a_usual_one():
    def predictions(depth):
        block = Layer(2.0, 4.0, 150, 0, 900, 25.0, 4, 650, 200)
        with mock.patch.object(search, "step_seconds", wraps=step_seconds) as counted:
            assert search.best_plan(Problem([block] * depth, 1, 2, 12_000, 30.0, True))
        return counted.call_count

    assert predictions(200) <= predictions(40)
