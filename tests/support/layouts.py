"""Trains under a layout, and compares with one rank of plain PyTorch."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import data, plain
from support.families import FAMILIES
from support.ranks import measure

# Adam would hide a wrong norm, and a gradient that is wrong by a factor.
CLIPPED = {"optimizer": "sgd", "lr": 0.5, "clip": 0.5}
FOUR = {"engine": "fsdp2", "ranks_per_node": 4, "micro_batch": 1, "global_batch": 8, "steps": 3}
TENSOR, PIPELINE, REPLICAS = {"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"replicas": 2}
CONTEXT = {"context_parallel": 2}
INTERLEAVED = PIPELINE | {"pipeline_schedule": "interleaved"}
PAIRS = {
    "tensor-shards": TENSOR,
    "pipeline-shards": PIPELINE,
    "replicas-shards": REPLICAS,
    "tensor-pipeline": TENSOR | PIPELINE,
    "tensor-replicas": TENSOR | REPLICAS,
    "pipeline-replicas": PIPELINE | REPLICAS,
}
EXPERTS = {"expert_parallel": 2}
WITH_EXPERTS = {
    "experts": {"expert_parallel": 4},
    "experts-shards": EXPERTS,
    "experts-replicas": EXPERTS | REPLICAS,
    "experts-tensor": EXPERTS | TENSOR,
    "experts-pipeline": EXPERTS | PIPELINE,
    "experts-context": EXPERTS | CONTEXT,
    "four-experts-context": {"expert_parallel": 4} | CONTEXT,
}
WITH_CONTEXT = {
    "context": {"context_parallel": 4},
    "context-shards": CONTEXT,
    "context-replicas": CONTEXT | REPLICAS,
    "context-tensor": CONTEXT | TENSOR,
    "context-pipeline": CONTEXT | PIPELINE,
}


def model_of(family):
    """Four blocks, and a vocabulary that two ranks cannot share evenly."""
    if family.startswith("own "):
        grouped = {"kv_heads": 2} if family == "own llama" else {}
        sizes = {"layers": 4, "hidden": 32, "heads": 4, "vocab": 257}
        return {"arch": family.removeprefix("own "), **sizes, **grouped}
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = (
        FAMILIES.get(family, {"intermediate_size": 48})
        | sizes
        | {"vocab_size": 257, "pad_token_id": 32}
    )
    if "kv_lora_rank" in config:  # latent attention has keys for every head
        config["num_key_value_heads"] = 4
    if "layer_types" in config:
        config["layer_types"] = 2 * config["layer_types"]
    return data.hf_folder(family, True, **config)


def saved_weights(result):
    folder = result.folder.model
    if not (folder / "config.json").exists():
        prefix = "inner." if result.row["model.arch"] == "py" else ""
        return {
            prefix + name: value for name, value in load_file(folder / "model.safetensors").items()
        }
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not report["missing_keys"]
    return dict(loaded.named_parameters("inner"))


def assert_as_on_one_rank(result):
    run = result.folder.read_run()
    losses, network = plain.train(run)
    assert result.losses == pytest.approx(losses, abs=1e-5)
    saved = saved_weights(result)
    for name, _ in network.named_buffers():
        saved.pop(name, None)
    torch.testing.assert_close(saved, dict(network.named_parameters()), atol=1e-5, rtol=0)
    loss, accuracy = plain.evaluation(network, run)
    assert result.row["eval_loss"] == pytest.approx(loss, abs=1e-5)
    assert result.row["eval_accuracy"] == pytest.approx(accuracy, abs=1e-6)


def trained(family, settings, before=None):
    kept = {"save_model": True, "eval_data": data.text("held-out.txt", 11)}
    return measure(model=model_of(family), before=before, **FOUR | CLIPPED | kept | settings)


def assert_resumes_exactly(family, settings, before=None):
    options = FOUR | {"writer": "direct", "clip": 0.5, "steps": 4} | settings
    row = measure("resume", model=model_of(family), before=before, **options).row
    assert row["status"] == "ok", row["reason"]
    assert row["resume_loss_error"] == row["resume_state_error"] == 0
