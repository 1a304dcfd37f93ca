"""Built-in, `hf:` and `py:` models train alike under every engine and layout."""

import json

import pytest
import torch
import transformers

from shardbench.models import factory
from support import data, layouts, plain
from support.experiments import ROOT, one_run
from support.families import FAMILIES
from support.layouts import CLIPPED, INTERLEAVED, PIPELINE, TENSOR
from support.ranks import measure

pytestmark = pytest.mark.usefixtures("here", "described")
TWO = {"ranks_per_node": 2}
DEEP = {"num_hidden_layers": 16}
GATHERED = "tensor parallelism: every linear layer gathers its outputs, since it has no tp_plan"
OWN_CODE = "sequence parallelism: Model runs your own code"
OWN_MODEL = (ROOT / "examples/own_model.py").read_text()
PLAN = """
Model.tp_plan = {"blocks.*.qkv": ("colwise", (64, 64, 64)), "blocks.*.mix": "rowwise"}
Model.get_input_embeddings = lambda self: self.tokens
Model.get_output_embeddings = lambda self: self.head
"""
ANY_NUMBER_OF_HEADS = OWN_MODEL.replace("(3, self.heads, -1)", "(3, -1, 16)")
GATED_BY_ITS_INPUT = ANY_NUMBER_OF_HEADS.replace("flatten(2)))", "flatten(2)) * hidden[..., :1])")
SCALED_LOGITS = ANY_NUMBER_OF_HEADS.replace(
    "self.head(hidden)", "self.head(hidden) * self.scale"
).replace(
    "        self.head = ", "        self.scale = nn.Parameter(torch.ones(1))\n        self.head = "
)
WITH_A_SPARE = OWN_MODEL.replace(
    "        self.head = ", "        self.spare = nn.Linear(3, 2)\n        self.head = "
)


def own_model(source=OWN_MODEL):
    return f"py:{data.save('mine.py', source)}:build"


def trained(model, settings):
    kept = {"save_model": True, "eval_data": data.text("held-out.txt", 11)}
    return measure(model=model, **layouts.FOUR | TWO | CLIPPED | kept | settings)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "config", "settings", "not_tuned"),
    [
        ("gpt2", DEEP, PIPELINE, None),
        ("bloom", {}, {"engine": "pipeline"}, None),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16}, PIPELINE | {"tuned": False}, None),
        ("mamba", {"num_hidden_layers": 4}, {"engine": "pipeline", "recompute": True}, None),
        ("gpt2", {}, {"engine": "tensor"}, GATHERED),
        ("qwen3", {"num_key_value_heads": 2}, {"engine": "tensor"}, None),
        ("deepseek_v3", {}, TENSOR, "tensor parallelism: every linear layer gathers"),
    ],
    ids=str,
)
def test_a_family_needs_no_plan_of_its_own(family, config, settings, not_tuned):
    result = trained(data.hf_folder(family, True, **FAMILIES.get(family, {}) | config), settings)
    layouts.assert_as_on_one_rank(result)
    assert (result.row["not_tuned"] or "none").startswith(not_tuned or "none")


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("source", "settings", "not_tuned"),
    [
        (OWN_MODEL, PIPELINE, []),
        (OWN_MODEL, {"engine": "tensor"}, ["tensor parallelism", "vocabulary"]),
        (ANY_NUMBER_OF_HEADS + PLAN, TENSOR | PIPELINE | {"ranks_per_node": 4}, [OWN_CODE]),
        (SCALED_LOGITS + PLAN, {"engine": "tensor"}, [OWN_CODE, "vocabulary"]),
        (WITH_A_SPARE, PIPELINE, []),
        (WITH_A_SPARE, {"engine": "mobius"}, []),
    ],
    ids=["pipeline", "no plan", "plan", "scaled logits", "spare weights", "spare under Mobius"],
)
def test_a_persons_model_gets_every_layout(source, settings, not_tuned):
    result = trained(own_model(source), settings)
    layouts.assert_as_on_one_rank(result)
    assert bool(result.row["not_tuned"]) == bool(not_tuned)
    assert all(part in result.row["not_tuned"] for part in not_tuned)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        (OWN_MODEL + PLAN, TENSOR, "the model computes other values"),
        (GATED_BY_ITS_INPUT + PLAN, TENSOR, "other values or gradients"),
        (
            OWN_MODEL.replace("hidden = block(hidden)", "hidden = block(2 * hidden)"),
            PIPELINE,
            "inner.blocks.1: its input is not the output of the block before it",
        ),
    ],
    ids=["fixed heads", "a share of a gradient", "code between blocks"],
)
def test_a_split_that_would_change_the_model_is_refused(source, settings, reason):
    row = trained(own_model(source), settings).row
    assert row["status"] == "unsupported"
    assert reason in row["reason"]


@pytest.mark.ranks
def test_a_pipeline_saves_the_buffers_that_each_stage_updates():
    counting = OWN_MODEL.replace(
        "self.heads = heads",
        'self.heads = heads\n        self.register_buffer("seen", torch.ones(3))',
    ).replace("        qkv = self", "        self.seen += self.training\n        qkv = self")
    saved = layouts.saved_weights(trained(own_model(counting), PIPELINE))
    assert [saved[f"inner.blocks.{index}.seen"].tolist() for index in (0, 1)] == [[25] * 3] * 2


def balanced(family, **changes):
    asked = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return data.hf_folder(family, True, **FAMILIES[family] | asked | changes)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("mixtral", DEEP, {"engine": "deepspeed"}),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {"recompute": True}),
        ("mixtral", {"num_hidden_layers": 4}, INTERLEAVED | {"recompute": True}),
        ("qwen3_moe", {"num_key_value_heads": 2}, {"engine": "tensor"}),
        ("qwen3_moe", DEEP, {"engine": "mobius", "recompute": True}),
    ],
    ids=str,
)
def test_experts_train_with_the_balancing_loss_that_transformers_adds(family, config, settings):
    result = trained(balanced(family, **config), settings | {"micro_batch": 2})
    run = result.folder.read_run()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(family).train()
    optimizer = torch.optim.SGD(theirs.parameters(), run.settings.lr)
    samples, losses = plain.samples(run, run.corpus), []
    for step in range(run.settings.steps):
        losses.append(0)
        for start in range(8 * step, 8 * step + 8, 2):
            inputs, labels = plain.tensors(samples.take(start, 2)).values()
            loss = theirs(inputs, labels=labels, shift_labels=labels, use_cache=False).loss / 4
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), run.settings.clip)
        optimizer.step()
        optimizer.zero_grad()

    assert result.losses == pytest.approx(losses, abs=1e-5)
    expected = dict(theirs.named_parameters("inner"))
    torch.testing.assert_close(layouts.saved_weights(result), expected, atol=1e-5, rtol=0)
    assert json.loads((result.folder.model / "config.json").read_text())["output_router_logits"]
    assert 1 < result.row["expert_imbalance"] <= 4  # a token takes two of at most eight experts


@pytest.mark.ranks
def test_in_bf16_a_pipeline_carries_the_balancing_loss_too():
    model, settings = balanced("mixtral", **DEEP), {"precision": "bf16", "global_batch": 2}
    whole = trained(model, settings).losses
    assert trained(model, settings | PIPELINE).losses == pytest.approx(whole, abs=0.02)
    assert whole[0] > 5.5 + 0.9  # half of a loss that is at least 2


def test_the_balancing_loss_follows_a_router_that_is_replaced():
    network = plain.model(one_run(model=balanced("mixtral")).settings)
    tokens = torch.arange(1, 13)[None]
    expected = network(tokens, tokens).item()
    for block in network.blocks:
        router = type(block.mlp.gate)(network.body.config)
        router.load_state_dict(block.mlp.gate.state_dict())
        block.mlp.gate = router
    factory.prepare(network, one_run(tuned=False).settings, torch.device("cpu"), False)
    assert network(tokens, tokens).item() == expected


def test_phi_moe_routes_as_transformers_does_in_evaluation_and_without_noise():
    config = FAMILIES["mixtral"] | {"router_jitter_noise": 0.3, "initializer_range": 0.2}
    network = plain.model(one_run(model=data.hf_folder("phimoe", True, **config)).settings)
    tokens = torch.arange(1, 17)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained("phimoe")(tokens).logits
    torch.testing.assert_close(network.train()(tokens), expected)


def test_padding_is_no_part_of_the_balancing_loss():
    network = plain.model(one_run(model=balanced("mixtral")).settings)
    tokens = torch.arange(1, 13)[None]
    padded = torch.nn.functional.pad(tokens, (0, 4))
    loss = network(padded, padded.where(padded > 0, -100), is_token=(padded > 0).long())
    assert loss.item() == pytest.approx(network(tokens, tokens).item(), rel=1e-6)


def test_a_family_with_a_balancing_loss_of_its_own_is_refused():
    model = data.hf_folder("doge", is_moe=True, num_experts=64, output_router_logits=True)
    assert "doge has a formula of its own" in one_run(model=model).unsupported


def test_a_z_loss_is_refused_and_never_left_out():
    model = data.hf_folder("bamba", mamba_n_heads=4, mamba_d_head=16, z_loss_coefficient=0.01)
    assert "Set z_loss_coefficient to 0" in one_run(model=model).unsupported
