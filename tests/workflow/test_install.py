"""The README and the walk-through, scaled down, from a wheel that is away from the checkout."""

import json
import re
import shlex
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from support import data, families
from support.experiments import ROOT, code_blocks
from support.workflow import WITHOUT_SHARED_MEMORY, call, table

pytestmark = pytest.mark.ranks


def commands(page):
    lines = "".join(code_blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("shardbench")]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of an environment that has the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder / "dist", ROOT)
    (wheel,) = (folder / "dist").glob("*.whl")
    environment = folder / "an environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # The dependencies are borrowed. A path given this way does not bring its editable installs.
    (site,) = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert call(python, "-c", "import shardbench as s; print(s.__file__)").startswith(str(site))
    assert (site / "shardbench/bundled/workflow/models/granite-moe-1b/config.json").exists()
    return environment / "bin"


def small_model_called(name):
    """A folder, which transformers and shardbench take in place of the hub's model."""
    model = transformers.AutoModelForCausalLM.from_config(
        families.config("qwen3", max_position_embeddings=1024)
    )
    model.save_pretrained(name)
    words = Tokenizer(models.WordLevel({"?": 0, "a": 5, "b": 6, "c": 7}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(name)


def scale_down(path):
    """To two short runs of one rank."""
    experiment = yaml.safe_load(path.read_text())
    experiment["defaults"] |= {"seq_len": 16, "ranks_per_node": 1, "global_batch": 2, "steps": 5}
    del experiment["studies"]["ceilings"], experiment["studies"]["engines"]["include"][2:]
    path.write_text(json.dumps(experiment))


def test_the_wheel_has_the_smoke_experiment_and_the_profile(installed, here):
    output = call(installed / "shardbench", "run", "-n", "--profile=slurm")
    assert re.search(r"^measure +4$", output, re.MULTILINE)


def test_the_walk_through(installed, here):
    steps = commands("docs/walkthrough.md")
    assert all(command in steps for command in commands("README.md"))
    small_model_called("Qwen/Qwen3-0.6B")
    Path("paper.yaml").write_text(*code_blocks("docs/walkthrough.md", "yaml"))
    said = {}
    shardbench = installed / "shardbench"
    for _, name, *options in steps:
        if name == "run":
            assert re.search(r"(?m)^measure +2$", call(shardbench, name, *options, "-n"))
            del options[-2:]  # without Slurm, as the page says
        said[name] = call(shardbench, name, *options)
        if name == "init" and "--question" not in options:
            scale_down(Path("engine.yaml"))

    runs = table("runs", "engine")
    assert list(runs["status"]) == ["ok", "ok"]
    assert len(said["run"].splitlines()) <= 25
    assert not re.search(r"[\r\x1b]", said["run"])
    for number, run in enumerate(runs.sort_values("started_at").itertuples(), 1):
        assert f"\n[{number}/2] {run.run_id} (engines: " in said["run"]
        assert said["run"].count(f" {run.tokens_per_second:,.0f} tokens/s\n") == 2
    assert said["run"].endswith("Report: results/reports/engine/index.html\n")
    assert "localrule measure" in max(Path(".snakemake/log").iterdir()).read_text()
    assert json.loads(Path("ds_config.json").read_text())["zero_optimization"]["stage"] == 3
    assert "ktokens/s" in Path("paper/figures/engines-throughput.svg").read_text()
    assert Path("paper/figures/engines-throughput-1col.pdf").exists()
    assert all(map(Path.exists, (Path("layout.yaml"), Path("file-system.yaml"))))


@pytest.mark.parametrize(("number", "saved"), [(1, "trained"), (2, "fine-tuned")])
def test_the_readmes_scripts(installed, here, number, saved):
    script = code_blocks("README.md", "python")[number]
    name = re.search(r'name = "(.*)"', script)[1]
    small_model_called(name)
    data.save("train.txt", "a b c " * 400)
    data.save("train.py", script.replace("1024", "16").replace("1e-5", "1e-2"))
    command = ["train.py"]
    if "tuned" in script.partition("name =")[0]:
        data.save("start.py", WITHOUT_SHARED_MEMORY)
        command = ["-m", "torch.distributed.run", "--standalone", "start.py", "train.py"]
    output = call(installed / "python", *command, TORCH_COMPILE_DISABLE="1")
    first, *_, last = map(float, re.findall(r"(?m)^\d+\.\d+$", output))
    assert last < first - 1
    assert transformers.AutoTokenizer.from_pretrained(saved).encode("a b") == [5, 6]
    before, after = map(transformers.AutoModelForCausalLM.from_pretrained, (name, saved))
    assert (before.lm_head.weight - after.lm_head.weight).abs().max() > 0.05
