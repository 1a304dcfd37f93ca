import pandas as pd
import pytest

from shardbench.runs import footprint
from support import hooks, plain
from support.ranks import measure

pytestmark = pytest.mark.ranks

WIDE = {"layers": 2, "hidden": 256, "heads": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_stage": 0},
        {"zero_stage": 0, "precision": "bf16"},
        {"zero_stage": 2, "ranks_per_node": 2, "offload_optimizer": "cpu"},
        {"ranks_per_node": 2, "precision": "bf16", "tuned": False},
        {"optimizer": "sgd", "offload_param": "cpu"},
        {"writer": "direct", "zero_stage": 1, "ranks_per_node": 2, "checkpoint_every": 1},
    ],
    ids=str,
)
def test_a_checkpoint_loads_in_new_processes_and_has_the_predicted_size(here, settings):
    result = measure("checkpoint", model=WIDE, steps=2, checkpoint_dir="my disk", **settings)
    assert result.row["status"] == "ok", result.row["reason"]
    *_, save = result.table("checkpoints").itertuples()
    assert save.verified
    assert 0 < save.stall_seconds < save.durable_seconds
    assert save.load_seconds > 0
    predicted = footprint.checkpoint_bytes(result.folder.read_run().settings)
    assert save.bytes == pytest.approx(predicted, rel=0.03)
    assert not list((here / "my disk").iterdir())


def test_saves_are_in_the_stall_and_not_in_the_steps(here):
    result = measure("checkpoint", steps=5, checkpoint_every=2, before=hooks.slow_saves)
    saves = result.table("checkpoints")
    assert list(saves["step"]) == [2, 4]
    assert saves["stall_seconds"].min() >= 3
    assert result.table("steps").query("not warmup")["seconds"].max() < saves["stall_seconds"].min()
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)


def test_a_flipped_bit_is_a_resume_mismatch(here):
    result = measure("checkpoint", model=WIDE, steps=1, ranks_per_node=2, before=hooks.flip_a_bit)
    assert result.row["status"] == "resume_mismatch"
    assert result.table("checkpoints")["verified"].tolist() == [False]


def test_mock_has_a_stall_and_no_bandwidth(here):
    result = measure("checkpoint", writer="mock", ranks_per_node=2)
    (save,) = result.table("checkpoints").to_dict("records")
    assert result.row["status"] == "ok", result.row["reason"]
    assert {key for key, value in save.items() if pd.notna(value)} == {
        "run_id",
        "step",
        "stall_seconds",
        "cost_seconds",
    }
    assert save["cost_seconds"] == save["stall_seconds"] == result.row["save_cost_seconds"]
    assert result.row["first_stall_seconds"] > 0
    assert result.row["first_durable_seconds"] is None


@pytest.mark.parametrize("writer", ["torch", "decoupled", "dcp_async", "direct"])
def test_every_writer_first_makes_a_save_that_is_reported_apart_and_deleted(here, writer):
    result = measure("checkpoint", writer=writer, steps=3, before=hooks.list_saves)
    row, (save,) = result.row, result.table("checkpoints").itertuples()
    assert (row["status"], save.step, save.verified) == ("ok", 3, True)
    assert (here / "saves.txt").read_text().splitlines() == [
        "warm-up beside []",
        "step-3 beside []",
    ]
    assert row["writer_setup_seconds"] < row["first_stall_seconds"] < row["first_durable_seconds"]
    assert save.stall_seconds <= save.cost_seconds == row["save_cost_seconds"]
    assert (row["peak_host_bytes"] is None) == (writer == "decoupled")  # it has a second process


def test_dcp_stages_every_save_in_the_same_memory(here):
    settings = {"writer": "dcp_async", "checkpoint_every": 1, "before": hooks.check_staging_is_kept}
    result = measure("checkpoint", steps=2, ranks_per_node=2, **settings)
    assert result.row["status"] == "ok", result.row["reason"]
    assert result.table("checkpoints")["verified"].tolist() == [True, True]
    assert (here / "staged.txt").read_text().split() == ["new", "kept", "kept"]
    assert result.row["writer_host_bytes"] >= result.row["parameters"] * 12 // 2


@pytest.mark.needs("libaio")
@pytest.mark.parametrize("patched", [True, False])
def test_patched_save_hands_the_fast_writer_whole_tensors(here, patched):
    settings = {"writer": "fast", "checkpoint_zip": False, "patched_save": patched}
    settings |= {"precision": "bf16", "zero_stage": 1, "before": hooks.refuse_copied_tensors}
    row = measure("checkpoint", model=WIDE, steps=1, **settings).row
    expected = ("ok", None) if patched else ("failed", "AssertionError: a tensor was copied")
    assert (row["status"], row["reason"]) == expected


def test_patched_save_needs_the_format_without_zip(here):
    row = measure("checkpoint", writer="fast", patched_save=True).row
    assert (row["status"], "checkpoint_zip: false" in row["reason"]) == ("unsupported", True)


def test_gds_without_its_driver_is_unsupported(here):
    row = measure("checkpoint", writer="gds", device="auto", before=hooks.hide_gpus).row
    assert (row["status"], row["writer_io"]) == ("unsupported", None)
    assert "nvidia-fs" in row["reason"]


@pytest.mark.parametrize("memory", [None, "1MiB"])
def test_training_goes_on_beside_a_write_and_waiting_for_buffers_is_stall(here, memory):
    settings = {"writer": "direct", "checkpoint_memory": memory, "before": hooks.slow_disk}
    result = measure("checkpoint", model={"hidden": 72}, steps=4, ranks_per_node=1, **settings)
    (save,), row, steps = (
        result.table("checkpoints").itertuples(),
        result.row,
        result.table("steps"),
    )
    assert save.verified
    assert steps["saving"].tolist() == [False] * 4 + [True] * (len(steps) - 4)
    assert row["saving_step_seconds"] == pytest.approx(steps["seconds"][4:].mean())
    assert (row["measured_steps"], row["final_loss"]) == (2, result.losses[3])
    assert save.durable_seconds > max(0.3, save.stall_seconds)
    slowdown = (steps["seconds"][4:] - row["step_seconds_mean"]).sum()
    assert max(save.stall_seconds, slowdown) <= save.cost_seconds
    assert save.cost_seconds <= save.stall_seconds + max(0, slowdown) + 1e-9
    if memory:
        assert row["writer_host_bytes"] == 2**20 < save.bytes
        assert save.stall_seconds > 0.3 - steps["seconds"][:4].max()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"layers": 10**6, "hidden": 12288}}, "GB are free"),
        ({"checkpoint_dir": "$NO_SUCH_VARIABLE/x"}, "$NO_SUCH_VARIABLE, which is not set"),
        ({"checkpoint_dir": "experiment.yaml"}, "cannot make"),
    ],
)
def test_an_unusable_folder_is_named_before_training(here, settings, message):
    result = measure("checkpoint", **settings)
    assert result.row["status"] == "failed"
    assert message in result.row["reason"]
    assert result.table("runs")["final_loss"].isna().all()
