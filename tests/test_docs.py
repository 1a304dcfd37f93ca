"""The manual against the code and the reference results."""

import re
import runpy
import shutil

import pytest
import yaml
from typer.main import get_command

from shardbench.cli import app
from shardbench.records.schemas import TABLES
from shardbench.report.figures import FIGURES
from shardbench.runs.columns import SETTINGS
from shardbench.specs.architectures import PRESETS
from support import published
from support.experiments import ROOT, load

SETTINGS_NAMES = list(SETTINGS)


def page(name):
    return (ROOT / name).read_text()


def test_the_figures_are_those_of_the_reference_runs():
    for line in published.lines():
        assert line in page("docs/figures.md")
    assert re.findall(r"\*\*(.*?)\*\*", page("README.md")) == published.headlines()


def test_every_figure_and_option_is_described_and_every_link_leads_somewhere():
    assert all(f"`{name}`" in page("docs/reports.md") for _, name, _ in FIGURES)
    for command in ("plan", "recommend", "compare"):
        for option in get_command(app).commands[command].params:
            assert option.opts[-1] in page("docs/answers.md") or not option.opts[0].startswith("-")
    for option in get_command(app).commands["search"].params[1:]:
        assert all(f"`{name}`" in page("docs/planning.md") for name in option.opts)
    for option in get_command(app).commands["init"].params[1:]:
        assert all(f"`{name}`" in page("docs/walkthrough.md") for name in option.opts)
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", path.read_text()):
            text = (path.parent / (name or path.name)).read_text(errors="replace")
            headings = (h.lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text))
            assert anchor in ["", *(re.sub(r"[^\w-]", "", h) for h in headings)], path


def test_every_module_that_the_manual_names_exists():
    roots = [ROOT, ROOT / "scripts/shardbench"]
    for path in ROOT.glob("docs/*.md"):
        for name in re.findall(r"`(\w+/[\w/]+\.py)`", path.read_text()):
            assert any((root / name).exists() for root in roots), f"{path.name} names {name}"


def test_every_setting_preset_and_column_is_described():
    reference = runpy.run_path(ROOT / "scripts/settings_reference.py")
    assert reference["updated"](page("docs/experiments.md")) == page("docs/experiments.md"), (
        "make docs"
    )
    assert all(f"`{name}`" in page("docs/experiments.md") for name in PRESETS)
    for schema in TABLES.values():
        for name in set(schema.names) - set(SETTINGS_NAMES):
            assert f"`{name}`" in page("docs/results.md")


@pytest.mark.needs("hub")
@pytest.mark.parametrize(
    "name",
    [
        "batching",
        "blind",
        "compact-state",
        "engines",
        "fine-tuning",
        "gpu-causes",
        "hugging-face",
        "lora-and-fp8",
        "mobius",
        "resume",
        "shape-b",
        "shape-q",
        "writers",
        "zero3-tuning",
    ],
)
def test_the_shipped_benchmarks_can_be_planned(here, name):
    (here / "data/wikitext-2").mkdir(parents=True)
    for split in ("valid", "test"):
        (here / f"data/wikitext-2/{split}.txt").write_text("Some text. " * 7000)
    shutil.copytree(ROOT / "workflow/models", "workflow/models")
    runs = load(page(f"workflow/experiments/{name}.yaml")).runs.values()
    assert [run.unsupported for run in runs] == [None] * len(runs)


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("docs/experiments.md", 18),
        ("docs/reports.md", 16),
        ("docs/layouts.md", 12),
        ("docs/expert-parallelism.md", 3),
        ("docs/diagnosis.md", 3),
    ],
)
def test_the_examples_are_valid(here, name, runs):
    assert len(load(re.search(r"```yaml\n(.*?)```", page(name), re.DOTALL)[1]).runs) == runs


def test_the_conda_environment_has_the_same_pins():
    pins = page("envs/constraints.txt").splitlines()
    conda = yaml.safe_load(page("envs/shardbench.yaml"))["dependencies"][-1]["pip"]
    assert "torch==2.13.0" in conda
    assert {pin for pin in conda if "==" in pin} <= set(pins)
