"""Any family of transformers, through the workflow: its losses, its FLOPs and its notes."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from shardbench.experiment import hf_presets
from shardbench.specs import costs
from support import data, plain
from support.experiments import load, one_run
from support.families import FAMILIES
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here", "described")
LENGTH = 16


def flops_per_token(model, seq_len=LENGTH, **settings):
    """Of the forward and the backward pass."""
    return costs.flops_per_token(
        one_run(model=model, seq_len=seq_len, **settings).settings.model, seq_len
    )


@pytest.mark.ranks
@pytest.mark.parametrize(("index", "family"), list(enumerate(FAMILIES)))
def test_two_ranks_train_as_transformers_does_by_itself(index, family):
    model = data.hf_folder(family, True, **FAMILIES[family])
    engine = ("deepspeed", "fsdp2")[index % 2]
    result = measure(model=model, engine=engine, ranks_per_node=2, clip=0.5, steps=3, lr=1e-3)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(family)
    assert result.losses == pytest.approx(
        plain.their_losses(theirs, result.folder.read_run()), abs=1e-5
    )
    assert result.row["not_tuned"] is None


@pytest.mark.parametrize("family", FAMILIES)
def test_flops_are_those_that_torch_counts_on_real_tensors(family):
    name = data.hf_folder(family, **FAMILIES[family])
    config = transformers.AutoConfig.from_pretrained(family)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(256, (1, LENGTH)))
    expected = counter.get_total_flops() / LENGTH
    # Eager attention multiplies what a window masks, which the model does not need.
    if window := FAMILIES[family].get("sliding_window"):
        kinds = getattr(config, "layer_types", ["sliding_attention"] * config.num_hidden_layers)
        width = config.num_attention_heads * config.head_dim
        expected -= kinds.count("sliding_attention") * 4 * width * (LENGTH - window)
    assert flops_per_token(name) == pytest.approx(3 * expected, rel=0.01)


def test_experts_that_all_run_count_only_where_they_are_chosen():
    sizes = {"intermediate_size": 48, "intermediate_size_mlp": 48, "head_dim": 8}
    sizes |= {"num_key_value_heads": 1, "num_experts_per_tok": 1}
    found = []
    for experts in (2, 8):
        found.append(
            flops_per_token(data.hf_folder("llama4_text", num_local_experts=experts, **sizes))
        )
    routers = 2 * 6 * 32  # in two layers, for six further experts
    assert found[1] - found[0] == 6 * routers


def test_heads_that_no_kernel_can_group_are_named_at_planning():
    name = data.hf_folder("mistral", num_attention_heads=4, num_key_value_heads=3)
    reason = one_run(model=name, seq_len=LENGTH).settings.model.hf.why_no_flops
    assert "3 key-value heads do not divide 4 heads" in reason


@pytest.mark.ranks
def test_what_cannot_be_counted_is_null_with_the_reason(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("it needs values")

    monkeypatch.setattr("shardbench.models.flops.count", fail)
    row = measure(model=data.hf_folder("gpt2", n_inner=37), steps=3).row
    assert row["tokens_per_second"] > 0
    assert row["flops_per_token"] is row["mfu"] is None
    assert "it needs values" in row["why_no_flops"]


@pytest.mark.ranks
def test_routers_add_neither_their_loss_nor_noise():
    noisy = {"output_router_logits": True, "router_jitter_noise": 0.3}
    model = data.hf_folder("mixtral", **FAMILIES["mixtral"] | noisy)
    one, two = (
        measure(model=model, ranks_per_node=n, global_batch=4, micro_batch=2) for n in (1, 2)
    )
    assert one.losses[0] == pytest.approx(math.log(256), abs=0.05)
    assert one.losses == pytest.approx(two.losses, abs=1e-5)


def test_a_model_whose_layers_differ_in_size_is_accepted():
    sizes = {
        "intermediate_size": 48,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "global_head_dim": 16,
    }
    sizes |= {"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 4}
    name = data.hf_folder("gemma4_text", **sizes)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained("gemma4_text")
    )
    assert costs.parameters(one_run(model=name).settings.model) == theirs.num_parameters()


def test_a_note_says_that_a_models_own_code_is_not_run():
    data.hf_folder("llama", **FAMILIES["llama"])
    config = Path("llama/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"A": "mine.B"}}))
    (note,) = load("studies: {a: {set: {model: 'hf:llama'}}}").notes
    assert "(auto_map) is not run" in note


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Llama-3.1-8B", 8_030_261_248),
        ("llama3-1b", 1_235_814_400),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_presets_have_the_published_sizes(name, parameters):
    assert hf_presets.find(name)
    assert costs.parameters(one_run(model=name).settings.model) == parameters
