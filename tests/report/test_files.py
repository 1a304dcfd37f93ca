"""A report's files: the same bytes each time, and users' text as text."""

import csv
import errno
import html
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardbench.experiment.sections import DeclaredFigure
from shardbench.report import build
from shardbench.report.charts import output
from shardbench.system.errors import InputError
from support.results import made_up
from support.workflow import call

ODD = "=<script>alert(1)</script> $\\bad{ 50% _a&b"
EXPERIMENT = json.dumps(
    {"studies": {"a b": {"grid": {"label": [ODD, "_x"]}}}, "figures": {"own": {"y": "mfu"}}}
)


def contents(report):
    made = [report / "index.html", *(report / "figures").iterdir()]
    return {path.name: path.read_bytes() for path in made}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("report"))
        folder = made_up(
            EXPERIMENT, lambda run: {"seconds": 1 if run.settings.label == ODD else 0.03}
        ).absolute()
    build.from_tables(folder)
    return folder


def test_the_tables_alone_give_the_same_bytes_without_torch(report, here):
    copy = Path(report.name)
    copy.mkdir()
    for table in report.glob("*.parquet"):
        shutil.copy(table, copy)
    Path("matplotlibrc").write_text("font.size: 30")
    code = "import sys; sys.modules['torch'] = None; from shardbench.cli import main; main()"
    call(sys.executable, "-c", code, "report", copy, PYTHONHASHSEED="7", TZ="Asia/Tokyo")
    assert contents(copy) == contents(report)
    endings = {name.removeprefix("own") for name in contents(copy) if name.startswith("own")}
    assert endings == {".pdf", "-1col.pdf", ".png", ".svg", ".csv", ".tex"}


@pytest.fixture
def paper(here):
    """A user's folder with a report's tables in it."""
    report = made_up("studies: {a: {job: probe}}")
    for table in report.glob("*.parquet"):
        shutil.copy(table, here)
    Path("figures").mkdir()
    return Path()


def test_only_our_own_files_are_replaced(paper):
    theirs = [Path("index.html"), Path("figures/plot.pdf"), Path("figures/a-mine.csv")]
    for path in theirs:
        path.write_text("mine")
    declared = {"my figure": DeclaredFigure(y="host_bytes")}
    assert build.from_tables(paper, partial(replace, figures=declared)) == Path("shardbench.html")
    assert len(list(Path("figures").glob("my figure*"))) == 6
    build.from_tables(paper)
    assert not list(Path("figures").glob("my figure*"))
    assert Path("figures/a-link-bandwidth.pdf").exists()
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_an_svg_that_the_old_page_does_not_link_to_is_the_users(paper):
    page = build.from_tables(paper)
    page.write_text(page.read_text().replace('.svg"', '.pdf"'))  # as the first release wrote it
    Path("figures/a-link-bandwidth.svg").write_text("mine")
    with pytest.raises(InputError, match=r"a-link-bandwidth\.svg is in the way"):
        build.from_tables(paper)


def test_a_users_file_with_a_figures_name_is_kept(paper):
    Path("figures/a-link-bandwidth.tex").write_text("mine")
    before = set(Path().rglob("*"))
    with pytest.raises(InputError, match=r"a-link-bandwidth\.tex is in the way"):
        build.from_tables(paper)
    assert set(Path().rglob("*")) == before
    assert Path("figures/a-link-bandwidth.tex").read_text() == "mine"


def test_the_old_report_outlasts_a_new_one_that_fills_the_disk(report, here, monkeypatch):
    shutil.copytree(report.parents[1], "results")
    copy = Path("results/reports", report.name)
    before = {path: path.read_bytes() for path in copy.rglob("*.*")}
    next(Path("results/runs").glob("*/steps.parquet")).unlink()  # so that the tables would change

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(output, "save", full)
    with pytest.raises(OSError, match="No space"):
        build.from_runs(copy)
    assert {path: path.read_bytes() for path in copy.rglob("*.*")} == before


def test_pdfs_have_a_columns_width_and_their_fonts(report):
    for ending, points in ((".pdf", b"504"), ("-1col.pdf", b"244.8")):
        pdf = (report / f"figures/a b-loss{ending}").read_bytes()
        assert re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1] == points
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf


def test_users_text_stays_text(report):
    page = (report / "index.html").read_text()
    assert (page.count("<script>"), html.escape(ODD) in page) == (1, True)
    assert re.findall(r'<h2 id="(\w+)', page) == [
        "findings",
        "figures",
        "runs",
        "failures",
        "data",
        "provenance",
        "reproduction",
    ]
    assert set(re.findall(r'src="(\w+:)', page)) == {"data:"}
    first, second = csv.DictReader((report / "figures/a b-throughput.csv").read_text().splitlines())
    assert (first["label"], second["label"]) == (f"'{ODD}", "_x")
    assert r"\$\textbackslash{}bad\{ 50\% \_a\&b & " in (report / "figures/own.tex").read_text()


@given(st.text())
def test_latex_has_no_command_but_its_escapes(text):
    bare = re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]|\{[*[]?\}", "", output.escape(text))
    assert not set(bare) & set("\\#$%&_{}~^\n\r")


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")))
def test_csv_gives_text_back(text):
    (row,) = csv.DictReader(io.StringIO(output.as_csv([{"a": text, "b": -1.5}]), newline=""))
    assert (row["a"] in (text, f"'{text}"), row["b"]) == (True, "-1.5")
    assert not row["a"].startswith(tuple("=+-@"))


@pytest.mark.needs("browser")
def test_a_browser_shows_the_lone_page_and_sorts_its_numbers(report, here):
    check = """<script>addEventListener("load", () => {
        const first = () => body.rows[0].cells[1].textContent;
        const firsts = [0, 1].map(() => { headings[5].click(); return first(); });
        const shown = [...document.images].every(image => image.naturalWidth > 0);
        document.title = JSON.stringify([...firsts, shown]);
    })</script>"""
    Path("page.html").write_text((report / "index.html").read_text() + check)
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={here}/b",
    ]
    command = ["chromium", *options, "--dump-dom", (here / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1])) == [ODD, "_x", True]


def test_a_report_in_which_nothing_succeeded(here):
    text = "studies: {a: , b: {job: resume}, c: {job: probe}}"
    report = made_up(text, lambda _: {"status": "failed", "reason": "<b>why"})
    build.from_tables(report)
    page = (report / "index.html").read_text()
    assert (page.count("No run has a result: 1 failed"), page.count("&lt;b&gt;why")) == (3, 3)
    assert (report / "figures/a-throughput.tex").read_text().count("failed") == 1
