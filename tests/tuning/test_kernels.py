"""Each kernel against its definition, and the choice between kernels."""

import os
import time
from itertools import accumulate, pairwise

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask

from shardbench.training.internals import private_torch
from shardbench.training.tuning import fallbacks, passes
from shardbench.training.tuning.kernels import (
    attention,
    attention_kernels,
    choice,
    chunks,
    linear_attention,
    opaque,
)
from support.layers import dense_attention, records_of, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
LENGTHS = st.lists(st.integers(1, 70), min_size=1, max_size=3)


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(attention, "_choices", {})
    yield
    linear_attention._first_choice.cache_clear()
    linear_attention._fault.cache_clear()


def operands(rows, length, has_sinks):
    torch.manual_seed(0)
    return [torch.randn(rows, heads, length, 8) for heads in (4, 2, 2)] + [
        torch.randn(4)
    ] * has_sinks


@settings(max_examples=25)
@given(LENGTHS, st.sampled_from([0, 1, 5, 40]), st.sampled_from([0.0, 1.5]), st.booleans())
def test_attention_is_a_softmax_over_what_a_query_sees(lengths, window, softcap, has_sinks):
    records, inputs = records_of(lengths, window), operands(1, sum(lengths), has_sinks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_kernels, "_QUERIES_AT_ONCE", 16)
        expected, found = (
            with_gradients(lambda *own, f=f: f(*own[:3], records, 0.4, softcap, *own[3:]), inputs)
            for f in (dense_attention, attention.attend)
        )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=15)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=3), st.sampled_from([0, 1, 129, 300]))
def test_flex_is_given_just_the_blocks_that_a_query_sees(lengths, window):
    records, total, masks = records_of(lengths, window), sum(lengths), []

    def noted(query, _key, _value, _score, mask, *_, **__):
        masks.append(mask)
        return query

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opaque, "compiled", lambda function: function)
        patch.setattr(attention_kernels, "flex_attention", noted)
        operands = [torch.zeros(1, total, 1, 1)] * 3
        call = attention_kernels.Call(*operands, None, records.bounds, 0, window, 1.0, 0.0)
        attention_kernels.forward("flex", call)
    (mask,) = masks
    tokens = torch.arange(mask.shape[-1])
    sees = mask.mask_mod(0, 0, tokens[:, None], tokens)
    zeros = torch.zeros(1, 1, total, 1)
    weights = dense_attention(zeros, zeros, torch.eye(total)[None, None], records, 1.0)
    assert sees[:total].equal(F.pad(weights[0, :, 0] > 0, (0, len(tokens) - total)))
    blocks = sees.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    assert mask.to_dense()[0, 0].bool().equal(blocks.any((1, 3)))
    full = BlockMask.from_kv_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert full.to_dense()[0, 0].bool().equal(blocks.all((1, 3)))


@pytest.fixture
def flash_on_the_cpu(monkeypatch):
    """The CPU's own flash kernel, which also has a log-sum-exp, in the place of the GPU's."""

    def heads_first(*tensors):
        return [own.transpose(1, 2) for own in tensors]

    def forward(*given, scale, **_window):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, lse = kernel(*heads_first(*given[:3]), 0.0, True, scale=scale)
        return output.transpose(1, 2).contiguous(), lse

    def backward(*given, scale, **_window):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        found = kernel(*heads_first(*given[:5]), given[5], 0.0, True, scale=scale)
        return [own.contiguous() for own in heads_first(*found)]

    monkeypatch.setattr(private_torch, "flash_attention", forward)
    monkeypatch.setattr(private_torch, "flash_attention_backward", backward)
    monkeypatch.setattr(opaque, "has_fast_kernels", lambda *_: True)
    monkeypatch.setattr(attention, "_ready_kernels", lambda *_: ["flash", "cudnn"])


@pytest.mark.usefixtures("flash_on_the_cpu")
@pytest.mark.parametrize(("window", "kernel"), [(0, "flash"), (500, "sdpa")])
def test_sinks_rescale_a_flash_kernel_unless_it_would_change_the_result(window, kernel):
    """This one ignores the window, and the CPU has no cuDNN."""
    records, reasons = attention.Records(window=window), fallbacks.Fallbacks()
    with passes.changed(fallbacks=reasons):
        expected, found = (
            with_gradients(lambda *own, f=f: f(*own[:3], records, 0.4, 0.0, own[3]), inputs)
            for f, inputs in (
                (f, operands(2, 30, True)) for f in (dense_attention, attention.attend)
            )
        )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    (chosen,) = attention._choices.values()
    assert chosen.for_those_shapes == chosen.for_any_shape == kernel
    if window:
        assert "off the reference; the kernel cudnn fails" in reasons.reasons["attention"]
    else:
        assert not reasons.reasons


@pytest.mark.usefixtures("flash_on_the_cpu")
def test_kernels_are_checked_also_where_the_program_allows_no_other():
    given = *operands(2, 30, False), attention.Records()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        found = attention.attend(*given, 0.4)
    torch.testing.assert_close(found, dense_attention(*given, 0.4, 0.0, None))


def token_by_token(bounds, query, key, value, decay, beta=None):
    outputs = []
    for start, stop in pairwise(bounds):
        state = query.new_zeros(query.shape[2], key.shape[3], value.shape[3])
        for token in range(start, stop):
            q, k, v = (own[0, token, :, None] for own in (query, key, value))
            state = state * decay[0, token, :, :, None].exp()
            state = state + k.mT @ (
                v if beta is None else (v - k @ state) * beta[0, token, :, None]
            )
            outputs.append((q @ state)[:, 0])
    return torch.stack(outputs)[None]


@settings(max_examples=12)
@given(LENGTHS, st.sampled_from([(1, True), (4, True), (1, False)]))
def test_linear_attention_is_its_recurrence_within_each_record(lengths, kind):
    (decays, is_delta), bounds = kind, [0, *accumulate(lengths)]
    torch.manual_seed(0)
    query, key, value, decay, beta = (
        torch.randn(1, bounds[-1], 2, n) for n in (4, 4, 6, decays, 1)
    )
    inputs = [query, F.normalize(key, dim=-1), value, -0.05 * decay.exp(), beta.sigmoid()]
    inputs = inputs[: 4 + is_delta]
    expected = with_gradients(lambda *own: token_by_token(bounds, *own), inputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opaque, "compiled", lambda function: function)
        for kernel in (chunks.reference, chunks.compiled):
            given = records_of(lengths).bounds
            found = with_gradients(lambda *own, f=kernel, given=given: f(given, *own), inputs)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_library_that_fails_is_passed_over_and_named(monkeypatch):
    def refuse(*_):
        raise RuntimeError("Upgrade Triton")

    monkeypatch.setattr(opaque, "has_fast_kernels", lambda *_: True)
    monkeypatch.setattr(opaque, "compiled", lambda function: function)
    monkeypatch.setattr(linear_attention, "find_spec", bool)
    monkeypatch.setitem(linear_attention._KERNELS, "flash-linear-attention", refuse)
    shapes = tuple(torch.Size([2, width]) for width in (16, 16, 16, 1, 1))
    need = linear_attention._Need(torch.device("cpu"), torch.bfloat16, shapes, True)
    name, reason = linear_attention._first_choice(need, True)
    assert name == "the compiled scan"
    assert reason.endswith("flash-linear-attention fails (RuntimeError: Upgrade Triton)")


def ranked(monkeypatch, **seconds):
    """Each kernel takes its seconds on a clock of ours."""
    now = [0.0]

    def run(name, inputs):
        now[0] += seconds.get(name, 0)
        return [inputs[0] * {"wrong": 1.1, "nan": torch.nan}.get(name, 1)]

    def example():
        return [torch.ones(3)]

    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: now[0])
        return choice.rank(
            choice.Problem(torch.device("cpu"), "key", run, example, example), [*seconds]
        )


def test_the_fastest_right_kernel_is_chosen_and_stays_chosen(monkeypatch, tmp_path):
    first = ranked(monkeypatch, obvious=7, wrong=0.1, nan=0.1, other=1)
    assert (first.names, list(first.rejected)) == (["other", "obvious"], ["wrong", "nan"])
    assert ranked(monkeypatch, obvious=1, other=7).names == ["other", "obvious"]
    for file in tmp_path.rglob("*.json"):
        file.write_text('["another"]')
    assert ranked(monkeypatch, obvious=7, other=1).names == ["obvious", "other"]


def test_neither_noise_nor_a_deterministic_run_lets_the_clock_decide(monkeypatch):
    assert ranked(monkeypatch, first=1.05, second=1).names[0] == "first"
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert ranked(monkeypatch, slow=7, fast=1).names[0] == "slow"


def test_a_node_with_another_cache_follows_the_first_to_choose(monkeypatch, tmp_path):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert ranked(monkeypatch, one=7, other=1).names[0] == "other"
        monkeypatch.setenv("XDG_CACHE_HOME", os.fspath(tmp_path / "elsewhere"))
        assert ranked(monkeypatch, one=1, other=7).names[0] == "other"
    finally:
        dist.destroy_process_group()
