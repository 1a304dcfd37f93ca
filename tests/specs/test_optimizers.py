"""Each entry of the table of optimizers is true of its class."""

import pytest
import torch
from torch import nn

from shardbench.engines.updater import optimizer_in_force, torch_optimizer
from shardbench.settings.common import Settings
from shardbench.settings.optimizers import OPTIMIZERS


@pytest.mark.parametrize("name", [n for n, spec in OPTIMIZERS.items() if not spec.matrix_moments])
def test_it_has_its_moments_and_updates_shards_as_it_does_the_matrix(name):
    matrix, gradients = nn.Parameter(torch.randn(6, 4)), torch.randn(3, 6, 4)
    shards = [nn.Parameter(part.clone()) for part in matrix.detach().ravel().chunk(2)]
    optimizer = torch_optimizer(nn.ParameterList([matrix, *shards]), Settings(optimizer=name))
    for gradient in gradients:
        matrix.grad = gradient.clone()
        shards[0].grad, shards[1].grad = gradient.ravel().chunk(2)
        optimizer.step()
    torch.testing.assert_close(torch.cat(shards), matrix.ravel())
    assert optimizer.state[matrix].keys() - {"step"} == set(OPTIMIZERS[name].moments)
    assert optimizer_in_force(optimizer)["optimizer"] == name
