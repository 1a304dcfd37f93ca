"""Ordinary steps beside the usual loop, on two ranks, do what they do in plain PyTorch."""

import pytest

from support import fsdp_habits, fsdp_saving_habits, habits, zero_habits

pytestmark = pytest.mark.ranks
HABITS = [*habits.of(fsdp_habits), *habits.of(fsdp_saving_habits), *habits.of(zero_habits)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("habits"))
        return habits.outcomes(HABITS, count=2)


@pytest.mark.parametrize("name", [habit.__name__ for habit in HABITS])
def test_a_habit(outcomes, name):
    assert outcomes[name] is None, outcomes[name]
