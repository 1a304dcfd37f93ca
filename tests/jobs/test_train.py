import pandas as pd
import pytest

from shardbench.system.errors import InputError
from support import hooks
from support.ranks import measure

pytestmark = pytest.mark.ranks

PHASES = ["data_seconds", "forward_seconds", "backward_seconds", "optimizer_seconds"]


def test_the_row_follows_from_the_steps_of_the_slowest_rank(here, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "a-secret-value")
    result = measure(ranks_per_node=2, overhead_steps=1, before=hooks.slow_last_rank)
    row, steps = result.row, result.table("steps")
    assert list(steps["step"]) == [step for step in range(1, 7) for _ in range(2)]
    assert list(steps["warmup"]) == [True] * 4 + [False] * 8
    assert list(steps[PHASES].sum(axis=1)) == pytest.approx(list(steps["seconds"]))
    assert (steps[PHASES] > 0).all(axis=None)
    assert (steps.query("rank == 1")["optimizer_seconds"] >= 0.2).all()
    slowest = steps.query("not warmup").groupby("step")["seconds"].max()
    assert row["step_seconds"] == pytest.approx(slowest.median())
    assert row["tokens_per_second"] == pytest.approx(2 * 4 * 16 / slowest.median())
    per_device = row["tokens_per_second"] * row["flops_per_token"] / 2e12
    assert row["tflops_per_device"] == pytest.approx(per_device)
    assert row["final_loss"] == result.losses[-1]
    assert row["bare_step_seconds"] >= 0.2
    assert (row["straggler_rank"], len(row["rank_places"])) == (1, 2)
    assert row["rank_waiting_seconds"][0] > row["rank_waiting_seconds"][1]
    assert row["matmul_seconds"] is row["tokens_per_joule"] is None
    assert not result.folder.trace(0).exists()
    assert row["peak_host_bytes"] > 1e7
    assert (row["device"], row["mfu"], row["peak_device_bytes"]) == ("cpu", None, None)
    assert "a-secret-value" not in pd.Series(row).to_json()


def test_a_loss_that_is_not_finite_is_diverged_and_keeps_its_steps(here):
    result = measure(optimizer="sgd", lr=1e30, ranks_per_node=2)
    assert result.row["status"] == "diverged"
    assert result.row["step_seconds"] is None
    assert result.table("steps")["loss"].notna().tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("engine", "precision", "remedy"),
    [
        ("deepspeed", "fp16", "scale_power"),
        ("deepspeed", "bf16", "lower lr"),
        ("fsdp2", "fp16", "Raise steps"),
    ],
)
def test_a_run_whose_gradients_always_overflow_is_diverged(here, engine, precision, remedy):
    row = measure(engine=engine, precision=precision, before=hooks.overflow_gradients).row
    assert (row["status"], row["step_seconds"]) == ("diverged", None)
    assert row["reason"].endswith(remedy)


def test_one_rank_out_of_memory_names_the_run(here):
    row = measure(ranks_per_node=2, before=hooks.exhaust_memory).row
    assert row["status"] == "out_of_memory"


def test_too_few_gpus_is_unsupported_never_a_cpu_figure(here):
    row = measure(device="cuda", ranks_per_node=1, before=hooks.hide_gpus).row
    assert row["status"] == "unsupported"
    assert "needs 1 GPU(s)" in row["reason"]
    assert row["tokens_per_second"] is None


def test_micro_batch_max_is_the_largest_that_fits_and_changes_no_loss(here):
    asked = {"global_batch": 12, "checkpoint_every": 1}
    found = measure(micro_batch="max", before=hooks.hold_three_samples, **asked)
    columns = ("status", "micro_batch", "accumulation", "largest_micro_batch", "restarts")
    assert [found.row[name] for name in columns] == ["ok", 3, 4, True, 0]
    assert found.losses == measure(micro_batch=3, **asked).losses
    assert not found.folder.micro_batch.exists()


def test_micro_batch_max_is_out_of_memory_only_if_one_sample_is(here):
    row = measure(
        micro_batch="max", global_batch=4, ranks_per_node=2, before=hooks.exhaust_memory
    ).row
    assert (row["status"], row["micro_batch"], row["accumulation"]) == ("out_of_memory", 1, 2)
    with pytest.raises(InputError, match="max needs global_batch"):
        measure(micro_batch="max")
