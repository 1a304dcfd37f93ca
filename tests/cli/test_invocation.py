"""What `shardbench run` hands to Snakemake, and how commands end when files fail them."""

import errno
import os
import resource
import sys
from pathlib import Path

import pytest

from shardbench import cli
from shardbench.cli import invocation
from shardbench.records.layout import read_plan
from shardbench.system.errors import InputError
from shardbench.workflow import status, tasks
from support.experiments import write
from support.results import made_up

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize(
    "line",
    [
        "x.yaml --workflow-profile p/config.yaml",
        "--workflow-profile p/config.yaml x.yaml",
        "--workflow-prof p/config.yaml x.yaml",
        "--workflow-profile=p/config.yaml x.yaml",
        "--profile p/config.yaml -n x.yaml",
        "-np x.yaml",
        "--cores 2 x.yaml",
        "--forcerun report x.yaml",
        "--default-resources a=1 b=c.yaml x.yaml",
        "--report-metadata about.yaml x.yaml",
    ],
)
def test_the_experiment_is_the_file_that_is_no_options_value(line):
    options = line.split()
    assert invocation._take_experiment(options) == Path("x.yaml")
    assert options == line.replace("x.yaml", "").split()


def test_two_experiments_are_refused():
    with pytest.raises(InputError, match=r"one experiment at a time, not a\.yaml and b\.yml"):
        invocation._take_experiment(["a.yaml", "-n", "b.yml"])


@pytest.fixture
def refusal(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["shardbench", *arguments])
        monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("Snakemake was started"))
        with pytest.raises(SystemExit, match="2"):
            cli.main()
        return capsys.readouterr()

    return call


@pytest.mark.parametrize("content", [b"", b'{"studies": {"a', b"[]", b'{"studies": 1}', b"\xff"])
def test_a_damaged_plan_is_a_sentence_and_hides_no_other_experiment(refusal, content):
    (made_up("name: first\nstudies: {a: }") / "plan.json").write_bytes(content)
    made_up("name: second\nstudies: {a: }")
    out, err = refusal("status")
    assert "second: 1 of 1 run(s) ended" in out
    assert err.startswith("error: results/reports/first/plan.json is damaged")


@pytest.fixture
def full_disk():
    """Returns a function after which no file can grow, as root is held to no permission."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def within(work):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            return work()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return within


def test_a_full_disk_ends_commands_and_rules_in_a_sentence(refusal, full_disk, capsys):
    report = made_up("studies: {a: {job: probe}}")
    write("studies: {a: {job: probe}}")
    for command in (["run", "experiment.yaml"], ["report"]):
        _, err = full_disk(lambda command=command: refusal(*command))
        assert err.startswith("error: cannot write")
        assert err.endswith("File too large\n")
    assert full_disk(lambda: tasks.main("report", str(report / ".built-0"), "log")) == 1
    assert capsys.readouterr().err.endswith(".parquet: File too large\n")


def test_read_only_results_end_in_a_sentence(refusal, monkeypatch):
    made_up("studies: {a: {job: probe}}")

    def read_only(path, *_, **__):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(Path, "mkdir", read_only)
    for command in (["run", "experiment.yaml", "--retry=ok"], ["report"]):
        _, err = refusal(*command)
        assert "Read-only file system. Work on a copy" in err
        assert err.count("\n") == 1


def test_status_says_why_jobs_wait():
    report = made_up("studies: {a: {repeats: 3}}")
    studies = read_plan(report)["studies"]
    for record in Path().glob("results/runs/*/run.parquet"):
        record.unlink()
    a, b, c = studies["a"]
    states = status.states(Path("results"), studies, dict.fromkeys((a, b, c), "PENDING"))
    text = status.describe("x", states, {a: "Priority", b: "PartitionTimeLimit", c: "Priority"})
    assert f"  2 queued ({a}, {c}): Priority\n  1 queued ({b}): PartitionTimeLimit" in text
