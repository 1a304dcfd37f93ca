"""With an attached engine, a kill in Accelerate's `save_state` leaves all of one step."""

import pytest

from support import accelerated, ranks

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]


@pytest.mark.parametrize(
    ("is_numbered", "expected"),
    [
        (False, "out/00000002-pytorch_model.direct"),
        (True, "out/checkpoints/checkpoint_1/00000001-pytorch_model.direct"),
    ],
    ids=["one reused folder", "total_limit=1"],
)
def test_a_kill_at_any_point_leaves_the_old_step_or_the_new(is_numbered, expected):
    ((steps, left),) = ranks.call(accelerated.resumed_steps, is_numbered)
    assert set(steps) == {(1, 1), (2, 2)}
    assert steps == sorted(steps)
    assert left == [expected]


@pytest.mark.parametrize("is_numbered", [False, True])
def test_it_saves_on_two_ranks(is_numbered):
    assert ranks.call(accelerated.three_saves, is_numbered, ranks=2) == [(3, 3)] * 2
