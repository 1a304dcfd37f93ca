"""Fused experts on torch's CUDA kernels, against each family's own loop in fp32 on the CPU."""

import pytest
import torch

from shardbench.training.tuning.compiling import OPTIONS
from shardbench.training.tuning.experts import grouped
from support import own_loop
from support.experts import batch, errors, outcome, pair
from support.own_loop import Case

pytestmark = pytest.mark.needs("gpu")


@pytest.mark.parametrize(
    ("family", "width", "inner", "dtype", "compiles"),
    [
        ("qwen3_moe", 256, 96, torch.bfloat16, True),
        ("gpt_oss", 64, 64, torch.bfloat16, True),
        ("gpt_oss", 36, 21, torch.bfloat16, False),
        ("nemotron_h", 64, 20, torch.bfloat16, False),
        ("gpt_oss", 36, 21, torch.float32, False),
    ],
    ids=str,
)
def test_values_and_gradients_repeat_without_waiting(family, width, inner, dtype, compiles):
    own, fused = pair(family, width, inner, 16)
    inputs = batch(333, width, 14, 8)  # two experts get no row
    expected = outcome(own, inputs)
    fused.to("cuda", dtype)
    forward = torch.compile(fused, fullgraph=True, options=OPTIONS) if compiles else fused
    found = outcome(fused, inputs, forward)
    by_tensor = errors(found, expected)  # the output, its two inputs, then the parameters
    assert all(error < (0.05 if dtype.itemsize == 2 else 1e-3) for error in by_tensor), by_tensor
    assert not any(gradient[14:].any() for gradient in found[3:])
    assert all(map(torch.equal, found, outcome(fused, inputs, forward)))

    hidden, chosen, weights = (tensor.cuda() for tensor in inputs)
    hidden, weights = (tensor.to(dtype).requires_grad_() for tensor in (hidden, weights))
    if not grouped.waits_for_the_host(hidden):
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward(hidden, chosen, weights).sin().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.ranks
def test_they_compile_whole_and_replay_as_cuda_graphs():
    case = Case("zero3", "qwen3_moe", {"head_dim": 16}, dtype=torch.bfloat16)
    not_tuned = own_loop.check(own_loop.run([case], 1, "cuda"), case, tolerance=0.05)
    waits = grouped.waits_for_the_host(torch.ones(1, dtype=torch.bfloat16, device="cuda"))
    assert list(not_tuned) == ["CUDA graphs"] * waits, not_tuned
