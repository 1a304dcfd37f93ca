"""shardbench.direct.Saver, for training without DeepSpeed."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from shardbench.direct import CheckpointError, Saver
from shardbench.training import export
from shardbench.training.checkpointing.direct import store
from support import own_saver, ranks

pytestmark = pytest.mark.usefixtures("here")


def saved_bytes():
    return sum(file.stat().st_size for file in Path("saves").glob("*/*.data"))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("saving", "count", "loading", "new_count"),
    [("ddp", 2, "fsdp2", 3), ("hsdp", 4, "tuned", 2), ("tuned", 2, "plain", 1)],
)
def test_it_resumes_exactly_and_also_in_another_layout(saving, count, loading, new_count):
    expected = ranks.call(own_saver.train, saving, 0, ranks=count)[0]
    assert ranks.call(own_saver.train, saving, 1, ranks=count)[0] == expected
    losses = ranks.call(own_saver.train, loading, 1, ranks=new_count)[0]
    assert losses == pytest.approx(expected, abs=1e-5)

    export.export("safetensors", Path("saves"), Path("exported"))
    loader = transformers.AutoModelForCausalLM
    model, info = loader.from_pretrained("exported", output_loading_info=True)
    assert not any(info.values())
    # Ranks with the same state write it once between them, and in even shares.
    assert saved_bytes() <= 12 * model.num_parameters() + 4096 * count
    for rank in range(count):
        own = sum(file.stat().st_size for file in Path("saves").glob(f"*/rank-{rank}.*data"))
        assert own == pytest.approx(saved_bytes() / count, rel=0.2)


def small(optimizer, seed=0, width=5):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Flatten())
    return model, optimizer(model.parameters(), lr=0.1)


def step(model, optimizer):
    loss = (model(torch.randn(4, 3)) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RMSprop", "Adagrad", "NAdam"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_one_process_resumes_with_buffers_and_random_state(kind, steps_before):
    first = small(getattr(torch.optim, kind))
    saver = Saver(*first)
    for _ in range(steps_before):
        step(*first)
    saver.save("saves")
    expected = [step(*first) for _ in range(3)]
    saver.wait()
    second = small(getattr(torch.optim, kind), seed=1)
    assert Saver(*second).load("saves") == {}
    assert [step(*second) for _ in range(3)] == expected
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


def test_it_keeps_the_last_steps_and_loads_one_by_its_number():
    saver = Saver(*small(torch.optim.AdamW), keep=2)
    assert saver.load("saves") is None
    for number in (1, 2, 3):
        saver.save("saves", number, square=number**2)
    assert saver.load("saves", 2) == {"step": 2, "square": 4}
    assert [entry.tag for entry in store.entries(Path("saves"))] == ["step-3", "step-2"]
    with pytest.raises(CheckpointError, match="no checkpoint of step 1"):
        saver.load("saves", 1)


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_a_modules_extra_state_is_restored():
    model = nn.Sequential(Counting(2, 2))
    saver = Saver(model, torch.optim.AdamW(model.parameters()))
    model[0].count = 7
    saver.save("saves")
    model[0].count = 8
    saver.load("saves")
    assert model[0].count == 7


def test_a_folder_above_or_below_the_right_one_is_not_taken_for_empty():
    saver = Saver(*small(torch.optim.AdamW))
    saver.save("out/checkpoint-1")
    saver.wait()
    for folder in ("out", *Path("out").glob("*/*.direct")):
        with pytest.raises(CheckpointError, match="Name"):
            saver.load(folder)


def test_another_models_checkpoint_is_refused():
    saver = Saver(*small(torch.optim.AdamW))
    saver.save("saves")
    saver.wait()
    with pytest.raises(CheckpointError, match=r"0\.weight"):
        Saver(*small(torch.optim.AdamW, width=6)).load("saves")


def in_two_groups(order):
    def optimizer(parameters, lr):
        first, *others = parameters
        groups = [{"params": [first], "weight_decay": 0.3}, {"params": others, "lr": lr / 10}]
        return torch.optim.AdamW(groups[::order], lr=lr)

    return optimizer


@pytest.mark.parametrize(
    ("saving", "loading", "message"),
    [
        (
            in_two_groups(1),
            in_two_groups(-1),
            "0.weight is in the optimizer's group 0 there, and 1",
        ),
        (torch.optim.AdamW, torch.optim.SGD, "another kind of optimizer"),
        (torch.optim.SGD, torch.optim.RMSprop, "another kind of optimizer"),
    ],
)
def test_settings_never_go_to_other_weights_or_another_algorithm(saving, loading, message):
    saver = Saver(*small(saving))
    saver.save("saves", 1)
    assert saver.load("saves") == {"step": 1}
    model, optimizer = small(loading)
    weight = next(model.parameters()).detach().fill_(7)
    with pytest.raises(CheckpointError, match=message):
        Saver(model, optimizer).load("saves")
    assert (weight == 7).all()


def test_an_export_names_the_checkpoint_that_is_damaged():
    saver = Saver(*small(torch.optim.AdamW))
    saver.save("saves", 1)
    saver.wait()
    next(Path("saves").glob("*/rank-0.json")).write_text("{}")
    with pytest.raises(CheckpointError, match=r"step-1\.direct is damaged"):
        export.export("safetensors", Path("saves"), Path("exported"))
    with pytest.raises(CheckpointError, match="is damaged") as error:
        saver.load("saves", 1)
    assert "No older one" not in str(error.value)  # it looked for none


def test_a_file_is_not_taken_for_an_empty_folder():
    Path("saves").touch()
    with pytest.raises(CheckpointError, match="is a file"):
        Saver(*small(torch.optim.AdamW)).load("saves")


def test_a_failed_save_reaches_the_caller_and_leaves_the_last_one(monkeypatch):
    saver = Saver(*small(torch.optim.AdamW), keep=1)
    saver.save("saves", 1)
    saver.wait()
    almost_full = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: almost_full)
    saver.save("saves", 2)
    with pytest.raises(CheckpointError, match="No space left"):
        saver.wait()
    assert saver.load("saves") == {"step": 1}


@pytest.mark.ranks
def test_tensor_parallelism_is_refused():
    for message in ranks.call(own_saver.refusal_of_tensor_parallelism, ranks=2):
        assert "cannot save tensor, pipeline or expert parallelism" in message
