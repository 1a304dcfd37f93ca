"""Somebody's own layers under Mobius."""

import re

import torch
from torch import nn

from shardbench.mobius import Mobius
from support.experiments import ROOT


def example_in_the_manual(number):
    text = (ROOT / "docs/mobius.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)[number]


class Last(nn.Linear):
    def forward(self, hidden, targets):
        return nn.functional.mse_loss(super().forward(hidden).float(), targets)


def layers(dropout=0.0, width=96, tied=True):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout), nn.Tanh()) for _ in range(9)
    ]
    if tied:
        blocks[6][0].weight = blocks[1][0].weight
    blocks[3].register_buffer("unused", torch.ones(2))
    blocks[4].register_parameter("unused", nn.Parameter(torch.ones(3)))
    return [nn.Linear(5, width).requires_grad_(False), *blocks, Last(width, 1)]


def batches(step, count=3):
    inputs = torch.randn(count, 32, 5, generator=torch.Generator().manual_seed(step))
    return [(part, part.sum(1, keepdim=True)) for part in inputs]


def plain(steps, clip=0.0, dropout=0.0, count=3, width=96, device="cpu"):
    *body, last = model = nn.ModuleList(layers(dropout, width)).to(device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.288 / width), []
    for step in range(steps):
        own = [(x.to(device), y.to(device)) for x, y in batches(step, count)]
        loss = sum(last(nn.Sequential(*body)(x), y) for x, y in own) / count
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model


def train(steps, memory_limit, clip=0.0, dropout=0.0, count=3, save_at=None, width=96, **options):
    """Goes on from a save if there is one. Returns the losses, the plan and the first block."""
    own = layers(dropout, width, options.pop("tied", True))
    engine = Mobius(own, batches(0, count), memory_limit=memory_limit, clip=clip, **options)
    losses = []
    for step in range((engine.load("saves") or {"step": 0})["step"], steps):
        losses.append(engine.step(batches(step, count), lr=0.288 / width).item())
        if step + 1 == save_at:
            engine.save("saves", step + 1)
    engine.close()
    return losses, engine._trainer.layout.plan, own[1][0].weight.detach().clone()


def go_back(memory_limit):
    """Whether weights were fetched ahead after a step, its successor's loss, and that loss again
    once the same engine has trained on and loaded the step's save."""
    engine = Mobius(layers(), batches(0), memory_limit=memory_limit)
    background = engine._trainer._background
    submit = background.submit

    def submit_and_wait(*arguments):
        (done := submit(*arguments))[0].result()
        return done

    background.submit = submit_and_wait
    engine.step(batches(0), lr=0.01)
    engine.save("saves", 1)
    first = engine.step(batches(1), lr=0.01).item()
    fetched = any(slab._uploaded for slab in engine._trainer.slabs)
    engine.load("saves")
    again = engine.step(batches(1), lr=0.01).item()
    engine.close()
    return fetched, first, again
