"""The host's optimizer, and the order in which it takes the layers."""

import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardbench.engines.mobius import host_kernel
from shardbench.engines.mobius.background import Background
from shardbench.engines.mobius.link import Link
from shardbench.engines.mobius.updates import Optimizer, Step

ADAMW = Optimizer("adamw", (0.8, 0.95), 1e-6, 0.1)


def check_against_torch(size, dtype):
    torch.manual_seed(size)
    whole = ADAMW.blank(size + 1, dtype, torch.zeros)
    operands = whole.part(0, size)
    expected = operands.state[0].normal_().clone()
    optimizer = torch.optim.AdamW([expected], 0.01, ADAMW.betas, ADAMW.eps, ADAMW.weight_decay)
    for number in (1, 2, 3):
        operands.gradient.normal_()
        expected.grad = operands.gradient.float() * 0.3
        optimizer.step()
        ADAMW.apply(operands, Step(number, 0.01, 0.3))
    torch.testing.assert_close(operands.state[0], expected, atol=1e-6, rtol=1e-6)
    assert torch.equal(operands.weights, operands.state[0].to(dtype))
    assert not any(tensor[size] for tensor in whole.outputs)


@pytest.mark.needs("compiler")
@given(st.integers(1, 200_000), st.sampled_from([torch.float32, torch.bfloat16]))
def test_our_kernel_is_torchs_adamw(size, dtype):
    assert ADAMW.kernel(dtype)
    check_against_torch(size, dtype)


@pytest.mark.needs("compiler")
def test_our_kernel_rounds_as_torch_does():
    operands = ADAMW.blank(5, torch.bfloat16, torch.zeros)
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -3.4e38, float("inf"), float("nan")])
    operands.state[0].copy_(values)
    ADAMW.apply(operands, Step(1, 0.0, 1.0))
    torch.testing.assert_close(operands.weights, values.bfloat16(), atol=0, rtol=0, equal_nan=True)


def test_without_a_compiler_torch_serves_and_that_is_said(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(host_kernel, "load", host_kernel.load.__wrapped__)
    check_against_torch(1000, torch.bfloat16)
    assert "torch's slower AdamW" in capsys.readouterr().err


def test_the_lowest_layer_that_has_landed_goes_first():
    link, taken = Link(torch.device("cpu")), []
    link.has_passed = lambda event: event.is_set()
    link.host_waits = lambda event: isinstance(event, float) or event.wait(10)
    background = Background(link, ADAMW, torch.float32, 0.0, 0)
    background._update = lambda name, *_: taken.append(name)
    landed = {layer: threading.Event() for layer in (4, 3, 2, 1)}
    operands, step = ADAMW.blank(1, torch.float32, torch.zeros), Step(1, 0.0, 1.0)
    done = [background.submit(n, n, event, operands, step) for n, event in landed.items()]
    for layer in (2, 3, 4):
        landed[layer].set()
    for future in done[:3]:
        future.result(5)  # without waiting for the first layer
    landed[1].set()
    done[3].result(5)
    background.close()
    assert taken == [2, 3, 4, 1]
