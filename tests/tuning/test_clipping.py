import pytest
import torch

from shardbench.training.optim.clipping import (
    LossScale,
    global_norm,
    gradient_factor,
    squared_norms,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_host_keeps_the_digits_of_a_long_norm(dtype):
    values = 300 * torch.randn(9_000_001, generator=torch.Generator().manual_seed(0)).to(dtype)
    tensors = [values, values[:0], values[0], values[:1024], values[:6000].view(2, -1).T]
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    torch.testing.assert_close(squared_norms(tensors), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("place", [0, -1])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_shows_in_the_norm(value, place):
    values = torch.ones(2000, dtype=torch.float16)
    values[place] = value
    assert not squared_norms([values]).isfinite()


@pytest.mark.parametrize("clip", [0, 0.5, 1e3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_factor_unscales_and_clips_as_torch_does(clip, dtype):
    weights, scale = torch.zeros(100), LossScale(dtype)
    weights.grad = torch.randn(100)
    scaled = weights.grad * scale.value
    torch.nn.utils.clip_grad_norm_(weights, clip or torch.inf)
    factor = gradient_factor(global_norm(squared_norms([scaled]).sum()), clip, scale)
    torch.testing.assert_close(scaled * factor, weights.grad)


def test_an_overflow_halves_the_scale_and_a_thousand_good_steps_double_it():
    scale = LossScale(torch.float16)
    assert gradient_factor(torch.tensor(torch.inf), 1, scale) is None
    factors = {float(gradient_factor(torch.ones(()), 0, scale)) for _ in range(1000)}
    assert (factors, scale.value) == ({2.0**-15}, 2.0**16)
