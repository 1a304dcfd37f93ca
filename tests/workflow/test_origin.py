"""An experiment file does not replace the report of another."""

import shutil
from pathlib import Path

import pytest

from shardbench.cli import invocation
from shardbench.experiment import plan
from shardbench.records.layout import PLAN_FILE, RESULTS, report_folder
from shardbench.system.errors import InputError
from shardbench.system.files import write_text
from shardbench.workflow import upkeep
from support.workflow import SHARDBENCH, SNAKEMAKE, call

FIRST, SECOND = Path("x.yaml"), Path("sub/x.yaml")


def experiment(path, study, heading="", steps=1):
    write_text(path, f"{heading}studies:\n  {study}: {{set: {{steps: {steps}}}}}\n")


def start(path):
    planned = plan.load(path)
    upkeep.check_origin(planned, path)
    upkeep.note_origin("x", path)
    write_text(
        report_folder(RESULTS, "x") / PLAN_FILE, planned.model_dump_json(include={"studies"})
    )


@pytest.fixture(autouse=True)
def _first_has_run(here):
    experiment(FIRST, "first")
    experiment(SECOND, "second")
    start(FIRST)


def test_another_file_of_the_same_name_is_refused(here):
    assert "`name:` of its own" in call(SHARDBENCH, "run", SECOND, expect=2)
    snakefile = invocation.workflow_root() / "Snakefile"
    output = call(SNAKEMAKE, "-n", "-s", snakefile, "--configfile", SECOND, expect=1)
    assert "`name:` of its own" in output


def test_a_copy_continues_the_report_only_with_one_of_its_runs():
    experiment(SECOND, "first", steps=2)
    with pytest.raises(InputError, match="would replace it"):
        start(SECOND)
    write_text(SECOND, FIRST.read_text() + "  more: {set: {steps: 2}}\n")
    start(SECOND)


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
def test_an_edited_file_keeps_its_report_wherever_the_project_goes(carry, monkeypatch):
    Path("old").mkdir()
    for path in (FIRST, SECOND.parent, RESULTS):
        shutil.move(path, "old")
    monkeypatch.chdir(carry("old", "new"))
    experiment(FIRST, "edited")
    start(FIRST.absolute())
    with pytest.raises(InputError, match="would replace it"):
        start(SECOND)


@pytest.mark.parametrize(
    "release",
    [
        FIRST.unlink,
        lambda: experiment(FIRST, "first", "name: other\n"),
        lambda: shutil.rmtree(report_folder(RESULTS, "x")),
    ],
)
def test_a_name_that_was_given_up_goes_to_the_next_file(release):
    release()
    start(SECOND)
    experiment(FIRST, "first")
    with pytest.raises(InputError, match="would replace it"):
        start(FIRST)
