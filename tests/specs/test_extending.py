"""docs/architecture.md's "Extending it", followed in a copy of the package with toy/'s modules."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from shardbench.system.files import PACKAGE
from support import plain
from support.experiments import TINY, one_run, write
from support.workflow import SHARDBENCH, call, copy_checkout, table

COPY = Path("scripts/shardbench")


@pytest.fixture
def extended(here, monkeypatch):
    copy_checkout(here)
    shutil.copytree(PACKAGE, COPY)
    shutil.copytree(Path(__file__).with_name("toy"), COPY, dirs_exist_ok=True)
    edit("specs/engines/__init__.py", '"mobius",', '"mobius", "replicas",')
    edit("specs/writers/__init__.py", '"direct"', '"direct", "per_rank"')
    monkeypatch.setenv("PYTHONPATH", str(here / "scripts"))


def edit(name, old, new):
    text = (COPY / name).read_text()
    assert old in text
    (COPY / name).write_text(text.replace(old, new))


@pytest.mark.ranks
def test_a_toy_engine_and_writer_are_planned_run_and_drawn(extended):
    studies = {
        "training": {
            "set": {"reduce_dtype": "float64"},
            "grid": {"offload_param": ["none", "cpu"]},
        },
        "saving": {"job": "checkpoint", "set": {"writer": "per_rank", "ranks_per_node": 1}},
    }
    defaults = TINY | {"engine": "replicas", "ranks_per_node": 2}
    write(json.dumps({"defaults": defaults, "studies": studies}))
    trained, refused, saved = json.loads(call(SHARDBENCH, "plan", "experiment.yaml", "--json"))
    assert trained["state_bytes_per_device"] == 16 * trained["parameters"]
    assert refused["unsupported"] == "replicas stay on the device"

    call(SHARDBENCH, "run", "experiment.yaml")
    runs, (save,) = table("runs"), table("checkpoints").to_dict("records")
    assert list(runs["status"]) == ["ok", "unsupported", "ok"]
    assert list(runs["reduce_dtype"]) == ["float64", "float64", "float32"]
    expected = plain.losses(one_run(**TINY, ranks_per_node=2))
    assert runs["final_loss"][0] == pytest.approx(expected[-1], abs=1e-5)
    assert save["verified"]
    assert save["bytes"] == pytest.approx(saved["checkpoint_bytes"], rel=0.15)

    figures = Path("results/reports/experiment/figures")
    pixels = imread(figures / "training-throughput.png")[..., :3]
    assert (abs(pixels - to_rgb("#56b4e9")).max(axis=-1) < 0.01).mean() > 0.01
    assert "per_rank" in (figures / "saving-checkpoint-bandwidth.csv").read_text()


@pytest.mark.ranks
def test_a_toy_optimizer_trains_saves_and_resumes_from_one_entry(extended):
    entry = '"adamax": OptimizerSpec("torch.optim:Adamax", "adamax", ("exp_avg", "exp_inf")),'
    edit("settings/optimizers.py", "OPTIMIZERS = {", "OPTIMIZERS = {" + entry)
    run_script("toy_optimizer.py")


@pytest.mark.ranks
def test_a_toy_axis_trains_saves_and_resumes_from_four_files(extended):
    setting = 'row_parallel: Count = setting(1, "rows", engine_must_offer=True)'
    edit("settings/common.py", "    replicas: Count", f"    {setting}\n    replicas: Count")
    edit("settings/layout.py", "INNER_AXES = {", 'INNER_AXES = {"rows": "row_parallel", ')
    edit("specs/engines/fsdp2.py", "offers = (", 'offers = ("row_parallel", ')
    edit(
        "engines/mesh/axes.py",
        '    "tensor":',
        '    "rows": __import__("toy_axis").divide, "tensor":',
    )
    run_script("toy_axis.py")


def run_script(name):
    folder = Path(__file__).parent
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(folder.parent), str(folder)])
    call(sys.executable, folder / name, PYTHONPATH=paths)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("engines/replicas", "def traffic", "def trafic", "abstract method"),
        ("engines/replicas", "colour =", "color =", "the spec Replicas lacks colour"),
        ("engines/replicas", "reduce_dtype:", "zero_stage:", "both declare zero_stage"),
        (
            "engines/replicas",
            'setting("float32", "of the all-reduce")',
            "0",
            "declared with setting",
        ),
        ("engines/replicas", '"#56b4e9"', '"56b4e9"', "colour of replicas must be #rrggbb"),
        ("engines/replicas", "SPEC = Replicas()", "SPEC = Replicas", "needs an instance"),
        ("engines/replicas", 'Literal["float32", "float64"]', "tuple[int, int]", "one switch"),
        ("architectures/llama", '"llama2-7b"', '"gpt2"', "gpt2 and llama both have a preset gpt2"),
        ("architectures/llama", '"llama2-7b"', '"qwen3-8b"', "both have a preset qwen3-8b"),
        ("writers/per_rank", "def host_bytes", "def host", "abstract method"),
        ("writers/per_rank", '"per_rank"', '"direct"', "two writers with the name direct"),
    ],
)
def test_a_faulty_spec_is_an_error_at_import(extended, name, old, new, message):
    edit(f"specs/{name}.py", old, new)
    assert message in call(sys.executable, "-c", "import shardbench.experiment.plan", expect=1)
