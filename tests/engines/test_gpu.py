"""The paths that exist only on a GPU, through the ordinary launcher."""

import gc
from functools import partial

import pytest
import torch

from shardbench.records.traces import PARTS
from shardbench.training.mobius import planning, profile
from shardbench.training.mobius.compact import CompactOptimizer
from shardbench.training.mobius.updates import SlabOptimizer, UpdateStep
from support import data, fine_tuning, mobius, plain, ranks

pytestmark = [pytest.mark.ranks, pytest.mark.needs("gpu")]
SMALL = {"model": {"layers": 16, "hidden": 256, "heads": 4}, "accumulation": 2, "device": "cuda"}


def launch(**settings):
    return ranks.launch(**SMALL | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.5},
        {"tuned": False},
        {"offload_param": "cpu", "offload_optimizer": "cpu", "recompute": True},
        {"offload_param": "nvme", "offload_optimizer": "nvme", "compile": False},
        {"offload_method": "superoffload", "offload_param": "cpu", "clip": 0.5},
        {"engine": "fsdp2", "clip": 0.5},
        {"engine": "fsdp2", "offload_param": "cpu", "offload_optimizer": "cpu", "compile": False},
        {"engine": "pipeline", "task": "mlm", "eval_data": "builtin", "micro_batch": 64},
        {"engine": "tensor", "model.arch": "llama"},
    ],
    ids=str,
)
def test_fp32_losses_are_those_of_plain_pytorch(here, settings):
    result = launch(lr=1e-4, **settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=1e-5)
    assert result.row["peak_device_bytes"] > 0


def test_fp16_follows_fp32(here):
    result = launch(precision="fp16", lr=1e-4, deepspeed={"fp16.initial_scale_power": 10})
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=0.01)


def test_reflow_follows_fp32(here):
    result = launch(offload_method="reflow", precision="bf16", lr=1e-4, schedule="cosine")
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=0.02)
    assert (result.row["exact"], result.row["optimizer_class"]) == (True, "ReflowCPUAdam")
    assert result.row["host_optimizer_bytes"] >= 12 * result.row["parameters"]


def test_zenflow_learns(here):
    losses = launch(offload_method="zenflow", accumulation=1, precision="bf16", steps=14).losses
    assert losses[-1] < losses[0] - 0.5


def test_a_compiled_hugging_face_model(here):
    result = launch(model=data.hf_folder("llama"), eval_data=data.text("a.txt", 9, 64), lr=1e-4)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=1e-5)
    assert 0 < result.row["eval_peak_device_bytes"] <= result.row["peak_device_bytes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"writer": "direct", "compile": True, "checkpoint_memory": "16MiB"},
        {"writer": "direct", "offload_param": "cpu", "offload_optimizer": "cpu"},
        {"writer": "direct", "offload_param": "nvme", "offload_optimizer": "nvme"},
        {"writer": "fast", "offload_optimizer": "nvme"},
        {"writer": "direct", "engine": "mobius", "device_memory_limit": "320MiB"},
        {
            "writer": "direct",
            "engine": "mobius",
            "device_memory_limit": "320MiB",
            "optimizer_state": "compact",
        },
        {"writer": "decoupled"},
        {"writer": "dcp_async", "engine": "fsdp2"},
        pytest.param({"writer": "nvrx"}, marks=pytest.mark.needs("nvrx")),
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_resume_is_bit_exact(here, settings):
    row = launch(job="resume", **{"precision": "bf16", "compile": False} | settings).row
    assert (row["status"], row["resume_loss_error"]) == ("ok", 0), row["reason"]


@pytest.mark.parametrize("clip", [0, 0.5])
def test_mobius_keeps_its_limit_and_repeats_the_losses_of_plain_pytorch(here, clip):
    settings = {"engine": "mobius", "device_memory_limit": "320MiB", "compile": False}
    results = [launch(steps=20, lr=1e-4, clip=clip, **settings) for _ in range(3)]
    expected = plain.losses(results[0].folder.read_run(), "cuda")
    for result in results:
        assert result.row["bytes_to_host"] > 0, result.row["reason"]
        assert result.row["final_loss"] == pytest.approx(expected[-1], abs=1e-5)
    assert results[-1].losses == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("clip", [0, 0.5])
def test_mobius_streams_do_not_race(here, monkeypatch, clip):
    """The layers are wide, so that their copies last longer than Python takes to go on."""
    monkeypatch.setattr("shardbench.training.mobius.planning.StageLayout.share", 0.4)
    monkeypatch.setattr(
        "shardbench.training.mobius.planning.StageLayout.late_moments", range(0, 11, 2)
    )

    def train(steps, **options):
        gc.collect()  # a plan is for the memory that is free
        allowed = torch.cuda.memory_allocated() / 0.97 + (368 << 20)
        return mobius.train(steps, int(allowed), clip, width=2048, **options)

    (first, *again), plans, _ = zip(*(train(20) for _ in range(3)), strict=True)
    assert len(set(plans)) == 1
    assert again == [first, first]
    expected, _ = mobius.plain(20, clip, width=2048, device="cuda")
    assert first == pytest.approx(expected, abs=1e-5)
    train(4, save_at=3)
    assert train(20)[0] == first[3:]


def test_a_gpu_updates_a_weight_and_its_residual_as_the_host_does():
    adamw = SlabOptimizer((0.9, 0.999), 1e-8, 0.01)
    values = torch.randn(3, 100_000)
    values[1, 0] = torch.nan
    masters = []
    for device in ("cpu", "cuda"):
        operands = adamw.blank(100_000, torch.bfloat16, partial(torch.zeros, device=device))
        SlabOptimizer._store(values[0], operands.weights, operands.state[-1])
        for number in (1, 2):
            operands.gradient.copy_(values[number])
            adamw.apply(operands, UpdateStep(number, 1e-3, 0.5))
        assert operands.weights[0].isnan()
        masters.append(SlabOptimizer._joined(operands.weights, operands.state[-1]))
    torch.testing.assert_close(*masters, atol=1e-6, rtol=0, equal_nan=True)


def test_the_compact_update_compiles_and_gives_the_hosts_weights():
    adamw = CompactOptimizer((0.9, 0.999), 1e-8, 0.01)
    gradient = torch.randn(5_000_000)
    weights = []
    for device in ("cpu", "cuda"):
        operands = adamw.blank(len(gradient), torch.bfloat16, partial(torch.zeros, device=device))
        operands.gradient.copy_(gradient)
        adamw.apply(operands, UpdateStep(1, 1e-3, 0.5))
        weights.append(operands.weights.cpu())
    assert not adamw.fallbacks.reasons
    torch.testing.assert_close(*weights)


def test_compiling_the_update_leaves_the_optimizers_state_on_the_gpu(here, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(here / "empty cache"))
    row = launch(model={"layers": 16, "hidden": 2048, "heads": 16}, precision="bf16").row
    assert row["peak_host_bytes"] < row["optimizer_bytes"]


def test_the_peak_holds_the_activations_of_replayed_blocks(here):
    row = launch(precision="bf16", seq_len=512, micro_batch=4, steps=6).row
    kinds = ("model", "optimizer", "activation")
    assert row["peak_device_bytes"] > sum(row[f"{kind}_bytes"] for kind in kinds)


def test_a_profile_and_nvml_see_the_gpu(here):
    row = launch(profile_steps=2, tuned=False, steps=20, precision="bf16").row
    assert sum(row[part] for part in PARTS) == pytest.approx(row["step_seconds"])
    assert min(row["matmul_seconds"], row["attention_seconds"], row["other_kernel_seconds"]) > 0
    assert max(PARTS, key=row.get) == "python_seconds"
    assert 10 < row["gpu_watts"] < 2000
    assert 0 < row["gpu_clock_mhz"] <= row["gpu_highest_clock_mhz"]


def test_mobius_fits_a_deep_model_with_a_large_vocabulary_into_its_limit(here):
    """Two copies of its logits in fp32 would fill the limit, as would two of each block's input."""
    sizes = {"hidden_size": 1024, "num_hidden_layers": 64, "max_position_embeddings": 2048}
    model = data.hf_folder("llama", vocab_size=32_000, **sizes)
    batch = {"seq_len": 2048, "micro_batch": 4, "accumulation": 1, "steps": 2}
    row = launch(
        engine="mobius", model=model, precision="bf16", device_memory_limit="2GiB", **batch
    ).row
    assert row["status"] == "ok", row["reason"]


def test_the_memory_limit_binds(here):
    row = launch(device_memory_limit="32MiB", compile=False).row
    assert row["status"] == "out_of_memory"
    assert row["device_name"]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_mobius_fine_tunes_as_plain_pytorch_does(here, monkeypatch, family, lora):
    monkeypatch.setattr(planning, "_device_memory", lambda *_: fine_tuning.TIGHT)
    monkeypatch.setattr(profile.Profiler, "_cached", without_temporaries)
    losses, plan = fine_tuning.train(family, lora)
    fine_tuning.check(family, lora, losses)
    assert plan.cuts


def without_temporaries(_profiler, _key, measure):
    """The libraries' workspaces are larger than these models, and would leave no plan."""
    measured = measure()
    return measured | {"temporaries": 0} if isinstance(measured, dict) else measured
