"""compare as a gate, and the history of nights, on made-up results whose right answer is known."""

import contextlib
import csv
import dataclasses
import json
import random
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import pytest

from shardbench.advice import agreement
from shardbench.analysis import diagnosis, headlines, nights, stalls, tables
from shardbench.analysis.cells import cells
from shardbench.records import attempts, inherited, parquet
from shardbench.report import figures, page
from shardbench.system.errors import InputError
from shardbench.workflow import upkeep, verdict
from support.experiments import ROOT
from support.results import made_up, run_folders, say

pytestmark = pytest.mark.usefixtures("here")
NIGHTLY = """
    defaults: {seq_len: 16, steps: 22}
    studies: {train: {grid: {zero_stage: [1, 2]}, repeats: %d}}
"""


def night(day, step=None, repeats=1, text=NIGHTLY, **columns):
    """`step` changes a row of ZeRO-2's steps, and `columns` are those of its runs."""

    def outcome(run):
        start = {"started_at": f"2026-03-{day:02}T02:00:00+00:00", "seconds": 0.2}
        return start | ({"edit_step": step} | columns if run.settings.zero_stage == 2 else {})

    return made_up(text % repeats, outcome, f"{day}/results", noise=0.005, seed=day)


def times(column, factor, when=lambda step: True):
    return lambda row: {column: row[column] * factor} if when(row["step"]) else {}


STALL = times("seconds", 11, lambda step: step % 5 == 0)


def failures(a, b, *options, expect=1):
    say("compare", a, b, "--json=out/gate.json", "--junit=out/gate.xml", *options, expect=expect)
    result = json.loads(Path("out/gate.json").read_text())
    failed = [check for check in result["checks"] if not check["passed"]]
    suite = ElementTree.parse("out/gate.xml").find("testsuite")
    assert int(suite.get("tests")) == len(suite.findall("testcase")) == len(result["checks"])
    assert [own.get("type") for own in suite.iter("failure")] == [c["verdict"] for c in failed]
    assert (int(suite.get("failures")), result["passed"]) == (len(failed), not expect)
    return {(check["measure"], check["verdict"]) for check in failed}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("baseline")):
        return night(1).absolute()


def test_a_script_pairs_across_secrets_and_folders_and_fails_if_it_ends_early():
    Path("train.py").touch()
    text = "studies: {a: {job: script, set: {script: train.py, arguments: [--key, %s, %s/a.txt]}}}"
    first, second = (
        made_up(text % (key, key), results=f"{key}/results", noise=0.001, seed=seed)
        for seed, key in enumerate(("mine", "yours"))
    )
    assert not failures(first, second, expect=0)
    steps = parquet.read(second / "steps.parquet", "steps")
    parquet.write(second / "steps.parquet", steps.slice(0, len(steps) - 2))
    assert ("steps", "MISSING") in failures(first, second)


def test_a_night_of_overflows_fails(baseline):
    skipping = night(2, lambda row: {"skipped": row["step"] % 4 > 0})
    assert ("skipped steps", "WRONG") in failures(baseline, skipping)
    assert not failures(baseline, night(3, lambda row: {"skipped": row["step"] == 1}), expect=0)


MEDIAN, MEAN, TAIL = (
    (name, "REGRESSION") for name in ("step, s", "mean step, s", "90th percentile step, s")
)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (None, set()),
        (times("seconds", 2, lambda step: step == 9), set()),
        (times("seconds", 30, lambda step: step == 1), set()),  # warm-up
        (times("loss", 1.0002), set()),
        (STALL, {MEAN, TAIL}),
        (times("seconds", 1.5, lambda step: step % 5 == 0), {TAIL}),
        (times("seconds", 30, lambda step: step == 9), {MEAN}),
        (times("seconds", 1.1), {MEDIAN}),
        (times("loss", 7.1 / 5.3), {("loss", "WRONG")}),
        (times("loss", 0.99), {("loss", "WRONG")}),
        (times("loss", 1.1, lambda step: step == 7), {("loss", "WRONG")}),
        (lambda row: {"loss": None}, {("loss", "MISSING")}),
    ],
)
def test_each_fault_fails_its_own_checks_and_a_hiccup_none(baseline, step, expected):
    assert failures(baseline, night(2, step), expect=int(bool(expected))) == expected


def test_repeats_change_no_verdict():
    def faulty(row):
        return {"seconds": 1.1 * (row | STALL(row))["seconds"], "loss": 1.01 * row["loss"]}

    a = night(1, repeats=3)
    failures(a, night(2, repeats=3), expect=0)
    assert failures(a, night(3, faulty, 3)) == {MEDIAN, MEAN, TAIL, ("loss", "WRONG")}


def test_stalls_that_differ_between_repeats_are_not_taken_for_noise():
    draw = random.Random(0)
    b = night(2, lambda row: {"seconds": draw.choice([0.2] * 5 + [draw.uniform(1, 20)])}, 2)
    assert MEAN in failures(night(1, repeats=2), b)


def test_losses_may_differ_by_precision_by_request_and_on_other_data():
    rounded = times("loss", 1.005)
    failures(night(1), night(2, rounded), "--loss-tolerance=1", expect=0)
    bf16 = NIGHTLY.replace("22", "22, precision: bf16")
    failures(night(3, text=bf16), night(4, rounded, text=bf16), expect=0)
    elsewhere = NIGHTLY.replace("22", "22, label: b")
    assert failures("1", night(5, rounded, text=elsewhere)) == {("loss", "WRONG")}
    other_data = night(6, times("loss", 2), text=elsewhere, data_digest="other")
    assert "Losses are not compared" in say("compare", "1", other_data)
    unknown = night(9, lambda row: {"loss": None})
    assert "ZeRO-2 has no loss in A" in say("compare", unknown, "1")
    assert failures(night(7, eval_loss=3), night(8, eval_loss=4)) == {("evaluation loss", "WRONG")}


def test_only_repeats_show_that_a_script_may_scatter():
    draw = random.Random(0)

    def curve(level):
        return {step: level + draw.gauss(0, 0.2) for step in range(1, 21)}

    def agrees(old, new):
        gap = agreement.worst_gap(old, [new], 0.02)
        return gap.share <= gap.allowed

    assert all(agrees([curve(5.3), curve(5.3)], curve(5.3)) for _ in range(100))
    assert not any(agrees([curve(5.3), curve(5.3)], curve(7.1)) for _ in range(100))
    seeded = curve(5.3)
    assert not agrees([seeded], {step: loss + 0.02 * (step - 1) for step, loss in seeded.items()})
    assert not agrees([seeded], {step: 1.08 * loss for step, loss in seeded.items()})


def test_a_repeat_on_a_node_with_another_driver_is_judged_too():
    def outcome(run):
        return {"seconds": 0.4, "driver_version": "new"} if run.repeat == 2 else {"seconds": 0.2}

    text = "studies: {a: {repeats: 3}}"
    made_up(text, lambda run: {"seconds": 0.2}, "a/results")
    assert MEDIAN in failures("a", made_up(text, outcome, "b/results", seed=1))


def test_a_single_save_fails_only_if_it_is_far_slower():
    a, b, c = (
        made_up("studies: {a: {job: storage}}", lambda _, s=seconds: {"seconds": s}, f"{seconds}")
        for seconds in (1, 1.5, 3)
    )
    failures(a, b, expect=0)
    assert len(ElementTree.parse("out/gate.xml").findall(".//skipped")) == 2
    assert failures(a, c) == {("durable, s", "REGRESSION"), ("load, s", "REGRESSION")}


def test_a_missing_cell_fails_and_a_new_one_only_if_it_is_broken():
    both, one = night(1), night(2, text=NIGHTLY.replace("1, 2", "1"))
    assert failures(both, one) == {("status", "MISSING")}
    failures(both, one, "--allow-missing", expect=0)
    assert "Only in B: ZeRO-2" in say("compare", one, both)
    assert failures(one, night(3, status="hang")) == {("status", "FAILED")}


def test_a_run_that_fails_on_both_nights_fails_the_gate_unless_that_is_an_answer():
    a, b = (night(day, status="failed", reason="<&\x1b[0m") for day in (1, 2))
    assert failures(a, b) == {("status", "FAILED")}
    failures(*(night(day, status="out_of_memory") for day in (3, 4)), expect=0)


def test_nights_that_measured_nothing_fail_the_sweep_and_the_gate():
    a, b = (night(day, text=NIGHTLY.replace("1, 2", "2"), status="unsupported") for day in (1, 2))
    assert failures(a, b, "--allow-missing") == {("runs", "MISSING")}
    answered, text = verdict.summary(a)
    assert (answered, "Nothing was measured" in text) == (False, True)
    assert verdict.summary(night(3, status="unsupported"))[0]


def test_a_stale_result_fails():
    stale = {("started", "STALE")}
    first, second = night(1), night(2, attempt=1)
    assert failures(first, shutil.copytree(first, "copy")) == stale
    assert failures(first, second, "--max-age=1d12h") == stale
    now = datetime.now(UTC).isoformat()
    failures(
        first,
        made_up(NIGHTLY % 1, lambda run: {"started_at": now, "seconds": 0.2}, noise=0.001),
        "--max-age=1h",
        expect=0,
    )

    # Only one of two cells was measured again.
    partly = Path(shutil.copytree("1", "partly"), "results/reports/experiment")
    shutil.copytree(run_folders(second)[0].path, run_folders(partly)[0].path, dirs_exist_ok=True)
    tables.collect(partly)
    assert say("compare", first, partly, expect=1).count("STALE") == 1

    # The third night's sweep dies before it builds a report.
    with contextlib.chdir("2"):
        upkeep.note_origin("experiment", Path("experiment.yaml"))
    failures(first, second, expect=0)
    attempts.set_aside(run_folders(second)[1])
    assert failures(first, second) == stale


def test_an_error_replaces_the_files_of_a_night_that_passed(baseline):
    failures(baseline, night(2), expect=0)
    for age in ("5", "1h 5", "0s", "2x", "-1h"):
        with pytest.raises(InputError, match="expected a time such as"):
            failures(baseline, "2", f"--max-age={age}")
    assert not json.loads(Path("out/gate.json").read_text())["passed"]
    assert "expected a time" in ElementTree.parse("out/gate.xml").find(".//failure").get("message")


@pytest.mark.parametrize("release", ["0.1.0", "ba7f7ed"])
def test_the_tables_of_a_release_compare_and_join_a_history(release):
    shutil.copytree(ROOT / "tests/release" / release / "results", "results")
    (report,) = Path("results/reports").iterdir()
    assert failures(report, report) == {("started", "STALE")}
    checks = json.loads(Path("out/gate.json").read_text())["checks"]
    assert {own["ratio"] for own in checks if own["measure"] in (MEAN[0], "loss")} == {1}
    nights.add(Path("history"), report)
    assert list(nights.read(Path("history"))) == list(tables.read(report).studies())


def test_a_stall_is_a_finding_and_no_speed_stands_without_the_sustained_one():
    results = tables.read(night(1, STALL))
    even, stalling = cells(results.runs)
    assert diagnosis.of_cell(even, results) == []
    (finding,) = diagnosis.of_cell(stalling, results)
    assert (finding.cause, finding.gain) == ("Stalls", pytest.approx(3, rel=0.03))
    assert finding.evidence.startswith("4 of 20 steps take 2.2")

    run = stalling.example
    sustained = run["tokens_per_step"] / run["step_seconds_mean"]
    _, first, second = sorted(
        headlines.table({"train": [even, stalling]}, results), key=lambda row: row[1].swapcase()
    )
    assert "sustained" not in first[2]
    assert float(re.search(r"but (\S+) sustained", second[2])[1]) == pytest.approx(
        sustained, rel=0.01
    )
    uncounted = [run | {"tokens_per_step": None, "tokens_per_second": None}]
    caveat = stalls.caveat(dataclasses.replace(stalling, runs=uncounted), results)
    assert re.fullmatch(r" in the median, but 0\.[56]\d\d s on average", caveat)
    noted = {name for _, name, chart in figures.charts(results) if "33% for ZeRO-2" in chart.note}
    assert {"train-throughput", "train-step-time"} <= noted
    assert "train-loss" not in noted
    html = page.render("x", results, [], [])
    assert "sustained tokens/s" in html
    assert "sustained" not in page.render("x", tables.read(night(2)), [], [])
    alone = night(3, STALL, text=NIGHTLY.replace("1, 2", "2"))
    assert "in the median step, but" in page.render("x", tables.read(alone), [], [])
    assert "in the median step, but" in say("recommend", alone)


def test_variables_that_bear_on_speed_are_recorded_and_secrets_never():
    shown = {
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "^lo,docker0",
        "NCCL_BUFFSIZE": "8388608",
        "FI_PROVIDER": "efa",
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NVIDIA_TF32_OVERRIDE": "0",
    }
    left_out = dict.fromkeys(["HF_TOKEN", "NCCL_AUTH_KEY", "DS_PASSWORD", "ANY"], "hunter2-secret")
    left_out |= {"CUDA_VISIBLE_DEVICES": "3", "TRITON_CACHE_DIR": "/scratch/job-17", "HOME": "/a"}
    masked = {
        "NCCL_LOGIN": "open sesame",
        "TORCH_HUB_CONF": "https://me:sesame99@hub.example",
        "UCX_TLS": "rc,hunter2-secret",
    }
    text = inherited.describe(shown | left_out | masked | {"LD_PRELOAD": "/home/me/libtcmalloc.so"})
    recorded = json.loads(text)
    assert all(recorded.pop(name).startswith("<hidden") for name in masked)
    assert recorded == shown | {"LD_PRELOAD": "libtcmalloc.so"}
    assert not re.search("sesame|hunter", text)

    b = night(2, inherited_env='{"NCCL_P2P_DISABLE": "1"}')
    assert "NCCL_P2P_DISABLE: unset in A, 1 in B" in say("compare", night(1, inherited_env="{}"), b)
    assert "NCCL_P2P_DISABLE" not in say("compare", night(3), b)  # A has not recorded any


def test_a_history_keeps_every_night_once_and_marks_what_changed():
    old = {
        "driver_version": "570.1",
        "torch_version": "2.12.0",
        "code_fingerprint": "aa",
        "inherited_env": "{}",
        "packages": "numpy==2.0 torch==2.12.0 triton==3.5",
    }
    new_driver = old | {"driver_version": "580.2"}
    last = new_driver | {
        "torch_version": "2.13.0",
        "code_fingerprint": "bb",
        "inherited_env": '{"NCCL_ALGO": "Ring"}',
        "packages": "numpy==2.0 torch==2.13.0 triton==3.6",
    }
    reports = [
        night(1, **old),
        night(2, status="failed", backend=None, device_name=None, device="auto"),
        night(3, **old),
        night(4, times("seconds", 1.5), **new_driver),
        night(5, STALL, **last),
    ]
    output = say("history", "history", *reversed(reports), reports[0])
    assert (output.count("Added"), output.count("Nothing in")) == (5, 1)
    with Path("history/figures/train-history.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["configuration"] == "ZeRO-2"]
    assert [row["start"][:10] for row in rows] == [f"2026-03-0{day}" for day in range(1, 6)]
    means = [float(row["mean step, s"] or 0) for row in rows]
    assert means == pytest.approx([0.2, 0, 0.2, 0.3, 0.6], rel=0.02)
    assert [row["faults"] for row in rows] == ["", "failed", "", "", ""]
    assert [row["changes"] for row in rows[:4]] == ["", "", "", "driver_version: 570.1 to 580.2"]
    assert re.findall(r"(\w+):", rows[4]["changes"]) == [
        "torch_version",
        "code_fingerprint",
        "NCCL_ALGO",
        "triton",
    ]
    assert "(1) driver_version 570.1" in Path("history/figures/train-history.svg").read_text()
    assert failures("history/latest", reports[4]) == {("started", "STALE")}

    with pytest.raises(InputError, match="is no history"):
        say("history", reports[0], reports[1])
    with pytest.raises(InputError, match="has no night"):
        say("history", "nowhere")
