"""A block's own autograd functions, which torch 2.11 would compile to gradients of zero."""

import copy

import pytest
import torch
from torch import nn

from shardbench import tuned

FORWARDS = {
    "cast": lambda x: (2 * x).to(x.dtype),
    "contiguous": lambda x: (2 * x).contiguous(),
    "in place": lambda x: x.clone().mul_(2),
    "copied": lambda x: torch.empty_like(x).copy_(2 * x),
}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        result = FORWARDS[kind](x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos(), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({kind: nn.Linear(8, 8) for kind in FORWARDS})

    def forward(self, hidden):
        return hidden + sum(Doubling.apply(own(hidden), kind) for kind, own in self.layers.items())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, hidden):
        for block in self.blocks:
            hidden = block(hidden)
        return hidden.square().mean()


def test_compiled_blocks_keep_their_gradients():
    torch.manual_seed(0)
    stock, inputs = Model(), torch.randn(4, 8)
    ours = copy.deepcopy(stock)
    ours, _ = tuned.prepare(ours, torch.optim.SGD(ours.parameters(), 0.1), compile=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # the fault is in the tracing
        for model in (stock, ours):
            model(inputs).backward()
    assert "blocks" not in tuned.not_tuned(ours)
    for name, weight in stock.named_parameters():
        assert weight.grad.abs().min() > 0
        found = ours.get_parameter(name).grad.flatten().tolist()
        assert found == pytest.approx(weight.grad.flatten().tolist(), abs=1e-4), name
