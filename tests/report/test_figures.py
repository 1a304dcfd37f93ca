"""What the figures show, on the reference results and on made-up ones."""

import dataclasses
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex

from shardbench.analysis import cells, samples, tables
from shardbench.analysis.labels import number
from shardbench.experiment.appearance import Look
from shardbench.report import figures, findings, restyling
from shardbench.report.charts import drawing
from shardbench.report.charts.lines import Lines
from shardbench.specs.engines import ENGINES
from shardbench.system.errors import InputError
from support.experiments import MEASURED, ROOT, load
from support.results import made_up


@pytest.fixture
def found():
    return tables.read(MEASURED / "zero3-tuning")


def charts(found):
    return {name: chart for _, name, chart in figures.charts(found)}


def charts_of(*arguments, **options):
    return charts(tables.read(made_up(*arguments, **options)))


def panels(found, name):
    return charts(found)[name].draw(drawing.TWO_COLUMNS).axes


def bars(axes):
    return [patch.get_width() for patch in from_the_top(axes)]


def from_the_top(axes):
    return sorted(axes.patches, key=lambda patch: patch.get_y())


def lines(axes):
    return {c.get_label(): c.get_segments()[0][0][0] for c in axes.collections}


def curves(chart):
    return {s.label: {x: found.median for x, found in s.spreads().items()} for s in chart.series}


@given(st.lists(st.floats(0, 1e6), min_size=1))
def test_quartiles_are_numpys(values):
    assert samples.quartiles(values) == pytest.approx(np.percentile(values, [25, 50, 75]))


def test_throughput_is_drawn_once_beside_its_ceilings(found):
    runs = found.studies()["shape-b"]
    (rate,) = panels(found, "shape-b-throughput")
    assert [label.get_text() for label in rate.get_yticklabels()] == ["stock", "tuned"]
    assert bars(rate) == pytest.approx([run["tokens_per_second"] for run in runs], rel=1e-9)
    for text, run in zip(rate.texts, runs, strict=True):
        assert text.get_text().endswith(f"({number(100 * run['mfu'])}% MFU)")

    (rate,), run = panels(found, "shape-a-throughput"), found.studies()["shape-a"][0]
    in_tflops = {name: at * run["flops_per_token"] / 1e12 for name, at in lines(rate).items()}
    assert in_tflops == pytest.approx({"probed matrix product": 708, "datasheet": 989}, abs=1)


def test_the_other_units_are_in_the_data_and_drawn_on_request(found):
    runs, chart = found.studies()["shape-b"], charts(found)["shape-b-throughput"]
    assert {"tflops_per_device", "mfu_percent"} <= set(next(chart.data()))
    asked = restyling.restyled(chart, Look(panels=["tflops_per_device", "mfu_percent"]))
    flops, mfu = asked.draw(drawing.TWO_COLUMNS).axes
    assert bars(flops) == pytest.approx([run["tflops_per_device"] for run in runs], rel=1e-9)
    assert bars(mfu) == pytest.approx([100 * run["mfu"] for run in runs], rel=1e-9)
    assert lines(flops) == pytest.approx({"probed matrix product": 708, "datasheet": 989}, abs=1)


def test_flops_get_a_panel_where_they_say_something_else():
    found = tables.read(ROOT / "results/reference/hugging-face")
    _, flops = panels(found, "families-throughput")
    assert bars(flops) == pytest.approx(
        [r["tflops_per_device"] for r in found.studies()["families"]]
    )


@pytest.mark.parametrize(("job", "count"), [("train", 12), ("train", 30), ("resume", 30)])
def test_one_column_fits_a_page_and_says_what_it_leaves_out(here, job, count):
    grid = {"label": [f"a label that is long enough to wrap, number {n}" for n in range(count)]}
    text = json.dumps({"studies": {"a": {"job": job, "grid": grid}}})
    for chart in charts_of(text, lambda _: {"peak_device_bytes": 1, "peak_host_bytes": 1}).values():
        if isinstance(chart, Lines):
            continue
        with chart.style():
            figure = chart.draw(drawing.ONE_COLUMN)
        rows = len(figure.axes[0].get_yticklabels())
        assert figure.get_figheight() <= 6
        remarks = figure.get_supxlabel().replace("\n", " ")
        assert rows == count or (count > 12 and re.search(rf"{rows} (\w+ )?of {count}", remarks))


def test_phases_add_up_to_the_mean_step_and_kinds_are_the_columns():
    found = tables.read(MEASURED / "engines")
    run, made = found.studies()["offloaded"][0], charts(found)
    phases, memory = (next(made[f"offloaded-{name}"].data()) for name in ("phases", "memory"))
    parts = [value for name, value in phases.items() if name.startswith("mean_step_seconds: ")]
    assert (len(parts), sum(parts)) == (4, pytest.approx(run["step_seconds_mean"]))
    assert memory["peak_device_gib: activations"] == run["activation_bytes"] / 2**30
    assert memory["peak_host_gib: optimizer"] == run["host_optimizer_bytes"] / 2**30
    colours = [
        to_hex(bar.get_facecolor()) for bar in from_the_top(panels(found, "resident-step-time")[0])
    ]
    assert colours == [ENGINES[run["engine"]].colour for run in found.studies()["resident"]]


def test_checkpoint_bars_are_durable_and_cold_beside_the_disk(found):
    write, read, _ = panels(found, "saving-checkpoint-bandwidth")
    saves, probes = found.checkpoints, found.probes.groupby("link")["bytes_per_second"].median()
    for axes, seconds in ((write, "durable_seconds"), (read, "load_seconds")):
        assert bars(axes) == pytest.approx([(saves["bytes"] / saves[seconds]).median() / 1e9])
    assert lines(write) == pytest.approx({"probed disk": probes["disk_write"] / 1e9})


def test_the_whole_cost_is_drawn_and_unfair_figures_say_so():
    found = tables.read(ROOT / "results/reference/writers")
    saves = found.checkpoints.assign(cost_seconds=found.checkpoints["stall_seconds"] + 1)
    found = dataclasses.replace(found, checkpoints=saves)
    chart = charts(found)["asynchronous-checkpoint-bandwidth"]
    assert chart.note == "On ext4"
    *_, stall, cost = chart.draw(drawing.TWO_COLUMNS).axes
    assert bars(cost) == pytest.approx([seconds + 1 for seconds in bars(stall)])

    # As the first release measured: with no warm-up save, no cost, and a weaker probe.
    for run in found.runs:
        run["first_stall_seconds"] = run["first_durable_seconds"] = None
    probes = found.probes.assign(bytes_per_second=found.probes["bytes_per_second"] / 1.25)
    found = dataclasses.replace(found, checkpoints=saves.assign(cost_seconds=None), probes=probes)
    chart = charts(found)["asynchronous-checkpoint-bandwidth"]
    assert ("first, cold saves" in chart.note, "outran the probe" in chart.note) == (True, True)
    assert chart.panels[-1].name == "stall_seconds"


def test_a_probe_that_could_only_write_still_matches(found):
    found.probes["link"] = found.probes["link"].replace("disk_read", "something else")
    assert "No matching probe" not in charts(found)["saving-checkpoint-bandwidth"].remarks()


@pytest.mark.parametrize("change", [{"precision": "fp32"}, {"device_name": "NVIDIA A40"}])
def test_a_probe_of_something_else_is_no_ceiling(found, change):
    found.studies()["ceilings"][0].update(change)
    assert list(lines(panels(found, "shape-a-throughput")[0])) == ["datasheet"]
    assert "No matching probe" in charts(found)["shape-a-throughput"].remarks()


def test_repeats_share_a_cell_unless_their_hardware_differs(found):
    run = found.runs[0]
    died = run | {"status": "failed", "backend": None, "device_name": None, "compile": None}
    runs = [run, run | {"repeat": 1}, died | {"repeat": 2}]
    (cell,) = cells.cells(runs)
    assert cell.faults == "1 of 3 failed"
    assert len(cells.cells([run, run | {"device_name": "NVIDIA H200"}])) == 2
    assert [cell.label for cell in cells.cells([run, died | {"seed": 1}])] == ["seed=0", "seed=1"]


def test_a_label_names_the_engine_and_only_its_own_settings(found):
    run = found.runs[0]
    others = {"zero_stage": None, "deepspeed": None}
    runs = [run, run | {"zero_stage": 1}, run | others | {"engine": "fsdp2"}]
    labels = [cell.label for cell in cells.cells(runs)]
    assert labels == ["deepspeed, ZeRO-3", "deepspeed, ZeRO-1", "fsdp2"]
    halved = cells.cells([run, run | {"nodes": 2, "micro_batch": 4}])
    assert [cell.label for cell in halved] == ["nodes=1", "nodes=2"]


def test_a_switch_is_named_and_so_is_what_goes_with_it(found):
    run = found.runs[0]
    runs = [run, run | {"recompute": True, "micro_batch": 32}, run | {"engine": "mobius"}]
    assert [cell.label for cell in cells.cells(runs)] == [
        "deepspeed, not recomputed, micro_batch=8",
        "deepspeed, recomputed, micro_batch=32",
        "mobius, recomputed as needed, micro_batch=8",
    ]


def test_a_run_that_is_not_ok_is_a_mark_and_no_bar(found):
    runs = [run | {"status": "out_of_memory"} if not run["tuned"] else run for run in found.runs]
    rate, *_ = panels(dataclasses.replace(found, runs=runs), "shape-b-throughput")
    assert len(bars(rate)) == 1
    assert "out_of_memory" in rate.texts[0].get_text()


def test_scaling_tells_strong_from_weak_and_placements_apart(here):
    text = """
        studies:
          strong:
            set: {global_batch: 32, accumulation: 1}
            grid: {nodes: [1, 2, 4], ranks_per_node: [1, 2]}
          weak: {set: {seed: 1}, grid: {nodes: [1, 2, 4], zero_stage: [1, 3]}}
    """

    def outcome(run):
        lost = run.settings.seed and (run.settings.nodes, run.settings.zero_stage) == (4, 1)
        return {"seconds": 1 + run.settings.nodes} | ({"status": "hang"} if lost else {})

    made = charts_of(text, outcome, noise=0)
    assert {name for name in made if "scaling" in name} == {
        "strong-strong-scaling",
        "strong-strong-scaling-efficiency",
        "weak-weak-scaling",
        "weak-weak-scaling-efficiency",
    }
    assert curves(made["strong-strong-scaling"]) == {
        "ranks_per_node=1": pytest.approx({1: 2048 / 2, 2: 2048 / 3, 4: 2048 / 5}),
        "ranks_per_node=2": pytest.approx({2: 2048 / 2, 4: 2048 / 3, 8: 2048 / 5}),
    }
    first = made["weak-weak-scaling"].series[0]
    assert (first.ideal, first.faults) == ({1: 128, 2: 256, 4: 512}, {4: "hang"})
    assert made["weak-weak-scaling"].table()[2] == ["ZeRO-1", "2", "171", "67%"]


def said(found, study):
    return list(findings.of_study(cells.cells(found.studies()[study]), found))


def test_hybrid_sharding_scales_by_its_replicas_and_efficiency_is_of_the_fewest_ranks(here):
    text = """
        defaults: {engine: fsdp2, ranks_per_node: 2}
        studies:
          hybrid:
            set: {global_batch: 16}
            include: [{nodes: 1}, {nodes: 2, replicas: 2}]
          both:
            include: [{nodes: 1}, {nodes: 2}, {nodes: 4}, {nodes: 2, replicas: 2},
                      {nodes: 4, replicas: 4}]
          neither: {include: [{nodes: 1}, {nodes: 2, seq_len: 32}]}
    """

    def outcome(run):
        return {"seconds": 1.25 if run.settings.replicas > 1 else run.settings.nodes}

    found = tables.read(made_up(text, outcome, noise=0))
    made = charts(found)
    assert curves(made["hybrid-strong-scaling"]) == {"ranks_per_replica=2": {2: 1024, 4: 819.2}}
    assert curves(made["both-weak-scaling-efficiency"]) == {
        "ranks_per_replica=all": pytest.approx({2: 100, 4: 50, 8: 25}),
        "ranks_per_replica=2": pytest.approx({2: 100, 4: 80, 8: 80}),
    }
    assert said(found, "hybrid")[-1] == "From 2 to 4 ranks, strong scaling is 40% efficient"
    assert not [name for name in made if name.startswith("neither") and "scaling" in name]
    assert said(found, "neither")[-1].endswith("other ranks also differ in seq_len")


def test_a_finding_names_each_thing_once():
    found = tables.read(ROOT / "results/reference/hugging-face")
    assert said(found, "families")[0] == (
        "llama3-1b trains at 50,145 tokens/s (39.6% MFU) with deepspeed, ZeRO-3"
    )
    assert said(tables.read(ROOT / "results/reference/network"), "training")[0].startswith(
        "For gpt2-4x256 (200mbit), the fastest is pipeline, at 2,755 tokens/s. That is 2.31 times"
    )


def test_swept_and_declared_figures_average_over_nothing(here):
    text = """
        studies:
          a: {set: {global_batch: 8}, grid: {micro_batch: [1, 2, 4], engine: [deepspeed, fsdp2]}}
        figures:
          peaks: {x: micro_batch, y: peak_device_bytes, where: {engine: FSDP2}, log: x, study: a}
          each: {y: mfu}
    """
    made = charts_of(text, lambda run: {"peak_device_bytes": run.settings.micro_batch << 30})
    assert list(curves(made["peaks"]).values()) == [{1: 1, 2: 2, 4: 4}]
    assert made["peaks"].y == "peak device memory, GiB"
    assert len(list(made["each"].data())) == 6
    assert list(curves(made["a-throughput-by-micro_batch"])) == ["deepspeed", "fsdp2"]


@pytest.mark.parametrize(
    ("figure", "message"),
    [
        ("f: {y: tokens_per_sec}", "Did you mean 'tokens_per_second'"),
        ("f: {x: nodes}", "needs `y`"),
        ("f: {y: mfu, study: b}", "unknown study 'b'"),
        ("f: {y: mfu, where: {engine: zero}}", "cannot use 'zero'"),
        ("a-loss: {y: mfu}", "a built-in figure"),
        ("../f: {y: mfu}", "becomes a file name"),
    ],
)
def test_a_bad_figure_is_refused_with_its_line(here, figure, message):
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        load(f"studies: {{a: }}\nfigures: {{{figure}}}")


def test_the_resume_matrix_has_a_verdict_for_each_placement_and_writer(here):
    def outcome(run):
        if run.settings.offload_optimizer == "none":
            return {"resume_loss_error": 0.0}
        return {"resume_loss_error": 2e-6} | (
            {"status": "resume_mismatch"} if run.settings.writer == "torch" else {}
        )

    grid = "{offload_optimizer: [none, cpu], writer: [torch, direct]}"
    text = f"studies: {{r: {{job: resume, grid: {grid}}}}}"
    assert charts_of(text, outcome)["r-resume-matrix"].table() == [
        ["configuration", "torch", "direct"],
        ["no offload", "bit for bit", "bit for bit"],
        ["optimizer on cpu", "resume mismatch", "within 2.0e-06"],
    ]


def test_a_large_study_draws_its_best_and_keeps_all_in_the_data(here):
    text = f"studies: {{a: {{grid: {{seed: {list(range(40))}}}}}}}"
    chart = charts_of(text, lambda run: {"seconds": 50 - run.settings.seed}, noise=0)[
        "a-throughput"
    ]
    assert [row[0] for row in chart.table()[1:]] == [f"seed={n}" for n in range(39, 9, -1)]
    assert "The 30 highest of 40" in chart.remarks()
    assert len(list(chart.data())) == 40
