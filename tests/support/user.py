"""Somebody's own DeepSpeed training, with none of our models, engines or jobs."""

import os
import threading
import warnings
from pathlib import Path

import deepspeed
import pytest
import torch
from torch import nn

from shardbench.direct import CheckpointError, attach
from support import toy


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(7, 33).requires_grad_(False)
        self.norm = nn.LayerNorm(33)
        self.first, self.second, self.last = nn.Linear(33, 33), nn.Linear(33, 33), nn.Linear(33, 1)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        hidden = self.second(self.first(self.norm(self.frozen(inputs))).tanh())
        return (self.last(hidden) - inputs[:, :1] - self.calls / 100).square().mean()


def engine(stage, seed=0, plain=False, dimensions=(1, 2), **config):
    """`plain` has one group of parameters and none frozen, as the universal format needs."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.manual_seed(seed)
    model = Net().requires_grad_() if plain else Net()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == n], "lr": n / 100} for n in dimensions]
    optimizer = torch.optim.AdamW(trained if plain else groups, lr=0.01)
    config = {"train_batch_size": 12, "zero_optimization": {"stage": stage}} | config
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


def train(engine, until):
    losses = []
    while engine.global_steps < until:
        batch = torch.randn(12, 7, generator=torch.Generator().manual_seed(engine.global_steps))
        loss = engine(
            batch.chunk(engine.world_size)[engine.global_rank].to(engine.get_data_types()[0])
        )
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach().float())
        losses.append(total.item() / engine.world_size)
    return losses


def save_midway(stage, options):
    """Returns the losses after the save."""
    own = engine(stage, **options)
    saver = attach(own, memory="1MiB")
    assert own.load_checkpoint("saves") == (None, None)
    train(own, 3)
    own.save_checkpoint("saves", client_state={"epoch": (1, 2)})
    losses = train(own, 6)
    saver.wait()
    return losses


def refusal_of_swapped_groups(stage):
    own = engine(stage, dimensions=(2, 1))
    attach(own)
    with pytest.raises(CheckpointError) as error:
        own.load_checkpoint("saves")
    return str(error.value)


def go_on(stage, options, folder="saves", attached=True):
    own = engine(stage, seed=1, **options)
    if attached:
        attach(own)
        torch.load = None  # nothing is unpickled
    _, client = own.load_checkpoint(folder)
    assert (own.global_steps, client["epoch"]) == (3, (1, 2))
    return train(own, 6)


def stock_then_attached():
    own = engine(2)
    train(own, 3)
    own.save_checkpoint("saves")
    attach(own, keep=1)
    first = train(own, 5)
    own.load_checkpoint("saves")
    for tag, latest in (("kept", False), ("a", True), ("b", True), ("last", False)):
        own.save_checkpoint("saves", tag, save_latest=latest)
    return first, train(own, 5), own.load_checkpoint("saves")[0]


def train_until_killed(call):
    """Goes on from the last checkpoint, and saves after every step."""
    own = engine(3)
    saver = attach(own, keep=1)
    own.load_checkpoint("saves")
    start, losses = own.global_steps, []
    if call is not None and own.global_rank == 0:
        toy.die_at_call(call)
    try:
        while own.global_steps < 20:
            losses += train(own, own.global_steps + 1)
            own.save_checkpoint("saves")
        saver.wait()
    except RuntimeError:
        assert call is not None  # its peer has died
    return start, losses


def milestone_then_three_saves():
    own = engine(1)
    saver = attach(own, keep=1)
    train(own, 2)
    own.save_checkpoint("saves", save_latest=False)
    for step in (3, 4, 5):
        own.save_checkpoint("saves")
        train(own, step)
    saver.wait()


def save_in_folders_of_their_own():
    """Whether each save was durable when it returned, on a slow disk."""
    own = engine(1)
    saver = attach(own)
    write = os.pwritev
    released = threading.Event()
    os.pwritev = lambda *arguments: (released.wait(1), write(*arguments))[1]
    durable = []
    for tag, folder in enumerate(("out/first", "out/second", "out/second")):
        released.clear()
        own.save_checkpoint(folder, tag)
        durable.append(any(Path(folder).glob(f"*-{tag}.direct")))
        released.set()
        saver.wait()
    return durable


def save_own_client_state():
    own = engine(3)
    saver = attach(own)
    own.save_checkpoint("saves", client_state={"rank": own.global_rank})
    saver.wait()


def load_client_states():
    own = engine(3)
    saver = attach(own)
    with warnings.catch_warnings(record=True) as caught:
        _, client = own.load_checkpoint("saves")
    return client, saver.client_states, " ".join(str(warning.message) for warning in caught)


def best_after_four_saves():
    own = engine(1)
    attach(own, memory="1MiB")
    for step, tag in enumerate(("best", None, None, None), 1):
        train(own, step)
        own.save_checkpoint("saves", tag)
    with pytest.raises(CheckpointError, match="is a URL"):
        own.save_checkpoint("s3://bucket/saves")
    own.load_checkpoint("saves", "best")
    own.destroy()
    names = [thread.name for thread in threading.enumerate()]
    return own.global_steps, [name for name in names if name.startswith("checkpoint")]


def losses_around_a_refused_load(stage, options):
    """Those of an engine that has tried a damaged checkpoint, and of one that has not."""
    saving = engine(stage, **options)
    saver = attach(saving, memory="1MiB")
    train(saving, 2)
    saving.save_checkpoint("saves")
    saver.wait()
    if saving.global_rank == 0:
        last = max(Path("saves").glob("*/*.data"))
        last.write_bytes(bytes(last.stat().st_size))
    tried, untouched = engine(stage, seed=1, **options), engine(stage, seed=1, **options)
    attach(tried, memory="1MiB")
    with pytest.raises(CheckpointError, match="fails its checksum"):
        tried.load_checkpoint("saves")
    return train(tried, 3), train(untouched, 3)
