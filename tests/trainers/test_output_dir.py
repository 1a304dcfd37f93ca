"""Which of a Trainer's folders are resumed from, replaced and deleted."""

import os
import shutil
from pathlib import Path

import pytest

from shardbench.training.trainers import output_dir

pytestmark = pytest.mark.usefixtures("here")
OUT = Path("out")


def names():
    return sorted(os.listdir(OUT))


def fill(folder, text="{}"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "trainer_state.json").write_text(text)
    return folder


def killed(step, is_written=False):
    folder = OUT / f"checkpoint-{step}"
    output_dir.mark(folder)
    fill(folder, "{}" if is_written else "{")
    output_dir.stamp_the_mark(folder)
    return folder


def save(step, limit=None, best=None):
    folder = killed(step, is_written=True)
    output_dir.unmark(folder)
    output_dir.rotate(folder, limit, best and str(best))
    return folder


def restored_under_its_mark(step):
    output_dir.mark(OUT / f"checkpoint-{step}")
    return fill(OUT / f"checkpoint-{step}")


def test_an_unfinished_folder_is_never_resumed_from_and_goes_only_after_a_newer_one():
    with pytest.raises(ValueError, match="No valid checkpoint"):
        output_dir.to_resume_from(None, OUT)
    killed(2, is_written=True)
    assert output_dir.to_resume_from(None, OUT)[0] is None
    whole = save(2)
    (OUT / "my notes").mkdir()
    unfinished = killed(10)
    for asked in (None, unfinished):
        assert output_dir.to_resume_from(asked, OUT) == (whole, [f"{unfinished} was not finished"])
    save(4)
    assert names() == ["checkpoint-2", "checkpoint-4", "my notes"]


def test_a_complete_checkpoint_with_a_stale_mark_is_kept():
    complete = restored_under_its_mark(4)
    assert output_dir.to_resume_from(None, OUT)[0] == complete
    older = fill(OUT / "checkpoint-2")
    folder, (reason,) = output_dir.to_resume_from(None, OUT)
    assert (folder, ".checkpoint-4.unfinished" in reason) == (older, True)
    save(3)
    assert names() == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]


def test_a_newer_folder_without_its_state_is_named_and_never_means_a_new_start():
    whole, broken = save(2), save(4)
    (broken / "trainer_state.json").unlink()
    assert output_dir.to_resume_from(None, OUT) == (whole, [f"{broken} has no trainer_state.json"])
    shutil.rmtree(whole)
    killed(6)
    with pytest.raises(ValueError, match="checkpoint-4 has no trainer_state"):
        output_dir.to_resume_from(None, OUT)


def test_the_rotation_keeps_the_newest_the_best_and_peoples_copies():
    fill(OUT / "checkpoint-100")  # of an earlier run, at the same time by a coarse clock
    fill(OUT / "checkpoint-100-copy")
    best = save(2, limit=1)
    save(4, limit=2, best=best)
    save(6, limit=2, best=best)
    assert names() == ["checkpoint-100-copy", "checkpoint-2", "checkpoint-6"]


def test_without_an_exchange_a_kill_between_two_renames_is_undone(monkeypatch):
    folder = save(2)
    output_dir.begin_replacement(folder)
    fill(output_dir.replacement_of(folder), "[]")
    rename = Path.rename

    def die_at_the_second(path, target):
        if target == folder:
            raise KeyboardInterrupt
        rename(path, target)

    monkeypatch.setattr(output_dir, "exchange", lambda *_: False)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", die_at_the_second)
        with pytest.raises(KeyboardInterrupt):
            output_dir.replace(folder)
    output_dir.recover(OUT)
    assert (folder / "trainer_state.json").read_text() == "{}"
    output_dir.replace(folder)
    output_dir.rotate(folder, None, None)
    assert ((folder / "trainer_state.json").read_text(), names()) == ("[]", ["checkpoint-2"])
