"""TRL with our Trainer beside TRL alone, on two ranks in fp32. A benchmark runs more cases."""

import pytest

from support import matching, ranks

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]


def test_each_family_matches_the_stock_trainer_and_computes_no_padding():
    cases = [(name, method, "ddp") for name in matching.CASES for method in matching.METHODS]
    cases = cases[::4] + cases[3::4]  # the families take the methods in turn
    cases += [("qwen3", "DPO", "fsdp2"), ("qwen3", "SFT", "zero3")]
    for outcomes in ranks.call(matching.compare_all, cases, ranks=2):
        assert [text for text in outcomes.values() if not text.startswith(matching.SAME)] == []
