"""What the tests of ordinary habits share. Every rank gets the same batch, so that plain PyTorch
in one process is the reference."""

import torch
import transformers
from torch.distributed.tensor import DTensor

from shardbench import tuned
from support import own_loop, ranks
from support.programs import models

TOKENS = torch.randint(3, 30, (2, 8), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def pretrained(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | {"num_hidden_layers": 17} | changes
    )
    return transformers.AutoModelForCausalLM.from_config(config).train()


def adamw(model, **options):
    # With a smaller eps, Adam turns the rounding of a tiny gradient into a full step.
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-3} | options)


def train(optimizer, loss_of_step, steps=3):
    losses = []
    for step in range(steps):
        torch.manual_seed(step)
        loss = loss_of_step(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(model):
    return {name: whole(value) for name, value in model.state_dict().items()}


def as_in_plain_pytorch(build, program, optimizer=adamw, **options):
    """The program's result and the weights that it leaves."""
    plain, model = build(), build()
    expected = program(plain, optimizer(plain))
    found = program(*tuned.fully_shard(model, optimizer(model), **options))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(weights(model), weights(plain), atol=2e-5, rtol=1e-4)


def usual_loop(model, optimizer):
    return train(optimizer, lambda _: model(**BATCH)["loss"])


def own(returns="tensors", is_tied=False):
    torch.manual_seed(0)
    return models.Own(returns, 17, is_tied)


def habit(function):
    """Marks a function that asserts on every rank."""
    function.is_a_habit = True
    return function


def of(module):
    return [value for value in vars(module).values() if getattr(value, "is_a_habit", False)]


def _call(function):
    with torch.compiler.set_stance("force_eager"):  # the paths of compiled code, without the wait
        function()


def outcomes(habits, count):
    """By name: None, or the traceback of a rank that failed."""
    found = ranks.call(own_loop.each, _call, {h.__name__: h for h in habits}, ranks=count)
    return {name: next(filter(None, (own[name] for own in found)), None) for name in found[0]}
