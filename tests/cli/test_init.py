"""`shardbench init`, on made-up answers of sinfo and sacctmgr, and the JSON Schema."""

import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from shardbench.advice import forecast
from shardbench.cli import app
from shardbench.experiment import plan
from shardbench.starter import site
from shardbench.system import gpus
from shardbench.system.errors import InputError
from snakemake_executor_plugin_submitit import slurm
from support.experiments import ROOT

SCHEMA = ROOT / "workflow/schemas/experiment.schema.json"
SINFO = """\
CLUSTER: north
cpu*|up|3-00:00:00|400|128|250000|(null)
gpu|up|30:00|2|48|380000|gpu:v100:4(S:0-1)
gpu|up|30:00|10|64+|500000+|gpu:a100:4(S:0,1),shard:a100:16
gpu|up|30:00|1|96|1|gpu:h100:8
gpu|up|30:00|40|64|500000|gpu:1g.10gb:28
private|up|infinite|50|112|2000000|gpu:h100:8
old|down|infinite|900|16|64000|gpu:8
"""
ASSOCIATIONS = "physics|cpu|normal\nphysics|gpu|normal\nvision|gpu|high,normal\n"


@pytest.fixture
def init(here, monkeypatch):
    monkeypatch.setattr(gpus, "count", lambda: 0)

    def call(*arguments, sinfo=None):
        def answer(command, *options):
            if command == "sinfo":
                return sinfo
            return ASSOCIATIONS if "associations" in options else "vision\n"

        monkeypatch.setattr(slurm, "ask", answer)
        return CliRunner().invoke(app, ["init", *arguments], catch_exceptions=False).output

    return call


def faults(text):
    validator = jsonschema.Draft7Validator(json.loads(SCHEMA.read_text()))
    return [error.message for error in validator.iter_errors(yaml.safe_load(text))]


def test_the_profile_has_a_partition_with_gpus_that_the_user_may_use(init):
    assert "shardbench run engine.yaml --profile slurm" in init("gpt2", sinfo=SINFO)
    shipped = yaml.safe_load((ROOT / "profiles/slurm/config.yaml").read_text())
    assert yaml.safe_load(Path("slurm/config.yaml").read_text()) == shipped | {
        "submitit-partition": "gpu",
        "submitit-account": "vision",
        "submitit-gpu-type": "a100",
        "submitit-cpus-per-task": 16,
        "default-resources": {"runtime": 30, "mem_mb": 12000},
    }
    for run in plan.load(Path("engine.yaml")).runs.values():
        assert (run.settings.ranks_per_node, run.settings.device) == (4, "cuda")


def test_the_profile_has_the_nodes_that_fit(init):
    init("gpt2", "--ranks-per-node=8", sinfo=SINFO)
    profile = yaml.safe_load(Path("slurm/config.yaml").read_text())
    chosen = [profile[f"submitit-{key}"] for key in ("gpu-type", "cpus-per-task", "omit")]
    assert chosen == ["h100", 12, ["mem"]]


@pytest.mark.parametrize("question", ["engine", "layout", "file-system"])
@pytest.mark.parametrize("sinfo", [None, SINFO])
def test_each_question_gives_runs_that_can_be_measured(init, question, sinfo):
    init("llama2-7b", f"--question={question.upper()}", sinfo=sinfo)
    path = Path(f"{question}.yaml")
    runs = plan.load(path).runs.values()
    assert [run.unsupported for run in runs if run.unsupported] == []
    assert sum(run.job != "probe" for run in runs) >= 2
    assert faults(path.read_text()) == []
    assert Path(re.search(r"\$schema=(.*)", path.read_text())[1]).read_text() == SCHEMA.read_text()
    assert Path("slurm").exists() == bool(sinfo)


@pytest.mark.parametrize(
    ("options", "sinfo", "gpu", "ranks", "job"),
    [
        (["--nodes=3", "--gpu=h100", "--network-gbit=3200"], None, "h100", 24, "train"),
        (["--nodes=16"], None, "H100", 32, "train"),
        (["--nodes=10"], SINFO, "A100 40GB", 40, "train"),
        (["--nodes=2", "--gpu=B200"], SINFO, "B200", 16, "rehearsal"),
    ],
)
def test_the_layouts_fit_the_gpu_that_is_named_or_found(init, options, sinfo, gpu, ranks, job):
    said = init("llama2-70b", "--question=layout", *options, sinfo=sinfo)
    assert ("which is a guess" in said) == ("--network-gbit=3200" not in options)
    planned = plan.load(Path("layout.yaml"))
    assert planned.cluster.gpu == gpu
    predictor = forecast.Forecast(planned.predictions, None, cluster=planned.cluster)
    layouts = [planned.runs[run_id] for run_id in planned.studies["layouts"]]
    assert len(layouts) >= 2
    for run in layouts:
        predicted = predictor.of(run)
        assert (run.job, run.settings.ranks, predicted["predicted_excess"]) == (job, ranks, None)
        assert predicted["predicted_step_seconds"]


def test_folders_stay_text(init):
    folders = ["a: b #c", "$SCRATCH/{{ x }}", "données"]
    init("gpt2", "--question=file-system", *(f"--folder={name}" for name in folders))
    runs = plan.load(Path("file-system.yaml")).runs.values()
    assert {run.settings.checkpoint_dir for run in runs} == set(folders)


def test_no_file_is_replaced(init):
    Path("slurm").mkdir()
    mine = [Path("slurm/config.yaml"), Path("experiment.schema.json"), Path("layout.yaml")]
    for path in mine:
        path.write_text("mine")
    assert "Kept the profile in slurm" in init("gpt2", sinfo=SINFO)
    with pytest.raises(InputError, match=r"layout\.yaml exists already"):
        init("gpt2", "--question=layout")
    assert [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gtp2"], "^unknown model preset 'gtp2'. Did you mean 'gpt2'"),
        (["gpt2", "--partition=gpus"], "Did you mean 'gpu'"),
        (["gpt2", "--partition=old"], "Valid: cpu, gpu, private"),
        (["gpt2", "--partition=private"], "no account of yours for private"),
        (["gpt2", "--nodes=11"], "too many for the partition gpu: 10 node"),
        (["./nope"], "not a folder here, nor a name on the hub"),
        (["gpt2", "--folder=a"], "is for --question file-system"),
        (["gpt2", "--question=layout", "--nodes=1", "--ranks-per-node=1"], "only one layout"),
        (["gpt2", "--gpu=H100"], "are for --question layout"),
        (["gpt2", "--question=layout", "--gpu=H1000"], "^unknown GPU 'H1000'"),
        (["gpt3-175b", "--question=layout", "--nodes=1"], "smallest cluster on which it fits"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(init, arguments, message):
    with pytest.raises(InputError, match=message):
        init(*arguments, sinfo=SINFO)
    assert not list(Path().iterdir())


@given(
    st.sampled_from(["", "a100:", "a100_3g.20gb:", "2080:"]),
    st.integers(1, 16),
    st.sampled_from(["", "(S:0-1)", "(S:0,2)", ",mps:400", ",shard:a100:64(S:0)"]),
    st.sampled_from(["", "nvme:1,", "vgpu:32,"]),
)
def test_gpus_are_counted_in_each_spelling_of_sinfo(kind, count, after, before):
    (nodes,) = site.read_nodes(f"p|up|1:00:00|1|8|1000|{before}gpu:{kind}{count}{after}")
    assert (nodes.gpus, nodes.gpu_type) == (count, kind[:-1] or None)


def test_the_schema_is_current_and_accepts_every_shipped_experiment():
    assert runpy.run_path(ROOT / "scripts/experiment_schema.py")["text"]() == SCHEMA.read_text(), (
        "make docs"
    )
    texts = [path.read_text() for path in ROOT.glob("workflow/experiments/*.yaml")]
    texts.append((ROOT / "examples/paper.yaml").read_text())
    for page in ROOT.glob("docs/*.md"):
        examples = re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
        texts += [text for text in examples if re.search("(?m)^(studies|appearance):", text)]
    for text in texts:
        assert faults(text) == [], text


@pytest.mark.parametrize(
    "text",
    [
        "studys: {}",
        "defaults: {seq_length: 8}",
        "defaults: {precision: bf17}",
        "defaults: {zero_stage: [2, 3]}",
        "defaults: {model: {depth: 2}}",
        "defaults: {model: lama3-8b}",
        "defaults: {seq_len: -1}",
        "defaults: {steps: 1.5}",
        "defaults: {lr: fast}",
        "defaults: {deepspeed.aio.queue_dept: 2}",
        "defaults: {deepspeed: {zero_optimization: {overlap_com: true}}}",
        "studies: {a: {grid: {engine: [fsdp2, megatron]}}}",
        "studies: {a: {repeat: 2}}",
        "appearance: {figures: {a: {colour: red}}}",
    ],
)
def test_the_schema_marks_a_mistake(text):
    assert faults(text)
