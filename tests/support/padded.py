"""Padded batches for a small model of transformers, and its stock twin to compare with."""

import copy

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from shardbench import tuned
from shardbench.training.tuning import passes
from support import families
from support.data import SIZES, SPECIAL

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LORA = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that a CPU's rows get filler too, and a GPU's get little."""
    monkeypatch.setattr(passes, "filler_for", lambda rows, _device: -rows % 4)


def model_of(family="llama", lora=None, attn_implementation=None, **changes):
    attention = {"attn_implementation": attn_implementation}
    torch.manual_seed(0)
    if family in families.FAMILIES:
        config = families.config(family, initializer_range=0.1, **changes)
    else:
        config = transformers.AutoConfig.for_model(family, **SIZES | SPECIAL | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, **attention)
    if lora is not None:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA | lora))
    return model.to(DEVICE).train()


def twins(stock, **switches):
    return stock, tuned.prepare(copy.deepcopy(stock), None, **{"compile": False} | switches)[0]


def batch(lengths=(19, 7, 12), left=False, width=None, seed=0):
    """Each record's first two tokens are its prompt."""
    width = width or max(lengths)
    ids = torch.randint(
        1, 256, (len(lengths), width), generator=torch.Generator().manual_seed(seed)
    )
    mask = (torch.arange(width) < torch.tensor(lengths)[:, None]).long()
    if left:
        mask = mask.flip(1)
    labels = ids.where((mask.cumsum(1) > 2) & mask.bool(), -100)
    tensors = {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(DEVICE) for name, tensor in tensors.items()}


def own_loss(model, arguments):
    return model(**arguments).loss


def gradients(model, arguments, loss_of=own_loss):
    """Of one pass from a fixed seed, with its loss."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = loss_of(model, arguments)
    loss.backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach()}


def assert_same(pair, batches, loss_of=own_loss):
    for arguments in batches:
        expected, found = (gradients(model, arguments, loss_of) for model in pair)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def work(model, arguments, loss_of=own_loss):
    """The FLOPs of a pass's matmuls."""
    with FlopCounterMode(display=False) as counter:
        gradients(model, arguments, loss_of)
    counts = counter.get_flop_counts()["Global"]
    return sum(counts.get(kind, 0) for kind in (torch.ops.aten.mm, torch.ops.aten.addmm))
