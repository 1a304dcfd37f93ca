"""What goes into an export's folder, and which folders it takes."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from shardbench.direct import CheckpointError, Saver
from shardbench.training import export
from shardbench.training.checkpointing.direct import placeholder
from support import own_trainer

OWN = {"config.json", "generation_config.json", "model.safetensors"}
PRIVATE = ("wandb_config.json", "tokenizer.py", "vocab.secret", "ema.safetensors", "config.json")
RUN = Path("run")


@pytest.fixture(autouse=True)
def saved(here):
    model = own_trainer.model()
    with Saver(model, torch.optim.AdamW(model.parameters())) as saver:
        saver.save(RUN, 1)
    return model


def test_nothing_beside_a_checkpoint_is_copied_and_anyone_may_read_the_weights():
    for name in (*PRIVATE, "tokenizer.json"):
        (RUN / name).write_text("a key")
    export.export("safetensors", RUN, Path("public"))
    files = list(Path("public").iterdir())
    assert {file.name for file in files} == OWN
    assert not any(b"a key" in file.read_bytes() for file in files)
    assert {file.stat().st_mode for file in files} == {(RUN / "config.json").stat().st_mode}


def test_of_a_trainers_folder_only_the_models_files_are_copied(saved):
    for name in (*PRIVATE, "tokenizer.json", "trainer_state.json"):
        (RUN / name).write_text("{}")
    saved.save_pretrained(RUN)
    placeholder.write(RUN)
    export.export("safetensors", RUN, Path("public"))
    assert set(os.listdir("public")) == OWN | {"tokenizer.json"}


@pytest.mark.parametrize("target", ["../link", ".", "../dead link"])
def test_a_link_or_the_working_folder_can_be_the_target(target, monkeypatch):
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    Path("dead link").symlink_to("new")
    monkeypatch.chdir("empty")
    export.export("safetensors", ".." / RUN, Path(target))
    assert set(os.listdir(target)) == OWN


def test_the_same_export_may_be_asked_for_again_and_no_other_replaces_it(saved):
    for _ in range(2):
        export.export("safetensors", RUN, Path("public"))
    assert set(os.listdir("public")) == OWN
    Path("public/config.json").write_text("edited")
    with pytest.raises(CheckpointError, match="exists already"):
        export.export("safetensors", RUN, Path("public"))
    assert Path("public/config.json").read_text() == "edited"


def test_a_bad_target_is_refused_before_any_tensor_is_read():
    Path("file").touch()
    before = os.listdir()
    with mock.patch.object(export.Checkpoint, "tensors", side_effect=AssertionError):
        for target, message in (("file", "exists"), ("run", "exists"), ("file/in", "is a file")):
            with pytest.raises((CheckpointError, OSError), match=message):
                export.export("safetensors", RUN, Path(target))
        with (
            mock.patch("shutil.disk_usage", return_value=shutil.disk_usage(".")._replace(free=9)),
            pytest.raises(CheckpointError, match="No space left"),
        ):
            export.export("safetensors", RUN, Path("new"))
    assert os.listdir() == before
