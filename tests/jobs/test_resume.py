"""A resumed run is the uninterrupted one."""

import itertools

import pytest

from support import data, hooks, plain
from support.ranks import measure

pytestmark = pytest.mark.ranks

PLACES = ("none", "cpu", "nvme")
# Its largest matrices are large enough for DeepSpeed to swap, on two ranks too.
SWAPPABLE = {"model": {"layers": 1, "hidden": 384, "heads": 2}, "steps": 4, "micro_batch": 1}
NVME = pytest.mark.needs("libaio")


def resumes_exactly(**settings):
    result = measure("resume", **{"schedule": "cosine", "before": hooks.use_dropout} | settings)
    row, steps = result.row, result.table("steps").query("rank == 0")
    assert row["status"] == "ok", row["reason"]
    assert (row["resume_loss_error"], row["resume_state_error"]) == (0, 0)
    resumed = steps.query("phase == 'resumed'")["loss"].tolist()
    assert resumed == result.losses[row["steps"] // 2 :]
    assert result.table("checkpoints")["verified"].tolist() == [True]
    return result


def placements():
    """Each placement with both writers and both counts of ranks, and each writer with both counts
    under every place of the weights and of the optimizer."""
    for index, places in enumerate(itertools.product(PLACES, PLACES)):
        marks = [NVME] if "nvme" in places else []
        yield pytest.param(*places, 1 + index % 2, "torch", marks=marks)
        yield pytest.param(*places, 2 - index % 2, "direct", marks=marks)


@pytest.mark.parametrize(("param", "optimizer", "ranks", "writer"), list(placements()))
def test_every_placement(here, param, optimizer, ranks, writer):
    placement = {"offload_param": param, "offload_optimizer": optimizer, "ranks_per_node": ranks}
    row = resumes_exactly(writer=writer, **placement, **SWAPPABLE).row
    assert bool(row["nvme_bytes"]) == ("nvme" in (param, optimizer))


SMALL_GROUPS = {"deepspeed.zero_optimization.sub_group_size": 1000, "offload_optimizer": "nvme"}
FP16 = {"precision": "fp16", "steps": 8, "before": hooks.allow_fp16}
RESCALED = {"deepspeed.fp16": {"initial_scale_power": 18, "loss_scale_window": 3}}


@pytest.mark.parametrize(
    "settings",
    [
        {"writer": "python", "checkpoint_zip": False, "zero_stage": 1},
        {"writer": "decoupled", "ranks_per_node": 1},
        pytest.param({"writer": "fast", "zero_stage": 0, "writer_buffer": "1MiB"}, marks=NVME),
        pytest.param(
            {"writer": "fast", "double_buffer": False, **SMALL_GROUPS, **SWAPPABLE}, marks=NVME
        ),
        pytest.param({"writer": "dcp_async", **SMALL_GROUPS, **SWAPPABLE}, marks=NVME),
        {"writer": "dcp", "zero_stage": 2, "precision": "bf16"},
        {"writer": "dcp_async", "engine": "fsdp2"},
        pytest.param({"writer": "nvrx", "engine": "fsdp2"}, marks=pytest.mark.needs("nvrx")),
        {"writer": "direct", "zero_stage": 0, "optimizer": "sgd"},
        {"writer": "direct", "zero_stage": 0, "precision": "bf16"},
        {"writer": "direct", "zero_stage": 2, "offload_optimizer": "cpu", **FP16, **RESCALED},
        {"writer": "direct", "tuned": False, **FP16, **RESCALED},
        {"writer": "direct", "engine": "pipeline", "precision": "bf16"},
        {"writer": "direct", "engine": "tensor", **FP16},
    ],
    ids=lambda settings: "-".join(str(v) for v in settings.values() if isinstance(v, str | int)),
)
def test_every_writer_stage_and_engine(here, settings):
    assert resumes_exactly(**{"ranks_per_node": 2} | settings).row["writer"] == settings["writer"]


def test_a_hugging_face_model(here):
    with data.described_here():
        resumes_exactly(model=data.hf_folder("gpt2"), writer="direct", ranks_per_node=2)


@pytest.mark.parametrize(
    ("before", "after", "settings"),
    [
        (2, 1, {"writer": "torch"}),
        (1, 2, {"writer": "torch", "zero_stage": 2}),
        (2, 3, {"writer": "direct"}),
        (1, 2, {"writer": "direct", "zero_stage": 1}),
        (2, 1, {"writer": "dcp"}),
        (1, 2, {"writer": "direct", "engine": "fsdp2"}),
        pytest.param(2, 1, {"writer": "direct", **SMALL_GROUPS, **SWAPPABLE}, marks=NVME),
    ],
    ids=lambda value: value if isinstance(value, int) else "-".join(map(str, value.values()))[:20],
)
def test_on_another_number_of_ranks(here, before, after, settings):
    ranks = {"ranks_per_node": before, "resume_ranks_per_node": after}
    result = measure("resume", **{"micro_batch": 3, "global_batch": 6} | ranks | settings)
    assert result.row["status"] == "ok", result.row["reason"]
    resumed = result.table("steps").query("phase == 'resumed'")
    assert set(resumed["rank"]) == set(range(after))
    expected = plain.losses(result.folder.read_run())[result.row["steps"] // 2 :]
    assert resumed.query("rank == 0")["loss"].tolist() == pytest.approx(expected, abs=1e-5)
    assert result.row["ranks_per_node"] == before
    (save,) = result.table("checkpoints").itertuples()
    assert save.verified
    assert save.load_seconds > 0
    assert (save.convert_seconds > 0) == (settings["writer"] == "torch")


@NVME
def test_without_the_repair_deepspeeds_nvme_fault_is_reported(here):
    result = measure("resume", offload_optimizer="nvme", repair_resume=False, **SWAPPABLE)
    assert result.row["status"] == "resume_mismatch"
    assert "did not restore optimizer state" in result.row["reason"]
    assert "the loss of step 4 is off" in result.row["reason"]
    assert result.row["resume_loss_error"] > 1e-4


@pytest.mark.needs("compiler")
def test_deepspeeds_cpu_adam_drifts_unless_it_is_replayed(here):
    settings = {"offload_optimizer": "cpu", "steps": 40, "before": hooks.use_cpu_adam}
    assert resumes_exactly(writer="direct", **settings).row["optimizer_class"] == "DeepSpeedCPUAdam"
    resumes_exactly(**settings)
    assert measure("resume", repair_resume=False, **settings).row["status"] == "resume_mismatch"
