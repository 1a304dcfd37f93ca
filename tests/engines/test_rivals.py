"""torch's own engines, on equal terms with DeepSpeed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.runs.catalog import AllSettings
from shardbench.settings.shapes import Shape
from shardbench.specs.stages import stage_blocks
from support import plain
from support.experiments import load
from support.ranks import measure

CLIPPED = {"optimizer": "sgd", "lr": 0.1, "clip": 0.5}  # Adam would hide a wrong norm
LLAMA = {"model": {"arch": "llama", "hidden": 32, "heads": 4, "kv_heads": 2}}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        ("fsdp2", {"recompute": True, "schedule": "cosine"}),
        ("fsdp2", {"offload_param": "cpu", "offload_optimizer": "cpu"} | LLAMA | CLIPPED),
        ("pipeline", {"pipeline_schedule": "gpipe"} | LLAMA),
        ("pipeline", {"ranks_per_node": 3, "model.layers": 4} | CLIPPED),
        ("pipeline", {"ranks_per_node": 1}),
        ("tensor", {"recompute": True} | CLIPPED),
        ("tensor", LLAMA),
    ],
    ids=str,
)
def test_fp32_losses_are_those_of_plain_pytorch(here, engine, settings):
    batch = {"ranks_per_node": 2, "micro_batch": 2, "global_batch": 12}
    result = measure(engine=engine, **batch | settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert result.row["zero_stage"] is None
    assert (result.table("steps").filter(like="seconds") > 0).all(axis=None)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("engine", "precision"), [("fsdp2", "bf16"), ("pipeline", "fp16"), ("tensor", "bf16")]
)
def test_16_bits_follow_fp32(here, engine, precision):
    result = measure(engine=engine, precision=precision, ranks_per_node=2, accumulation=2)
    reference = plain.losses(result.folder.read_run())
    assert result.losses == pytest.approx(reference, abs=0.005)
    assert result.losses != pytest.approx(reference, abs=1e-6)


@pytest.mark.ranks
def test_in_16_bits_every_engine_starts_from_the_same_masters(here):
    """Steps too small to move a rounded master's weight would move many an unrounded one's."""
    settings = {"precision": "bf16", "lr": 1e-5, "steps": 3}
    expected = measure(**settings).losses
    for engine in ({"engine": "mobius"}, {"engine": "fsdp2", "tuned": False}):
        assert measure(**settings | engine).losses == pytest.approx(expected, abs=5e-5), engine


@pytest.mark.ranks
def test_an_fp16_overflow_skips_the_step_and_training_goes_on(here):
    result = measure(engine="fsdp2", precision="fp16", micro_batch=1, seq_len=1, steps=12)
    skipped = result.table("steps")["skipped"]
    assert result.row["status"] == "ok", result.row["reason"]
    assert skipped.iloc[0]
    assert not skipped.iloc[-1]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("job", "settings", "reason"),
    [
        ("checkpoint", {"engine": "fsdp2"}, "writer torch needs the engine deepspeed"),
        ("train", {"engine": "fsdp2", "offload_optimizer": "cpu"}, "together"),
        ("train", {"engine": "tensor", "offload_param": "cpu"}, "does not offload"),
        ("train", {"engine": "tensor", "ranks_per_node": 3}, "divide by 3 ranks"),
        ("train", {"engine": "pipeline", "nodes": 3}, "too few for 3 pipeline stages"),
    ],
)
def test_what_an_engine_cannot_do_is_known_when_planning(here, job, settings, reason):
    result = measure(job, **settings)
    assert result.row["status"] == "unsupported"
    assert result.row["reason"] == result.folder.read_run().unsupported
    assert reason in result.row["reason"]


def test_another_engines_setting_does_not_multiply_the_runs(here):
    grid = (
        "engine: [deepspeed, fsdp2, pipeline], zero_stage: [1, 3], pipeline_schedule: [GPipe, 1F1B]"
    )
    assert len(load(f"studies: {{a: {{grid: {{{grid}}}}}}}").runs) == 2 + 1 + 2


@given(st.integers(1, 16), st.integers(0, 40), st.integers(2, 100_000))
def test_stages_hold_every_block_once_and_none_is_empty(stages, more, vocab):
    shape = Shape(layers=stages + more, vocab=vocab)
    parts = stage_blocks(AllSettings(model=shape), stages)
    assert [layer for part in parts for layer in part] == list(range(shape.layers))
    assert len(parts) == stages
    assert all(parts)
