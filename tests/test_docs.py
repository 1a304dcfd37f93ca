"""The manual against the code and the reference results."""

import re

import pytest

from shardbench.experiment.shapes import PRESETS
from shardbench.records.schemas import SCHEMAS, SETTINGS
from shardbench.report import cells, tables
from support.experiments import ROOT, load

REFERENCE = tables.read(ROOT / "results/reference/zero3-tuning")
SETTINGS_NAMES = [field.name for field in SETTINGS]


def page(name):
    return (ROOT / name).read_text()


def speed_up(study):
    stock, tuned = REFERENCE.studies()[study]
    return f"{stock['step_seconds'] / tuned['step_seconds']:.2f}\N{MULTIPLICATION SIGN}"


def training_rows():
    for shape in "AB":
        study = f"shape-{shape.lower()}"
        for run in REFERENCE.studies()[study]:
            yield (
                "| {0} | {1} | {step_seconds:.3f} ({step_seconds_p25:.3f}-{step_seconds_p75:.3f})"
                " | {tokens_per_second:,.0f} | {mfu:.1%} | {2:.1f} | {final_loss:.3f} | {3} |"
            ).format(
                shape,
                "tuned" if run["tuned"] else "stock",
                run["peak_device_bytes"] / 2**30,
                speed_up(study) if run["tuned"] else "",
                **run,
            )


def overheads():
    a, b = (REFERENCE.studies()[f"shape-{shape}"][1]["measuring_overhead"] for shape in "ab")
    return f"{a:+.2%} at Shape A and {b:+.2%} at Shape B"


def ceiling_rows():
    (run,) = REFERENCE.studies()["saving"]
    save = REFERENCE.checkpoints.median(numeric_only=True)
    yield f"| training stalls | {save['stall_seconds']:.1f} s |"
    for name, column, link in (("durable", "durable", "write"), ("cold load", "load", "read")):
        seconds, limit = (
            save[f"{column}_seconds"],
            cells.disk_ceiling(REFERENCE, run, f"disk_{link}"),
        )
        rate = save["bytes"] / seconds
        yield (
            f"| {name} | {seconds:.1f} s, {rate / 1e9:.2f} GB/s, "
            f"{rate / limit:.0%} of the disk's {limit / 1e9:.2f} GB/s |"
        )
    yield f"| bf16 matrix product | {cells.matmul_ceiling(REFERENCE, run) / 1e12:.0f} TFLOP/s |"
    copies = REFERENCE.probes.query("size_bytes == 2**30").groupby("link")["bytes_per_second"]
    for link, rate in copies.median().items():
        yield f"| pinned copy of 1 GiB, {link.replace('_', ' ')} | {rate / 1e9:.0f} GB/s |"


def test_the_figures_are_those_of_the_reference_run():
    for line in (*training_rows(), overheads(), *ceiling_rows()):
        assert line in page("docs/figures.md")
    assert re.findall(r"\*\*(.*?)\*\*", page("README.md")) == [
        speed_up("shape-a"),
        speed_up("shape-b"),
    ]


def test_every_setting_preset_and_column_is_described():
    section = page("docs/experiments.md").split("\n## Settings\n")[1].split("\n#")[0]
    assert re.findall(r"^\| `([\w.]+)` \|", section, re.MULTILINE) == SETTINGS_NAMES
    assert all(f"`{name}`" in page("docs/experiments.md") for name in PRESETS)
    for schema in SCHEMAS.values():
        for name in set(schema.names) - set(SETTINGS_NAMES):
            assert f"`{name}`" in page("docs/results.md")


@pytest.mark.parametrize(("name", "runs"), [("README.md", 14), ("docs/experiments.md", 18)])
def test_the_examples_are_valid(here, name, runs):
    assert len(load(re.search(r"```yaml\n(.*?)```", page(name), re.DOTALL)[1]).runs) == runs
