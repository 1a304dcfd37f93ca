"""What the library cannot tune safely is refused by name, and the model stays as it was."""

import copy

import pytest
import torch
import transformers

from shardbench import tuned
from support import families

ZERO3 = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}


def zero3(model, optimizer):
    tuned.initialize(model=model, optimizer=optimizer, config=ZERO3)


@pytest.fixture
def model():
    return transformers.AutoModelForCausalLM.from_config(families.config("llama"))


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def compiled(model):
    model.model.layers[1].compile()
    return adamw(model)


def with_a_stranger(model):
    return torch.optim.AdamW([*model.parameters(), torch.nn.Parameter(torch.ones(2))])


def with_state(model):
    optimizer = adafactor(model)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    optimizer.step()
    return optimizer


def tied_by_memory(model):
    model.lm_head.weight = torch.nn.Parameter(model.get_input_embeddings().weight.detach())
    return adamw(model)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters())


def muon(model):
    return torch.optim.Muon([p for p in model.parameters() if p.dim() == 2])


BOTH = [
    (compiled, r"model.layers.1 is compiled already"),
    (with_a_stranger, "not part of the model"),
]
ZERO = [
    (adafactor, "Adafactor updates each matrix as a whole"),
    (muon, r"norm.weight is not in the optimizer.*\[muon, adamw\]"),
]
FSDP2 = [
    (tied_by_memory, "two parameters in the same memory"),
    (with_state, "has state already, and its row_var cannot be sharded"),
]


@pytest.mark.parametrize(
    ("tune", "prepare", "message"),
    [(zero3, *case) for case in BOTH + ZERO]
    + [(tuned.fully_shard, *case) for case in BOTH + FSDP2],
)
def test_a_refusal_names_the_cause_and_changes_nothing(model, tune, prepare, message):
    optimizer = prepare(model)
    weights, attributes = copy.deepcopy(model.state_dict()), [set(vars(m)) for m in model.modules()]
    with pytest.raises(tuned.TuningError, match=message):
        tune(model, optimizer)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [set(vars(module)) for module in model.modules()] == attributes
    with pytest.raises(ValueError, match="has not been through"):
        tuned.not_tuned(model)
