"""Replacing the model in a folder."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from shardbench.system import model_folder

pytestmark = pytest.mark.usefixtures("here")
ONE_FILE = ["config.json", "model.safetensors"]
SHARDS = [
    "config.json",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
]
ADAPTERS = ["adapter_model.safetensors", "second/adapter_model.safetensors"]
OTHERS = ["checkpoint-2/model.safetensors", "log.txt", "model.fp16.safetensors"]
CHANGES = ("mkdir", "rmdir", "link", "symlink", "replace", "unlink", "fsync")


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(names, text, folder="model"):
    with model_folder.replacing(folder) as staged:
        write(staged, names, text)


def contents(folder=Path("model")):
    files = [file for file in folder.rglob("*") if file.is_file() and ".saving" not in file.parts]
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def is_tidy():
    links = [path for path in Path("model").rglob("*") if path.is_symlink()]
    return not links and not Path("model/.saving").exists()


def with_others(names, text):
    return dict.fromkeys(OTHERS, "other") | dict.fromkeys(names, text)


@pytest.mark.parametrize(
    ("old", "new"), [(ONE_FILE, SHARDS), (SHARDS, ONE_FILE), (SHARDS, SHARDS), (ADAPTERS, ADAPTERS)]
)
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(old, new, monkeypatch):
    """A copy of the folder before each change to the disk is what a kill would leave."""
    write(Path("model"), OTHERS, "other")
    write(Path("model"), old, "old")
    numbers, is_copying = itertools.count(), []

    def copying_first(change):
        def call(*arguments, **keywords):
            if not is_copying:
                is_copying.append(True)
                shutil.copytree("model", f"killed-{next(numbers):03}", symlinks=True)
                is_copying.clear()
            return change(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for name in CHANGES:
            patch.setattr(os, name, copying_first(getattr(os, name)))
        save(new, "new")
    assert (contents(), is_tidy()) == (with_others(new, "new"), True)

    left = []
    for killed in sorted(Path().glob("killed-*")):
        shutil.rmtree("model")
        killed.rename("model")
        left.append(contents())
        save(["tokenizer.json"], "later")
        assert (contents(), is_tidy()) == (left[-1] | {"tokenizer.json": "later"}, True)
    stages = [state for state, _ in itertools.groupby(left)]
    assert stages == [with_others(old, "old"), with_others(new, "new")]


def test_a_save_that_fails_changes_nothing():
    def fail(folder):
        with model_folder.replacing(folder) as staged:
            write(staged, ONE_FILE, "new")
            raise OSError("the disk is full")

    write(Path("model"), SHARDS, "old")
    for folder in ("model", "new/model"):
        with pytest.raises(OSError, match="full"):
            fail(folder)
    assert (contents(), is_tidy()) == (dict.fromkeys(SHARDS, "old"), True)
    assert not Path("new").exists()


def test_files_that_the_old_model_links_to_stay_as_they_are():
    write(Path(), ["blob"], "old")
    Path("model").mkdir()
    Path("model/model.safetensors").symlink_to("../blob")
    save(ONE_FILE, "new")
    assert (contents(), Path("blob").read_text()) == (dict.fromkeys(ONE_FILE, "new"), "old")


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_it_saves_on_a_file_system_without_links(missing, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "no links")

    write(Path("model"), ONE_FILE, "old")
    monkeypatch.setattr(os, missing, refuse)
    save(SHARDS, "new")
    assert (contents(), is_tidy()) == (dict.fromkeys(SHARDS, "new"), True)


@pytest.mark.parametrize("folder", ["log", "log/model"])
def test_a_file_is_refused(folder):
    Path("log").write_text("a log")
    with pytest.raises(NotADirectoryError, match="log is a file"):
        save(ONE_FILE, "new", folder)
    assert Path("log").read_text() == "a log"
