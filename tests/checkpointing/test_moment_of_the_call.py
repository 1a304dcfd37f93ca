"""A save holds the state of the moment of its call, or fails."""

import contextlib
import threading
import time
from unittest import mock

import peft
import pytest
import torch
from torch import nn

from shardbench.direct import CheckpointError, Saver
from shardbench.training.checkpointing.direct import snapshot, stripes
from support import drawn_saves, own_trainer
from support.drawn_saves import EDITS, Program, Training, assert_equal

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:.*torch.save")]


@pytest.fixture(params=["cpu", "as on a gpu"])
def slow_copies(request, monkeypatch):
    """So that an edit right after the call comes first, unless the call waits."""
    add = stripes.ShardWriter.add

    def add_late(self, pieces):
        if not isinstance(pieces, list) or len(self.pieces) == 0:
            time.sleep(0.01)
        add(self, pieces)

    monkeypatch.setattr(stripes.ShardWriter, "add", add_late)
    monkeypatch.setattr(snapshot, "_copies_beside_training", lambda _: request.param != "cpu")
    return request.param


@pytest.mark.parametrize("seed", range(10))
def test_drawn_programs_give_what_torch_save_gives(slow_copies, seed):
    edits = (*EDITS, "reset_the_optimizer") if slow_copies == "cpu" else EDITS
    Program(seed, edits).play(moves=12)


@pytest.mark.usefixtures("slow_copies")
def test_a_merge_after_the_call_is_not_saved():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(own_trainer.model(), config)
    expected = own_trainer.logits(model)
    saver = Saver(model, torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    saver.save("saves", 1)
    model.merge_adapter()
    saver.wait()
    model.unmerge_adapter()
    saver.load("saves")
    assert torch.equal(own_trainer.logits(model), expected)


@pytest.mark.usefixtures("slow_copies")
def test_a_second_optimizer_is_mentioned_and_its_step_is_not_saved():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    own, other = (torch.optim.AdamW(layer.parameters()) for layer in model)
    with pytest.warns(UserWarning, match="1.weight need gradients"):
        saver = Saver(model, own)
    expected = model[1].weight.clone()
    model(torch.ones(4)).sum().backward()
    saver.save("saves", 1)
    other.step()
    saver.load("saves")
    assert torch.equal(model[1].weight, expected)


def test_a_parameter_that_joins_the_model_later_is_saved():
    model = nn.Sequential(nn.Linear(4, 4))
    saver = Saver(model, torch.optim.AdamW(model.parameters()))
    model.append(nn.Linear(4, 4).requires_grad_(False))
    expected = model[1].weight.clone()
    saver.save("saves", 1)
    model[1].weight.zero_()
    saver.load("saves")
    assert torch.equal(model[1].weight, expected)


@contextlib.contextmanager
def held_up(name):
    """The background thread stops before that part of the snapshot, until the block ends."""
    original, released = getattr(snapshot.Snapshot, name), threading.Event()
    late = lambda self: (released.wait(30), original(self))[1]  # noqa: E731
    with mock.patch.object(snapshot.Snapshot, name, late):
        yield
        released.set()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("edit", ["zero_", "neg_", "mul_"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("gpu"))])
def test_on_a_gpu_an_edit_of_the_moments_fails_the_save(device, edit, dtype, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(snapshot, "_copies_beside_training", lambda _: True)
    torch.manual_seed(0)
    model = nn.Linear(1024, 512, dtype=dtype, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(1024, dtype=dtype, device=device)).square().sum().backward()
    optimizer.step()
    moment = optimizer.state[model.weight]["exp_avg"]
    expected = moment.clone(), model.weight.clone()
    with Saver(model, optimizer, memory="2MiB") as saver:
        with held_up("rest"):
            saver.save("saves", 1)
            model.weight.data.zero_()
        saver.wait()
        with held_up("rest"):
            saver.save("saves", 2)
            getattr(moment.data, edit)(*[2] * (edit == "mul_"))
        with pytest.raises(CheckpointError, match="exp_avg of weight was changed"):
            saver.wait()
        assert saver.load("saves") == {"step": 1}
    assert_equal([moment, model.weight.clone()], list(expected))


def test_on_a_gpu_loading_a_state_dict_into_the_optimizer_waits(monkeypatch):
    monkeypatch.setattr(snapshot, "_copies_beside_training", lambda _: True)
    training = Training(drawn_saves.OPTIMIZERS[0], torch.float32, 0)
    training.step(0)
    expected = training.state()
    with training.saver() as saver:
        saver.save("saves", 1)
        training.optimizer.load_state_dict(training.state()[1])
        training.reset_the_optimizer(0)
        saver.load("saves")
    assert_equal(training.state(), expected)
