"""Drawn programs see the same on the stock engine and on ours. A benchmark plays more."""

import pytest
import torch

from support import ranks
from support.programs import comparing, drawing


@pytest.mark.ranks
@pytest.mark.parametrize("engine", comparing.PLAYERS)
@pytest.mark.parametrize(("count", "seeds"), [(1, range(12)), (2, range(12, 20))], ids=["1", "2"])
def test_a_program_sees_no_difference(engine, count, seeds):
    outcomes = ranks.call(comparing.play_seeds, engine, seeds, ranks=count)[0]
    played = [text for text in outcomes.values() if not text.startswith(comparing.STOCK_FAILS)]
    assert played == [comparing.SAME] * len(played)
    assert len(played) >= len(seeds) - 1


@pytest.mark.parametrize("found", [[1.0, 2.01], [1.0, torch.nan], [1.0], []])
def test_a_difference_would_be_noticed(found):
    program = drawing.draw("fsdp2", 0)
    program.precision = "fp32"
    expected = [("a weight", torch.tensor([1.0, 2.0]), 0)]
    assert comparing.first_difference(program, expected, expected) is None
    assert comparing.first_difference(program, expected, [("a weight", torch.tensor(found), 0)])
