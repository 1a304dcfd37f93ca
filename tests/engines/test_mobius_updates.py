"""The host's optimizer, and the order in which it takes the layers."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardbench.training.mobius import updates
from shardbench.training.mobius.background import Background
from shardbench.training.mobius.link import Link
from shardbench.training.mobius.updates import SlabOptimizer, UpdateStep

ADAMW = SlabOptimizer((0.8, 0.95), 1e-6, 0.1)


def master_of(operands):
    if operands.weights.dtype == torch.float32:
        return operands.weights
    return SlabOptimizer._joined(operands.weights, operands.state[-1])


def in_halves(operands, step):
    moments = [tensor.clone() for tensor in operands.state[1:3]]
    ADAMW.apply_half("weights", operands, step)
    assert all(map(torch.equal, operands.state[1:3], moments))
    ADAMW.apply_half("moments", operands, step)


def check_against_torch(size, dtype, apply=ADAMW.apply):
    torch.manual_seed(size)
    whole = ADAMW.blank(size + 1, dtype, torch.zeros)
    operands = whole.part(0, size)
    operands.weights.normal_()
    expected = master_of(operands).clone()
    optimizer = torch.optim.AdamW([expected], 0.01, ADAMW.betas, ADAMW.eps, ADAMW.weight_decay)
    for number in (1, 2, 3):
        operands.gradient.normal_()
        expected.grad = operands.gradient.float() * 0.3
        optimizer.step()
        apply(operands, UpdateStep(number, 0.01, 0.3))
    torch.testing.assert_close(master_of(operands), expected, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(operands.weights.float(), master_of(operands), atol=0, rtol=2**-8)
    assert not any(tensor[size] for tensor in whole.outputs)


@pytest.mark.needs("compiler")
@given(
    st.integers(1, 200_000),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([ADAMW.apply, in_halves]),
)
def test_our_kernel_is_torchs_adamw(size, dtype, apply):
    assert ADAMW.has_kernel(dtype)
    check_against_torch(size, dtype, apply)


def stored(values):
    operands = ADAMW.blank(len(values), torch.bfloat16, torch.zeros)
    SlabOptimizer._store(values, operands.weights, operands.state[-1])
    return operands


def test_a_weight_and_its_residual_hold_every_master_whole():
    """Every residual, under weights that are even, odd, negative, subnormal and the largest."""
    high = torch.tensor([0x3F80, 0x3F81, -0x4080, 0, -0x8000, 0x7F7F], dtype=torch.int32)
    bits = ((high[:, None] << 16) + torch.arange(1 << 16, dtype=torch.int32)).ravel()
    values = bits.view(torch.float32)
    operands = stored(values)
    assert torch.equal(master_of(operands).view(torch.int32), bits)
    is_tie = bits & 0xFFFF == 0x8000
    assert torch.equal(operands.weights[~is_tie], values[~is_tie].bfloat16())
    assert (operands.weights[is_tie].abs() > values[is_tie].abs()).all()


def test_a_gpus_nan_stays_one():
    assert stored(torch.tensor([0x7FFFFFFF, -1]).int().view(torch.float32)).weights.isnan().all()


@pytest.mark.needs("compiler")
def test_our_kernel_splits_a_master_in_the_same_way():
    values = torch.tensor([1 + 2**-8, -1 - 3 * 2**-8, 0.3, -3.4e38, float("inf"), float("nan")])
    operands, expected = stored(values), stored(values)
    ADAMW.apply(operands, UpdateStep(1, 0.0, 1.0))
    torch.testing.assert_close(operands.state, expected.state, atol=0, rtol=0, equal_nan=True)


def test_without_a_compiler_torch_serves_and_that_is_said(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(updates, "host_kernels", updates.host_kernels.__wrapped__)
    check_against_torch(1000, torch.bfloat16)
    assert "torch's slower AdamW" in capsys.readouterr().err


def test_the_lowest_layer_that_has_landed_goes_first():
    link, taken = Link(torch.device("cpu")), []
    link.has_passed = lambda event: event.is_set()
    link.host_waits = lambda event: isinstance(event, float) or event.wait(10)
    background = Background(link, ADAMW, torch.float32, 0.0, 0)
    background._update = lambda name, *_: taken.append(name)
    landed = {layer: threading.Event() for layer in (4, 3, 2, 1)}
    operands, step = ADAMW.blank(1, torch.float32, torch.zeros), UpdateStep(1, 0.0, 1.0)
    done = [background.submit(n, n, event, operands, step)[0] for n, event in landed.items()]
    for layer in (2, 3, 4):
        landed[layer].set()
    for future in done[:3]:
        future.result(5)  # without waiting for the first layer
    landed[1].set()
    done[3].result(5)
    background.close()
    assert taken == [2, 3, 4, 1]


@pytest.mark.needs("compiler")
def test_late_moments_wait_for_all_weights_and_then_go_from_the_top_down():
    link, taken, landed = Link(torch.device("cpu")), [], threading.Event()
    link.has_passed = lambda event: event.is_set()
    link.host_waits = lambda event: isinstance(event, float) or event.wait(10)
    background = Background(link, ADAMW, torch.float32, 0.0, 0)
    all_queued = threading.Event()
    background._update = lambda name, *_: all_queued.wait(10) and taken.append(name)
    background._store_moments = lambda name, *_: taken.append(-name)
    operands, step = ADAMW.blank(1, torch.float32, torch.zeros), UpdateStep(1, 0.0, 1.0)
    halves = [background.submit(n, n, landed, operands, step, True) for n in (1, 2, 3)]
    landed.set()
    all_queued.set()
    for _, moments in halves:
        moments.result(5)
    background.close()
    assert taken == [1, 2, 3, -3, -2, -1]
