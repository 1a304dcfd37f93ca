"""An attached engine answers as DeepSpeed's own does."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest

from shardbench.training.checkpointing.direct import store
from shardbench.training.checkpointing.direct.latest import DeepSpeedStore
from support import ranks, two_writers, user

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_random_saves_loads_and_kills_give_what_deepspeeds_writer_gives(stage):
    (found,) = ranks.call(two_writers.play, stage, range(10 * stage, 10 * stage + 4), 30)
    assert Counter(found)["a checkpoint"] >= 15


@pytest.mark.ranks
def test_a_tag_that_was_once_saved_apart_is_never_rotated_out():
    ranks.call(user.milestone_then_three_saves)
    tags = [entry.tag for entry in store.entries(Path("saves"))]
    assert tags == ["global_step4", "global_step2"]
    assert sorted(path.name for path in Path("saves").glob("global_step*")) == sorted(tags)
    assert Path("saves/latest").read_text() == "global_step4"


@pytest.mark.ranks
def test_a_caller_with_a_folder_for_each_save_may_delete_the_last_at_once():
    assert ranks.call(user.save_in_folders_of_their_own) == [[False, True, False]]


@pytest.mark.ranks
def test_client_states_that_differ_warn_on_fewer_ranks_and_are_all_there():
    ranks.call(user.save_own_client_state, ranks=2)
    ((first, every, warned),) = ranks.call(user.load_client_states)
    assert (first, every) == ({"rank": 0}, [{"rank": 0}, {"rank": 1}])
    assert "client_states" in warned


@pytest.mark.parametrize(("age", "tags"), [(-60, ["five"]), (60, [])])
def test_beside_a_checkpoint_of_the_first_format_the_later_save_counts(age, tags):
    root = Path(shutil.copytree(Path(__file__).with_name("format-1"), "saves"))
    (root / "global_step2").mkdir()
    (root / "global_step2/mp_rank_00_model_states.pt").touch()
    (root / "latest").write_text("global_step2")
    os.utime(root / "latest", (0, store.saved_at(store.entries(root)[0].path) / 1e9 + age))
    assert [entry.tag for entry in DeepSpeedStore(None).candidates(root, None)] == tags
