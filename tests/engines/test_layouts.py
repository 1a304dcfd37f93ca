"""Composed layouts train, evaluate, resume and export as one rank does.

These cases are pairwise. benchmarks/layouts.py crosses every pair with every model.
"""

import pytest

from support import layouts
from support.layouts import FOUR, INTERLEAVED, PAIRS, TENSOR
from support.ranks import measure

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here", "described")]
TWO = {"ranks_per_node": 2}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", PAIRS["tensor-shards"] | {"recompute": "auto"}),
        ("own gpt2", PAIRS["pipeline-shards"] | {"pipeline_schedule": "gpipe"}),
        ("gemma2", PAIRS["replicas-shards"]),
        ("gemma2", PAIRS["tensor-pipeline"] | INTERLEAVED | {"recompute": True}),
        ("own llama", PAIRS["tensor-replicas"] | {"tuned": False}),
        ("qwen3", PAIRS["pipeline-replicas"]),
        ("own gptj", TWO | TENSOR),
        ("phi3", TWO | TENSOR),
        ("own gpt2", TWO | {"engine": "pipeline", "pipeline_schedule": "interleaved"}),
        ("own llama", TWO | {"engine": "tensor"}),
    ],
    ids=str,
)
def test_losses_weights_and_scores_are_those_of_one_rank(family, settings):
    result = layouts.trained(family, settings)
    layouts.assert_as_on_one_rank(result)
    gathers = "sequence parallelism: its plan has colwise_gather_output"
    assert result.row["not_tuned"] == (gathers if family == "phi3" else None)
    assert result.row["fused_head"] == (not family.startswith("own "))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("own gpt2", PAIRS["tensor-pipeline"] | INTERLEAVED | {"dropout": 0.1}),
        ("qwen3", PAIRS["pipeline-replicas"] | {"precision": "fp16", "steps": 12}),
        ("gemma2", TWO | TENSOR | {"tuned": False, "precision": "bf16", "writer": "dcp"}),
    ],
    ids=str,
)
def test_a_run_resumes_bit_for_bit(family, settings):
    layouts.assert_resumes_exactly(family, settings)


def test_a_layout_resumes_on_fewer_shards():
    options = FOUR | TENSOR | {"writer": "direct", "resume_ranks_per_node": 2, "steps": 4}
    row = measure("resume", model=layouts.model_of("own llama"), **options).row
    assert row["status"] == "ok", row["reason"]
