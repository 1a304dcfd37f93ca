"""Which runs are not submitted, and the lower bound on memory that decides it."""

import json
import random

import pytest

from shardbench.analysis import rows, tables
from shardbench.runs import catalog, footprint
from shardbench.specs import memory
from shardbench.specs.engines import ENGINES
from shardbench.specs.memory import GIB, Machine
from shardbench.system import gpus
from shardbench.workflow import skipping
from snakemake_executor_plugin_submitit import ExecutorSettings, slurm
from support.experiments import ROOT, load, one_run, run_folder

pytestmark = pytest.mark.usefixtures("here", "described")
NODES = [  # partition, resources, features, MiB
    ("small*", "gpu:a100_40gb:4(S:0-1)", "(null)", 500_000),
    ("large", "gpu:nvidia_h200:8", "(null)", 2_000_000),
    ("mixed", "gpu:a100:4", "(null)", 500_000),
    ("mixed", "gpu:h200:8", "(null)", 2_000_000),
    ("features", "gpu:4", "ib,A100,milan", 1),
    ("untyped", "gpu:4", "(null)", 500_000),
    ("cpu", "(null)", "(null)", 250_000),
]
# Its state takes 100 GiB.
RUN = {"model": "llama2-7b", "precision": "bf16", "device": "cuda", "seq_len": 16}


@pytest.fixture
def skipped(monkeypatch):
    def sinfo(*command):
        lines = [command[-1].removeprefix("--format=")] * len(NODES)
        for index, field in enumerate(("%P", "%G", "%f", "%m")):
            lines = [line.replace(field, str(NODES[n][index])) for n, line in enumerate(lines)]
        return "\n".join(lines)

    def forget():
        for asked in (slurm.gpu_kinds, slurm.has_gpus, slurm.most_memory, skipping._this_machine):
            asked.cache_clear()

    def reasons(site, study=(), sections=(), **settings):
        experiment = {"studies": {"a": {"set": RUN | settings, **dict(study)}}, **dict(sections)}
        site = None if site is None else ExecutorSettings(**site)
        return list(skipping.skipped(load(json.dumps(experiment)), lambda: site).values())

    monkeypatch.setattr(slurm, "ask", sinfo)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    forget()
    yield reasons
    forget()


@pytest.mark.parametrize(
    ("site", "is_skipped"),
    [
        ({}, True),
        ({"partition": "large"}, False),
        ({"sbatch": ["partition=large"]}, False),
        ({"partition": "small,large"}, False),
        ({"partition": "mixed"}, False),
        ({"partition": "mixed", "gpu_type": "a100"}, True),
        ({"partition": "features"}, True),
        ({"partition": "untyped"}, False),
        (None, False),
    ],
    ids=str,
)
def test_the_machine_that_a_run_goes_to_decides_and_no_cluster(skipped, site, is_skipped):
    for gpu in ("T4", "B300"):
        assert bool(skipped(site, sections={"cluster": {"gpu": gpu}})) == is_skipped
    assert not skipped(site, sections={"predictions": {"skip": False}})


def test_a_given_size_counts_where_the_machine_is_unknown_or_if_skip_is_true(skipped):
    given = {"predictions": {"device_memory": "80GiB"}}
    assert skipped({"partition": "untyped"}, sections=given)
    assert not skipped({"partition": "large"}, sections=given)
    given["predictions"]["skip"] = True
    assert skipped({"partition": "large"}, sections=given)
    described = {"predictions": {"skip": True}, "cluster": {"gpu": "T4"}}
    assert not skipped({"partition": "large"}, sections=described)


def test_a_studys_partition_and_the_device_that_auto_gets_are_heeded(skipped):
    assert not skipped({}, study={"resources": {"partition": "large"}})
    assert "on a GPU of 40" in skipped({}, device="auto")[0]
    assert not skipped({"partition": "cpu"}, device="auto")
    assert "on a node of 244" in skipped({"partition": "cpu"}, device="auto", model="llama2-70b")[0]


def test_this_machines_gpu_and_memory_count_without_slurm(skipped, monkeypatch):
    monkeypatch.setattr(gpus, "is_given_a_gpu", lambda: True)
    monkeypatch.setattr(gpus, "installed", lambda: [("a", 24 * GIB), ("b", 48 * GIB)])
    assert "on a GPU of 48 GiB" in skipped(None)[0]
    assert (
        "on a node of"
        in skipped(None, device="cpu", model="gpt3-175b", zero_stage=0, ranks_per_node=8)[0]
    )
    run_folder(one_run(**RUN)).record.touch()
    assert not skipped(None)


def test_a_rehearsal_is_held_against_one_gpu_and_no_node(skipped):
    large = {"model": "llama2-70b", "ranks_per_node": 8}
    rehearsal = {"job": "rehearsal"}
    assert skipped({}, study=rehearsal, **large)
    assert skipped({"partition": "cpu"}, **large, device="cpu")
    assert not skipped({"partition": "cpu"}, study=rehearsal, **large, device="cpu")


def test_the_activations_of_transformers_models_count(skipped):
    job = {"model": "qwen3-1.7b", "seq_len": 1024, "engine": "fsdp2", "ranks_per_node": 8}
    assert skipped({}, **job, micro_batch=32)
    assert not skipped({}, **job, micro_batch=32, recompute="auto")
    assert not skipped({}, **job, micro_batch="max", global_batch=256)


def test_experts_that_tensor_parallelism_leaves_whole_count(skipped):
    job = {"model": "qwen3-30b-a3b", "model.layers": 16, "engine": "fsdp2", "ranks_per_node": 8}
    assert skipped({}, **job, tensor_parallel=4)
    assert not skipped({}, **job)


def test_the_bound_is_below_every_stored_gpu_runs_peak_and_near_most():
    shares = []
    for report in sorted((ROOT / "results/reference").iterdir()):
        for row in tables.read(report).runs:
            if row["job"] in ("probe", "script") or not row["peak_device_bytes"]:
                continue
            settings = rows.settings_of(row)
            if not settings:
                name, *changes = row["model"].replace("hf:", f"hf:{ROOT}/").split(", ")
                sizes = {f"model.{key}": value for key, value in map(str.split, changes)}
                shape = one_run(model=name, seq_len=row["seq_len"], **sizes).settings.model
                settings = catalog.from_columns(row).model_copy(update={"model": shape})
            least = ENGINES[settings.engine].least_bytes(settings, rows.machine_of(row))
            peak = row["peak_device_bytes"]
            if memory.replays_blocks(settings, rows.machine_of(row)):  # some lack the graphs' pool
                peak = row["peak_device_reserved_bytes"]
            assert least.device <= peak, row["run_id"]
            assert least.node <= row["peak_host_bytes"], row["run_id"]
            if least.device:
                shares.append(least.device / peak)
    assert len(shares) > 30
    assert sorted(shares)[len(shares) // 2] > 0.65


def test_the_bound_is_below_the_predicted_peak_of_drawn_layouts():
    draw, machine, checked = random.Random(0), Machine("cuda", None, None), 0
    for _ in range(60):
        run = one_run(
            model=draw.choice(["llama2-7b", "gpt2-xl"]),
            nodes=2,
            ranks_per_node=4,
            engine=draw.choice(["deepspeed", "fsdp2", "fsdp2"]),
            zero_stage=draw.randrange(4),
            tuned=draw.choice([True, False]),
            precision=draw.choice(["bf16", "fp32"]),
            pipeline_parallel=draw.choice([1, 1, 4]),
            recompute=draw.choice([False, True, "selective"]),
            seq_len=draw.choice([16, 4096]),
            micro_batch=draw.choice([1, 8]),
        )
        if not run.unsupported:
            least = ENGINES[run.settings.engine].least_bytes(run.settings, machine)
            assert least.device <= footprint.device_bytes(run.settings, machine), run.settings
            checked += 1
    assert checked > 40
