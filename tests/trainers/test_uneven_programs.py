"""Drawn programs with padded, flattened and odd batches. A benchmark plays more."""

import pytest

from support import ranks
from support.programs import batches, comparing, drawing

SEEDS = {"prepare": range(12), "fsdp2": [0], "zero3": range(2)}


@pytest.mark.ranks
@pytest.mark.parametrize(("engine", "count"), [("prepare", 1), ("fsdp2", 2), ("zero3", 1)])
def test_a_program_sees_no_difference(engine, count):
    outcomes = ranks.call(comparing.play_seeds, engine, SEEDS[engine], True, ranks=count)[0]
    assert set(outcomes.values()) == {comparing.SAME}


@pytest.mark.ranks
def test_a_flat_rank_and_a_padded_one_gather_alike_under_deepspeeds_own_hooks():
    outcomes = ranks.call(comparing.play_seeds, "zero3", [101], True, ranks=2)[0]
    assert set(outcomes.values()) == {comparing.SAME}


def test_those_programs_have_every_bad_input():
    programs = [drawing.draw(engine, seed, True) for engine in SEEDS for seed in SEEDS[engine]]
    kinds = {kind for program in programs for kind in program.batches}
    assert kinds == {*batches.PADDED, *batches.ODD}
    assert any(program.model == "llava" for program in programs)
    assert any(("empty_batch",) in program.operations for program in programs)
    for kind in ("logits_before_the_update", "logits_after_the_update"):
        assert any(program.has_pass(kind) for program in programs)
