"""shardbench.trainer.Trainer, in place of transformers' own."""

import inspect
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from shardbench.direct import CheckpointError
from shardbench.trainer import Trainer
from shardbench.training import export
from shardbench.training.checkpointing.direct import store
from support import own_trainer, ranks

pytestmark = pytest.mark.usefixtures("here")
KEEPS_ALL = {"save_total_limit": None}


def folders(name="out"):
    return sorted(path.name for path in Path(name).iterdir())


def test_it_takes_the_same_arguments():
    assert inspect.signature(Trainer) == inspect.signature(transformers.Trainer)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "lora", "count"), [(3, False, 2), (2, True, 2), (None, False, 2), (None, True, 1)]
)
def test_it_resumes_to_the_stock_trainers_losses(stage, lora, count):
    expected = ranks.call(own_trainer.with_the_stock_trainer, stage, lora, ranks=count)[0]
    ranks.call(own_trainer.stop_after_four, stage, lora, ranks=count)
    assert folders() == ["checkpoint-4"]
    assert len(store.entries(Path("out/checkpoint-4"))) == 1
    first, losses = ranks.call(own_trainer.train, stage, lora, "out", ranks=count)[0]
    assert (first, losses) == (4, pytest.approx(expected, abs=1e-4))
    assert folders() == ["checkpoint-8"]


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [3, None])
def test_it_resumes_from_what_the_stock_trainer_has_saved_over_ours(stage):
    ((_, expected),) = ranks.call(own_trainer.train, stage, False, "undisturbed")
    ranks.call(own_trainer.stop_after_four, stage, False, Trainer, {"learning_rate": 0.1})
    ranks.call(own_trainer.stop_after_four, stage, False, transformers.Trainer, KEEPS_ALL)
    with pytest.raises(CheckpointError, match=r"own writer|Trainer wrote"):
        export.find(Path("out"))
    ((first, losses),) = ranks.call(own_trainer.train, stage, False, "out")
    assert (first, losses) == (4, pytest.approx(expected, abs=1e-4))


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, None])
def test_a_checkpoint_that_has_lost_our_part_names_the_one_before(stage):
    ranks.call(own_trainer.stop_after_four, stage, False, Trainer, KEEPS_ALL)
    shutil.rmtree(store.entries(Path("out/checkpoint-4"))[0].path)
    (message,) = ranks.call(own_trainer.refusal_to_resume, stage)
    assert re.search(r"checkpoint-4 has lost .* resume from out/checkpoint-2", message)


@pytest.mark.ranks
def test_a_cut_file_of_trainers_own_is_named_with_the_checkpoint_before():
    ranks.call(own_trainer.stop_after_four, None, False, Trainer, KEEPS_ALL)
    for name in ("model.safetensors", "trainer_state.json", "scheduler.pt", "rng_state.pth"):
        file = Path("out/checkpoint-4", name)
        whole = file.read_bytes()
        file.write_bytes(whole[:50])
        (message,) = ranks.call(own_trainer.refusal_to_resume, None)
        assert re.search(rf"{name} is damaged .* resume from out/checkpoint-2", message)
        file.write_bytes(whole)


@pytest.mark.ranks
def test_a_save_of_only_the_model_leaves_nothing_of_an_earlier_runs():
    for changes in ({}, {"save_only_model": True}):
        ranks.call(own_trainer.stop_after_four, None, False, Trainer, KEEPS_ALL | changes)
    assert not [*Path("out").glob("*/*.direct"), *Path("out").glob("*/optimizer.pt")]
    with pytest.raises(CheckpointError, match="Trainer wrote out/checkpoint-4 itself"):
        export.find(Path("out"))


@pytest.mark.ranks
@pytest.mark.parametrize("lora", [False, True])
def test_a_kill_in_a_save_leaves_a_checkpoint_that_gives_the_undisturbed_losses(lora):
    ((_, expected),) = ranks.call(own_trainer.train, 3, lora, "undisturbed")
    for seed, train in ((lora, own_trainer.train), (2 + lora, own_trainer.train_on_a_slow_disk)):
        ranks.call(train, 3, lora, f"{seed}", seed, exits=[-9])
        ((first, losses),) = ranks.call(own_trainer.train, 3, lora, f"{seed}")
        assert (first >= 2, losses, folders(f"{seed}")) == (True, expected, ["checkpoint-8"])


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "count", "length"),
    [(3, 2, {"max_steps": 8}), (None, 1, {"max_steps": -1, "num_train_epochs": 1.5})],
)
def test_a_finished_run_that_is_resumed_goes_on_only_if_it_is_made_longer(stage, count, length):
    def train(resume, changes):
        return ranks.call(own_trainer.train_to_the_end, stage, resume, changes, ranks=count)[0]

    finished = train(False, length)
    assert (train(True, length), folders()) == (finished, ["checkpoint-8"])
    assert (train(True, {"max_steps": 9})[0], folders()) == (9, ["checkpoint-9"])


@pytest.mark.ranks
def test_the_stock_trainer_with_an_attached_engine_loses_nothing_to_its_rotation():
    (expected,) = ranks.call(own_trainer.with_the_stock_trainer, 3, False)
    ranks.call(own_trainer.stock_trainer_with_attach, 4, exits=[-9])
    assert ranks.call(own_trainer.stock_trainer_with_attach) == [expected]


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "lora", "family"),
    [(3, False, "qwen3"), (3, True, "llama"), (1, False, "gemma2"), (None, False, "mixtral")],
)
def test_the_best_model_is_kept_saved_and_exported(stage, lora, family):
    import peft

    (expected,) = ranks.call(own_trainer.keep_the_best_and_save_it, stage, lora, family)
    assert folders() == ["checkpoint-4"]
    export.export("safetensors", Path("out"), Path("exported"))
    for folder in ("final", "exported"):
        if lora:
            loaded = peft.PeftModel.from_pretrained(own_trainer.model(family), folder)
        else:
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(own_trainer.logits(loaded), expected)
