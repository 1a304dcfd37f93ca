"""Context parallelism in a person's own loop."""

import contextlib

import pytest

from support import context_loops, ranks

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("context")):
        return ranks.call(context_loops.run, list(context_loops.CASES), ranks=4)


@pytest.mark.parametrize("name", context_loops.CASES)
def test_a_loop_whose_ranks_share_the_tokens(failures, name):
    for of_a_rank in failures:
        assert not (failure := of_a_rank.get(name, "an earlier case failed")), failure


@pytest.mark.needs("gpu")
def test_so_they_do_with_nccl(here):
    names = list(context_loops.CASES)
    for of_a_rank in ranks.call(context_loops.run, names, ranks=4, device="cuda", seconds=200):
        assert of_a_rank == dict.fromkeys(names), [*of_a_rank.values()][-1]


@pytest.mark.needs("gpu")
def test_compiled_blocks_hold_their_all_to_alls(here):
    compiled = context_loops.compiled_in_bf16
    found = ranks.call(compiled, context_loops.TWO, ranks=2, device="cuda", seconds=200)
    assert found == [({}, 0)] * 2
