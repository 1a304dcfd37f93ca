"""What the tests of ordinary habits share. Every rank gets the same batch, so that plain PyTorch
in one process is the reference."""

import torch
import transformers
from torch.distributed.tensor import DTensor

from support import own_loop, ranks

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


def _call(habit):
    with torch.compiler.set_stance("force_eager"):  # the paths of compiled code, without the wait
        habit()


def outcomes(habits, count):
    """By name: None, or the traceback of a rank that failed."""
    found = ranks.call(own_loop.each, _call, {h.__name__: h for h in habits}, ranks=count)
    return {name: next(filter(None, (own[name] for own in found)), None) for name in found[0]}
