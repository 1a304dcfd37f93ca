"""A report can be published: it holds no training text and no secret."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from shardbench.analysis import privacy, tables
from shardbench.analysis.cells import cells
from shardbench.records import parquet
from shardbench.report import build, trackers
from shardbench.report.charts import output
from shardbench.system import secrets
from shardbench.workflow import verdict
from support.data import save
from support.experiments import MEASURED, ROOT
from support.results import made_up, run_folders

TEXT = "CANARY has a rash"
ENV = {"HF_TOKEN": "CANARY-one", "DATABASE": "db://me:CANARY-two@host/x", "NCCL_ALGO": "Ring,Tree"}
STUDIES = {
    "a": {"set": {"env": ENV}, "grid": {"env.ANY_NAME": ["CANARY-three", "CANARY-four"]}},
    "b": {"grid": {"label": [f"https://me:CANARY-{word}@host" for word in ("five", "six")]}},
    "c": {"set": {"env": ENV, "seed": 1}},
}
EXPERIMENT = json.dumps({"studies": STUDIES, "appearance": {"names": {"HF_TOKEN=CANARY-one": ""}}})
READ = {"read_format": "CSV", "read_rows": 1, "unusable_rows": 0, "read_tokens": 9}


def outcome(run):
    """As the release recorded it."""
    columns = READ | {"first_sample": TEXT, "eval_first_sample": TEXT}
    if run.settings.seed:
        columns |= {"status": "failed", "reason": "OSError: me has no password CANARY-two"}
    return columns


def leaks(folder):
    found = []
    for path in Path(folder).rglob("*.*"):
        content = path.read_bytes()
        if path.suffix == ".parquet":
            table = pq.read_table(path)
            content = f"{table.to_pylist()} {table.schema.metadata}".encode()
        if b"CANARY" in content:
            found.append(path.name)
    return sorted(found)


@pytest.fixture
def report(here, monkeypatch):
    """Drawing takes most of the time, so a figure is only its numbers and its labels."""

    def save_as_text(chart, data, stem):
        save(f"{stem}.png", "")
        save(f"{stem}.csv", f"{data} {chart}")

    monkeypatch.setattr(output, "save", save_as_text)
    monkeypatch.setenv("XDG_CACHE_HOME", str(here / "cache"))
    return made_up(EXPERIMENT, outcome)


@pytest.fixture
def old_report(report, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(privacy, "public", lambda runs: runs)
        patch.setattr(secrets, "hide", lambda text, _values=(): text)
        build.from_runs(report)
    save(report / "verdict.log", TEXT)
    (report / "plan.json").unlink()
    assert {"index.html", "runs.parquet", "verdict.log", "a-loss.csv"} <= set(leaks(report))
    return report


def test_nothing_private_reaches_the_report_or_a_tracker(report, monkeypatch):
    save(report / "verdict.log", TEXT)
    build.from_runs(report)
    assert "no password CANARY-two" in verdict.summary(report)[1]  # for the terminal
    sent = []
    monkeypatch.setitem(trackers.TRACKERS, "wandb", lambda _folder, run, _curve: sent.append(run))
    assert trackers.export(report, "wandb") == 5
    assert "CANARY" not in str(sent)
    assert leaks(report) == ["plan.json"]  # which is this test's own

    studies = tables.read(report).studies()
    assert [len(cells(studies[name])) for name in "ab"] == [2, 2]
    assert "NCCL_ALGO=Ring,Tree" in (report / "index.html").read_text()
    assert run_folders(report)[0].read_run().settings.env["HF_TOKEN"] == "CANARY-one"


def test_a_copy_or_a_join_of_an_old_report_leaves_it_out(old_report):
    before = (old_report / "runs.parquet").read_bytes()
    shutil.copytree(old_report, "other")
    build.from_reports({None: old_report}, Path("paper"), lambda found: found)
    build.from_reports({"x": old_report, "y": Path("other")}, Path("both"), lambda found: found)
    assert leaks("paper") == leaks("both") == []
    assert tables.read(Path("paper")).runs == tables.read(old_report).runs
    assert (old_report / "runs.parquet").read_bytes() == before


def test_redrawing_an_old_report_moves_it_to_a_private_place(old_report, capsys):
    before, read = (old_report / "runs.parquet").read_bytes(), tables.read(old_report)
    build.from_tables(old_report)
    assert leaks(old_report) == []
    assert tables.read(old_report).runs == read.runs
    (kept,) = Path("cache").absolute().rglob("runs.parquet")
    assert kept.read_bytes() == before
    assert str(kept.parent) in capsys.readouterr().err
    build.from_tables(old_report)
    assert len(list(Path("cache").rglob("runs.parquet"))) == 1


@pytest.mark.parametrize(
    ("reason", "shown"),
    [
        (
            "its data could not be tokenised: a.csv: the label 'CANARY' is neither 0 nor 1",
            "its data could not be tokenised: its log in results/cache says why",
        ),
        (
            "/m.py, line 7 (`login('CANARY')`): ValueError: bad sample CANARY has a rash",
            "/m.py, line 7: ValueError",
        ),
        ("ValueError: no 'CANARY has a rash' in 'layers.0'", "ValueError: no '...' in 'layers.0'"),
        ("IndexError: tensor([[67, 65, 78]]) is too long", "IndexError: tensor(...) is too long"),
        ("OSError: inherited-CANARY is refused", "OSError: <hidden> is refused"),
        ("OSError: cut short at CANARY-o", "OSError: cut short at <hidden>"),
        ("OSError: s3://id:CAN/ARY@bucket/a", "OSError: s3://<hidden>@bucket/a"),
        ("OSError: http://a/b?x=1&sig=CANARY&y=2", "OSError: http://a/b?x=1&sig=<hidden>&y=2"),
        ("OSError: sent Bearer CANARY.CANARY", "OSError: sent Bearer <hidden>"),
        (f"OSError: hf_{'CANARY' * 6} expired", "OSError: <hidden> expired"),
        ("the ranks' launcher exited with code 1", "the ranks' launcher exited with code 1"),
    ],
)
def test_a_failures_cause_keeps_only_what_is_not_private(monkeypatch, reason, shown):
    monkeypatch.setenv("WANDB_API_KEY", "inherited-CANARY")
    row = READ | {"status": "failed", "reason": reason, "env": json.dumps(ENV)}
    once = privacy.public(parquet.from_rows("runs", [row]))
    assert once["reason"].to_pylist() == [shown]
    assert privacy.public(once).equals(once)


def test_variables_in_a_scripts_interpreter_follow_the_rule_of_env():
    row = {"python": "env OMP_PLACES=threads MINE=CANARY 'TWO=a CANARY' python"}
    once = privacy.public(parquet.from_rows("runs", [row]))
    (shown,) = once["python"].to_pylist()
    assert ("CANARY" in shown, "OMP_PLACES=threads" in shown) == (False, True)
    assert privacy.public(once).equals(once)


def test_a_variable_is_shown_only_if_it_is_known_to_be_harmless():
    harmless = {"PYTORCH_ALLOC_CONF": "expandable_segments:True", "MY_KERNEL": "fast"}
    harmless |= {"TOKENIZERS_PARALLELISM": "false", "NCCL_SOCKET_IFNAME": "^docker0,lo"}
    private = {"MINE": "swordfish", "DB_PASS": "abc", "NCCL_PLUGIN_KEY": "abcdefgh"}
    private |= {"TORCH_MIRROR": "https://me:word@host", "CUDA_LICENCE": "a1b2c3d4e5" * 3}
    assert secrets.private_variables(harmless | private) == private


@pytest.mark.parametrize(
    "path",
    sorted([*ROOT.glob("results/reference/*/runs.parquet"), *MEASURED.glob("*/runs.parquet")]),
)
def test_the_reference_results_hold_nothing_private(path):
    runs = parquet.read(path, "runs")
    assert privacy.public(runs).select(privacy.COLUMNS).equals(runs.select(privacy.COLUMNS))
