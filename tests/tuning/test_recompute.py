"""Gradient checkpointing recomputes only the blocks whose activations do not fit."""

import gc

import pytest
import torch

from shardbench.training.tuning import activation_sizes
from support.padded import assert_same, batch, gradients, model_of, twins, work
from support.padded import small_tiles as small_tiles

SHORT, LONG = batch((30, 20)), batch((300, 200, 250))


@pytest.fixture
def pair():
    models = twins(model_of(num_hidden_layers=16))
    for model in models:
        model.gradient_checkpointing_enable()
    return models


def test_the_less_memory_is_free_the_more_is_recomputed_for_the_same_gradients(pair, monkeypatch):
    assert_same(pair, [SHORT] * 2)
    flops = []
    for free in (1 << 30, 20 << 20, 0):
        monkeypatch.setattr(activation_sizes, "free_memory", lambda _device, free=free: free)
        assert_same(pair, [LONG])
        flops.append(work(pair[1], LONG))
    assert flops[0] < flops[1] < flops[2]
    pair[1].gradient_checkpointing_disable()
    assert work(pair[1], LONG) == flops[0]


@pytest.mark.parametrize("free", [0, 1 << 30])
@pytest.mark.parametrize("has_backward", [True, False])
def test_a_pass_leaves_no_tensor_behind(pair, monkeypatch, free, has_backward):
    monkeypatch.setattr(activation_sizes, "free_memory", lambda _device: free)
    counts = []
    for index in range(4):
        if has_backward or index < 2:
            gradients(pair[1], SHORT)
        else:
            pair[1](**SHORT)
        counts.append(sum(type(own) is torch.Tensor for own in gc.get_objects()))
    assert counts[3] <= counts[2]


def test_the_switch_and_a_policy_of_the_user_s_keep_recomputing():
    _, ours = twins(model_of(), auto_recompute=False)
    _, with_policy = twins(model_of())
    for _ in range(2):
        gradients(ours, SHORT)
    kept = work(ours, SHORT)
    ours.gradient_checkpointing_enable()
    with_policy.gradient_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
    for model in (ours, with_policy) * 3:
        assert work(model, SHORT) > kept


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("passes", [1, 2])
def test_a_longer_batch_later_fits_wherever_the_stock_path_does(passes):
    sizes = {"num_hidden_layers": 24, "hidden_size": 512, "intermediate_size": 4096, "head_dim": 64}
    batches = [batch((length, length - 1) * 8) for length in (32, 32, 64, 256, 1024, 64, 2048)]

    def train(model):
        model.gradient_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters())
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for arguments in batches:
            sum(model(**arguments).loss for _ in range(passes)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.cuda.max_memory_reserved()

    stock_peak = train(model_of(**sizes).bfloat16())
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(stock_peak / total)
    try:
        assert train(twins(model_of(**sizes).bfloat16())[1]) <= stock_peak
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
