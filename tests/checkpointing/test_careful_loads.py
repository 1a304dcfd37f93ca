"""A load changes nothing unless it succeeds, and passes over nothing in silence."""

import contextlib
import gc
import os
import shutil
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from shardbench.direct import CheckpointError, Saver
from shardbench.system.errors import InputError
from shardbench.training.checkpointing import optimizers
from shardbench.training.checkpointing.direct import reader, store
from shardbench.training.checkpointing.direct.saver import TorchCheckpointer, check_model
from shardbench.training.export import export
from support import own_trainer
from support.drawn_saves import Training, assert_equal
from support.experiments import one_run

pytestmark = pytest.mark.usefixtures("here")
ROOT = Path("saves")
NEWEST = ROOT / "00000004-step-400.direct"


def training(kind=torch.optim.AdamW, seed=0):
    made = Training(kind, torch.float32, seed, layers=2)
    made.step(0)
    return made


@pytest.fixture
def saver(here):
    with training().saver() as saver:
        for step in (100, 200, 300, 400):
            saver.save(ROOT, step)
        saver.wait()
        yield saver


@contextlib.contextmanager
def unreadable(folders):
    """Permissions would not stop root."""
    listdir, read_bytes = os.listdir, Path.read_bytes
    denied = {folder.absolute() for folder in folders}

    def unless_denied(function, path):
        if denied & {Path(path).absolute(), Path(path).absolute().parent}:
            raise PermissionError(13, "Permission denied", str(path))
        return function(path)

    with (
        mock.patch("os.listdir", lambda path: unless_denied(listdir, path)),
        mock.patch.object(Path, "read_bytes", lambda path: unless_denied(read_bytes, path)),
    ):
        yield


def test_nothing_is_deleted_by_default(saver):
    (ROOT / "rank-0.json").write_text("a log")
    assert [saver.load(ROOT, step)["step"] for step in (100, 400)] == [100, 400]


def test_a_copy_or_a_link_loads_under_its_own_name(saver, capsys):
    shutil.copytree(NEWEST, ROOT / "best")
    (ROOT / "last").symlink_to(NEWEST.absolute())
    for folder in (ROOT / "best", ROOT / "last", ROOT):
        assert saver.load(folder) == saver.load(folder, 400) == {"step": 400}
    assert not capsys.readouterr().err
    with pytest.raises(CheckpointError, match="no checkpoint of step 300"):
        saver.load(ROOT / "best", 300)


def test_a_newer_one_under_another_name_is_mentioned(saver, capsys):
    os.utime(next(NEWEST.rename(ROOT / "best").glob("rank-*")), (2e9, 2e9))
    assert saver.load(ROOT) == {"step": 300}
    assert "best is passed over" in capsys.readouterr().err
    for entry in store.entries(ROOT):
        shutil.rmtree(entry.path)
    with pytest.raises(CheckpointError, match="such as saves/best"):
        saver.load(ROOT)


def only_the_manifest(folder):
    for file in folder.glob("rank-*"):
        file.unlink()


def emptied(folder):
    shutil.rmtree(folder)
    folder.mkdir()


def a_dead_link(folder):
    shutil.rmtree(folder)
    folder.symlink_to("unmounted")


@pytest.mark.parametrize("ruin", [only_the_manifest, emptied, a_dead_link])
def test_what_is_left_of_a_checkpoint_is_reported(saver, ruin, capsys):
    newest, *older = store.entries(ROOT)
    ruin(newest.path)
    assert saver.load(ROOT) == {"step": 300}
    assert f"{NEWEST} is damaged" in capsys.readouterr().err
    for entry in older:
        ruin(entry.path)
    with pytest.raises(CheckpointError, match="No older one"):
        saver.load(ROOT)


def test_an_unreadable_one_is_reported_and_never_rotated_out(saver, capsys):
    with unreadable([NEWEST]):
        assert saver.load(ROOT) == {"step": 300}
        with training().saver(keep=1) as rotating:
            rotating.save(ROOT, 500)
    assert "Permission denied" in capsys.readouterr().err
    assert [entry.tag for entry in store.entries(ROOT)] == ["step-500", "step-400"]
    for folders in (list(ROOT.iterdir()), [ROOT]):
        with unreadable(folders), pytest.raises(CheckpointError, match="Permission denied"):
            saver.load(ROOT)


def test_a_damaged_one_takes_no_whole_ones_place_in_the_rotation(saver):
    (NEWEST / "manifest.json").write_text("")
    with training().saver(keep=2) as rotating:
        rotating.save(ROOT, 500)
    assert saver.load(ROOT, 300) == {"step": 300}


def test_a_folder_behind_a_dead_link_is_not_taken_for_empty(saver):
    Path("scratch").symlink_to("unmounted")
    with pytest.raises(CheckpointError, match="a link to unmounted"):
        saver.load("scratch/run")


def test_another_writers_files_are_mentioned(saver, capsys):
    Path("step-5.pt").touch()
    shutil.rmtree(ROOT)
    assert saver.load(".") is None
    assert "passes over step-5.pt" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://b/run"), "cache::hdfs://b/run"])
def test_a_url_is_never_a_folder(saver, url):
    for call in (
        lambda: saver.save(url, 5),
        lambda: saver.load(url),
        lambda: export("safetensors", ROOT, Path(url)),
        lambda: export("safetensors", Path(url), Path("out")),
    ):
        with pytest.raises(CheckpointError, match=r"://b.*/run is a URL"):
            call()
    assert os.listdir() == ["saves"]
    with pytest.raises(InputError, match="is a URL"):
        one_run("checkpoint", checkpoint_dir=str(url))


def coupled_adam(parameters, lr):
    return torch.optim.Adam(parameters, lr, weight_decay=0.01)


@pytest.mark.parametrize("is_named", [True, False], ids=["today's", "the first release's"])
@pytest.mark.parametrize("kind", [torch.optim.RAdam, torch.optim.Adamax, torch.optim.NAdam])
def test_adamws_relatives_are_other_optimizers(kind, is_named):
    with training().saver() as saver:
        source = saver._checkpointer.source
        header = {k: v for k, v in source.header().items() if is_named or k != "optimizer"}
        with mock.patch.object(source, "header", return_value=header):
            saver.save(ROOT, 1)
    other = training(kind, seed=1)
    before = other.state()
    with pytest.raises(CheckpointError, match="another kind of optimizer"):
        other.saver().load(ROOT)
    assert_equal(other.state(), before)


def test_adam_differs_from_adamw_only_in_its_decay():
    kinds = (torch.optim.AdamW, torch.optim.Adam, coupled_adam)
    found = [optimizers.algorithm(training(kind).optimizer) for kind in kinds]
    assert found == ["AdamW", "AdamW", "Adam"]


class Choosy(torch.optim.lr_scheduler.ExponentialLR):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        assert self.gamma == 0.5, "another gamma"


@pytest.mark.usefixtures("saver")
def test_a_scheduler_that_refuses_its_state_leaves_everything_as_it_was():
    other = training(seed=1)
    other.step(1)
    other.scheduler = Choosy(other.optimizer, 0.5)
    before = other.state()
    with pytest.raises(CheckpointError, match="another gamma"):
        other.saver().load(ROOT)
    assert_equal(other.state(), before)


def test_damage_in_the_last_chunk_of_more_than_memory_holds_changes_nothing():
    model = nn.Linear(1024, 1024, bias=False)
    with Saver(model, torch.optim.SGD(model.parameters()), memory="1MiB") as saver:
        saver.save(ROOT, 1)
        saver.wait()
        with next(ROOT.glob("*/rank-0.7.data")).open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"oops")
        model.weight.data.fill_(7)
        with pytest.raises(CheckpointError, match="fails its checksum"):
            saver.load(ROOT)
    assert (model.weight == 7).all()


def adapter(seed=0, dtype=torch.float32, targets=("q_proj", "v_proj")):
    model = own_trainer.with_lora(
        own_trainer.model(seed=seed).to(dtype), target_modules=list(targets)
    )
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    return model, TorchCheckpointer(model, optimizer, None, None, 1 << 20)


def test_an_adapter_loads_only_on_its_own_base_and_layers():
    _, writer = adapter()
    writer.save(ROOT, "adapter", {}, with_frozen=False)
    writer.close()
    for options, message in (
        ({"seed": 1}, "another base model"),
        ({"targets": ["q_proj"]}, "this one has no .*v_proj"),
        ({"targets": ["q_proj", "k_proj", "v_proj"]}, "it has no .*k_proj"),
    ):
        model, writer = adapter(**options)
        before = own_trainer.logits(model)
        with pytest.raises(CheckpointError, match=message):
            check_model(model, ROOT)
        with pytest.raises(CheckpointError, match=message):
            writer.load(ROOT, strict=False)
        assert torch.equal(own_trainer.logits(model), before)
    model, writer = adapter(dtype=torch.bfloat16)  # the same base, rounded
    check_model(model, ROOT)
    assert writer.load(ROOT, strict=False)


@pytest.mark.parametrize("ending", ["closed", "dropped", "dropped while it saves"])
def test_a_saver_lets_go_of_its_model_and_threads(ending):
    gc.collect()
    before = set(threading.enumerate())
    own = training()
    own.model.saver = saver = own.saver()
    saver.save(ROOT, 1)
    if ending == "closed":
        saver.close()
        saver.close()
        assert set(threading.enumerate()) <= before
        own.step(1)
    elif ending == "dropped":
        saver.wait()
    model, last = weakref.ref(own.model), saver._checkpointer.last
    del own, saver
    last.ended.wait()
    gc.collect()
    assert model() is None
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
    assert training().saver().load(ROOT) == {"step": 1}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_another_dtype_is_cast_as_torch_casts_it(dtypes, steps, monkeypatch):
    monkeypatch.setattr(reader, "_CAST_AT_ONCE", 20)
    saved = Training(torch.optim.AdamW, dtypes[0], 0)
    ours, theirs = (Training(torch.optim.AdamW, dtypes[1], 1) for _ in range(2))
    for own in [saved, *[ours] * steps]:
        own.step(0)
    with saved.saver() as saver:
        saver.save(ROOT, 1)
    ours.saver().load(ROOT)
    for part, state in zip(theirs.parts(), saved.state(), strict=True):
        part.load_state_dict(state)
    assert_equal(ours.state(), theirs.state())


def test_a_step_that_is_saved_again_keeps_a_users_files(saver):
    (NEWEST / "plots").mkdir()
    for name in ("notes.txt", "plots/loss.svg"):
        (NEWEST / name).write_text(name)
    saver.save(ROOT, 400, again=True)
    assert saver.load(ROOT) == {"step": 400, "again": True}
    (folder,) = ROOT.glob("*-step-400.direct")
    for name in ("notes.txt", "plots/loss.svg"):
        assert (folder / name).read_text() == name
