"""LoRA, AdamW's settings, dropout, attention kernels, fp8 and a person's own model."""

import json
import runpy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardbench.runs import footprint
from support import data, hooks, plain
from support.experiments import ROOT, TINY, one_run
from support.families import FAMILIES
from support.ranks import measure

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here", "described")]
TWO = {"ranks_per_node": 2, "micro_batch": 2, "global_batch": 8, "steps": 4, "clip": 0.5}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
OWN = "py:own_model.py:build"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"engine": "deepspeed", "recompute": True}),
        ("gpt2", {"engine": "deepspeed", "tuned": False, "zero_stage": 2}),
        ("mixtral", {"engine": "fsdp2", "lora_targets": ["v_proj", *STACKS], "lora_alpha": 16}),
        ("qwen3", {"engine": "fsdp2", "tuned": False, "pipeline_parallel": 2}),
        ("gemma2", {"engine": "mobius", "device_memory_limit": "1MiB", "micro_batch": 1}),
    ],
    ids=str,
)
def test_lora_trains_as_a_peft_loop_does_and_peft_loads_the_adapter(family, settings):
    model = data.hf_folder(family, True, **FAMILIES[family])
    options = TWO | {"model": model, "lora_rank": 4, "lr": 3e-3, "save_model": True} | settings
    # Nothing moves at a learning rate of 0, so that run keeps the adapters' starting values.
    start = measure(**options | {"lr": 0, "steps": 1, "ranks_per_node": 1, "pipeline_parallel": 1})
    result = measure(**options)

    def adapted(folder):
        base = transformers.AutoModelForCausalLM.from_pretrained(family)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)

    theirs = adapted(start.folder.model)
    expected = plain.their_losses(theirs, result.folder.read_run())
    assert result.losses == pytest.approx(expected, abs=1e-5)
    ours = adapted(result.folder.model)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
    assert all(p.abs().max() > 1e-3 for name, p in ours.named_parameters() if "lora_B" in name)
    counts = result.row["trained_parameters"], result.row["parameters"]
    assert counts == theirs.get_nb_trainable_parameters()
    assert result.row["optimizer_bytes"] < 12.5 * result.row["trained_parameters"]


@pytest.mark.parametrize(
    "settings",
    [
        {"writer": "torch", "precision": "bf16"},
        {"writer": "direct", "resume_ranks_per_node": 1},
        {"writer": "direct", "engine": "mobius", "precision": "bf16"},
        {"writer": "dcp", "engine": "fsdp2", "tuned": False, "precision": "bf16"},
    ],
    ids=str,
)
def test_lora_resumes_from_a_checkpoint_without_its_frozen_weights(settings):
    model = {"layers": 2, "hidden": 384, "heads": 2}
    result = measure("resume", **TWO | {"model": model, "lora_rank": 64} | settings)
    assert result.row["status"] == "ok", result.row["reason"]
    predicted = footprint.checkpoint_bytes(result.folder.read_run().settings)
    assert predicted == 12 * result.row["trained_parameters"] < 4 * result.row["parameters"]
    assert result.table("checkpoints")["bytes"].item() == pytest.approx(predicted, rel=0.1)


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2", "mobius"])
def test_adamws_settings_are_in_force(engine):
    adamw = {"betas": [0.5, 0.8], "eps": 1e-3, "weight_decay": 3.0}
    data.save("ds.json", json.dumps({"optimizer": {"type": "AdamW", "params": adamw}}))
    in_the_file = {"ds_config": "ds.json", "tuned": True, "zero_stage": 3}
    result = measure(engine=engine, lr=0.01, **TWO | in_the_file)
    run = result.folder.read_run()
    assert result.losses == pytest.approx(plain.losses(run, **adamw), abs=1e-5)
    assert result.losses != pytest.approx(plain.losses(run), abs=1e-3)
    assert result.row["betas"] == "[0.5, 0.8]"
    assert result.row["samples_per_second"] == pytest.approx(8 / result.row["step_seconds"])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"engine": "deepspeed"}),
        (None, {"engine": "deepspeed", "offload_param": "cpu"}),
        (None, {"engine": "pipeline"}),
        (None, {"engine": "mobius"}),
    ],
    ids=str,
)
def test_dropout_acts_and_a_resumed_run_drops_the_same(family, settings):
    model = {"model": data.hf_folder(family, **FAMILIES[family])} if family else {}
    result = measure("resume", writer="direct", dropout=0.5, **TWO | model | settings)
    assert result.row["resume_loss_error"] == 0, result.row["reason"]
    without = plain.losses(one_run(**TINY | TWO | model | {"steps": 1}))
    assert abs(result.losses[0] - without[0]) > 1e-4


@pytest.mark.parametrize(
    ("family", "attention", "ran"),
    [
        (None, "auto", "flash"),
        (None, "math", "math"),
        ("llama", "eager", "eager"),
        ("bloom", "auto", "eager"),
    ],
)
def test_the_attention_kernel_that_ran_is_recorded(family, attention, ran):
    sizes = FAMILIES.get(family, {})
    model = {"model": data.hf_folder(family, **sizes)} if family else {}
    row = measure(engine="fsdp2", attention=attention, steps=2, **model).row
    assert (row["status"], row["attention_kernel"]) == ("ok", ran), row["reason"]


@pytest.mark.needs("compiler")
def test_compiled_blocks_do_not_inherit_the_attention_kernel_of_an_earlier_run():
    for attention, ran in (("math", "math"), ("auto", "flash")):
        row = measure(engine="fsdp2", tuned=False, compile=True, attention=attention, steps=2).row
        assert (row["status"], row["attention_kernel"]) == ("ok", ran), row["reason"]


@pytest.mark.parametrize(
    "settings",
    [{"attention": "cudnn"}, {"precision": "fp8"}, {"attention": "flash", "model": "hf:bloom"}],
    ids=str,
)
def test_what_the_device_or_the_model_lacks_is_unsupported(settings):
    data.hf_folder("bloom")
    if torch.cuda.is_available():
        pytest.skip("this machine may have them")
    row = measure(engine="fsdp2", **{"device": "auto"} | settings).row
    assert row["status"] == "unsupported", row["reason"]
    assert row["step_seconds"] is None


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_emulated_fp8_follows_bf16_and_is_marked(engine):
    options = TWO | {"engine": engine, "device": "auto"}
    result = measure(precision="fp8", before=hooks.emulate_fp8, **options)
    in_bf16 = measure(precision="bf16", **options).losses
    assert result.losses == pytest.approx(in_bf16, rel=0.005)
    assert result.losses != in_bf16
    assert (result.row["precision"], result.row["exact"]) == ("fp8", False)


@pytest.mark.parametrize(
    "settings",
    [
        {"engine": "deepspeed", "recompute": True},
        {"engine": "fsdp2", "replicas": 2},
        {"engine": "mobius"},
    ],
    ids=str,
)
def test_a_persons_own_model_trains_as_in_their_own_loop(settings):
    shutil.copy(ROOT / "examples/own_model.py", ".")
    result = measure(model=OWN, seed=3, save_model=True, **TWO | settings)
    torch.manual_seed(3)
    theirs = runpy.run_path("own_model.py")["build"]()
    assert result.losses == pytest.approx(
        plain.their_losses(theirs, result.folder.read_run()), abs=1e-5
    )
    saved = load_file(result.folder.model / "model.safetensors")
    assert saved.keys() == theirs.state_dict().keys()
    torch.testing.assert_close(saved["head.weight"], theirs.head.weight, atol=1e-5, rtol=0)
    assert result.row["model"] == OWN


def test_an_error_in_their_forward_pass_shows_their_line():
    source = (ROOT / "examples/own_model.py").read_text()
    broken = source.replace("self.head(hidden)", "self.head(hidden[..., :7])")
    Path("own_model.py").write_text(broken)
    line = broken[: broken.index("[..., :7]")].count("\n") + 1
    row = measure(model=OWN, engine="fsdp2").row
    assert row["status"] == "failed"
    assert f"own_model.py, line {line} (`return self.head(hidden[..., :7])`)" in row["reason"]


@pytest.mark.parametrize(("family", "stage"), [("qwen3", 1), ("llama", 3)])
def test_deepspeeds_tensor_parallelism_trains_as_one_rank_does(family, stage):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = data.hf_folder(family, True, **FAMILIES[family] | heads)
    layout = {"ranks_per_node": 4, "tensor_parallel": 2, "zero_stage": stage}
    result = measure(model=model, optimizer="sgd", lr=0.5, **TWO | layout)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert (result.row["tensor_parallel"], result.row["global_batch"]) == (2, 8)


ON_A_GPU = {"device": "cuda", "precision": "bf16", "model": {"hidden": 256, "heads": 4}}


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("attention", ["flash", "efficient", "cudnn", "math"])
def test_a_gpus_attention_kernel_is_recognised_in_compiled_blocks(attention):
    row = measure(attention=attention, **ON_A_GPU).row
    assert (row["status"], row["attention_kernel"]) == ("ok", attention), row["reason"]


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_fp8_follows_bf16_on_a_gpu(engine):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    result = measure(engine=engine, **ON_A_GPU | {"precision": "fp8"})
    assert result.losses == pytest.approx(measure(engine=engine, **ON_A_GPU).losses, rel=0.02)
    assert (result.row["not_tuned"], result.row["graph_breaks"]) == (None, 0)


@pytest.mark.parametrize("tuned", [False, True])
def test_fsdp2_keeps_the_model_that_it_has_evaluated(tuned):
    model = data.hf_folder("qwen3", True, **FAMILIES["qwen3"])
    options = {"engine": "fsdp2", "tuned": tuned, "model": model, "save_model": True}
    plain_run = measure(**options)
    evaluated = measure(**options, eval_data=data.text("held-out.txt", 11))
    assert evaluated.row["status"] == "ok", evaluated.row["reason"]
    weights = [load_file(run.folder.model / "model.safetensors") for run in (plain_run, evaluated)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
