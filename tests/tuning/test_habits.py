"""Ordinary steps beside the usual loop, on two ranks, do what they do in plain PyTorch."""

import pytest

from support import fsdp_habits, habits, zero_habits

pytestmark = pytest.mark.ranks


def names(module):
    return [habit.__name__ for habit in module.HABITS]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("habits"))
        return habits.outcomes(fsdp_habits.HABITS + zero_habits.HABITS, count=2)


@pytest.mark.parametrize("name", names(fsdp_habits))
def test_fsdp2(outcomes, name):
    assert outcomes[name] is None, outcomes[name]


@pytest.mark.parametrize("name", names(zero_habits))
def test_zero3(outcomes, name):
    assert outcomes[name] is None, outcomes[name]
