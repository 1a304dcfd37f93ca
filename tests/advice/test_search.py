"""`shardbench search`, through its command."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from shardbench.cli import app
from shardbench.experiment import plan
from shardbench.system.errors import InputError
from support import data
from support.experiments import MEASURED, ROOT, write

pytestmark = pytest.mark.usefixtures("here", "described")
JOB = {"model": "llama2-13b", "precision": "bf16", "seq_len": 4096, "global_batch": 32}
JOB |= {"nodes": 2, "ranks_per_node": 4}
H100 = {"gpu": "H100", "network_gbit": 1600}
ONE_GPU = {"nodes": 1, "ranks_per_node": 1}


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def searched(*options, cluster=H100, studies=None, name="job.yaml", **settings):
    experiment = {"defaults": JOB | settings, "cluster": cluster, "studies": studies}
    return command("search", write(json.dumps(experiment), name), *options)


def found(*options, **settings):
    return json.loads(searched("--json", *options, **settings).stdout)


def values(entries, key):
    return {entry[key] for entry in entries}


def test_ranks_share_a_sample_only_if_it_is_long_or_there_are_too_few():
    def sizes(**settings):
        fixed = {"model": "llama3-1b", "engine": "fsdp2", "recompute": True, "micro_batch": 1}
        fixed |= {"tensor_parallel": 1, "pipeline_parallel": 1, "replicas": 1}
        return values(found(**fixed | settings), "context_parallel")

    assert sizes() == {1}
    assert sizes(seq_len=32768) == {1, 2, 4}
    assert sizes(global_batch=2) == {4, 8}


def test_all_that_fit_are_listed_fastest_first_with_days_and_cost():
    entries = found("--tokens=100e9", cluster=H100 | {"gpu_hour_price": 2})
    times = [entry["predicted_step_seconds"] for entry in entries]
    assert times == sorted(times)
    assert len(values(entries, "run_id")) == len(entries)
    assert values(entries, "engine") >= {"deepspeed", "fsdp2"}
    assert values(entries, "recompute") == {False, True, "selective", "auto"}
    assert values(entries, "pipeline_schedule") == {None, "1f1b", "interleaved"}
    assert values(entries, "zero_stage") >= {2, 3}
    for name in ("tensor_parallel", "pipeline_parallel", "replicas", "micro_batch"):
        assert values(entries, name) >= {1, 2}
    for name, value in (("unsupported", None), ("global_batch", 32), ("offload_param", "none")):
        assert values(entries, name) == {value}
    assert max(values(entries, "predicted_device_bytes")) < 0.92 * 79.1 * 2**30
    for entry in entries:
        speed = 32 * 4096 / entry["predicted_step_seconds"]
        assert entry["predicted_days"] == pytest.approx(100e9 / speed / 86400, rel=1e-4)
        assert entry["predicted_cost"] == pytest.approx(entry["predicted_days"] * 24 * 8 * 2)
        assert entry["predicted_mfu"] == pytest.approx(
            entry["flops_per_token"] * speed / 8 / 989e12
        )
        for name in ("tokens_per_second", "mfu", "days", "gpu_hours", "cost"):
            low, middle, high = (entry[f"predicted_{name}{end}"] for end in ("_low", "", "_high"))
            assert low < middle < high
    assert entries[0]["may_be_fastest"]


def test_a_slow_network_tells_layouts_apart_and_keeps_the_shards_within_a_node():
    best, *_, worst = found(cluster=H100 | {"network_gbit": 10}, micro_batch=1, engine="fsdp2")
    assert best["pipeline_parallel"] * best["replicas"] >= 2
    assert worst["may_be_fastest"] is False
    assert (best["predicted_days"], best["predicted_cost"]) == (None, None)


@pytest.mark.parametrize("seed", range(8))
def test_what_is_given_stays_and_plan_agrees_with_the_written_experiment(seed):
    draw = random.Random(seed)
    choices = {"engine": ["fsdp2", "deepspeed"], "replicas": [1], "tuned": [False]}
    choices |= {"micro_batch": [1, 2], "recompute": [True, "selective"], "pipeline_parallel": [1]}
    given = {name: draw.choice(choices[name]) for name in draw.sample(sorted(choices), 4)}
    entries = found("-o", "best.yaml", "--measure", **given)
    for name, value in given.items():
        assert values(entries, name) == {value}
    by_id = {entry["run_id"]: entry for entry in entries}
    planned = json.loads(command("plan", "best.yaml", "--json").stdout)
    assert planned[0]["run_id"] == entries[0]["run_id"]
    for entry in planned:
        assert entry.items() <= by_id[entry["run_id"]].items()
        assert not entry["predicted_excess"]


def test_only_what_all_studies_set_alike_is_given():
    studies = {
        "a": {"set": {"engine": "fsdp2", "micro_batch": 1, "nodes": 1}},
        "b": {"set": {"engine": "fsdp2", "micro_batch": 1}, "grid": {"replicas": [1, 2]}},
        "c": {"job": "probe"},
    }
    result = searched("--json", studies=studies, recompute=True)
    entries = json.loads(result.stdout)
    assert (values(entries, "engine"), values(entries, "nodes")) == ({"fsdp2"}, {2})
    assert "not the studies' nodes\n" in result.stderr


def test_the_table_has_layouts_that_differ_in_kind():
    text = searched("--tokens=1.5T", "--top=6", micro_batch=1).stdout
    layouts = re.findall(r"(?m)^  \d  (\{.*)", text)
    kinds = {("deepspeed" in own, "tensor" in own, "pipeline" in own) for own in layouts}
    assert len(kinds) == len(layouts) == 5  # DeepSpeed cuts only transformers' models
    assert "1,500,000,000,000 tokens" in text
    assert "cannot be told apart" in text
    assert "A cost needs `cluster.gpu_hour_price`" in text


def test_one_gpu_gets_offload_and_mobius_and_only_exact_methods():
    small = {"cluster": {"gpu": "RTX 4090", "host_memory": "256GiB"}, "model": "llama2-7b"}
    small |= ONE_GPU | {"seq_len": 1024, "micro_batch": 2, "global_batch": 16}
    entries = found(**small)
    assert values(entries, "engine") == {"mobius", "deepspeed", "fsdp2"}
    assert "compact" not in values(entries, "optimizer_state")
    assert "compact" in values(found("--inexact", **small), "optimizer_state")
    assert "mobius" not in values(found(offload_optimizer="cpu", **small), "engine")
    assert "Without that it needs" in searched(**small).stderr


def test_a_given_fp8_is_searched():
    pytest.importorskip("torchao")
    assert values(found(precision="fp8", micro_batch=1, recompute=True), "precision") == {"fp8"}


def test_probes_stand_in_for_a_description():
    options = ["--probes", MEASURED / "zero3-tuning"]
    best, *_ = found(*options, cluster=None, model="gpt2-large", seq_len=1024, **ONE_GPU)
    assert 0.2 < best["predicted_mfu"] < 0.7


def test_a_model_that_fits_no_layout_gets_the_smallest_cluster():
    large = {"model": "llama2-70b", "engine": "fsdp2", "recompute": True, "micro_batch": 1}
    large |= {"cluster": H100 | {"host_memory": "128GiB"}, "global_batch": 120}
    with pytest.raises(InputError, match="llama2-70b fits no layout of 8 ranks") as error:
        searched(**large)
    nodes = int(re.search(r"fits has \d+ GPUs \(nodes: (\d+)", str(error.value))[1])
    assert found(**large, nodes=nodes)
    with pytest.raises(InputError, match="fits no layout"):
        searched(**large, nodes=nodes - 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"global_batch": 30, "tensor_parallel": 1, "engine": "deepspeed"}, "Nearest valid: 32$"),
        ({"global_batch": 33, "micro_batch": 2}, "Nearest valid: 34, or 32 for all layouts"),
        ({"global_batch": None}, "needs `global_batch`"),
        ({"tensor_parallel": 3}, "does not divide the 8 rank"),
        ({"engine": "mobius", "replicas": 2}, "mobius has no replicas"),
        ({"data": "nowhere.txt"}, "no file 'nowhere.txt'"),
        ({"cluster": None}, "needs the hardware"),
        ({"cluster": {"gpu": "H100"}}, "need `cluster.network_gbit`"),
        ({"cluster": H100 | {"gpu": "V100 32GB"}, "model": "gpt2", "seq_len": 64}, "has no bf16"),
        ({"cluster": {"gpu": "H1000"}}, "unknown GPU 'H1000'"),
        ({"device": "cpu"}, "on CPUs needs a finished probe"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        searched(**{"recompute": True} | settings)


def test_a_search_needs_a_model():
    with pytest.raises(InputError, match="needs one `model`"):
        command("search", write("studies: {a: {grid: {model: [gpt2, gpt2-xl]}}}"))


@pytest.mark.parametrize("text", ["100e9", "100B", "0.1t", "100,000,000,000", "100_000M", " 100 G"])
def test_tokens_are_read_as_people_write_them(text):
    (entry,) = found("--tokens", text, **ALL_GIVEN)
    assert entry["tokens"] == 10**11


ALL_GIVEN = {"engine": "deepspeed", "zero_stage": 3, "tensor_parallel": 1}
ALL_GIVEN |= {"micro_batch": 1, "recompute": True}


@pytest.mark.parametrize("text", ["0", "-1B", "1.5", "1,5T", "nan", "many", "1e99", "100GB", ""])
def test_other_counts_of_tokens_are_refused(text):
    with pytest.raises(InputError, match="--tokens: expected a count"):
        searched(f"--tokens={text}")


def test_the_written_experiment_finds_its_files_and_replaces_no_other():
    Path("in").mkdir()
    Path(data.hf_folder("llama", num_hidden_layers=16).removeprefix("hf:")).rename("in/f")
    data.save("in/f/model.safetensors", "weights, which a search leaves alone")
    data.save("in/part-1.txt", "Some text. " * 100)
    data.save("in/ds.json", '{"gradient_clipping": 0.5, "zero_optimization": {"stage": 2}}')
    files = {"model": "hf:f", "data": "part-*.txt", "ds_config": "ds.json", "seq_len": 32}
    files |= {"name": "in/job.yaml", "engine": "deepspeed", "recompute": False}
    for _ in range(2):
        entries = found("-o", "out/best.yaml", "--measure", **files)
    assert (values(entries, "zero_stage"), values(entries, "clip")) == ({2}, {0.5})
    assert values(entries, "pretrained") == {False}
    assert set(plan.load(Path("out/best.yaml")).runs) <= values(entries, "run_id")
    before = Path("out/best.yaml").read_text()
    with pytest.raises(InputError, match="exists already, and differs"):
        found("-o", "out/best.yaml", **files)
    assert Path("out/best.yaml").read_text() == before


def test_the_page_on_planning():
    page = (ROOT / "docs/planning.md").read_text()
    write(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1], "next-month.yaml")
    outputs = []
    for line in re.findall(r"(?m)^shardbench (.*)", page):
        name, file, *options = shlex.split(line)
        if name == "run":  # which needs the GPUs
            runs = plan.load(Path(file)).runs.values()
            job = "rehearsal" if file == "best.yaml" else "train"
            assert {(run.job, run.unsupported) for run in runs} == {(job, None)}
        else:
            outputs.append(command(name, file, *options).stdout)
    quoted = "\n".join(re.findall(r"(?m)^(?: +GPU GiB|  1  ).*", outputs[0]))
    assert f"```text\n{quoted}\n```" in page, f"docs/planning.md should now quote:\n{quoted}"
