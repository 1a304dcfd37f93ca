"""Plays one drawn program with `Saver` and with torch.save, on two copies of a model."""

import copy
import random
import shutil
from pathlib import Path

import pytest
import schedulefree
import torch
from torch import nn

from shardbench.direct import CheckpointError, Saver
from shardbench.training.checkpointing.direct import store

OPTIMIZERS = (
    torch.optim.AdamW,
    torch.optim.NAdam,
    torch.optim.Adafactor,  # its state goes to torch.save
    schedulefree.AdamWScheduleFree,
    lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
)


class Training:
    def __init__(self, kind, dtype, seed, layers=16, last=3):
        torch.manual_seed(seed)
        blocks = [nn.Sequential(nn.Linear(7, 7), nn.Tanh()) for _ in range(layers)]
        self.model = nn.Sequential(nn.BatchNorm1d(7), *blocks, nn.Linear(7, last)).to(dtype)
        self.model[1].requires_grad_(False)
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def parts(self):
        return self.model, self.optimizer, self.scheduler

    def state(self):
        state = copy.deepcopy([part.state_dict() for part in self.parts()])
        # To look a parameter up in an optimizer's state is enough to leave an empty entry.
        state[1]["state"] = {index: own for index, own in state[1]["state"].items() if own}
        return state

    def saver(self, **options):
        return Saver(self.model, self.optimizer, scheduler=self.scheduler, **options)

    def step(self, seed):
        getattr(self.optimizer, "train", lambda: None)()
        inputs = torch.randn(4, 7, generator=torch.Generator().manual_seed(seed))
        self.model(inputs.to(self.model[0].weight.dtype)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def edit_through_data(self, seed):
        for parameter in self.model.parameters():
            parameter.data.mul_(1 + seed % 3 / 16)

    def swap_in_other_tensors(self, _seed):
        for parameter in self.model.parameters():
            parameter.data = parameter.data * 0.75

    def load_other_weights(self, _seed):
        self.model.load_state_dict({k: v.flip(-1) for k, v in self.model.state_dict().items()})

    def evaluate(self, _seed):
        getattr(self.optimizer, "eval", lambda: None)()

    def reset_the_optimizer(self, _seed):
        for values in self.optimizer.state.values():
            for name in values.keys() & {"exp_avg", "momentum_buffer", "row_var"}:
                values[name].data.zero_()


EDITS = ("edit_through_data", "swap_in_other_tensors", "load_other_weights", "evaluate")


def assert_equal(ours, expected, history=()):
    def compare(a, b):
        assert type(a) is type(b) or isinstance(a, dict), history
        if isinstance(a, dict):
            assert a.keys() == b.keys(), history
            for key in a:
                compare(a[key], b[key])
        elif isinstance(a, list):
            for pair in zip(a, b, strict=True):
                compare(*pair)
        elif isinstance(a, torch.Tensor):
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, msg=str(history))
        else:
            assert a == b, history

    compare(ours, expected)


class Program:
    def __init__(self, seed, edits):
        self.draw = draw = random.Random(seed)
        self.root, self.edits, self.history = Path(f"program-{seed}"), edits, [seed]
        self.recipe = draw.choice(OPTIMIZERS), draw.choice([torch.float32, torch.bfloat16])
        if self.recipe[0] is torch.optim.NAdam:  # torch's own load rounds its mu_product
            self.recipe = torch.optim.NAdam, torch.float32
        self.ours, self.theirs = Training(*self.recipe, 0), Training(*self.recipe, 0)
        self.saver = self.ours.saver(memory="1MiB")
        self.steps = []
        self.root.mkdir()

    def _on_both(self, name):
        seed = self.draw.randrange(1000)
        self.history.append(name)
        for training in (self.ours, self.theirs):
            getattr(training, name)(seed)

    def step(self):
        self._on_both("step")

    def save(self):
        self.steps.append(step := len(self.history))
        torch.save(self.theirs.state(), self.root / f"{step}.pt")
        self.saver.save(self.root / "ours", step)
        self._on_both(self.draw.choice(["step", *self.edits]))

    def load(self):
        if self.draw.random() < 0.5:  # as after a restart
            self.saver.close()
            self.ours, self.theirs = Training(*self.recipe, 1), Training(*self.recipe, 1)
            self.saver = self.ours.saver(memory="1MiB")
        step = self.draw.choice([None, *self.steps])
        assert self.saver.load(self.root / "ours", step) == {"step": step or self.steps[-1]}
        saved = torch.load(self.root / f"{step or self.steps[-1]}.pt")
        for part, state in zip(self.theirs.parts(), saved, strict=True):
            part.load_state_dict(state)

    def load_a_damaged_one(self):
        self.saver.wait()
        damaged = self.root / "damaged"
        shutil.rmtree(damaged, ignore_errors=True)
        shutil.copytree(self.draw.choice(store.entries(self.root / "ours")).path, damaged)
        file = self.draw.choice(sorted(damaged.iterdir()))
        content = bytearray(file.read_bytes())
        content[self.draw.randrange(len(content))] ^= 1
        file.write_bytes(content)
        with pytest.raises(CheckpointError, match="damaged"):
            self.saver.load(damaged)

    def load_anothers(self):
        kind, dtype = self.recipe
        other = self.draw.choice(
            [
                lambda: Training(kind, dtype, 2, layers=17),
                lambda: Training(kind, dtype, 2, last=4),
                lambda: Training(kind, dtype, 2, layers=15),
                lambda: Training(torch.optim.Adamax, dtype, 2),
            ]
        )()
        other.step(0)
        with other.saver(memory="1MiB") as saver:
            saver.save(self.root / "other")
        with pytest.raises(CheckpointError, match="cannot load"):
            self.saver.load(self.root / "other")

    def play(self, moves):
        self.save()
        choices = [self.step, self.save, self.save, self.load, self.load]
        choices += [self.load_a_damaged_one, self.load_anothers]
        for _ in range(moves):
            move = self.draw.choice(choices)
            self.history.append(move.__name__)
            move()
            assert_equal(self.ours.state(), self.theirs.state(), self.history)
        self.saver.close()
