"""Mobius computes what plain PyTorch does, however little memory it is given."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from shardbench.mobius import Mobius
from support import data, hooks, mobius, plain, ranks
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here")
TIGHT = {"engine": "mobius", "device_memory_limit": "1MiB", "micro_batch": 1, "global_batch": 6}
DEEP = {"model": {"layers": 10, "hidden": 48, "heads": 2}}
CLIPPED = {"optimizer": "sgd", "lr": 0.1, "clip": 0.5}  # Adam would hide a wrong norm
# SGD has no state, so three devices could hold most of DEEP. Of this model no plan holds half,
# whatever times the layers' profile gives.
WIDER = {"model": DEEP["model"] | {"hidden": 60}}


def plan_of(result):
    return json.loads(result.row["mobius_plan"])


@pytest.mark.ranks
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{"schedule": "one_cycle"}, CLIPPED | WIDER], ids=["adamw", "clipped"]
)
def test_fp32_losses_are_those_of_plain_pytorch(count, options):
    result = measure(ranks_per_node=count, steps=20 if count == 2 else 8, **TIGHT | DEEP | options)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert len(plan_of(result)["cuts"]) >= count
    assert plan_of(result)["resident"] < 6


@pytest.mark.ranks
@pytest.mark.parametrize("options", [{}, CLIPPED, {"precision": "bf16"}], ids=str)
def test_the_devices_share_of_the_updates_changes_only_the_traffic(options):
    settings = TIGHT | DEEP | options | {"model.tied": False, "recompute": True}
    usual = measure(**settings)
    losses, gradients = usual.losses, usual.row["bytes_to_host"]
    shared = measure(before=hooks.let_the_device_update, **settings)
    assert shared.losses == pytest.approx(losses, abs=1e-6)
    state = {"{}": 3, str(CLIPPED): 1}.get(str(options), 6)  # in sizes of the gradient
    assert shared.row["bytes_to_host"] == pytest.approx(gradients * (1 + 0.4 * state), rel=0.02)


@pytest.mark.ranks
@pytest.mark.needs("compiler")
@pytest.mark.parametrize(("precision", "count"), [("fp32", 2), ("bf16", 1)])
def test_late_moments_change_no_loss_and_are_in_the_saves(precision, count):
    settings = TIGHT | DEEP | {"clip": 0.5, "precision": precision, "ranks_per_node": count}
    expected = measure(**settings).losses
    late = measure(before=hooks.store_moments_late, **settings)
    assert late.losses == pytest.approx(expected, abs=1e-6)
    assert "moments of layer" in (late.folder.path / "timeline.json").read_text()
    row = measure("resume", writer="direct", before=hooks.store_moments_late, **settings).row
    assert (row["status"], row["resume_loss_error"]) == ("ok", 0), row["reason"]


@pytest.mark.ranks
def test_each_weight_crosses_once_in_each_pass_and_the_timeline_shows_it():
    result = measure(recompute=True, partition="uniform", **TIGHT | DEEP, **{"model.tied": False})
    row, events = result.row, json.loads((result.folder.path / "timeline.json").read_text())
    assert not plan_of(result)["offloads_inputs"]
    streamed = row["bytes_to_host"]
    assert 0.7 * 4 * row["parameters"] < streamed < 1.02 * 4 * row["parameters"]
    # The last layers cross only once, if there is room to keep them between the passes.
    assert 1.5 * streamed < row["bytes_to_device"] < 2 * streamed
    assert 0 < row["stalled_seconds"] < row["step_seconds_p75"]
    assert row["predicted_step_seconds"] > 0
    assert row["recomputed_share"] >= 0.8
    spans = [event for event in events["traceEvents"] if event["ph"] == "X"]
    assert {span["cat"] for span in spans} == {
        "stall",
        "compute",
        "upload",
        "download",
        "host update",
    }
    assert all(span["dur"] >= 0 for span in spans)


@pytest.mark.ranks
def test_with_room_for_everything_nothing_moves_or_is_recomputed():
    row = measure(engine="mobius", accumulation=2, **{"model.tied": False}).row
    assert (row["bytes_to_device"], row["bytes_to_host"], row["recomputed_share"]) == (0, 0, 0)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "settings",
    [
        {"task": "mlm", "mapping": "sequential"},
        {"task": "qqp", "model.arch": "gptj"},
        {"model.arch": "llama", "tuned": False},
        {"hf": "gpt2"},
        {"hf": "gptj", "task": "qqp"},
        {"hf": "mistral"},
        {"hf": "llama", "engine": "pipeline"},
    ],
    ids=str,
)
def test_every_model_trains_and_evaluates(settings):
    settings = dict(settings)
    file = data.pairs("a.tsv", 17) if settings.get("task") == "qqp" else data.text("a.txt", 17)
    if kind := settings.pop("hf", None):
        settings["model"] = data.hf_folder(
            kind, True, rotary_dim=4, intermediate_size=48, num_key_value_heads=2
        )
    with data.described_here():
        result = measure(
            data=file, eval_data=file, ranks_per_node=2, recompute=True, **TIGHT | settings
        )
    run = result.folder.read_run()
    losses, network = plain.train(run)
    assert result.losses == pytest.approx(losses, abs=1e-5)
    assert result.row["eval_loss"] == pytest.approx(plain.evaluation(network, run)[0], abs=1e-5)


@pytest.mark.ranks
def test_bf16_follows_fp32():
    result = measure(precision="bf16", ranks_per_node=2, **TIGHT | DEEP)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=0.01)


@pytest.mark.ranks
def test_an_fp16_overflow_skips_the_step_on_all_ranks_and_the_run_resumes_exactly():
    tiny = {"seq_len": 1, "global_batch": 2, "steps": 12, "before": hooks.use_dropout}
    result = measure(
        "resume", writer="direct", precision="fp16", ranks_per_node=2, **TIGHT | DEEP | tiny
    )
    assert (result.row["status"], result.row["resume_loss_error"]) == ("ok", 0), result.row[
        "reason"
    ]
    steps = result.table("steps").query("phase == 'train'").groupby("step")["skipped"]
    assert (steps.nunique() == 1).all()
    assert steps.first().iloc[0]
    assert not steps.first().iloc[-1]


@pytest.mark.ranks
def test_a_partly_frozen_layer_is_counted_whole_and_resumes_exactly():
    row = measure("resume", writer="direct", before=hooks.freeze_part_of_a_block, **TIGHT).row
    assert (row["status"], row["resume_loss_error"]) == ("ok", 0), row["reason"]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": {"hidden": 256}}, "the largest layer and its gradient take"),
        ({"micro_batch": 64, "global_batch": 64}, "even one layer at a time takes"),
        ({"before": hooks.shrink_host_memory}, "of host memory, and"),
    ],
    ids=["layer", "activations", "host"],
)
def test_what_cannot_fit_is_said_beforehand(settings, message):
    row = measure(**TIGHT | DEEP | settings).row
    assert row["status"] == "out_of_memory"
    assert message in row["reason"]


@pytest.mark.ranks
@pytest.mark.parametrize(("limit", "count"), [(400_000, 1), (None, 1), (400_000, 3)])
def test_ones_own_layers_with_frozen_and_tied_weights(limit, count):
    expected, model = mobius.plain(12, clip=0.3)
    results = ranks.call(mobius.train, 12, limit, 0.3, ranks=count)
    for losses, plan, _ in results:
        assert losses == pytest.approx(expected, abs=1e-5)
        assert (plan.resident == 11) == (limit is None)
    assert any(torch.allclose(weight, model[1][0].weight, atol=1e-5) for *_, weight in results)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("clip", "dtype"), [(0, torch.bfloat16), (0.3, torch.bfloat16), (0.3, torch.float16)], ids=str
)
def test_resident_weights_equal_streamed_ones(clip, dtype):
    # The rounding of a tied gradient depends on whether the plan has its layers in one stage.
    train = partial(mobius.train, clip=clip, dtype=dtype, tied=False)
    ((expected, lean, _),) = ranks.call(train, 6, 150_000)
    ((losses, roomy, weight),) = ranks.call(partial(train, save_at=3), 6, None)
    assert (lean.resident < 3, roomy.resident) == (True, 11)
    assert losses == expected
    ((resumed, _, after),) = ranks.call(train, 6, None)
    assert resumed == losses[3:]
    assert weight.dtype == dtype
    assert torch.equal(after, weight)


@pytest.mark.ranks
def test_recomputation_draws_the_same_dropout():
    """With one micro-batch, the masks are drawn in the plain loop's order."""
    ((losses, plan, _),) = ranks.call(mobius.train, 8, 250_000, 0, 0.3, 1)
    assert plan.kept < 6
    assert losses == pytest.approx(mobius.plain(8, dropout=0.3, count=1)[0], abs=1e-5)


@pytest.mark.ranks
def test_ones_own_loop_resumes_exactly():
    whole = ranks.call(mobius.train, 8, 400_000, 0, 0.3, 3, 3, ranks=2)[0][0]
    assert ranks.call(mobius.train, 8, 400_000, 0, 0.3, ranks=2)[0][0] == whole[3:]


@pytest.mark.ranks
def test_weights_fetched_for_the_next_step_give_way_to_a_loaded_save():
    ((fetched, first, again),) = ranks.call(mobius.go_back, 400_000)
    assert fetched
    assert again == first


@pytest.mark.parametrize("bad", [1, 2])
def test_a_step_whose_targets_are_refused_leaves_no_trace(bad, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def losses(disturbed):
        with closing(Mobius(mobius.layers(), mobius.batches(0), memory_limit=400_000)) as engine:
            if disturbed:
                batches = mobius.batches(7)
                batches[bad] = batches[bad][0], torch.ones(3, 1)
                with pytest.raises(RuntimeError, match="size"), pytest.warns(match="target size"):
                    engine.step(batches, lr=0.01)
            return [engine.step(mobius.batches(step), lr=0.01).item() for step in range(3)]

    assert losses(True) == losses(False)


class Doubling(nn.Module):
    def forward(self, hidden):
        return hidden.mul_(2)


@pytest.mark.parametrize("first", [partial(nn.ReLU, inplace=True), Doubling])
def test_a_layer_may_change_its_input_in_place(first, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def layers():
        torch.manual_seed(0)
        blocks = [nn.Sequential(first(), nn.Linear(96, 96)) for _ in range(6)]
        return nn.ModuleList([nn.Linear(5, 96), *blocks, mobius.Last(96, 1)])

    *body, last = theirs = layers()
    (sum(last(nn.Sequential(*body)(x), y) for x, y in mobius.batches(0)) / 3).backward()
    torch.optim.AdamW(theirs.parameters(), 0.1, eps=1).step()
    ours = layers()
    with closing(Mobius(ours, mobius.batches(0), memory_limit=300_000, eps=1)) as engine:
        engine.step(mobius.batches(0), lr=0.1)
    assert engine._trainer.layout.plan.kept < 4
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_evaluation_changes_no_statistics():
    norm = nn.BatchNorm1d(8)
    layers = [nn.Linear(5, 8), norm, nn.Dropout(0.5), mobius.Last(8, 1)]
    with closing(Mobius(layers, mobius.batches(0))) as engine:
        assert engine.evaluate(mobius.batches(1)) == engine.evaluate(mobius.batches(1))
    assert (norm.num_batches_tracked, norm.training) == (0, True)


def test_a_sparse_gradient_is_taken_as_a_dense_one():
    def losses(sparse):
        torch.manual_seed(0)
        batches = [(torch.arange(4), torch.ones(4, 1))] * 2
        engine = Mobius([nn.Embedding(9, 3, sparse=sparse), mobius.Last(3, 1)], batches)
        with closing(engine):
            return [engine.step(batches, lr=0.1).item() for _ in range(3)]

    assert losses(True) == losses(False)


def test_the_manuals_example_learns():
    names = {}
    exec(mobius.example_in_the_manual(1), names)
    assert names["loss"] < 1
    assert Path("timeline.json").exists()
