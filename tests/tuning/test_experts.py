"""Fused experts give the values and gradients of each family's own, and save less."""

import copy
import pickle
from functools import partial

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.integrations import use_experts_implementation

from shardbench import tuned
from shardbench.models import describe, hf
from shardbench.specs import costs
from shardbench.training import saved_activations
from shardbench.training.tuning.experts import grouped, routing, trial
from support import data, families
from support.experiments import one_run
from support.experts import KINDS, batch, errors, outcome, pair

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@settings(max_examples=25)
@given(st.sampled_from(list(KINDS)), *[st.integers(3, 33)] * 3, st.integers(1, 5), st.data())
def test_any_widths_and_loads_give_the_familys_values(family, tokens, width, inner, among, drawn):
    own, fused = pair(family, width, inner, among + 1)  # the last expert gets no row
    inputs = batch(tokens, width, among, drawn.draw(st.integers(1, among)))
    assert max(errors(outcome(fused, inputs), outcome(own, inputs))) < 1e-4


@pytest.mark.parametrize("family", KINDS)
def test_in_16_bits_they_stay_close_and_repeat_bit_for_bit(family):
    own, fused = pair(family, 36, 20, 8)
    inputs = batch(200, 36, 8, 4)
    expected = outcome(own, inputs)
    autocast = outcome(fused, inputs, torch.autocast("cpu", torch.bfloat16)(fused))
    found = outcome(fused.bfloat16(), inputs)
    assert 1e-4 < max(errors(autocast, expected)) < 0.05
    assert max(errors(found, expected)) < 0.05
    assert all(map(torch.equal, found, outcome(fused, inputs)))


def test_without_rows_the_gradients_are_zero():
    assert not any(own.any() for own in outcome(pair("gpt_oss", 8, 8, 4)[1], batch(0, 8, 4, 2)))


def test_a_norm_behind_the_experts_comes_before_the_weights():
    ergo = pytest.importorskip("transformers.models.ergo.modeling_ergo")
    own, fused = pair("ergo", 16, 12, 6, ergo.ErgoExperts)
    assert max(errors(*(outcome(module, batch(20, 16, 6, 2)) for module in (fused, own)))) < 1e-4


def test_second_derivatives_and_function_transforms_still_work():
    hidden, chosen, weights = batch(9, 12, 4, 2)
    found = []
    for module in pair("gpt_oss", 12, 10, 4):
        leaves = [hidden.requires_grad_(), weights.requires_grad_(), *module.parameters()]
        loss = module(hidden, chosen, weights).sin().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        second = torch.autograd.grad(sum(own.square().sum() for own in first), leaves)
        transformed = torch.func.grad(lambda x, f=module: f(x, chosen, weights).sum())(hidden)
        found.append([*second, transformed])
    assert max(errors(*found)) < 1e-4


def saved_values(module, forward, hidden, chosen, weights):
    """For each token, without the weights and the vectors of the routing."""
    saved = []
    hidden, weights = (own.bfloat16().requires_grad_() for own in (hidden, weights))
    with saved_activations.watched(saved.append):
        forward(hidden, chosen, weights)
    sizes = {own.untyped_storage(): own.itemsize for own in saved if own.numel() >= hidden.numel()}
    for parameter in module.parameters():
        sizes.pop(parameter.untyped_storage(), None)
    return sum(storage.nbytes() // size for storage, size in sizes.items()) / len(hidden)


def test_they_save_the_first_matmuls_output_and_planning_knows(here):
    width, inner, k = 32, 16, 2
    own, fused = (module.bfloat16() for module in pair("qwen3_moe", width, inner, 8))
    own.config._experts_implementation = "grouped_mm"
    saved = {}
    for name, module in {"own": own, "fused": fused}.items():
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        saved[name] = saved_values(module, compiled, *batch(50, width, 8, k))
    assert saved["fused"] == width + k * 2 * inner  # the router saves that input anyway
    assert saved_values(fused, fused, *batch(50, width, 8, k)) == width + k * 4 * inner
    families.config("qwen3_moe").save_pretrained(here)
    trace = describe.answer(here / "config.json", 16)["trace"]
    assert trace["compiled_spared_values"] == saved["own"] - k * 2 * inner
    assert trace["routed_share"] == k / 8


def test_the_loads_compare_the_busiest_expert_with_the_mean(monkeypatch):
    monkeypatch.setattr(routing.Loads, "current", None)
    loads, chosen = routing.Loads(torch.device("cpu")), torch.tensor([[0, 1], [0, 2], [3, 0]])
    torch.compile(lambda own: routing.sort(own, 6).ends, backend="aot_eager")(chosen)
    with torch.no_grad():
        routing.sort(chosen, 6)
    assert loads.totals.tolist() == [3 * 6, 6]


def model_of(family, **changes):
    torch.manual_seed(0)
    config = families.config(family, experts_implementation="eager", **changes)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def loss_and_gradients(model, lengths=(24, 9, 17)):
    tokens = torch.randint(256, (len(lengths), 24), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(24) < torch.tensor(lengths)[:, None]
    loss = model(tokens, attention_mask=mask.long(), labels=tokens.where(mask, -100)).loss
    loss.backward()
    gradients = [own.grad for own in model.parameters() if own.grad is not None]
    model.zero_grad()
    return [loss.detach(), *gradients]


@pytest.fixture
def traced_only(monkeypatch):
    """The graphs are those of a real compilation, but no code is generated for them."""
    real, graphs = torch.compile, []

    def backend(graph, _inputs):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *args, options, **rest: real(*args, **rest, backend=backend)
    )
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()


def test_with_the_balancing_loss_16_padded_blocks_share_one_graph(traced_only):
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = model_of("qwen3_moe", num_hidden_layers=16, moe_intermediate_size=12, **balanced)
    stock = copy.deepcopy(model)
    tuned.prepare(model, None, compile=True, auto_recompute=False)
    # The first pass keeps its padding, and is not compiled.
    for lengths in [(24, 9, 17), (24, 3, 20), (5, 24, 8)]:
        found, expected = (loss_and_gradients(own, lengths) for own in (model, stock))
        assert max(errors(found, expected)) < 1e-3
    assert tuned.not_tuned(model) == {}
    assert sum("sort_by_expert" in graph for graph in traced_only) == 1


def adapted(model, rank):
    config = peft.LoraConfig(
        r=rank, target_modules=[], target_parameters=STACKS, init_lora_weights=False
    )
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", copy.deepcopy(config))
    return model


def gpt_oss():
    sizes = {"intermediate_size": 20, "num_local_experts": 5, "num_experts_per_tok": 2}
    config = transformers.GptOssConfig(
        **data.SIZES | data.SPECIAL | sizes, num_key_value_heads=1, experts_implementation="eager"
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


@pytest.mark.parametrize(
    "build", [partial(model_of, "deepseek_v3", moe_intermediate_size=20), gpt_oss]
)
def test_lora_on_experts_is_pefts_without_a_copy_of_their_weights(build):
    theirs = adapted(build(), rank=3)
    ours, _ = tuned.prepare(copy.deepcopy(theirs), None, unpad=False, auto_recompute=False)
    stacks = [own for own in ours.parameters() if own.dim() == 3]
    for active in (["default"], ["default", "other"]):
        theirs.base_model.set_adapter(active)
        ours.base_model.set_adapter(active)
        saved = []
        with saved_activations.watched(saved.append):
            found = loss_and_gradients(ours)
        assert max(errors(found, loss_and_gradients(theirs))) < 1e-4
        large = {own.data_ptr() for own in saved if own.shape in {p.shape for p in stacks}}
        assert large
        assert large <= {own.data_ptr() for own in stacks}

    tokens = torch.arange(12)[None]
    with ours.disable_adapter(), theirs.disable_adapter():
        torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits)
    ours.merge_adapter()
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits)
    assert "experts" not in tuned.not_tuned(ours)


@pytest.mark.filterwarnings("ignore:not tuned")
def test_experts_that_stay_as_they_are_are_named():
    @use_experts_implementation
    class Halving(KINDS["qwen3_moe"]):
        def forward(self, *args):
            return KINDS["qwen3_moe"].forward.__wrapped__(self, *args) / 2

    own = pair("qwen3_moe", 8, 8, 4)[0]
    own.__class__ = Halving
    halving, _ = tuned.prepare(torch.nn.Sequential(copy.deepcopy(own)), None)
    assert "their own code gives other values" in tuned.not_tuned(halving)["experts"]
    assert halving[0](*batch(5, 8, 4, 2)).equal(own(*batch(5, 8, 4, 2)))
    assert trial.why_not(own.double()) == "torch has no grouped matmul in torch.float64"

    sizes = {"intermediate_size": 16, "intermediate_size_mlp": 16, "num_key_value_heads": 1}
    model = transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**data.SIZES | sizes))
    reason = tuned.not_tuned(tuned.prepare(model, None)[0])["experts"]
    assert reason == "Llama4TextExperts does not use transformers' experts interface"


def test_a_kernel_that_is_wrong_only_in_16_bits_is_not_used(monkeypatch):
    own, real = pair("qwen3_moe", 8, 8, 4)[0], torch.nn.functional.grouped_mm

    def leaves_an_empty_group_unwritten(left, right, offs):
        output = real(left, right, offs=offs)
        if right.dim() == 2 and left.dtype == torch.bfloat16:
            output[1:][offs.diff() == 0] = 1
        return output

    monkeypatch.setattr(grouped.F, "grouped_mm", leaves_an_empty_group_unwritten)
    assert trial.why_not(own) == "the grouped matmul gives other values in torch.bfloat16 on cpu"


def test_an_untuned_run_takes_widths_that_transformers_kernel_refuses(here, described):
    folder = data.hf_folder("mixtral", **families.FAMILIES["mixtral"] | {"intermediate_size": 10})
    shape = one_run(model=folder, tuned=False).settings.model
    assert "no multiple of 8" in shape.hf.notes[0]
    network = hf.build(shape, "lm")
    network.inner.init_weights()
    assert network(torch.arange(8)[None]).shape == (1, 8, 256)


def test_planning_counts_the_adapters_of_every_expert_and_the_flops_of_a_tokens(here, described):
    options = {"model": data.hf_folder("qwen3_moe", **families.FAMILIES["qwen3_moe"])}
    options |= {"lora_targets": STACKS, "engine": "deepspeed", "zero_stage": 3, "tuned": False}
    low, high = (one_run(**options, lora_rank=rank) for rank in (1, 2))
    of_an_expert = (32 + 2 * 16) + (16 + 32)
    assert costs.adapter_parameters(low.settings) == 2 * 8 * of_an_expert
    assert costs.flops_of(high.settings) - costs.flops_of(low.settings) == 6 * 2 * 2 * of_an_expert
    assert "stock ZeRO-3" in low.unsupported


def test_a_pickled_model_needs_nothing_of_ours():
    assert b"shardbench" not in pickle.dumps(pair("qwen3_moe", 8, 8, 4)[1]).replace(
        b"_shardbench_", b""
    )
