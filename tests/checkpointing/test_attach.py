"""The direct writer on somebody else's engine, and its exports."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardbench.system.errors import CheckpointError
from shardbench.training import export
from shardbench.training.checkpointing.direct import store
from support import hooks, plain, ranks, user
from support.workflow import SHARDBENCH, call

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here")]
BF16_WITH_FP32_SUMS = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize(
    ("stage", "options"), [(0, {}), (1, BF16_WITH_FP32_SUMS), (3, {})], ids=str
)
def test_it_resumes_exactly(stage, options):
    expected = ranks.call(user.save_midway, stage, options, ranks=2)
    assert ranks.call(user.go_on, stage, options, ranks=2) == expected


def test_it_resumes_at_another_stage_on_other_ranks():
    expected, _ = ranks.call(user.save_midway, 2, {}, ranks=2)
    assert ranks.call(user.go_on, 3, {}, ranks=3)[0] == pytest.approx(expected, abs=1e-5)


def test_groups_in_another_order_are_refused_at_every_stage():
    ranks.call(user.save_midway, 3, {}, ranks=2)
    for stage in (0, 2, 3):
        for message in ranks.call(user.refusal_of_swapped_groups, stage, ranks=2):
            assert "norm.weight is in the optimizer's group 0 there, and 1 here" in message


def test_deepspeeds_own_checkpoints_still_load_and_stay():
    ((first, again, latest),) = ranks.call(user.stock_then_attached)
    assert first == again
    assert latest.endswith("-b.direct")
    assert [entry.tag for entry in store.entries(Path("saves"))] == ["last", "b", "kept"]
    assert Path("saves/global_step3").is_dir()


def test_training_that_is_killed_in_its_saves_has_the_undisturbed_losses():
    starts = [
        ranks.call(user.train_until_killed, call, ranks=2, exits=[-9, 0])[0][0]
        for call in (14, 23, 31, 20)
    ]
    (start, losses), _ = ranks.call(user.train_until_killed, None, ranks=2)
    assert sorted([*starts, start]) == [*starts, start]
    assert 3 < start < 20
    Path("saves").rename("killed")
    assert ranks.call(user.train_until_killed, None, ranks=2)[0][1][start:] == losses


def test_stock_deepspeed_loads_the_export():
    expected, _ = ranks.call(user.save_midway, 3, {"plain": True}, ranks=2)
    export.export("deepspeed", Path("saves"), Path("out"))
    options = {"plain": True, "checkpoint": {"load_universal": True}}
    for stage, count in ((3, 1), (2, 2)):
        losses = ranks.call(user.go_on, stage, options, "out", False, ranks=count)[0]
        assert losses == pytest.approx(expected, abs=1e-5)


def test_exported_weights_are_those_of_the_plain_model(monkeypatch):
    settings = {"writer": "direct", "optimizer": "sgd", "ranks_per_node": 2, "model.layers": 16}
    result = ranks.measure("checkpoint", before=hooks.keep_the_checkpoint, **settings)
    call(SHARDBENCH, "export", "kept", "weights")
    expected = dict(plain.train(result.folder.read_run())[1].named_parameters())
    torch.testing.assert_close(load_file("weights/model.safetensors"), expected)

    monkeypatch.setattr(export, "_LARGEST_FILE", 300_000)
    export.export("safetensors", Path("kept"), Path("parts"))
    parts = [load_file(path) for path in Path("parts").glob("model-*-of-00003.safetensors")]
    torch.testing.assert_close({k: v for part in parts for k, v in part.items()}, expected)
    # The folder `weights` has the same tensors in other files.
    refused = [("kept", "weights", "exists"), ("parts", "new", "no checkpoint")]
    for source, target, message in refused:
        with pytest.raises(CheckpointError, match=message):
            export.export("safetensors", Path(source), Path(target))


def test_by_default_nothing_is_deleted_and_the_threads_go_with_the_engine():
    assert ranks.call(user.best_after_four_saves) == [(1, [])]


@pytest.mark.parametrize(("stage", "options"), [(1, BF16_WITH_FP32_SUMS), (3, {})], ids=str)
def test_damage_on_one_rank_leaves_every_rank_as_it_was(stage, options):
    for tried, untouched in ranks.call(user.losses_around_a_refused_load, stage, options, ranks=2):
        assert tried == untouched
