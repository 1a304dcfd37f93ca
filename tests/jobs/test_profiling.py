"""Real ranks under the profiler."""

import gzip
import json

import pytest

from shardbench.jobs.profiling import straggler
from shardbench.records.traces import PARTS, STEP
from shardbench.system.errors import InputError
from support import hooks
from support.experiments import one_run
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.ranks
def test_the_parts_add_up_and_each_rank_leaves_a_trace():
    result = measure(ranks_per_node=2, profile_steps=2, steps=4, before=hooks.slow_data)
    row = result.row
    assert sum(row[part] for part in PARTS) == pytest.approx(row["step_seconds"])
    assert max(PARTS, key=row.get) == "data_wait_seconds"
    assert min(row[f"{part}_seconds"] for part in ("matmul", "attention", "python")) > 0
    assert row["exposed_communication_seconds"] > row["exposed_copy_seconds"] == 0
    assert result.losses == measure(ranks_per_node=2, steps=4).losses
    for rank in (0, 1):
        events = json.loads(gzip.decompress(result.folder.trace(rank).read_bytes()))["traceEvents"]
        assert sum(event.get("name") == STEP for event in events) == 2


@pytest.mark.ranks
@pytest.mark.parametrize(
    "hook",
    [hooks.break_the_first_ranks_profiler, hooks.allow_no_trace, hooks.profile_inside_the_model],
)
def test_a_profiler_that_fails_costs_only_its_columns(hook):
    result = measure(ranks_per_node=2, profile_steps=1, before=hook)
    assert result.row["status"] == "ok"
    assert result.row["step_seconds"] > 0
    assert result.row["matmul_seconds"] is result.row["rank_waiting_seconds"] is None
    assert not result.folder.trace(0).exists()


def steps(*waiting):
    """Of one rank. Each takes 1 s."""
    empty = dict.fromkeys(PARTS, 0.0)
    return [empty | {"exposed_communication_seconds": w, "matmul_seconds": 1 - w} for w in waiting]


def test_a_straggler_is_the_one_that_the_others_wait_for_in_every_step():
    fast, slow = steps(0.5, 0.6, 0.7), steps(0.1, 0.1, 0.1)
    assert straggler([fast, slow, fast]) == (1, pytest.approx(0.5))
    assert straggler([fast, fast, slow, slow])[0] == 2  # a whole node
    assert straggler([fast, steps(0.1, 0.6, 0.1)]) is None
    assert straggler([fast, steps(0.4, 0.5, 0.6)]) is None


def test_too_many_profiled_steps_are_refused():
    with pytest.raises(InputError, match=r"profile_steps.*20"):
        one_run(profile_steps=21)
