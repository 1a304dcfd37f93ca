"""What goes wrong only with streams and CUDA graphs. Each function runs on ranks with a GPU."""

import copy
from functools import partial

import deepspeed
import torch
import transformers
from torch import nn

from shardbench import tuned
from support import families
from support.programs import comparing, models
from support.programs.drawing import Pass, Program


def _step(*kinds, skipped=()):
    passes = [Pass(kind, skipped, False, 7, index > 0) for index, kind in enumerate(kinds)]
    return "step", passes, "optimizer"


_USUAL = _step("plain", "plain")
HABITS = {
    "none": [],
    "a reference pass": [_step("reference_pass_between", "loss_on_logits")],
    "edits": [("evaluate", "no_grad"), ("edit", 0.5, "data"), ("edit", 0.0, "data")],
    "a load": [("save_and_go_on", "state_dict")],
    "inner values": [_step("inner_value_too", "plain")] * 3,
    "freezing": [("freeze", 0.5, "block"), _USUAL, _USUAL, ("unfreeze",)],
    # Stock ZeRO-3 fails at these two.
    "only an inner value": [_step("plain", "inner_value_only")] * 3,
    "two backward passes": [_step("plain", "two_backward_passes")] * 2,
    "skipped blocks": [
        _step("plain", "plain", skipped=(0, 3)),
        _step("plain", "plain", skipped=(3,)),
    ],
    "two forward passes": [_step("plain", "two_forward_passes")],
}
"""The last three end the replays for the process, so only one of them can meet replayed blocks."""


def replayed_programs(engine, options, habits):
    """For each habit, which begins once the graphs are recorded: the outcome, and the replays."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(None), replay(graph))
    settings = {"layers": 17, "is_tied": True, "adapters": None, "recomputes": None, "clip": 0.3}
    settings |= {"precision": "fp32", "optimizer": "adamw", "accumulation": 2, "options": options}
    found = {}
    for habit in habits:
        operations = [_USUAL, _USUAL, *HABITS[habit], _USUAL]
        program = Program(engine, 0, "tuples", as_on_a_gpu=True, operations=operations, **settings)
        found[habit] = comparing.play_all([program])[0], len(replays)
        replays.clear()
    return found


def two_models():
    """The gradients' norms of two models that first train in turn, and then on one loss."""

    def train(pairs, step):
        norms = []
        for number in range(7):
            torch.manual_seed(number)
            tokens = torch.randint(models.VOCAB, (2, 4, 8), device="cuda")
            losses = (
                model(own, own)["loss"] for (model, _), own in zip(pairs, tokens, strict=True)
            )
            for loss in losses if number < 4 else [sum(losses)]:
                loss.backward()
            norms += [step(*pair).item() for pair in pairs]
        return norms

    def plain_step(model, optimizer):
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    def tuned_step(_model, optimizer):
        optimizer.step()
        return optimizer.grad_norm

    torch.manual_seed(0)
    both = [models.Own("tensors", 16, is_tied=False).cuda() for _ in range(2)]
    pairs = [(model, torch.optim.SGD(model.parameters(), lr=0.01)) for model in both]
    expected = train(copy.deepcopy(pairs), plain_step)
    return expected, train([tuned.fully_shard(*pair, clip=1e9) for pair in pairs], tuned_step)


def skipped_steps_in_fp16():
    """Under stock and tuned ZeRO-3, with one overflow, on a GPU that lags behind Python."""

    def train(initialize):
        torch.manual_seed(0)
        model = models.Own("tensors", 16, is_tied=False)
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "fp16": {"enabled": True, "initial_scale_power": 8},
            "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
        }
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = initialize(model=model, optimizer=optimizer, config=config)
        tokens, skipped = torch.randint(models.VOCAB, (2, 8), device="cuda"), []
        for step in range(8):
            loss = engine(tokens, tokens)["loss"] * (1e30 if step == 3 else 1)
            torch.cuda._sleep(400_000_000)
            engine.backward(loss)
            engine.step()
            if not engine.was_step_applied():
                skipped.append(step)
        return skipped, engine.optimizer.loss_scale

    return train(deepspeed.initialize), train(partial(tuned.initialize, compile=False))


def memory_of_replayed_blocks():
    """What stays on the GPU beside the shards, as a share of the blocks' whole weights."""
    sizes = {"hidden_size": 1024, "intermediate_size": 8192, "head_dim": 16}
    config = families.config("llama", num_hidden_layers=16, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    whole = 2 * sum(parameter.numel() for parameter in model.model.layers.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer = tuned.fully_shard(model, optimizer, dtype=torch.bfloat16)
    tokens = torch.randint(256, (1, 16), device="cuda")
    for _ in range(5):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.empty_cache()
    shards = sum(parameter.to_local().nbytes for parameter in model.parameters())
    return (torch.cuda.memory_reserved() - shards) / whole, tuned.not_tuned(model)
