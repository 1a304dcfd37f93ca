"""Packed records and the balancing loss, compiled and in bf16."""

import pytest

from support import data, hooks, plain, ranks
from support.families import FAMILIES

pytestmark = [pytest.mark.ranks, pytest.mark.needs("gpu")]
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_key_value_heads": 2}
WIDE |= {"num_hidden_layers": 16}
CONFIGS = {
    "qwen3": FAMILIES["qwen3"] | WIDE,
    "mixtral": FAMILIES["mixtral"] | WIDE | {"output_router_logits": True},
    "lfm2": WIDE | {"layer_types": 8 * ["conv", "full_attention"]},
}
PIPELINE = {"engine": "fsdp2", "ranks_per_node": 2, "pipeline_parallel": 2, "accumulation": 2}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"engine": "fsdp2"}),
        ("qwen3", {"engine": "deepspeed"}),
        ("mixtral", {"engine": "deepspeed", "recompute": True}),
        ("mixtral", {"engine": "mobius"}),
        ("mixtral", PIPELINE),
        ("lfm2", {"engine": "fsdp2", "recompute": True}),
    ],
    ids=str,
)
def test_losses_follow_plain_fp32(here, described, kind, settings):
    model = {"arch": kind, "layers": 16, "hidden": 128, "heads": 2}
    if kind in CONFIGS:
        model = data.hf_folder(kind, True, **CONFIGS[kind])
    files = {"data": data.chats("train.jsonl", 60), "eval_data": data.chats("dev.jsonl", 20)}
    batch = {"device": "cuda", "precision": "bf16", "seq_len": 128, "steps": 5, "lr": 1e-4}
    result = ranks.measure(model=model, before=hooks.share_the_gpu, **files | batch | settings)
    run = result.folder.read_run()
    losses, network = plain.train(run, "cuda")
    assert result.losses[0] == pytest.approx(losses[0], abs=0.002)
    # An update is about one rounding step of a weight in bf16.
    assert result.losses == pytest.approx(losses, abs=0.05)
    assert result.row["eval_loss"] == pytest.approx(
        plain.evaluation(network.cpu(), run)[0], abs=0.05
    )
    assert "packing" not in (result.row["not_tuned"] or "")
    assert not result.row["recompilations"]
