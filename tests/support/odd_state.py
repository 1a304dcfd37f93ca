"""Somebody's training with state that the direct writer leaves to the stock one."""

import argparse
import os
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from shardbench.direct import Saver, attach
from shardbench.training.checkpointing.direct import store


class Counting(torch.optim.AdamW):
    calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.param_groups[0]["lr"] = 0.1 / self.calls
        super().step(closure)

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state.get("calls", 0)
        super().load_state_dict(state)


class Wrapper:
    """As Lookahead is written."""

    def __init__(self, parameters):
        self.optimizer, self.calls = torch.optim.SGD(parameters), 0
        self.zero_grad = self.optimizer.zero_grad

    def step(self):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / self.calls
        self.optimizer.step()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def _bitsandbytes(parameters):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(parameters)


def _torchao(parameters):
    import torchao.optim

    return torchao.optim.AdamW8bit(parameters)


OPTIMIZERS = {
    "factored": torch.optim.Adafactor,
    "own state_dict": Counting,
    "a wrapper": Wrapper,
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
}


def _model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 2))


def _loss(model, step):
    inputs = torch.randn(4, 64, generator=torch.Generator().manual_seed(step))
    return (model(inputs) - 1).square().mean()


@torch.compiler.set_stance("force_eager")  # torchao compiles its step
def train(kind, seed, layout=None, folder="saves"):
    """Saves after step 2, or goes on from there. Returns the losses of the later steps."""
    model = _model(seed)
    if layout == "fsdp2":
        fully_shard(model)
    optimizer = OPTIMIZERS[kind](model.parameters())
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    losses = []
    with Saver(model, optimizer, memory="1MiB") as saver:
        saved = saver.load(folder)
        for step in range(saved["step"] + 1 if saved else 1, 6):
            loss = _loss(model, step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step == 2:
                saver.save(folder, step)
    return losses[-3:]


def under_deepspeed():
    """For 8-bit state, and for an object on one rank: the losses, again after a load, the files."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {"train_batch_size": 8, "zero_allow_untested_optimizer": True}
    config["zero_optimization"] = {"stage": 2, "reduce_bucket_size": 10_000}

    def run(kind, seed, client_state):
        model = _model(seed)
        engine = deepspeed.initialize(
            model=model, optimizer=kind(model.parameters()), config=config
        )[0]
        with warnings.catch_warnings(record=True) as caught:
            attach(engine, memory="1MiB")
            if kind is _bitsandbytes:  # before any training
                assert any("DeepSpeed's own writer" in str(own.message) for own in caught)
        engine.load_checkpoint(kind.__name__)
        losses = []
        for step in range(engine.global_steps + 1, 6):
            engine.backward(loss := _loss(engine, step) * torch.rand(()))  # as dropout draws
            engine.step()
            losses.append(loss.item())
            if step == 2:
                engine.save_checkpoint(kind.__name__, client_state=client_state)
        engine.destroy()
        return losses[-3:]

    odd = {"arguments": argparse.Namespace()} if torch.distributed.get_rank() else {}
    return [
        (run(kind, 0, client), run(kind, 1, client), os.listdir(f"{kind.__name__}/global_step2"))
        for kind, client in ((_bitsandbytes, {}), (torch.optim.AdamW, odd))
    ]


def with_swapped_weights(stage, dtype):
    """The bias that loads after DeepSpeed's save and after ours, and the tags that we wrote."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == "bfloat16"},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }

    def build(is_attached):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(16)))
        optimizer = torch.optim.AdamW(model.parameters())
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if is_attached:
            attach(engine)
        return engine, model[-1].bias  # which only the last rank updates

    found = []
    for is_attached in (False, True):
        root = Path(f"swapped-{stage}-{dtype}-{is_attached}")
        engine, bias = build(is_attached)
        engine.backward(engine(torch.ones(1, 3, dtype=bias.dtype)).sum())
        engine.step()
        engine.save_checkpoint(root, "trained")
        with deepspeed.zero.GatheredParameters([bias], modifier_rank=0):
            bias.data.fill_(7)
        engine.save_checkpoint(root, "swapped")
        engine.destroy()
        engine, bias = build(is_attached)
        engine.load_checkpoint(root, "swapped")
        with deepspeed.zero.GatheredParameters([bias]):
            found.append(bias.tolist())
        engine.destroy()
    return *found, [entry.tag for entry in store.entries(root)]


def with_a_temperature(saves):
    """It is in the optimizer only, and differs among the ranks. Returns it after one more step."""
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    model, temperature = nn.Linear(2, 2), nn.Parameter(torch.ones(3) * saves)
    optimizer = torch.optim.AdamW([*model.parameters(), temperature], lr=0.1)

    def step():
        (model.weight.sum() + (temperature - 3 * rank).square().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()

    with Saver(model, optimizer) as saver:
        if saves:
            step()
            saver.save("saves", 1)
        else:
            saver.load("saves")
        step()
    return temperature.tolist()
