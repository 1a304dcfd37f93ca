"""The workflow on this machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path
from unittest import mock

import psutil
import pytest

from shardbench.experiment import plan
from shardbench.records import attempts, provenance
from shardbench.records.layout import RunFolder
from shardbench.system.files import PACKAGE
from support.cluster import wait_until
from support.experiments import write
from support.results import made_up, run_folders
from support.workflow import SHARDBENCH, SNAKEMAKE, call, copy_checkout, logs, measured, table

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def smoked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a checkout")
    copy_checkout(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        call(SNAKEMAKE, "--cores", "all")
    return folder


@pytest.fixture
def smoke(smoked, here):
    """A checkout in which the smoke experiment has run."""
    shutil.copytree(smoked, here, symlinks=True, dirs_exist_ok=True)


def would_run(*options, **environment):
    output = call(SNAKEMAKE, "--dry-run", *options, **environment)
    return {rule: int(count) for rule, count in re.findall(r"^(\w+) +(\d+)$", output, re.MULTILINE)}


def test_the_smoke_experiment(smoke):
    runs = table("runs", "smoke")
    assert set(runs["status"]) == {"ok"}
    trained = runs.query("job == 'train'")
    assert set(trained["zero_stage"]) == {3}
    assert set(trained["ranks_per_node"]) == {2}
    assert set(trained["offload_optimizer"]) == {"none", "cpu"}
    for _, losses in table("steps", "smoke").query("rank == 0").groupby("run_id")["loss"]:
        assert losses.iloc[-1] < losses.iloc[0] - 1
    assert table("checkpoints", "smoke")["verified"].tolist() == [True, True]
    figures = {path.name for path in Path("results/reports/smoke/figures").glob("*.p*")}
    assert {"placement-throughput.pdf", "saving-checkpoint-bandwidth.png"} <= figures


def test_a_second_run_does_nothing_even_after_edits_to_the_rules(smoke):
    before = measured()
    shutil.rmtree("results/cache")
    rule = Path("workflow/rules/measure.smk")
    rule.write_text(rule.read_text().replace("exec ", "exec  "))
    assert "Nothing to be done" in call(SNAKEMAKE, "--cores", "all")
    assert measured() == before


def test_a_damaged_record_costs_its_run_and_a_failed_report_costs_nothing(smoke):
    report = Path("results/reports/smoke")
    (report / "figures/mine.txt").write_text("mine")
    kept = [report / "index.html", *report.glob("*.parquet"), *report.glob("figures/*")]
    old = {path: path.read_bytes() for path in kept}
    (probe,) = table("runs", "smoke").query("job == 'probe'")["run_id"]
    Path(f"results/runs/{probe}/run.parquet").write_bytes(b"PAR1")
    trained = table("runs", "smoke").query("job == 'train'")["run_id"].iloc[0]
    Path(f"results/runs/{trained}/steps.parquet").unlink()

    (report / ".shardbench-draft").touch()  # so that the new report cannot be written
    output = call(SHARDBENCH, "run", expect=1)
    assert ("Not a directory" in output, "Traceback" in output) == (True, False)
    assert {path: path.read_bytes() for path in kept} == old

    (report / ".shardbench-draft").unlink()
    (report / "index.html").unlink()
    output = call(SHARDBENCH, "run", expect=1)
    assert f"{probe} (ceilings) failed: cannot read results/runs/{probe}/run.parquet" in output
    assert table("runs", "smoke")["status"].value_counts()["failed"] == 2
    assert f"results/runs/{trained}/steps.parquet is missing" in output
    assert "is damaged" in (report / "index.html").read_text()
    assert (report / "figures/mine.txt").exists()


def test_a_deleted_part_of_the_report_is_made_again(smoke):
    shutil.rmtree("results/reports/smoke/figures")
    assert would_run().keys() == {"report", "verdict", "all", "total"}


def test_snakemakes_own_report_holds_the_figures_and_the_page(smoke):
    call(SNAKEMAKE, "--report", "report.zip")
    names = {Path(name).name for name in zipfile.ZipFile("report.zip").namelist()}
    assert {"placement-throughput.png", "index.html"} <= names


def test_a_run_that_cannot_fit_is_skipped_as_predicted_until_that_is_turned_off(here):
    text = "studies: {huge: {set: {model: gpt3-175b, device: cuda}}}\n"
    text += "predictions: {skip: %s, device_memory: 80GiB}"
    write(text % "yes")
    output = call(SHARDBENCH, "run", "experiment.yaml", expect=1)
    assert "predicted, and not run: it needs at least" in output
    assert "Nothing was measured" in output
    assert table("runs")[["status", "predicted"]].values.tolist() == [["out_of_memory", True]]
    assert "1 of 1 run(s) ended\n  1 skipped" in call(SHARDBENCH, "status")
    write(text % "no")
    assert re.search(
        r"^measure +1$", call(SHARDBENCH, "run", "experiment.yaml", "-n"), re.MULTILINE
    )


def test_by_default_a_run_that_cannot_fit_this_machine_is_not_started(here):
    write("defaults: {device: cpu}\nstudies: {a: {grid: {model.hidden: [128, 1048576]}}}")
    assert re.search(r"(?m)^measure +1$", call(SHARDBENCH, "run", "experiment.yaml", "-n"))


def test_a_retried_run_that_is_now_skipped_leaves_the_report(here):
    text = "studies: {huge: {set: {model: gpt3-175b, device: cuda, device_memory_limit: 2GiB}}}"
    (folder,) = run_folders(made_up(text, lambda _: {"status": "failed", "reason": "no GPU"}))
    call(SHARDBENCH, "run", "experiment.yaml", expect=1)
    assert list(table("runs")["status"]) == ["failed"]
    call(SHARDBENCH, "run", "experiment.yaml", "--retry=failed", expect=1)
    assert not folder.record.exists()
    assert table("runs")[["status", "predicted"]].values.tolist() == [["out_of_memory", True]]


def test_a_new_grid_value_runs_only_the_new_cells(smoke):
    text = Path("workflow/experiments/smoke.yaml").read_text()
    write(text.replace("[none, cpu]", "[none, cpu, nvme]"))
    shutil.rmtree("results/cache")
    assert would_run("--configfile", "experiment.yaml")["measure"] == 1


def test_editing_a_figure_redraws_and_measures_nothing(smoke):
    shutil.copytree(PACKAGE, "edited/shardbench")
    with Path("edited/shardbench/report/figures/throughput.py").open("a") as file:
        file.write("# edited\n")
    jobs = would_run(PYTHONPATH="edited")
    assert jobs["report"] == 1
    assert "measure" not in jobs


def test_the_report_follows_the_experiment_there_and_back(smoke):
    before = measured()
    text = Path("workflow/experiments/smoke.yaml").read_text()
    write(text.replace("[none, cpu]", "cpu").replace("placement:", "renamed:"))
    call(SHARDBENCH, "run", "experiment.yaml")
    assert list(table("runs", "smoke")["study"]) == ["renamed", "saving", "ceilings"]
    assert not list(Path("results/reports/smoke/figures").glob("placement*"))
    assert would_run().keys() == {"report", "verdict", "all", "total"}
    assert measured() == before


def test_bad_runs_are_rows_and_only_failures_fail_the_workflow(here):
    hostile = "it's; $(touch injected) {x}.txt"
    Path(hostile).write_text("one-long-word" * 999)
    studies = {"far away": {"set": {"nodes": 2}}}
    write(json.dumps({"name": "my experiment", "studies": studies}))
    assert "Nothing was measured" in call(SHARDBENCH, "run", "experiment.yaml", expect=1)
    assert list(table("runs", "my experiment")["status"]) == ["unsupported"]

    write(
        json.dumps(
            {"studies": studies | {"short": {"set": {"data": hostile, "tokenizer": "words"}}}}
        )
    )
    for _ in range(2):
        output = call(SHARDBENCH, "run", "experiment.yaml", expect=1)
        short = table("runs").iloc[1]
        assert (short["status"], short["data"]) == ("failed", hostile)
        assert "the data has 1 tokens, and seq_len 64 needs 65" in output
        assert f"results/runs/{short['run_id']}/log.txt" in output
    assert Path("results/reports/experiment/figures/short-throughput.png").exists()
    assert not list(Path().rglob("injected"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--configfile", "experiment.yaml"], "line 4 (studies.a.set.steps): duplicate key"),
        (["--config", "steps=3"], "--config has no effect"),
    ],
)
def test_bad_input_is_refused_before_any_job(here, options, message):
    copy_checkout(here)
    write("studies:\n  a:\n    set: {steps: 3,\n      steps: 4}")
    assert message in call(SNAKEMAKE, "--profile", "slurm", *options, expect=1)
    assert not Path("results").exists()


def test_status_names_a_failure_and_retry_measures_only_that_run_again(here):
    write("""
        studies:
          no-room: {job: probe, set: {checkpoint_dir: blocked, probe_bytes: 1MiB, device: cpu}}
          impossible: {set: {engine: tensor, ranks_per_node: 3}}
    """)
    Path("blocked").touch()
    call(SHARDBENCH, "run", "experiment.yaml", expect=1)
    before, shown = measured(), call(SHARDBENCH, "status")
    assert "experiment: 2 of 2 run(s) ended\n  1 failed, 1 unsupported" in shown
    folder = Path(
        re.search(r"failed: checkpoint_dir: cannot make .*\n +log: (.*)", shown)[1]
    ).parent
    assert "Did you mean 'failed'" in call(SHARDBENCH, "run", "--retry", "faild", expect=2)
    assert "measure" in call(SHARDBENCH, "run", "experiment.yaml", "--retry=failed", "-n")
    assert measured() == before

    Path("blocked").unlink()
    call(SHARDBENCH, "run", "--retry", "Failed,hang", "experiment.yaml")
    assert table("runs")[["status", "attempt"]].values.tolist() == [["ok", 2], ["unsupported", 1]]
    assert [path.parent for path, time in measured().items() if time != before[path]] == [folder]
    (kept,) = attempts.earlier(RunFolder(folder))
    assert attempts.record_of(kept)["status"] == "failed"
    assert "cannot make" in kept.log.read_text()
    with mock.patch.object(provenance, "code_fingerprint", return_value="edited"):
        assert attempts.matching([RunFolder(folder)], {"stale"})
    assert not attempts.matching([RunFolder(folder)], {"stale"})


def test_ctrl_c_is_no_failure(here):
    path = write("studies: {a: {set: {steps: 1e6, engine: fsdp2}, repeats: 2}}")
    pipes = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    # A shell makes its background jobs ignore the signal.
    with subprocess.Popen(["env", "--default-signal=INT", SHARDBENCH, "run", path], **pipes) as run:
        wait_until(lambda: "data: " in logs(), "the first run to start")
        os.killpg(run.pid, signal.SIGINT)
        output = run.communicate(timeout=120)[1]
    assert "Interrupted, with 2 of 2 run(s) left" in output
    assert (run.returncode, "failed" in output) == (1, False), output


def test_sigterm_ends_the_runs_too_and_a_second_night_leaves_a_running_one_alone(here):
    path = write("studies: {a: {set: {steps: 1e6, engine: fsdp2}, repeats: 2}}")
    with subprocess.Popen([SHARDBENCH, "run", path], stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: "data: " in logs(), "the first run to start")
        refusal = subprocess.run(
            [SHARDBENCH, "run", path, "--fresh"], capture_output=True, check=False
        )
        started = psutil.Process(run.pid).children(recursive=True)
        run.terminate()
        output = run.communicate(timeout=120)[1]
    assert b"another command is working on the runs of experiment" in refusal.stderr
    assert "Interrupted, with 2 of 2 run(s) left" in output
    assert (run.returncode, "failed" in output) == (1, False), output
    assert started
    assert not any(process.is_running() for process in started)


@pytest.mark.parametrize("deadline", ["0.1s", "5s"])  # the first passes as Snakemake starts
def test_a_deadline_fails_the_sweep_and_fresh_forgets_an_earlier_nights_save(here, deadline):
    path = write("studies: {a: {set: {steps: 1e6, engine: fsdp2}}}")
    ((run_id, run),) = plan.load(path).runs.items()
    save = RunFolder.of(Path("results"), run_id).restart_folder(run.settings) / "earlier"
    save.mkdir(parents=True)
    output = call(SHARDBENCH, "run", path, "--fresh", "--deadline", deadline, expect=1)
    assert "Stopped at the deadline, with 1 of 1 run(s) left" in output
    assert (list(table("runs")["status"]), save.exists()) == (["failed"], False)
