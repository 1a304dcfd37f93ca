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


def replayed_program(engine, precision, options):
    """Its outcome, and whether graphs were replayed. All but its last step may be."""

    def step(*kinds, skipped=()):
        passes = [Pass(kind, skipped, False, 7, index > 0) for index, kind in enumerate(kinds)]
        return "step", passes, "optimizer"

    usual = step("plain", "plain")
    operations = [usual, usual, step("reference_pass_between", "loss_on_logits")]
    operations += [("evaluate", "no_grad"), ("edit", 0.5, "data"), ("edit", 0.0, "data"), usual]
    operations += [("save_and_go_on", "state_dict"), step("inner_value_too", "plain")]
    if engine == "fsdp2":
        operations += [step("two_backward_passes", "inner_value_only")] * 2
    operations += [("freeze", 0.5, "block"), usual, ("unfreeze",), usual]
    operations += [step("plain", "two_forward_passes", skipped=(3,)), usual]
    settings = {"layers": 17, "is_tied": True, "adapters": None, "recomputes": None, "clip": 0.3}
    program = Program(
        engine,
        seed=0,
        model="tuples",
        precision=precision,
        optimizer="adamw",
        accumulation=2,
        as_on_a_gpu=True,
        options=options,
        operations=operations,
        **settings,
    )
    replays, replay = [], torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(graph), replay(graph))
    return comparing.play_all([program])[0], len(replays)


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
