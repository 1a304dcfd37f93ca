"""Tensor parallelism, replicas and pipelines in a person's own loop."""

import contextlib

import pytest

from support import layout_loops, ranks

pytestmark = pytest.mark.ranks


def failures_on(device, folder):
    with contextlib.chdir(folder):
        return ranks.call(layout_loops.run, list(layout_loops.CASES), ranks=4, device=device)


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return failures_on("cpu", tmp_path_factory.mktemp("loops"))


@pytest.mark.parametrize("name", layout_loops.CASES)
def test_a_loop_under_a_layout(failures, name):
    for of_a_rank in failures:
        assert not (failure := of_a_rank.get(name, "an earlier case failed")), failure


@pytest.mark.needs("gpu")
def test_so_they_do_with_nccl(tmp_path):
    for of_a_rank in failures_on("cuda", tmp_path):
        assert not any(of_a_rank.values()), "".join(filter(None, of_a_rank.values()))
