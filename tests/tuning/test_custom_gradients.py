"""Blocks whose gradients torch.compile would change."""

import copy

import pytest
import torch
from torch import nn

from shardbench import tuned

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
FORWARDS = {
    "cast": lambda x: (2 * x).to(x.dtype),
    "contiguous": lambda x: (2 * x).contiguous(),
    "in place": lambda x: x.clone().mul_(2),
    "copied": lambda x: torch.empty_like(x).copy_(2 * x),
}
LATE = {"factor": 1}


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        result = FORWARDS[kind](x)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos(), None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(left, right)
        return left * right, left + right

    @staticmethod
    def backward(ctx, gradient, of_the_sum):
        factor = LATE["factor"] * (1 if of_the_sum is None else 7)
        return tuple(factor * gradient * own for own in reversed(ctx.saved_tensors))


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def doubled(layer, hidden):
    return sum(Doubling.apply(layer(hidden), kind) for kind in FORWARDS)


def squared(layer, hidden):
    inner = layer(hidden)
    InPlace.apply(inner)
    return Product.apply(inner, inner)[0]


def in_fp32(layer, hidden):
    with torch.autocast("cpu", enabled=False):
        return layer(hidden)


class Block(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.layer, self.through = nn.Linear(8, 8), through

    def forward(self, hidden):
        return hidden + self.through(self.layer, hidden)


def assert_stock_gradients(through, compile_it, autocast=False):
    torch.manual_seed(0)
    stock, inputs = nn.Sequential(Block(through), Block(through)), torch.randn(4, 8)
    ours = copy.deepcopy(stock)
    compile_it(ours)
    for model in (stock, ours):
        LATE["factor"] = 1
        # The faults are in the tracing, so no kernels need be built.
        with (
            torch.compiler.set_stance(force_backend="aot_eager"),
            torch.autocast("cpu", enabled=autocast),
        ):
            loss = model(inputs).square().mean()
        LATE["factor"] = 3
        loss.backward()
    for name, weight in stock.named_parameters():
        assert weight.grad.abs().min() > 0
        torch.testing.assert_close(ours.get_parameter(name).grad, weight.grad)
    return ours


def prepare(model):
    tuned.prepare(model, torch.optim.SGD(model.parameters(), 0.1), compile=True)


@pytest.mark.parametrize("through", [doubled, squared])
def test_a_programs_autograd_function_runs_as_it_was_written(through):
    assert_stock_gradients(through, prepare)


def test_a_traced_function_keeps_a_result_that_it_has_made_twice():
    """As our collectives have, which torch 2.11 would compile to gradients of zero."""
    assert_stock_gradients(doubled, lambda model: model.compile(fullgraph=True))


def test_a_part_that_leaves_autocast_has_its_backward_pass_in_fp32():
    assert_stock_gradients(in_fp32, prepare, autocast=True)
