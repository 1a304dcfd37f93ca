"""`optimizer_state: compact` follows AdamW closely, and loses nothing in a checkpoint."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardbench.training.mobius import compact as codes
from shardbench.training.mobius.compact import CompactOptimizer
from shardbench.training.mobius.updates import UpdateStep
from support import plain
from support.ranks import measure

COMPACT = CompactOptimizer((0.9, 0.999), 1e-8, 0.1)
BETAS = [(0.9, 0.999), (0.9, 0.95), (0.0, 0.99), (0.99, 0.9999)]
DTYPES = [torch.float32, torch.bfloat16]


def master_of(operands):
    weights, _, _, *residual = operands.state
    return codes.decode_master(weights, *residual) if residual else weights


@pytest.mark.parametrize("betas", BETAS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_follows_adamw_for_small_steps_and_gradients_of_any_size(dtype, betas):
    torch.manual_seed(0)
    compact, lr = replace(COMPACT, betas=betas), 1e-5
    operands = compact.blank(4096, dtype, torch.zeros)
    start = operands.weights.normal_(0, 0.02).float().clone()
    exact = start.clone()
    optimizer = torch.optim.AdamW([exact], lr, betas, compact.eps, compact.weight_decay)
    sizes, drift = torch.logspace(-7, 0, 4096), torch.randn(4096) / 2
    for number in range(1, 501):
        operands.gradient.copy_(sizes * (drift + torch.randn(4096)) * 0.998**number)
        exact.grad = operands.gradient.float() * 0.5
        optimizer.step()
        compact.apply(operands, UpdateStep(number, lr, 0.5))
    for ours, theirs in zip(
        (master_of(operands) - start).chunk(8), (exact - start).chunk(8), strict=True
    ):
        assert (ours - theirs).norm() < 0.15 * theirs.norm()
        # Noise in the variance raises the mean of its inverse root by about 3%.
        assert 0.99 < ours @ theirs / (theirs @ theirs) < 1.05


@pytest.mark.needs("compiler")
@given(st.integers(1, 300_000), st.integers(0, 2**33), st.sampled_from(DTYPES))
def test_the_kernel_gives_the_codes_of_torchs_operators(size, start, dtype):
    torch.manual_seed(size)
    whole = COMPACT.blank(size + 1, dtype, torch.zeros)._replace(start=start)
    ours, theirs = (
        whole.part(0, size),
        COMPACT.blank(size, dtype, torch.zeros)._replace(start=start),
    )
    ours.weights.normal_()
    for number in (1, 2):
        ours.gradient.normal_()
        for target, source in zip(theirs.inputs, ours.inputs, strict=True):
            target.copy_(source)
        COMPACT.apply(ours, UpdateStep(number, 0.01, 0.3))
        COMPACT._with_torch(theirs, UpdateStep(number, 0.01, 0.3))
    assert COMPACT.has_kernel(dtype)
    # The kernel's fused multiply-adds can tip a value into the next code.
    torch.testing.assert_close(master_of(ours), master_of(theirs), atol=1e-7, rtol=4e-5)
    for own, other in zip(ours.state[1:], theirs.state[1:], strict=True):
        assert (own != other).sum() <= 2 + size / 100
    assert not any(tensor[size] for tensor in whole.outputs)


@pytest.mark.parametrize("betas", BETAS, ids=str)
def test_every_code_comes_back_from_its_fp32_value(betas):
    compact = replace(COMPACT, betas=betas, state={})
    pairs = torch.cartesian_prod(torch.arange(-127, 128), torch.arange(256))
    weights = torch.randn(len(pairs)).bfloat16()
    compact.prepare(weights, torch.zeros_like)
    state = compact.state[weights]
    state["momentum"][:], state["variance"][:] = pairs.T
    state["residual"][:] = pairs[:, 1] - 128
    tensors = [weights, *(state[kind] for kind in compact.kinds(weights.dtype))]
    before = [tensor.clone() for tensor in tensors]
    with compact.in_fp32(weights, take_back=True):
        for tensor in tensors:
            tensor.zero_()
    torch.testing.assert_close(tensors, before, atol=0, rtol=0)


@pytest.mark.parametrize("with_kernel", [True, False])
def test_a_nan_reaches_the_weights_and_a_zero_gradient_moves_nothing(with_kernel):
    compact = replace(COMPACT, weight_decay=0)
    operands = compact.blank(3, torch.bfloat16, torch.zeros)
    operands.weights.fill_(-0.5)
    operands.gradient.copy_(torch.tensor([torch.nan, torch.inf, 0]))
    for number in range(1, 50):
        if with_kernel:
            compact.apply(operands, UpdateStep(number, 0.1, 1))
        else:
            compact._with_torch(operands, UpdateStep(number, 0.1, 1))
    assert master_of(operands)[:2].isnan().all()
    assert master_of(operands)[2] == -0.5


RUN = {"engine": "mobius", "optimizer_state": "compact", "precision": "bf16", "clip": 1}
RUN |= {"device_memory_limit": "1MiB", "micro_batch": 1, "global_batch": 4}
RUN |= {"model": {"layers": 10, "hidden": 64, "heads": 2, "tied": False}}


@pytest.mark.ranks
def test_a_run_takes_7_bytes_a_parameter_and_is_marked(here):
    result = measure(steps=20, **RUN)
    row = result.row
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=0.02)
    assert (row["exact"], row["optimizer_state"]) == (False, "compact")
    assert row["model_bytes"] + row["optimizer_bytes"] <= 5 * row["parameters"]
    # On a CPU the device's copy of a stage's gradients counts too.
    assert row["gradient_bytes"] == pytest.approx(2.3 * row["parameters"], rel=0.15)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "settings",
    [{"writer": "direct", "ranks_per_node": 2}, {"writer": "dcp", "precision": "fp32"}],
    ids=str,
)
def test_a_run_resumes_bit_for_bit(here, settings):
    row = measure("resume", **RUN | settings).row
    assert (row["status"], row["resume_loss_error"]) == ("ok", 0), row["reason"]
