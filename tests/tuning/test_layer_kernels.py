"""Families with windows, sinks, soft-capping and recurrent layers give the stock results."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from shardbench import tuned
from shardbench.training.internals import private_compiler
from shardbench.training.tuning import recurrent
from shardbench.training.tuning.kernels import attention_kernels
from support.layers import ATTENDING, RECURRENT, distance, model_with, whole_rows
from support.padded import DEVICE, assert_same, batch, gradients, twins, work
from support.padded import small_tiles as small_tiles

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
PADDED = batch((70, 3, 1, 9))


def packed(padded):
    is_real = padded["attention_mask"].bool()
    tensors = {name: padded[name][is_real][None] for name in ("input_ids", "labels")}
    return tensors | {"position_ids": is_real.nonzero()[None, :, 1], "use_cache": False}


@pytest.mark.parametrize("family", [*ATTENDING, *RECURRENT])
def test_a_family_gives_the_stock_results_on_whole_rows_and_on_records(family):
    stock, ours = twins(model_with(family))
    for arguments in (whole_rows(2, 70), PADDED, PADDED):
        expected = gradients(stock, arguments)
        assert distance(gradients(ours, arguments), expected) < 1e-4
    assert work(ours, PADDED) < 0.4 * work(stock, PADDED)
    reasons = tuned.not_tuned(ours)
    if family in RECURRENT and family != "lfm2":  # which has only the convolution
        assert "shardbench[recurrent]" in reasons.pop("recurrent layers")
    assert reasons.keys() <= ({"attention"} if DEVICE == "cuda" else set())
    if family in ATTENDING:  # in recurrent layers transformers lets packed records see each other
        expected = gradients(stock, packed(PADDED))
    assert distance(gradients(ours, packed(PADDED)), expected) < 1e-4


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_sixteen_recomputed_layers_in_bf16_are_as_close_to_fp32_as_stock(family):
    exact = model_with(family, num_hidden_layers=16, initializer_range=0.02)
    arguments = whole_rows(1, 40)
    expected = {name: own.clone() for name, own in gradients(exact, arguments).items()}
    stock, ours = twins(exact.bfloat16(), auto_recompute=False)
    ours.gradient_checkpointing_enable()
    errors = [distance(gradients(own, arguments), expected, each=False) for own in (stock, ours)]
    assert errors[1] < 2 * errors[0] < 0.2


def test_a_window_skips_what_it_masks(monkeypatch):
    monkeypatch.setattr(attention_kernels, "_QUERIES_AT_ONCE", 16)
    pair = twins(model_with("gpt_oss", layer_types=["sliding_attention"] * 2))
    assert_same(pair, [arguments := whole_rows(1, 200)])
    flops = []
    for model in pair:
        with FlopCounterMode(display=False) as counter:
            gradients(model, arguments)
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.bmm])
    assert flops[1] < 0.15 * flops[0]


def test_what_our_attention_cannot_do_stays_with_the_family():
    pair = twins(model_with("gpt_oss"))
    arguments = whole_rows(2, 20)
    assert_same(pair, [arguments, arguments | {"use_cache": True}])
    weights = [model(**arguments, output_attentions=True).attentions for model in pair]
    torch.testing.assert_close(*weights)
    for model in pair:
        model.model.layers[1].self_attn.attention_dropout = 0.2
    assert_same(pair, [arguments])


def test_a_cap_that_a_layer_keeps_to_itself_is_not_dropped():
    changes = {"attn_implementation": "eager", "attn_logit_softcapping": 50.0}
    _, ours = twins(model_with("gemma3_text", **changes))
    gradients(ours, PADDED)
    assert "a cap" in tuned.not_tuned(ours)["padding"]


def test_generation_and_other_models_keep_transformers_own_functions():
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    before = home.causal_conv1d_fn, home.torch_chunk_gated_delta_rule
    pair = twins(model_with("qwen3_5_text"))
    gradients(pair[1], arguments := whole_rows(1, 9))
    assert (home.causal_conv1d_fn, home.torch_chunk_gated_delta_rule) == before
    texts = [model.eval().generate(arguments["input_ids"], max_new_tokens=3) for model in pair]
    assert texts[0].equal(texts[1])


def test_a_function_that_means_something_else_is_not_replaced(monkeypatch):
    monkeypatch.setitem(recurrent._OURS, "causal_conv1d_fn", lambda _, hidden, *__, **___: hidden)
    recurrent._in_place_of.cache_clear()
    try:
        pair = twins(model_with("lfm2"))
        assert_same(pair, [whole_rows(2, 9), PADDED])
    finally:
        recurrent._in_place_of.cache_clear()
    assert "other values" in tuned.not_tuned(pair[1])["recurrent layers"]


def test_a_scan_without_a_kernel_says_what_to_install():
    pair = twins(model_with("mamba"))
    assert_same(pair, [whole_rows(1, 9)])
    assert "pip install mamba-ssm" in tuned.not_tuned(pair[1])["recurrent layers"]


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_the_second_derivative_is_the_stock_one(family):
    def penalty(model, arguments):
        weight = model.model.embed_tokens.weight
        (gradient,) = torch.autograd.grad(model(**arguments).loss, weight, create_graph=True)
        return gradient.square().sum()

    pair = twins(model_with(family, attn_implementation="eager"))
    expected, found = (gradients(model, whole_rows(1, 70), penalty) for model in pair)
    assert distance(found, expected) < 1e-3


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_blocks_trace_as_one_graph_for_every_length(family, monkeypatch):
    """Without the code generator, which takes a CPU a minute."""
    compile = torch.compile
    monkeypatch.setattr(
        torch,
        "compile",
        lambda *args, options, **kwargs: compile(*args, backend="aot_eager", **kwargs),
    )
    stock, ours = twins(model_with(family), compile=True)
    for _ in range(2):
        gradients(ours, PADDED)
    compiled = private_compiler.compilations()
    for arguments in (batch((33, 90)), batch((5, 8, 3))):
        assert distance(gradients(ours, arguments), gradients(stock, arguments)) < 1e-4
    assert private_compiler.compilations() == compiled
    assert not tuned.not_tuned(ours).keys() & {"blocks", "padding"}
