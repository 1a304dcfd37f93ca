import pytest
import torch

from shardbench.training.tuning.norms import squared_norms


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
