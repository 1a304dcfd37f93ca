from statistics import median

import pytest

from support import rehearsals
from support.ranks import measure
from support.stand_in_ranks import check_collectives, check_streams, run_out_of_memory

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here", "described")]
SMALL = {"precision": "bf16", "micro_batch": 1, "steps": 3, "clip": 1.0}
AGAINST_THE_REAL_RUN = {
    "experts-tensor-pipeline": (
        "qwen3_moe",
        {"engine": "fsdp2", "ranks_per_node": 4, "tensor_parallel": 2, "pipeline_parallel": 2},
    ),
    "stock-zero3": ("llama", {"zero_stage": 3, "tuned": False, "ranks_per_node": 2}),
}


@pytest.mark.parametrize("name", AGAINST_THE_REAL_RUN)
def test_it_has_the_memory_and_the_traffic_of_the_real_run_and_no_speed(name):
    family, layout = AGAINST_THE_REAL_RUN[name]
    settings = SMALL | layout | {"model": rehearsals.model_of(family, num_hidden_layers=4)}
    rehearsed = measure("rehearsal", **settings)
    memory, traffic = rehearsals.errors(
        measure(before=rehearsals.count_calls, **settings), rehearsed
    )
    assert memory < 0.03
    assert traffic < 0.05

    row, steps = rehearsed.row, rehearsed.table("steps")
    timed = steps.query("not warmup").groupby("rank")["seconds"].median()
    assert row["compute_seconds"] == pytest.approx(timed.max())
    assert row["sent_bytes_per_step"] == round(max(rehearsals.recorded_bytes(rehearsed).values()))
    for column in ("step_seconds", "tokens_per_second", "samples_per_second", "mfu", "final_loss"):
        assert row[column] is None
    assert steps["loss"].isna().all()
    # Only DeepSpeed gathers ahead on a CPU.
    gathers = rehearsed.table("collectives").query("kind == 'all_gather'")
    assert (gathers["needed_seconds"] > gathers["issued_seconds"]).any() == (name == "stock-zero3")


def test_values_stay_plausible_on_every_stage_and_experts_share_the_tokens():
    """Each of 16 ranks has half a row of a router, and half of the tokens are another rank's."""
    model = rehearsals.model_of("qwen3_moe", vocab_size=256, hidden_size=64)
    layout = {"engine": "fsdp2", "nodes": 16, "ranks_per_node": 8, "accumulation": 4}
    layout |= {"tensor_parallel": 2, "pipeline_parallel": 4, "steps": 8}
    result = measure("rehearsal", before=rehearsals.watch_values, model=model, **SMALL | layout)
    seen = rehearsals.values_seen(result)
    assert set(result.table("steps")["rank"]) >= {0, 32, 96}
    assert all(1e-2 < size < 1e2 for size in seen["hidden"])
    assert all(1e-7 < size < 1 for size in seen["gradient"])
    assert max(seen["zeros"]) < 0.02
    assert median(seen["busiest"]) < 3.5  # 4 if all tokens choose the same two of eight
    groups = result.table("collectives").groupby(["ranks", "stride"])["kind"].agg(set)
    assert groups[4, 32] == {"send", "receive"}
    assert groups[16, 2] == {"all_gather", "reduce_scatter"}


def test_every_form_of_collective_is_answered_and_recorded():
    row = measure("rehearsal", before=check_collectives, engine="fsdp2", ranks_per_node=4).row
    assert row["status"] == "ok", row["reason"]


def test_a_stage_that_does_not_fit_leaves_nothing_of_the_others():
    row = measure("rehearsal", before=run_out_of_memory, engine="pipeline", ranks_per_node=2).row
    assert row["status"] == "out_of_memory"
    assert row["compute_seconds"] is row["model_bytes"] is row["peak_host_bytes"] is None


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize("engine", ["fsdp2", "deepspeed"])
def test_on_a_gpu_gathers_and_reductions_overlap_the_computation(engine, tuned):
    model = rehearsals.model_of("llama", hidden_size=1024, intermediate_size=4096, head_dim=128)
    settings = SMALL | {"engine": engine, "tuned": tuned, "compile": False, "device": "cuda"}
    settings |= {"nodes": 8, "ranks_per_node": 8, "seq_len": 2048, "micro_batch": 8, "steps": 4}
    result = measure("rehearsal", before=check_streams, model=model, **settings)
    assert result.row["status"] == "ok", result.row["reason"]
    assert result.row["peak_device_bytes"] > result.row["activation_bytes"]
    gathers = result.table("collectives").query("kind == 'all_gather'")
    assert (gathers["needed_seconds"] > gathers["issued_seconds"]).any()
    assert gathers["needed_seconds"].median() < 0.9 * result.row["compute_seconds"]
