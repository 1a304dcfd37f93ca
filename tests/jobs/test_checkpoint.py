import pytest

from shardbench.experiment import costs
from support import hooks, plain
from support.ranks import measure

WIDE = {"layers": 2, "hidden": 256, "heads": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"zero_stage": 0},
        {"zero_stage": 0, "precision": "bf16"},
        {"zero_stage": 2, "ranks_per_node": 2, "offload_optimizer": "cpu"},
        {"ranks_per_node": 2, "precision": "bf16", "tuned": False},
        {"optimizer": "sgd", "offload_param": "cpu"},
    ],
    ids=str,
)
def test_a_checkpoint_loads_in_new_processes_and_has_the_predicted_size(here, settings):
    result = measure("checkpoint", model=WIDE, steps=2, checkpoint_dir="my disk", **settings)
    assert result.row["status"] == "ok", result.row["reason"]
    (save,) = result.table("checkpoints").itertuples()
    assert save.verified
    assert 0 < save.stall_seconds < save.durable_seconds
    assert save.load_seconds > 0
    predicted = costs.predictions(result.folder.read_run().settings)["checkpoint_bytes"]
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


@pytest.mark.needs("libaio")
def test_deepspeeds_incomplete_resume_from_nvme_is_reported(here):
    row = measure("checkpoint", model=WIDE, steps=2, offload_optimizer="nvme").row
    assert row["status"] == "resume_mismatch", row["reason"]
    assert "optimizer state" in row["reason"]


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
