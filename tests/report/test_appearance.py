"""Figures take a paper's names, order, units, baseline and style, and keep their numbers."""

import re
import warnings
from itertools import combinations
from pathlib import Path

import pytest

from shardbench.experiment.appearance import Look
from shardbench.report import build
from shardbench.report.charts import drawing, wording
from shardbench.results import Report
from shardbench.system.errors import InputError
from support.data import save
from support.experiments import ROOT, load
from support.results import made_up

GRID = "studies: {a: {grid: {engine: [deepspeed, fsdp2], seq_len: [16, 32, 64]}}}\n"


def seconds(run):
    return {"seconds": run.settings.seq_len / (32 if run.settings.engine == "fsdp2" else 16)}


def styled(appearance, outcome=seconds, text=GRID):
    return Report(made_up(f"{text}appearance: {appearance}", outcome, noise=0))


def bars(axes):
    return [patch.get_width() for patch in sorted(axes.patches, key=lambda bar: bar.get_y())]


def words(texts):
    return [text.get_text().replace("\n", " ") for text in texts]


def test_a_second_setting_becomes_a_colour_and_what_is_shared_stands_below(here):
    figure = styled("{}").figure("a-step-time")
    (axes,) = figure.axes
    assert words(axes.get_yticklabels()) == ["seq_len=16", "seq_len=32", "seq_len=64"]
    assert words(figure.legends[0].get_texts()) == ["deepspeed", "fsdp2"]
    assert bars(axes) == [1, 0.5, 2, 1, 4, 2]
    assert "fp32, global_batch=4" in figure.get_supxlabel()


def test_the_caption_has_a_shared_offload_and_a_default_gets_a_colour_too(here):
    text = "defaults: {offload_optimizer: cpu}\n"
    text += "studies: {a: {grid: {offload_param: [none, cpu], seq_len: [16, 32, 64]}}}\n"
    figure = styled("{}", text=text).figure("a-step-time")
    assert words(figure.legends[0].get_texts()) == ["default", "weights on cpu"]
    assert "deepspeed, ZeRO-3, optimizer on cpu. " in figure.get_supxlabel().replace("\n", " ")


def test_a_peak_without_parts_does_not_look_like_one_of_them(here):
    sizes = {"peak_device_bytes": 4 << 30, "model_bytes": 1 << 30, "peak_host_bytes": 3 << 30}
    gpu, host = styled("{}", lambda run: sizes, "studies: {a: }\n").figure("a-memory").axes
    assert (bars(gpu), bars(host)) == ([1], [])
    assert [line.get_xdata()[0] for line in host.lines if line.get_marker() == "|"] == [3]


def test_names_order_units_title_size_and_style(here):
    save(
        "paper.mplstyle",
        '# a comment\nfont.family: serif  # and another\n\naxes.edgecolor: "#ff0000"',
    )
    report = styled("""
        style: [paper.mplstyle, {font.size: 9}]
        names: {fsdp2: FSDP, seq_len=64: long}
        figures:
          "*-step-time": {names: {step time: Time}, order: [seq_len=64, fsdp2], units: {s: ms}}
          a-step-time: {title: $5 steps, width: 4, height: 3, remarks: no}
    """)
    figure = report.figure("a-step-time")
    (axes,), (legend,) = figure.axes, figure.legends
    assert words(axes.get_yticklabels()) == ["long", "seq_len=16", "seq_len=32"]
    assert words([legend.get_title(), *legend.get_texts()]) == ["$5 steps", "FSDP", "deepspeed"]
    assert bars(axes) == pytest.approx([2000, 4000, 500, 1000, 1000, 2000])
    assert (axes.get_xlabel(), figure.get_supxlabel()) == ("Time, ms", "")
    assert list(figure.get_size_inches()) == [4, 3]
    label = axes.get_yticklabels()[0]
    assert (label.get_family()[0], label.get_size()) == ("serif", 9)
    assert axes.spines["left"].get_edgecolor() == (1, 0, 0, 1)


def test_a_baseline_divides_bars_and_curves(here):
    report = styled("""
        figures:
          a-throughput: {baseline: "seq_len=16, deepspeed", panels: tokens_per_second}
          a-throughput-by-seq_len: {baseline: deepspeed}
    """)
    (axes,) = report.figure("a-throughput").axes
    assert bars(axes) == pytest.approx([1, 2] * 3)
    (axes,) = report.figure("a-throughput-by-seq_len").axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 1, 1], [2, 2, 2]]
    assert "divided by deepspeed" in axes.get_ylabel().replace("\n", " ")


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [("fsdp2", "matches 3 configurations"), ("'fsdp2, seq_len=16'", "has no result")],
)
def test_without_one_baseline_nothing_is_divided_and_the_figure_says_so(here, baseline, cause):
    def outcome(run):
        return seconds(run) | ({"status": "hang"} if run.settings.engine == "fsdp2" else {})

    figure = styled(f"{{baseline: {baseline}}}", outcome).figure("a-step-time")
    assert bars(figure.axes[0]) == [1, 2, 4]
    assert cause in figure.get_supxlabel().replace("\n", " ")
    assert sum("hang" in text for text in words(figure.axes[0].texts)) == 3


def test_a_name_never_removes_a_mark():
    look = Look(names={"deepspeed, zenflow": "ours", "tuned": ""})
    label = "tuned, deepspeed, zenflow (changes the mathematics)"
    assert wording.renamed(label, look) == "ours (changes the mathematics)"


def test_the_csv_keeps_the_measured_numbers_and_unused_words_are_named(here, capsys):
    text = """
        studies: {a: {job: storage}}
        appearance: {units: {GB/s: MB/s}, names: {torhc: x}, figures: {b-*: {width: 3}}}
    """
    report = made_up(text, noise=0)
    page = build.from_tables(report).read_text()
    assert ",1.0,1.0,1.0," in (report / "figures/a-checkpoint-bandwidth.csv").read_text()
    assert " & 1,000 & " in (report / "figures/a-checkpoint-bandwidth.tex").read_text()
    assert re.findall(r"'(torhc|b-\*)'", capsys.readouterr().err) == ["torhc", "b-*"]
    assert "torhc" in page


def test_a_letter_that_the_font_lacks_comes_from_another(here):
    report = styled("{names: {fsdp2: \N{MATHEMATICAL SCRIPT CAPITAL A}}}")  # it is in STIX
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        (_, text) = report.figure("a-step-time").legends[0].get_texts()
    assert len(text.get_family()) == 2


@pytest.mark.parametrize(
    ("appearance", "message"),
    [
        ("{colour: red}", "unknown key 'colour'"),
        ("{units: {s: GB}}", "unknown unit 'GB'. Valid: ms, s"),
        ("{width: 85}", "30"),
        ("{style: gplot}", "Did you mean 'ggplot'"),
        ("{style: {font.sise: 8}}", "no rcParam 'font.sise'"),
        ("{style: {font.size: big}}", "font.size"),
        ("{style: {text.usetex: true}}", "would run the labels as code"),
    ],
)
def test_a_bad_option_is_refused_with_its_line(here, appearance, message):
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        load(f"{GRID}appearance: {appearance}")


@pytest.mark.parametrize(
    ("report", "name"),
    [
        ("tests/measured/mobius", "shape-b-throughput"),
        ("tests/measured/mobius", "gptj-6b-loss"),
        ("results/reference/network", "training-step-time"),
        ("results/reference/layouts-small", "layout-memory"),
        ("results/reference/writers", "writers-checkpoint-bandwidth"),
    ],
)
def test_no_label_is_cut_or_overlaps_in_one_column(report, name):
    figure = Report(ROOT / report).figure(name, drawing.ONE_COLUMN)
    texts = [*figure.texts, *(text for legend in figure.legends for text in legend.get_texts())]
    for axes in figure.axes:
        texts += [axes.xaxis.label, axes.yaxis.label, *axes.texts]
        texts += axes.get_yticklabels() if axes.patches else []
    boxes = [text.get_window_extent() for text in texts if text.get_text()]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert not any("\N{HORIZONTAL ELLIPSIS}" in text for text in words(texts))


def test_the_manuals_notebook_draws_a_figure(here):
    Path("results").symlink_to(ROOT / "results")
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/reports.md").read_text(), re.DOTALL)[1],
        names,
    )
    assert Path("step-time.pdf").read_bytes().startswith(b"%PDF")
    assert names["report"].steps["run_id"].isin(names["report"].runs["run_id"]).all()
