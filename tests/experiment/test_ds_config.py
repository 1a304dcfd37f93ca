"""A user's ds_config.json as the base of a study."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbench.advice import exported_config as written
from shardbench.experiment import deepspeed_keys, ds_config
from shardbench.specs import snippets
from shardbench.system.errors import InputError
from support.experiments import load, write
from support.ranks import measure

CONFIG = """\ufeff{ // as DeepSpeed, it takes comments\r
  "train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4,
  "bf16": {"enabled": true}, "fp16": {"enabled": "auto"}, "steps_per_print": 10,
  "optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "weight_decay": 0.1}},
  "zero_optimization": {
    "stage": 2, "reduce_bucket_size": 2e8, "max_live_parameters": 5,
    "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}
  },
  "offload_param": {"device": "nvme"}, "gradient_cliping": 0.5, "aio": {"thread_count": 2},
}"""


def based(config, **own):
    write(config if isinstance(config, str) else json.dumps(config), "ds.json")
    plan = load(json.dumps({"defaults": {"ds_config": "ds.json"}, "studies": {"a": {"set": own}}}))
    (run,) = plan.runs.values()
    return run.settings, plan.notes


def test_keys_become_settings_and_those_without_effect_are_reported(here):
    found, notes = based(CONFIG)
    assert (found.precision, found.zero_stage, found.lr, found.tuned) == ("bf16", 2, 3e-4, False)
    assert (found.offload_param, found.offload_optimizer, found.clip) == ("none", "cpu", 1.0)
    assert found.deepspeed["zero_optimization.reduce_bucket_size"] == 200_000_000
    assert [
        note.removeprefix("ds.json: ").replace("DeepSpeed would silently ", "") for note in notes
    ] == [
        "ignore offload_param. It belongs under zero_optimization",
        "ignore gradient_cliping. Did you mean gradient_clipping?",
        "ignore aio.thread_count",
        "ignore zero_optimization.offload_param.device at stage 2",
        "ignore zero_optimization.stage3_max_live_parameters at stage 2",
        "measured without steps_per_print",
    ]


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2", "pipeline", "tensor", "mobius"])
def test_adamws_settings_are_taken_from_the_file_under_every_engine(here, engine):
    params = {"weight_decay": 0, "betas": [0.8, 0.95], "eps": 1e-6}
    config = {"optimizer": {"type": "AdamW", "params": params}}
    found, notes = based(config, engine=engine)
    assert (found.adamw, notes) == ({"weight_decay": 0, "betas": (0.8, 0.95), "eps": 1e-6}, [])
    assert found == based({"optimizer": {"type": "AdamW"}}, engine=engine, **params)[0]
    assert based(config, engine=engine, weight_decay=0.2)[0].weight_decay == 0.2


@pytest.mark.parametrize(
    ("params", "decay"), [({}, 0), ({"torch_adam": True}, 0.01), ({"weight_decay": "auto"}, 0.01)]
)
def test_a_file_that_names_no_weight_decay_gets_that_of_its_optimizer(here, params, decay):
    assert based({"optimizer": {"type": "AdamW", "params": params}})[0].weight_decay == decay


def test_what_becomes_of_adamws_settings_is_said_where_they_are_not_applied(here):
    _, notes = based({"optimizer": {"type": "SGD", "params": {"weight_decay": 0.1}}})
    assert notes == ["ds.json: measured without optimizer.params.weight_decay"]
    _, (note,) = based({"optimizer": {"type": "AdamW", "params": {"betas": "auto"}}})
    assert note.endswith('"auto" means betas [0.9, 0.999]')
    with pytest.raises(InputError, match=r"optimizer\.params\.betas.*two numbers"):
        based({"optimizer": {"type": "AdamW", "params": {"betas": [0.9]}}})


@pytest.mark.parametrize(
    ("own", "batch"),
    [
        ({}, (2, 4, 8)),
        ({"nodes": 4}, (2, 4, 32)),
        ({"global_batch": 32}, (2, 16, 32)),
        ({"micro_batch": 8}, (8, 4, 32)),
        ({"micro_batch": 8, "global_batch": 16}, (8, 2, 16)),
        ({"micro_batch": "max"}, (16, 1, 16)),
    ],
)
def test_the_experiments_own_batch_settings_win(here, own, batch):
    found, _ = based(CONFIG, **own)
    assert (found.micro_batch, found.accumulation, found.global_batch) == batch


@pytest.mark.parametrize(
    ("total", "own", "batch"),
    [
        (48, {}, (24, 1, 48)),
        (6, {}, (3, 1, 6)),
        (48, {"nodes": 4}, (6, 1, 48)),
        (48, {"global_batch": 10}, (5, 1, 10)),
        (48, {"micro_batch": 8}, (8, 3, 48)),
        (48, {"accumulation": 2}, (12, 2, 48)),
        (48, {"micro_batch": "max"}, (24, 1, 48)),
    ],
)
def test_a_lone_train_batch_size_is_one_micro_batch_for_each_rank(here, total, own, batch):
    found, notes = based({"train_batch_size": total}, ranks_per_node=2, **own)
    assert (found.micro_batch, found.accumulation, found.global_batch) == batch
    assert not notes


def test_exclude_sees_the_micro_batch_that_deepspeed_derives(here):
    write('{"train_batch_size": 48}', "ds.json")
    study = "{set: {ds_config: ds.json}, grid: {nodes: [1, 2]}, exclude: {micro_batch: 48}}"
    (run,) = load(f"studies: {{a: {study}}}").runs.values()
    assert run.settings.micro_batch == 24


def test_a_note_says_what_is_measured_in_place_of_auto(here):
    config = {
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
    }
    found, (precision, batch) = based(config)
    assert (found.precision, "so fp32 is measured" in precision) == ("fp32", True)
    assert (found.micro_batch, "so 4 is measured" in batch) == (4, True)
    found, notes = based(config, precision="bf16", micro_batch=2)
    assert (found.precision, notes) == ("bf16", [])
    found, notes = based(config | {"fp16": {"enabled": True}}, micro_batch=2)
    assert (found.precision, notes) == ("fp16", [])

    _, (note,) = based({"zero_optimization": {"stage": "auto", "reduce_bucket_size": "auto"}})
    assert note.endswith(
        '"auto" means zero_stage 0, the default zero_optimization.reduce_bucket_size'
    )


@pytest.mark.parametrize(
    "value", ["true", "false", "1", "0", '"yes"', '"Off"', '"True"', "True", "True,", "2", '"ja"']
)
def test_a_switch_is_read_or_refused_as_by_deepspeed(here, value):
    from deepspeed.runtime.config import DeepSpeedConfig

    text = f'{{"train_batch_size": 1, "bf16": {{\n"enabled": {value}\n}}}}'
    try:
        is_on = DeepSpeedConfig(str(write(text, "ds.json"))).bfloat16_config.enabled
    except ValueError:
        with pytest.raises(InputError, match=r"ds.json \(bf16.enabled\): cannot use"):
            based(text)
    else:
        assert based(text)[0].precision == ("bf16" if is_on else "fp32")


@pytest.mark.parametrize(("switch", "method"), [(True, "superoffload"), (False, "plain")])
def test_super_offload_is_an_offload_method(here, switch, method):
    offload = {"device": "cpu", "super_offload": switch}
    found, notes = based({"zero_optimization": {"stage": 3, "offload_optimizer": offload}})
    assert (found.offload_method, found.offload_optimizer, list(notes)) == (method, "cpu", [])


@pytest.mark.parametrize("method", ["zenflow", "reflow"])
def test_the_keys_of_an_offload_method_are_noted(here, method):
    found, (note,) = based({"zero_optimization": {"stage": 3, method: {"a": 0.35, "b": 9}}})
    assert found.offload_method == method
    assert note.endswith(f"without zero_optimization.{method}.a, zero_optimization.{method}.b")
    assert based({"zero_optimization": {method: False}})[0].offload_method == "plain"


@pytest.mark.parametrize("stage", [2, 2.0, "2"])
def test_the_stage_is_a_number_however_it_is_spelled(here, stage):
    found, (note,) = based({"zero_optimization": {"stage": stage, "cpu_offload_param": True}})
    assert (found.zero_stage, found.offload_param, note[-10:]) == (2, "none", "at stage 2")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_windows_encodings_change_nothing(here, encoding):
    text = CONFIG.removeprefix("\ufeff").replace("comments", "comments: \u201cgro\u00df\u201d")
    clean = based(text)
    write(text.encode(encoding), "ds.json")
    plan = load("studies: {a: {set: {ds_config: ds.json}}}")
    assert ([run.settings for run in plan.runs.values()], plan.notes) == ([clean[0]], clean[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "contradict"),
        ('{"fp16": {}, "fp16": {}}', "duplicate key 'fp16'"),
        ('{"zero_optimization": {"stage": 4}}', r"ds.json \(zero_optimization.stage\): cannot use"),
        ('{"fp16": {\n"enabled": true', "not valid JSON"),
        ('{"fp16": {\n"enabled": True,\n"hysteresis": 2}}', "JSON spells true"),
        ('{"bf16": true}', "expected keys in braces"),
        ('{"hidden_size": 768}', "any of DeepSpeed's keys"),
    ],
)
def test_a_bad_file_is_refused(here, text, message):
    with pytest.raises(InputError, match=message):
        based(text)


_NAMES = st.sampled_from(sorted({part for key in deepspeed_keys.ALL for part in key.split(".")}))
_VALUES = st.none() | st.booleans() | st.integers(-1, 4) | st.sampled_from(["auto", "cpu", "", [1]])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.recursive(_VALUES, lambda inner: st.dictionaries(_NAMES, inner)), st.integers(0, 60))
def test_any_file_is_read_or_refused_in_words(here, config, cut):
    text = json.dumps({"zero_optimization": config} | (config if isinstance(config, dict) else {}))
    for part in (text, text[:cut]):
        with contextlib.suppress(InputError):
            assert based(part)[0].tuned is False


def test_the_lists_are_those_of_the_installed_deepspeed():
    from deepspeed.runtime.config import _REMOVED_TOP_LEVEL_CONFIG_KEYS, DeepSpeedConfig

    asked = {"sequence_parallel_size"}  # only under torch.distributed

    class Spy(dict):
        def get(self, key, *default):
            asked.add(key)
            return super().get(key, *default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

    DeepSpeedConfig(Spy(train_batch_size=1))
    assert set(ds_config.REFUSED.split()) == set(_REMOVED_TOP_LEVEL_CONFIG_KEYS)
    assert set(ds_config.READ.split()) == asked - set(_REMOVED_TOP_LEVEL_CONFIG_KEYS)


@pytest.mark.ranks
def test_a_recommended_config_is_deepspeeds_and_gives_the_same_run(here):
    from deepspeed.runtime.config import DeepSpeedConfig

    keys = {"zero_optimization.reduce_bucket_size": 10**6}
    first = measure(zero_stage=2, offload_optimizer="cpu", tuned=False, clip=0.5, deepspeed=keys)
    Path("ds.json").write_text(json.dumps(written.of(first.row)))
    filled = written.of(first.row) | snippets.left_to_the_program(first.row)
    assert DeepSpeedConfig(filled).zero_config.offload_optimizer.device == "cpu"
    second = measure(ds_config="ds.json", clip=0.5)
    assert second.row["deepspeed_config"] == first.row["deepspeed_config"]
    assert second.losses == first.losses
