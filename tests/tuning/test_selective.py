"""Selective recomputation gives the plain gradients, and runs no matmul twice."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from shardbench.training import saved_activations
from shardbench.training.selective import recompute_selectively


class Block(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)
        self.in_place = in_place

    def forward(self, hidden):
        qkv = self.qkv(hidden.sin())
        qkv = qkv.add_(1) if self.in_place else qkv + 1
        attended = F.scaled_dot_product_attention(*qkv[:, None].chunk(3, -1), is_causal=True)
        return F.dropout(self.out(attended[:, 0].tanh()), 0.5).cos()


def gradients_and_flops(block):
    torch.manual_seed(1)
    with FlopCounterMode(display=False) as counter:
        loss = block(torch.randn(2, 5, 8, requires_grad=True)).sum()
        gradients = torch.autograd.grad(loss, list(block.parameters()), retain_graph=True)
    again = torch.autograd.grad(loss, list(block.parameters()))
    return [*gradients, *again], counter.get_total_flops()


@pytest.mark.parametrize("in_place", [False, True])
def test_only_a_matmul_whose_output_is_changed_in_place_runs_again(in_place):
    plain = Block(in_place)
    recompute_selectively([selective := copy.deepcopy(plain)])
    (expected, flops), (found, own_flops) = map(gradients_and_flops, (plain, selective))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert own_flops - flops == in_place * 2 * 10 * 8 * 24


def test_a_compiled_block_keeps_the_outputs_of_its_matmuls_and_its_attention():
    block, saved = Block(in_place=True), []
    recompute_selectively([block])
    compiled = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
    with saved_activations.watched(saved.append):
        compiled(torch.randn(2, 5, 8, requires_grad=True))
    shapes = [tuple(tensor.shape) for tensor in saved]
    assert {(2, 5, 8), (10, 24), (2, 1, 5, 8), (10, 8)} <= set(shapes)
    assert shapes.count((10, 8)) == 1  # and not the matmuls' inputs
