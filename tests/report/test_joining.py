"""Reports of one experiment from two clusters have the same run ids, and must stay apart."""

import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardbench.analysis import joining
from shardbench.cli import app
from shardbench.report.charts import output
from shardbench.results import Report
from shardbench.system.errors import InputError
from support.data import save
from support.experiments import ROOT
from support.results import made_up

EXPERIMENT = "studies: {a: {grid: {engine: [deepspeed, fsdp2]}}, p: {job: probe}}"


@pytest.fixture
def sites(here, monkeypatch):
    """Drawing takes most of the time, and other tests cover it."""
    monkeypatch.setattr(output, "save", lambda _chart, _data, stem: save(f"{stem}.png", ""))
    alps = made_up(EXPERIMENT, lambda _: {"seconds": 1}, "alps/results", noise=0)
    without_probe = EXPERIMENT.replace(", p: {job: probe}", "")
    return alps, made_up(without_probe, lambda _: {"seconds": 3}, "lumi/results", noise=0)


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def test_the_source_is_an_axis_and_runs_keep_their_ids(sites):
    save("paper.yaml", "figures: {own: {y: step_seconds, where: {source: lumi}}}")
    assert report(*sites, "-o", "both").stdout == "both/index.html\n"
    assert report(*sites, "-o", "both", "--figures", "paper.yaml").exit_code == 0
    assert Path("both/figures/own.png").exists()
    both = Report("both")
    assert "own" in both.figure_names
    assert set(both.runs["run_id"]) == set(Report(sites[0]).runs["run_id"])
    assert both.steps.groupby("source")["seconds"].mean().to_dict() == {"alps": 1, "lumi": 3}
    (axes,) = both.figure("a-step-time").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["alps", "lumi"]
    assert sorted(bar.get_width() for bar in axes.patches) == [1, 1, 3, 3]
    probed = both._charts["a-throughput"].panels[1].ceilings["probed matrix product"]
    assert probed == [700, 700, None, None]
    assert "lumi, fsdp2" in Path("both/index.html").read_text()


def test_what_would_lose_or_mix_runs_is_refused(sites):
    alps, lumi = sites
    other = made_up("studies: {a: {job: probe}}", results="other/results")
    report(alps, lumi, "-o", "both")
    before = {path: path.read_bytes() for path in Path().rglob("*.parquet")}
    for arguments, message in [
        ((alps, lumi, "-o", alps), "one of the reports to join"),
        ((alps, lumi, "-o", other), "tables that were not joined there"),
        ((alps, alps, "-o", "new"), "named twice"),
        ((alps, other, "-o", "new"), "the study a has the job train in one report and probe"),
    ]:
        with pytest.raises(InputError, match=message):
            report(*arguments)
    with pytest.raises(InputError, match="two of the reports hold the runs of the source alps"):
        joining.write({"alps": alps, "both": Path("both")}, Path("new"))
    assert {path: path.read_bytes() for path in Path().rglob("*.parquet")} == before


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("second", ["other studies", "other cluster", "same name", "no tables"])
def test_a_second_report_does_not_take_the_place_of_the_first(sites, second):
    alps, _ = sites
    save("paper/figures/mine.pdf", "mine")
    report(alps, "-o", "paper")
    if second == "other cluster":  # with the same studies and ids
        other = made_up(EXPERIMENT, lambda _: {"seconds": 2}, "other/results")
    else:
        results = "alps/results" if second == "same name" else "other/results"
        other = made_up("studies: {b: {}}", results=results)
    if second == "no tables":
        for table in Path("paper").glob("*.parquet"):
            table.unlink()
    before = files_in("paper")
    with pytest.raises(InputError, match="paper holds another report"):
        report(other, "-o", "paper")
    assert files_in("paper") == before


def test_a_report_may_be_drawn_there_again_or_joined_with_another(sites):
    alps, lumi = sites
    report(alps, "-o", "paper")
    made_up(EXPERIMENT, lambda _: {"seconds": 2}, "alps/results", noise=0)
    report(alps, "-o", "paper")
    assert set(Report("paper").steps["seconds"]) == {2}
    before = set(files_in("paper"))
    moved = Path("alps").rename("daint") / alps.relative_to("alps")
    report(moved, lumi, "-o", "paper")
    assert set(Report("paper").steps["seconds"]) == {2, 3}
    assert before <= set(files_in("paper"))
    with pytest.raises(InputError, match="paper holds another report"):
        report(moved, "-o", "paper")


def test_the_examples_for_a_paper_name_only_what_exists(sites):
    save(
        "manual.yaml",
        re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/reports.md").read_text(), re.DOTALL)[1],
    )
    for file in ("manual.yaml", ROOT / "examples/paper.yaml"):
        result = report(ROOT / "results/reference/network", "-o", "paper", "--figures", file)
        assert (result.stdout, result.stderr) == ("paper/index.html\n", "")
