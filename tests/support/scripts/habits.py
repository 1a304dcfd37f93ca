"""Plain PyTorch with another habit in each step. It writes down what each step has trained on."""

import copy
import json
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, ids, attention_mask=None, labels=None, src_key_padding_mask=None, **others):
        return self.head(checkpoint(self.table, ids, use_reentrant=False))


model, critic = Model().eval(), Model()  # from_pretrained leaves a model in eval mode too
first = torch.optim.SGD(model.table.parameters(), lr=0.1)
second = torch.optim.AdamW([*model.head.parameters(), *critic.parameters()])
first.step()  # as libraries do, to create the state
teacher = copy.deepcopy(model).requires_grad_(False)
scaler = torch.amp.GradScaler("cpu")
ids = torch.arange(12).view(2, 6)
mask = torch.tensor([[1] * 6, [1] * 3 + [0] * 3])


def plain():
    return model(ids), 12


def accumulated():
    model(ids, mask).sum().backward()
    return model(ids, attention_mask=mask), 18


def taught():
    with torch.no_grad():
        reference = model(ids + 1)
    return model(ids) - teacher(ids + 2) - reference, 12


def after_a_careless_evaluation():
    model(ids[:1]).sum().item()
    return model(ids), 12


def recomputed():
    return checkpoint(model, ids, use_reentrant=False), 12


def recomputed_by_reentering():
    weight = torch.ones(1, requires_grad=True)
    return checkpoint(lambda weight: weight * model(ids), weight, use_reentrant=True), 12


def with_a_critic():
    return model(ids) + critic(ids), 12


def padded_by_labels():
    padded = ids * mask
    return model(padded, labels=padded.masked_fill(mask == 0, -100)), 9


def padded_as_torch_has_it():
    return model(ids, src_key_padding_mask=mask == 0), 9


def padding_free_and_rounded_up():
    row = torch.tensor([[5, 6, 7, 8, 9, 0]])
    labels, positions = row.masked_fill(row == 0, -100), torch.tensor([[0, 1, 2, 0, 1, 0]])
    return model(row, labels=labels, position_ids=positions), 5


def padding_free_as_unsloth_has_it():
    return model(ids[:1], packed_seq_lengths=torch.tensor([6])), 6


def overflowing():
    return model(ids) * float("inf"), 12


def slow():
    time.sleep(0.3)
    return model(ids), 12


HABITS = [plain, accumulated, taught, after_a_careless_evaluation, recomputed]
HABITS += [recomputed_by_reentering, with_a_critic, padded_by_labels, padded_as_torch_has_it]
HABITS += [padding_free_and_rounded_up, padding_free_as_unsloth_has_it, overflowing, slow]
trained = []
for habit in HABITS * 10:
    output, tokens = habit()
    scaler.scale(output.mean()).backward()
    scaler.step(first)
    scaler.step(second)
    scaler.update()
    if habit is taught:
        first.step()  # as a wrapper may
    first.zero_grad()
    second.zero_grad()
    assert not any(own._forward_hooks or own._forward_pre_hooks for own in model.modules())
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    trained.append((habit.__name__, tokens))
    Path("trained.json").write_text(json.dumps(trained))
