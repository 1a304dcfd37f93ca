"""A forward pass that is more than a chain of blocks is refused, with the module's name."""

import weakref

import pytest
import torch
from torch import nn

from shardbench.training.contract import Call, SplitError, split


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, hidden, extra=0, shared=None):
        if shared is not None:
            extra = shared.setdefault("first", hidden)
        self.aside = self.linear(hidden + extra)
        hidden = hidden + self.aside
        return hidden, hidden.argmax(-1, keepdim=True), hidden.square().mean()


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.table, self.scale = nn.Embedding(9, 4), nn.Parameter(torch.ones(4))
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.body = body

    def forward(self, tokens):
        return self.body(self, *self.blocks, self.table(tokens)).square().mean()


def in_place_between(_, first, second, x):
    return second(first(x)[0].mul_(2))[0]


def indices_passed_on(_, first, second, x):
    x, indices, _ = first(x)
    return second(x, indices)[0]


def shared_dictionary(_, first, second, x):
    shared = {}
    return second(first(x, shared=shared)[0], shared=shared)[0]


def auxiliary_loss(_, first, second, x):
    x, _, loss = first(x)
    return second(x)[0] + loss


def loss_put_aside(_, first, second, x):
    return second(first(x)[0])[0] + 1e-9 * first.aside.sum()


def input_put_aside(_, first, second, x):
    x = first(x)[0]
    with second.linear.register_forward_hook(lambda _, __, output: output + first.aside):
        return second(x)[0]


def skip_to_the_end(_, first, second, x):
    x = first(x)[0]
    return second(x)[0] + x


def split_with(body):
    return split(Model(body), Call((torch.arange(6),), {}), torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda _, a, b, x: b(a(x)[0] * 2)[0], "blocks.1: its input is not the output"),
        (lambda _, a, b, x: b(a(x)[0].detach())[0], "blocks.1: its input is not the output"),
        (in_place_between, "blocks.1: its input is not the output"),
        (lambda _, a, b, x: a(b(x)[0])[0], "blocks.1: the blocks do not run once each"),
        (lambda _, a, _b, x: a(x)[0], "blocks.1: the forward pass skips it"),
        (lambda m, a, b, x: b(a(x)[0], m.scale)[0], "blocks.1: .* gets a value from scale"),
        (lambda _, a, b, x: b(a(x)[0], x.detach())[0], "blocks.1: its part gives other values"),
        (lambda _, a, b, x: a.linear(b(a(x)[0])[0]), "blocks.0.linear.weight: it is used outside"),
        (indices_passed_on, "blocks.1: .* a further output of blocks.0"),
        (shared_dictionary, "blocks.1: .* gets a value from something inside blocks.0"),
        (loss_put_aside, "Model: its result also uses something inside blocks.0"),
        (input_put_aside, "blocks.1: .* it uses something inside blocks.0"),
        (auxiliary_loss, "Model: its result also uses a further output of blocks.0"),
        (skip_to_the_end, "Model: its result also uses the output of blocks.0"),
    ],
)
def test_the_module_is_named(body, message):
    with pytest.raises(SplitError, match=message):
        split_with(body)


def test_each_end_has_only_the_weights_that_it_uses():
    whole = split_with(lambda m, a, b, x: m.scale * b(a(x)[0])[0])
    entry, *_, end = whole.layers
    assert (list(entry.named_weights()), list(end.named_weights())) == (["table.weight"], ["scale"])


def test_the_trial_frees_each_blocks_output(monkeypatch):
    outputs, alive = [], []

    def forward(_, hidden):
        alive.extend(output() is not None for output in outputs)
        hidden = hidden + 1
        outputs.append(weakref.ref(hidden.untyped_storage()))
        return (hidden,)

    monkeypatch.setattr(Block, "forward", forward)
    split_with(lambda _, a, b, x: b(a(x)[0])[0])
    assert alive[0] is False


def test_what_a_block_leaves_for_nobody_is_not_kept():
    whole = split_with(lambda _, a, b, x: b(a(x, shared={})[0])[0])
    batch = whole.prepare(Call((torch.arange(6),), {}))
    whole.layers[1](torch.ones(6, 4), *batch.arguments[1])
    assert batch.arguments[1][0].kwargs == {"shared": {}}
