"""The lines that `recommend` prints train as the run did."""

import json
from pathlib import Path

import pytest

from shardbench.advice import exported_config
from shardbench.analysis import tables
from shardbench.specs.engines import ENGINES
from support import data, ranks, recommended
from support.experiments import MEASURED
from support.families import FAMILIES

pytestmark = pytest.mark.ranks


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.1, "recompute": True},
        {"tuned": False, "zero_stage": 1, "optimizer": "sgd"},
        {"engine": "fsdp2", "clip": 0.1, "offload_param": "cpu", "offload_optimizer": "cpu"},
        {"engine": "fsdp2", "tuned": False, "recompute": True},
        {"engine": "fsdp2", "tensor_parallel": 2, "pipeline_parallel": 2, "ranks_per_node": 4}
        | {"clip": 0.1, "recompute": True, "micro_batch": 1, "global_batch": 2},
        {"engine": "tensor", "ranks_per_node": 2},
        {"tensor_parallel": 2, "ranks_per_node": 2, "zero_stage": 1, "accumulation": 1},
    ],
    ids=str,
)
def test_the_lines_give_the_losses_of_the_run(here, settings):
    with data.described_here():
        model = data.hf_folder("qwen3", True, **FAMILIES["qwen3"] | {"num_key_value_heads": 2})
        result = ranks.measure(model=model, steps=3, lr=0.003, **settings)
    config = Path("it's a config.json")
    if result.row["deepspeed_config"]:
        config.write_text(json.dumps(exported_config.of(result.row)))
    lines = "\n".join(ENGINES[result.row["engine"]].own_training(result.row, config))
    assert ("tuned." in lines) == settings.get("tuned", True)
    run = result.folder.read_run()
    for losses in ranks.call(recommended.train, lines, "qwen3", run, ranks=run.settings.ranks):
        assert losses == pytest.approx(result.losses, abs=1e-5)


@pytest.mark.parametrize("optimizer_class", ["AdamW", "FusedAdam"])
def test_trainer_takes_the_file_with_its_own_numbers(here, optimizer_class):
    found = tables.read(MEASURED / "zero3-tuning")
    run = found.studies()["shape-a"][0]
    run |= {"precision": "fp32", "micro_batch": 2, "optimizer_class": optimizer_class}
    run["deepspeed_config"] = run["deepspeed_config"].replace("500000000", "50000")  # the buckets
    config = exported_config.of(run)
    assert ("optimizer" in config) == (optimizer_class == "FusedAdam")
    if "optimizer" in config:
        config["optimizer"]["params"]["torch_adam"] = True  # which needs no compiler
    Path("ds.json").write_text(json.dumps(config))
    line = f"TrainingArguments({exported_config.training_arguments(run, 'ds.json')})"
    assert ranks.call(recommended.train_under_trainer, line) == [(3e-5, 0.3, 2, 3)]
