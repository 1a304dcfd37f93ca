"""A report's recipe, `shardbench reproduce`, and the commands of docs/reproducing.md."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import constants
from snakemake.cli import parse_args

from shardbench.advice import compare, reproduction
from shardbench.analysis import recipe, tables
from shardbench.cli import app, reproduce
from shardbench.experiment import plan
from shardbench.report import build, page
from shardbench.system import packages
from shardbench.system.errors import InputError
from shardbench.workflow import profile
from snakemake_executor_plugin_submitit import ExecutorSettings
from support import data
from support.experiments import ROOT, load, one_run, write
from support.families import FAMILIES
from support.results import made_up
from support.workflow import BIN, call, table

pytestmark = pytest.mark.usefixtures("here")
OLD, NEW = "a" * 40, "b" * 40


def published(text, site=None, **options):
    report = made_up(text, **options)
    recipe.note(report, Path("experiment.yaml"), plan.load(Path("experiment.yaml")), site)
    tables.collect(report)
    return report


def forged(experiment, **fields):
    report = made_up("studies: {a: }")
    (report / recipe.FILE).write_text(json.dumps({"experiment": experiment} | fields))
    tables.collect(report)
    return report


@pytest.fixture
def started(monkeypatch):
    """The experiments that would have been run."""
    found = []
    monkeypatch.setattr(reproduce, "_run", lambda file, _options: found.append(file) or 0)
    return found


def attempt(report, *options):
    app(["reproduce", str(report), *options], standalone_mode=False)


@pytest.mark.ranks
def test_the_page(here):
    text = (ROOT / "docs/reproducing.md").read_text()
    experiment, publish, ask, answer, supply = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    Path("study.yaml").write_text(experiment)
    call("sh", "-ec", publish, PATH=path)
    assert not [p for p in Path("published").rglob("*.*") if b"my-own-secret" in p.read_bytes()]
    assert "torch==" in table("runs", "study")["packages"][0]

    shutil.copytree("published", "reader/published")
    os.chdir("reader")
    Path("profiles/default").mkdir(parents=True)  # as if it had come with the report
    Path("profiles/default/config.yaml").write_text("dry-run: true")
    assert answer in call("sh", "-ec", ask, expect=2, PATH=path)
    output = call("sh", "-ec", supply, PATH=path)
    assert re.search(r"loss .* agrees", output)
    assert "cores:" in Path("again/original-profile.yaml").read_text()
    assert Path("again/original-packages.txt").read_text().split() == packages.installed()


def test_the_recipe_plans_the_same_runs(started):
    config = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    config |= {"optimizer": {"type": "AdamW", "params": {"betas": [0.8, 0.9], "lr": "auto"}}}
    Path("mine.json").write_text(json.dumps(config))
    text = """
        defaults: {lr: 1e-4, label: "null", tuned: no, model: {layers: 2}}
        studies:
          a: &first
            grid: {seed: [010, 1], ds_config: [mine.json, none], env.OMP_PROC_BIND: [close, null]}
            exclude: [{seed: 1, zero_stage: 2}]
          größe: {<<: *first, repeats: 2}
          plain:
    """
    attempt(published(text), "--yes")
    assert plan.load(*started).studies == load(text).studies


def test_nothing_private_is_in_the_recipe(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "inherited-CANARY")
    Path("ds.json").write_text(
        '{"comet": {"api_key": "CANARY"}, "bf16": {"enabled": true}} // CANARY'
    )
    data.save("mine.txt", "CANARY has a rash. " * 20)
    slurm = {
        "setup": ["module load cuda/13.0", "export MINE=CANARY", "wandb login CANARY"],
        "sbatch": ["reservation=night", "export=ALL,MINE=CANARY", "comment CANARY"],
        "srun": ["container-image=docker://me:CANARY@host/image"],
    }
    study = {
        "set": {"env": {"A": "CANARY"}, "ds_config": "ds.json", "data": "mine.txt"},
        "grid": {"env.B": ["CANARY-1", "CANARY-2"], "label": ["inherited-CANARY", "x"]},
        "exclude": [{"env": {"B": "CANARY-1"}}],
        "resources": slurm,
    }
    text = json.dumps({"studies": {"a": study}, "container": "oras://me:CANARY@host/image"})
    report = published(f"{text} # CANARY", {f"submitit-{key}": own for key, own in slurm.items()})
    found = tables.read(report)
    shown = page.render("name", found, [], [])
    assert "CANARY" not in (report / recipe.FILE).read_text() + shown
    assert all(words in shown for words in ("module load cuda/13.0", "reservation=night", "bf16"))

    needs = list(reproduction.unpack(report, found, Path("again")).needs())
    names = {re.match(r"line \d+, ([\w.]+):", need)[1] for need in needs}
    slurms = {f"resources.{key}" for key in slurm}
    assert names == {"env.A", "env.B", "data", "label", "container", *slurms}


def test_a_script_needs_its_files_and_its_secrets():
    for name in ("train.py", "model.toml", "metrics.json"):
        data.save(name, "# CANARY")
    text = """
        studies:
          a:
            job: script
            set:
              script: train.py
              arguments:
                [--api-key, CANARY, --config=model.toml, --out, metrics.json, A.KEY, CANARY]
              arguments.--token: CANARY
              arguments.--opts: '{"api_key": "CANARY"}'
              python: [env, MINE=CANARY, python3]
    """
    recipe.note(Path(), write(text), load(text), None)
    found = recipe.read(Path())
    assert "CANARY" not in found.model_dump_json()
    assert found.own_files == ["train.py", "model.toml"]
    data.save(f"again/{reproduction.EXPERIMENT}", found.experiment)
    again = reproduction.Reproduction(Path("again"), found)
    assert len(list(again.needs())) == 7
    data.save("again/model.toml", "hook = 'mine'")
    assert "  | hook = 'mine'" in again.risks(uses_its_profile=False)


def test_the_profile_in_force_is_one_that_snakemake_reads():
    site = ExecutorSettings(partition="gpu", exclusive=True, setup=["module load cuda"])
    defaults = parse_args(["--profile", str(ROOT / "profiles/slurm")])[1].default_resources
    workflow = SimpleNamespace(
        executor_settings=site,
        resource_settings=SimpleNamespace(cores=None, nodes=64, default_resources=defaults),
        deployment_settings=SimpleNamespace(deployment_method=set()),
    )
    report = published("studies: {a: }", profile.in_force(workflow))
    recipe.note(report, Path("experiment.yaml"), load("studies: {a: }"), None)  # measures nothing
    Path("site.yaml").write_text(recipe.read(report).profile)
    _, read = parse_args(["--profile", "site.yaml"])
    assert (read.jobs, read.submitit_exclusive, read.submitit_setup) == (64, True, site.setup)
    assert {name: own.raw for name, own in read.default_resources.items()} == {
        name: own.raw for name, own in defaults.items()
    }


@pytest.mark.parametrize(
    "risk",
    [
        "defaults: {model: 'PY:model.py:build'}",
        "defaults: {env: {LD_PRELOAD: x.so}}",
        "defaults: {checkpoint_dir: elsewhere}",
        "defaults: {data: ../notes.txt}",
        "defaults: {data: '[\"/notes.txt\"]'}",
        "defaults: {tokenizer: 'hf:/notes'}",
        "defaults: {ds_config: ds_config-1.json}",
        "studies: {a: {grid: {script: [train.py]}}}",
        "studies: {a: {include: [{a_later_setting: word}]}}",
        "studies: {label: {resources: {setup: [date]}}}",
        "container: image.sif",
        "trackers: [wandb]",
    ],
)
def test_what_could_run_is_shown_and_waits_for_a_yes(started, capsys, risk):
    report = forged(risk)
    with pytest.raises(InputError, match="--yes"):
        attempt(report)
    assert (started, "  line 2, " in capsys.readouterr().out) == ([], True)
    attempt(report, "--yes")
    assert len(started) == 1


def test_code_and_a_named_profile_are_shown_whole_and_cannot_hide(started, capsys):
    data.save("reproduction/model.py", "open('ran', 'w')  # \x1b[2K")
    report = forged("defaults: {model: 'py:model.py:build'}", profile="submitit-setup: [date]")
    with pytest.raises(InputError, match="--yes"):
        attempt(report, "--profile=reproduction/original-profile.yaml")
    output = capsys.readouterr().out
    assert "| open('ran', 'w')  # \\x1b[2K" in output
    assert "| submitit-setup: [date]" in output
    assert not started
    assert not list(Path().rglob("ran"))


def test_a_plain_experiment_runs_unasked_and_packages_are_only_names(started, capsys):
    text = "studies: {a: {grid: {engine: [fsdp2], precision: [bf16], recompute: [auto, no]}}}"
    listed = "torch==0.1 --index-url=http://host x@http://host"
    attempt(published(text, outcome=lambda _: {"packages": listed}))
    assert len(started) == 1
    assert "has not: torch==0.1." in capsys.readouterr().out
    assert Path("reproduction/original-packages.txt").read_text() == "torch==0.1\n"


def test_no_result_is_reused_or_replaced(started, monkeypatch):
    monkeypatch.setattr(
        build, "_draw", lambda _report, _tables, draft: (draft / "index.html").touch()
    )
    report = published("studies: {a: }")
    with pytest.raises(InputError, match="results/runs is in the way"):
        attempt(report, "-o", ".")
    attempt(report)
    with pytest.raises(InputError, match=r"reproduction\.yaml is in the way"):
        attempt(published("studies: {b: }"))
    build.from_reports({"x": report, "y": report}, Path("both"), lambda found: found)
    assert list(tables.read(Path("both")).recipes) == ["x", "y"]
    with pytest.raises(InputError, match="joins several"):
        attempt("both", "-o", "other")
    with pytest.raises(InputError, match="does not hold its experiment"):
        attempt(ROOT / "results/reference/network", "-o", "other")
    assert len(started) == 1


@pytest.fixture
def hub_cache(monkeypatch, described):
    """Two commits of one model, with the same files. `main` and the tag `v1` are the older."""
    data.hf_folder("qwen3", True, **FAMILIES["qwen3"])
    repository = Path("hub/models--lab--tiny").absolute()
    for commit in (OLD, NEW):
        shutil.copytree("qwen3", repository / "snapshots" / commit)
    for name in ("main", "v1"):
        data.save(repository / "refs" / name, OLD)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repository


def test_a_pin_enters_the_id_and_outlasts_the_branch(hub_cache, started):
    def id_of(model):
        return one_run(model=f"hf:{model}", tokenizer="bytes").id

    assert id_of("lab/tiny") == id_of("qwen3")  # by its files, as ever
    assert id_of("lab/tiny@v1") == id_of(f"lab/tiny@{OLD}")
    assert len({id_of("lab/tiny"), id_of(f"lab/tiny@{OLD}"), id_of(f"lab/tiny@{NEW}")}) == 3
    for bad in ("lab/tiny@", "lab/tiny@v2"):
        with pytest.raises(InputError, match=bad):
            id_of(bad)

    report = published("defaults: {model: 'hf:lab/tiny', tokenizer: bytes}\nstudies: {a: }")
    (hub_cache / "refs/main").write_text(NEW)
    attempt(report)
    (experiment,) = started
    assert yaml.safe_load(experiment.read_text())["defaults"]["model"] == f"hf:lab/tiny@{OLD}"
    before = tables.read(report)
    after = tables.read(made_up(experiment.read_text(), results="again", seed=1))
    assert [found.runs[0]["model_revision"] for found in (before, after)] == [OLD, OLD]
    result = compare.compare(before, after, compare.Rules(tolerance=0.1), {})
    assert not result.failures
    assert "agrees" in [check.verdict for check in result.checks]
