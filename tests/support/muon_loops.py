"""Muon beside AdamW in a person's loop, under each engine and in plain PyTorch."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

from shardbench import direct, tuned
from shardbench.training.optim import muon, owners
from support import sharded_trainer
from support.padded import DEVICE, batch, model_of

STEPS, CLIP = 2, 0.5
ZERO = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIP}


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        shapes = {"wide": (7, 10), "tall": (12, 5), "gain": (5,), "two_rows": (2, 9)}
        for name, shape in (shapes | ({"experts": (experts, 6, 5)} if experts else {})).items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape).bfloat16().float() / 8))

    def forward(self, total, generator):
        for name in ("wide", "tall", "gain", "two_rows", "experts"):
            if (weight := getattr(self, name, None)) is not None:
                gradient = 3 * torch.randint(-8, 9, weight.shape, generator=generator)
                total = total + (weight * gradient.to(weight)).float().sum()
        return total


class Exact(nn.Module):
    """Its gradients are small whole numbers, which no reduction rounds. Muon magnifies rounding."""

    def __init__(self, layers, experts):
        super().__init__()
        torch.manual_seed(0)
        self.outside = Block(experts=0)
        self.layers = nn.ModuleList(Block(experts) for _ in range(layers))

    def forward(self, step):
        total, generator = torch.zeros((), device=DEVICE), torch.Generator().manual_seed(step)
        for block in (self.outside, *self.layers):
            total = block(total, generator)
        return total


def build(family, layers):
    if family in ("dense", "experts"):
        return Exact(layers, 4 * (family == "experts")).to(DEVICE)
    return model_of(family, num_hidden_layers=layers)


def in_blocks(model):
    return [p for name, p in model.named_parameters() if "layers." in name and p.dim() > 1]


def torch_s_pair(model):
    matrices = in_blocks(model)
    others = [p for p in model.parameters() if p not in set(matrices)]
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(others, 1e-3, eps=1e-4)]


def ours(model):
    return [tuned.Muon(model, 0.01, eps=1e-4)]


class Loop:
    """Every rank gets the same batches, so any layout must train as one rank does."""

    def __init__(self, model, make, engine, **options):
        self.model, self.engine, self.optimizers = model, engine, make(model)
        if engine == "zero":
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
            config = ZERO | {"zero_optimization": options.pop("zero")} | options
            self.run = tuned.initialize(
                model=model, optimizer=self.optimizers, config=config, compile=False
            )[0]
            self.writer = direct.attach(self.run)
        elif engine == "fsdp2":
            self.run, optimizer = tuned.fully_shard(
                model, self.optimizers, clip=CLIP, compile=False, **options
            )
            self.optimizers = [optimizer]
        else:
            self.run = model

    def train(self, steps):
        for step in steps:
            is_exact = isinstance(self.model, Exact)
            loss = self.run(step) if is_exact else self.run(**batch((64,) * 4, seed=step)).loss
            if self.engine == "zero":
                self.run.backward(loss)
                self.run.step()
                continue
            loss.backward()
            if self.engine != "fsdp2":
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    def weights(self):
        found = {}
        for name, parameter in self.model.named_parameters():
            with tuned._unsharded(parameter) as whole:
                found[name] = whole.detach().float().cpu().clone()
        return found

    def save(self, folder):
        if self.engine == "zero":
            self.run.save_checkpoint(folder)
            self.writer.wait()
        else:
            saver = direct.Saver(self.model, self.optimizers[0])
            saver.save(folder, 1)
            saver.close()

    def load(self, folder):
        if self.engine == "zero":
            self.run.load_checkpoint(folder)
        else:
            saver = direct.Saver(self.model, self.optimizers[0])
            saver.load(folder)
            saver.close()


def against_one_rank(cases):
    """For each case: the worst error of a weight's change, and the matrices orthogonalised by each
    rank in a step, over those that the model has."""
    found, plain = {}, {}
    for name, (family, layers, make, engine, options) in cases.items():
        model = build(family, layers)
        if (key := (family, layers, make)) not in plain:
            loop = Loop(copy.deepcopy(model), make, "plain")
            start = loop.weights()
            loop.train(range(STEPS))
            plain[key] = start, loop.weights()
        start, expected = plain[key]
        matrices = sum(p.shape[:-2].numel() for p in in_blocks(model))
        loop = Loop(model, make, engine, **copy.deepcopy(options))
        with (
            mock.patch.object(muon, "orthogonalise", side_effect=muon.orthogonalise) as calls,
            mock.patch.object(owners, "_MOST_ELEMENTS", 70),  # for several rounds
        ):
            loop.train(range(STEPS))
        if "bf16" in options:  # the masters are not seen
            expected = {name: own.bfloat16().float() for name, own in expected.items()}
        errors = [
            ((own - expected[n]).norm() / (expected[n] - start[n]).norm()).item()
            for n, own in loop.weights().items()
        ]
        count = sum(len(call.args[0]) for call in calls.call_args_list)
        found[name] = max(errors), count / STEPS / matrices
    return found


def resumed(cases, folder, saves):
    """The weights two steps after a save or a load."""
    found = {}
    for name, (family, layers, make, engine, options) in cases.items():
        model = build(family, layers)
        loop = Loop(model, make, engine, **copy.deepcopy(options))
        if saves:
            loop.train(range(2))
        (loop.save if saves else loop.load)(f"{folder}/{name}")
        loop.train(range(2, 4))
        found[name] = loop.weights()
    return found


def under_trainer(folder):
    """The losses with the same Muon, by engine."""
    first, found = model_of(), {}
    data = [{name: own[0] for name, own in batch((64,), seed=n).items()} for n in range(24)]
    for engine in ("ddp", "fsdp2", "zero3"):
        model = copy.deepcopy(first)
        usual = sharded_trainer.on_cpus({} if engine == "fsdp2" else None, engine == "zero3")
        given = {"optimizers": (tuned.Muon(model, 0.02), None)}
        if engine == "fsdp2":
            given = {"optimizer_cls_and_kwargs": (tuned.Muon, {"model": model, "lr": 0.02})}
        if engine == "zero3":
            usual["deepspeed"] = dict.fromkeys(ZERO, "auto") | {"zero_optimization": {"stage": 3}}
        usual |= {"max_steps": 3, "per_device_train_batch_size": 4, "logging_steps": 1}
        args = transformers.TrainingArguments(str(folder), save_strategy="no", **usual)
        made = sharded_trainer.OURS(model, args, train_dataset=data, **given)
        made.train()
        found[engine] = [entry["loss"] for entry in made.state.log_history if "loss" in entry]
    return found


def left_out():
    model = build("dense", 3)
    given, other = torch_s_pair(model)
    model, given = tuned.fully_shard(model, given, compile=False)
    model(0).backward()
    given.step()
    with pytest.raises(tuned.TuningError) as caught:
        other.step()
    return str(caught.value)


def trained_and_resumed(cases, resumed_cases, folder, saves):
    saved = resumed(resumed_cases, folder, saves=True) if saves else None
    return against_one_rank(cases), saved, resumed(resumed_cases, folder, saves=False)
