"""Grids and run ids."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbench.analysis.labels import distinguishing
from shardbench.data.corpus import Corpus
from shardbench.data.tokenizers import Tokenizer
from shardbench.experiment.plan import studies_by_run
from shardbench.runs import catalog
from shardbench.runs.catalog import AllSettings
from shardbench.runs.run import Run
from shardbench.system.errors import InputError
from support.experiments import load, one_run

pytestmark = pytest.mark.usefixtures("here")


def test_grid_exclude_include_and_repeats():
    runs = load("""
        defaults: {micro_batch: 2}
        studies:
          placement:
            set: {zero_stage: 3}
            grid:
              offload_param: [none, cpu]
              offload_optimizer: [none, cpu, nvme]
            exclude: [{offload_param: CPU, offload_optimizer: None}]
            include: [{zero_stage: 1}]
            repeats: 3
    """).runs.values()
    cells = [(3, "none", o) for o in ("none", "cpu", "nvme")]
    cells += [(3, "cpu", "cpu"), (3, "cpu", "nvme"), (1, "none", "none")]
    assert [
        (r.settings.zero_stage, r.settings.offload_param, r.settings.offload_optimizer, r.repeat)
        for r in runs
    ] == [(*cell, repeat) for cell in cells for repeat in range(3)]
    assert {run.settings.micro_batch for run in runs} == {2}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    st.dictionaries(
        st.sampled_from(["seed", "micro_batch", "seq_len", "model.layers"]),
        st.lists(st.integers(1, 4), min_size=2, max_size=3, unique=True),
        min_size=1,
    ),
    st.data(),
)
def test_a_grid_is_its_product_less_the_exclusions(grid, data):
    names = data.draw(st.sets(st.sampled_from(sorted(grid)), min_size=1))
    exclude = {name: data.draw(st.sampled_from(grid[name])) for name in sorted(names)}
    plan = load(json.dumps({"studies": {"a": {"grid": grid, "exclude": exclude}}}))
    product = (dict(zip(grid, cell, strict=True)) for cell in itertools.product(*grid.values()))
    columns = (catalog.as_columns(run.settings, "train") for run in plan.runs.values())
    assert [{name: row[name] for name in grid} for row in columns] == [
        cell for cell in product if not exclude.items() <= cell.items()
    ]


@pytest.mark.parametrize(
    ("study", "left"),
    [
        ("grid: {model: [gpt2, gpt2-xl]}, exclude: {model: GPT2-XL}", 1),
        ("grid: {model: [gpt2, gpt2-xl]}, exclude: {model.layers: 12}", 1),
        ("grid: {seed: [1, 2, 3]}, exclude: {seed: [1, 2], precision: fp32}", 1),
        ("grid: {seed: [1, 2, 3]}, exclude: {seed: 1, precision: bf16}", 3),
        ("grid: {nodes: [1, 2, 4]}, exclude: {global_batch: 8}", 2),
        ("grid: {nodes: [1, 2, 4]}, exclude: {global_batch: 4}", 2),
        ("set: {global_batch: 8}, grid: {micro_batch: [2, 4, 8]}, exclude: {accumulation: 1}", 2),
        ("grid: {seq_len: [32, 64]}, exclude: {model.positions: 64}", 1),
        ("grid: {zero_stage: [2, 3], offload_param: cpu}, exclude: {zero_stage: 2}", 1),
    ],
)
def test_exclude_sees_defaults_and_derived_values(study, left):
    assert len(load(f"studies: {{a: {{{study}}}}}").runs) == left


def test_a_huge_grid_is_refused_without_being_expanded():
    axes = dict.fromkeys(("seed", "steps", "seq_len", "micro_batch", "lr"), list(range(1, 101)))  # noqa: RUF024
    with pytest.raises(InputError, match="10,000,000,000 runs"):
        load(json.dumps({"studies": {"a": {"grid": axes}}}))


def test_a_run_that_two_studies_share_stands_once():
    plan = load("studies: {a: {grid: {seed: [1, 2]}}, b: {grid: {seed: [2, 3]}}}")
    assert list(studies_by_run(plan.studies).values()) == [["a"], ["a", "b"], ["b"]]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"lr": "1e-4", "seed": 1}, {"seed": "1", "lr": 0.0001}),
        ({}, {"zero_stage": 3, "offload_param": "None", "deepspeed": {}, "clip": "-0"}),
        ({}, {"model.mlp": 512, "model.kv_heads": 4}),
        ({"accumulation": 2}, {"global_batch": 8}),
        ({"micro_batch": 2, "accumulation": 3}, {"global_batch": 6, "accumulation": 3}),
        ({}, {"nvme_dir": "/unused", "checkpoint_dir": "/unused"}),
        (
            {"model": "gpt2"},
            {
                "model": {
                    "layers": 12,
                    "hidden": 768,
                    "heads": 12,
                    "vocab": 50257,
                    "positions": 1024,
                }
            },
        ),
    ],
)
def test_one_measurement_has_one_id(one, other):
    assert one_run(**one).id == one_run(**other).id


def test_whatever_changes_the_measurement_changes_the_id():
    changes = [{}, {"seed": 1}, {"tuned": False}, {"tokenizer": "words"}, {"model.tied": False}]
    changes += [{"deepspeed.aio.queue_depth": 4}, {"nodes": 2}, {"ranks_per_node": 2}]
    ids = [one_run(**change).id for change in changes] + [one_run("checkpoint").id]
    assert len(set(ids)) == len(ids)


def test_the_id_follows_the_datas_content_not_its_name():
    for name, text in (("a.txt", "one"), ("b.txt", "one"), ("c.txt", "two")):
        Path(name).write_text(text * 99)
    assert one_run(data="a.txt").id == one_run(data="b.txt").id != one_run(data="c.txt").id


def test_released_ids_never_change():
    """If this fails, every user's finished runs would be measured again."""
    tokenizer = Tokenizer(kind="hf", digest="ed8695d3932c8a4f", vocab=50257)
    corpus = Corpus(
        file=Path("valid.txt"),
        builtin=False,
        digest="f690a1bdb28a124f",
        layout={"content": "prose"},
        tokenizer=tokenizer,
        vocab=50257,
    )
    shape = {"layers": 24, "hidden": 2048, "heads": 16, "vocab": 50304, "positions": 2048}
    stock = AllSettings(
        model=shape | {"tied": False},
        precision="bf16",
        device="cuda",
        lr=1e-4,
        seq_len=2048,
        micro_batch=8,
        accumulation=4,
        steps=13,
        warmup_steps=3,
        tuned=False,
    )
    assert Run(job="train", repeat=0, settings=stock, corpus=corpus).id == "2e3428c0d5b4a27f"
    probe = one_run("probe", precision="bf16", device="cuda", probe_bytes="4GiB")
    assert probe.id == "d1df9169e53a457f"


def test_labels_keep_what_was_varied_and_drop_what_follows():
    plan = load("studies: {a: {grid: {nodes: [1, 2], model: [gpt2, gpt2-xl]}}}")
    rows = [catalog.as_columns(run.settings, "train") for run in plan.runs.values()]
    assert distinguishing(rows) == ["model", "nodes"]
