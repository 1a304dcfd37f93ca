"""Experiment files as people type them, and as they mistype them."""

import contextlib

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from shardbench.experiment import document, plan
from shardbench.experiment.overlays import read_overlay
from shardbench.runs.catalog import AllSettings
from shardbench.system.errors import InputError
from support.experiments import load, write

pytestmark = pytest.mark.usefixtures("here")


def settings_of(line):
    (run,) = load(f"studies:\n  a:\n    set:\n      {line}\n").runs.values()
    return run.settings


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("lr", "1e-4", 0.0001),
        ("lr", "'3.0E-4'", 0.0003),
        ("steps", "1e3", 1000),
        ("steps", "1_000", 1000),
        ("seed", "010", 10),
        *(("offload_param", word, "none") for word in ("None", "null", "~", "off", "no", "")),
        ("offload_param", "CPU", "cpu"),
        ("offload_optimizer", "NVMe", "nvme"),
        ("optimizer", "AdamW", "adamw"),
        ("precision", "BFloat16", "bf16"),
        ("schedule", "One-Cycle", "one_cycle"),
        ("device", "GPU", "cuda"),
        ("recompute", "Yes", True),
        ("tuned", "OFF", False),
        ("compile", "auto", None),
        ("clip", "off", 0.0),
        ("device_memory_limit", "12GiB", 12 * 2**30),
        ("device_memory_limit", "12 GB", 12 * 10**9),
        ("device_memory_limit", "1.5gib", 3 * 2**29),
        ("device_memory_limit", "None", None),
        ("deepspeed", "{aio: {block_size: 1e6}}", {"aio.block_size": 10**6}),
        ("deepspeed", "{aio.single_submit: True}", {"aio.single_submit": True}),
    ],
)  # fmt: skip
def test_spellings(name, typed, value):
    assert getattr(settings_of(f"{name}: {typed}"), name) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("zero_stag: 3", "unknown setting 'zero_stag'. Did you mean 'zero_stage'?"),
        ("offload_param: disk", "'none', 'cpu' or 'nvme'"),
        ("zero_stage: 4", "0, 1, 2 or 3"),
        ("steps: 2.5", "valid integer"),
        ("steps: true", "valid integer"),
        ("steps: -1", "greater than or equal to 0"),
        ("steps:", "an empty value"),
        ("steps: [1, 2]", "go under `grid`"),
        ("lr: .nan", "cannot use '.nan'"),
        ("lr: 0,001", "cannot use '0,001'"),
        ("device_memory_limit: 12G", "such as 12GiB"),
        ("device_memory_limit: 12", "without a unit is bytes"),
        ("model: gpt-2", "Did you mean 'gpt2'?"),
        ("model: {layer: 2}", "Did you mean 'layers'?"),
        ("tokenizer: gpt2", "'hf:<id or folder>'"),
        ('nvme_dir: "a\\nb"', "one line"),
        ("deepspeed: {zero_optimisation: {stage: 3}}", "Did you mean 'zero_optimization'?"),
        ("deepspeed: {offload_param: {pin_memory: true}}", "unsupported DeepSpeed key"),
        ("deepspeed: {aio: {blocksize: 1}}", "Did you mean 'block_size'?"),
        ("deepspeed: {aio: 1}", "`key: value` pairs"),
        ("deepspeed: {zero_optimization: {stage: 2}}", "the setting `zero_stage`"),
        ("<<: {steps: x}", "cannot use 'x'"),
    ],
)
def test_a_bad_value_is_refused_with_its_line(line, message):
    with pytest.raises(InputError, match=r"experiment\.yaml, line 4 \(studies\.a\.set") as refusal:
        settings_of(line)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("zero_stage: 2, offload_param: cpu", "needs zero_stage 3"),
        ("zero_stage: 2, offload_optimizer: nvme", "needs zero_stage 3"),
        ("zero_stage: 0, offload_optimizer: cpu", "needs zero_stage 1, 2 or 3"),
        ("global_batch: 20, nodes: 2", "x 2 rank(s) = 8. Nearest valid: 16 or 24"),
        ("global_batch: 8, micro_batch: 4, accumulation: 4", "Give only two"),
        ("steps: 0", "needs eval_data"),
        ("steps: 3, epochs: 1", "either steps or epochs"),
        ("pretrained: true", "needs a model of the form hf:"),
        ("task: qqp, data: builtin", "no labelled pairs"),
        ("offload_method: zenflow, steps: 5", "repeats every 4 steps"),
        ("steps: 3, warmup_steps: 3", "Valid: 0 to 2"),
        ("model: {hidden: 10, heads: 4}", "Valid: 1, 2, 5, 10"),
        ("model: {arch: GPT-J, hidden: 48, heads: 4}", "as gptj needs. Valid: 1, 2, 3, 6"),
        ("model: {arch: llama, kv_heads: 3}", "Valid: 1, 2, 4"),
        ("model: {kv_heads: 2}", "needs the arch llama"),
        ("model: {vocab: 100}", "needs 256"),
        ("model: {positions: 8}", "exceeds model.positions"),
        ("data: experiment.yaml, tokenizer: words", "tokens, and seq_len 64 needs 65"),
        ("data: missing.txt", "no file 'missing.txt'"),
    ],
)
def test_an_impossible_combination_is_refused_with_its_cell(settings, message):
    with pytest.raises(InputError, match=r"line 2 \(studies\.a\)") as refusal:
        load(f"studies:\n  a:\n    set: {{{settings}}}\n    grid: {{seed: 7}}")
    assert message in str(refusal.value)
    assert "{seed: 7}" in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a", "`key: value` pairs"),
        ("name: a", "needs `studies`"),
        ("study: {a: }", "Did you mean 'studies'?"),
        ("studies: {a: {repeat: 2}}", "Did you mean 'repeats'?"),
        ("studies:\n  a:\n  a:\n", "line 3 (studies.a): duplicate key 'a', first given on line 2"),
        ("studies:\n\ta:", "line 2: not valid YAML"),
        ("name:\u00a0a\nstudies: {a: }", "Line 1 has a no-break space"),
        ("studies: {a: }\n---\nname: b", "single document"),
        ("studies: &a {a: *a}", "refers to itself"),
        ("name: ../up\nstudies: {a: }", "becomes a file name"),
        ("studies: {a/b: }", "becomes a file name"),
        ("studies: {a: {grid: {seed: []}}}", "empty"),
        ("studies: {a: {job: probe, grid: {lr: [1, 2]}}}", "no effect on a probe job"),
        ("studies: {a: {set: {lr: 1}, grid: {lr: 2}}}", "both under"),
        ("studies: {a: {grid: {lr: 1}, exclude: {lr: 1}}}", "removes every cell"),
        ("studies: {a: {exclude: {offload_param: cpuu}}}", "'none', 'cpu' or 'nvme'"),
        ("studies: {a: {repeats: 1e9}}", "the limit is 100,000"),
        ("studies: {a: {set: {label: večer}}}".encode("cp1250"), "line 1: not UTF-8 text"),
        (b"studies: \x81\x8d\x8f\x90", "Save it as UTF-8"),
        ("studies: {a: }".encode("utf-16-le"), "Save it as UTF-8"),  # without a byte order mark
    ],
)
def test_a_bad_file_is_refused(text, message):
    with pytest.raises(InputError) as refusal:
        load(text)
    assert message in str(refusal.value)


def test_a_bom_and_crlf_change_nothing():
    text = "name: a\nstudies:\n  a:\n    grid:\n      seed: [1, 2]\n"
    assert load(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize(
    "label",
    ["plain", "caf\u00e9", "Gr\u00f6\u00dfe \u2013 5 \u20ac", "\u00b5", "\u00c4\u00d6\u00dc"],
)
def test_windows_encodings_change_nothing(encoding, label):
    for padding in ("", " "):  # an even number of bytes could also be UTF-16
        text = f"studies:\r\n  a:\r\n    set:\r\n      label: {label}{padding}\r\n"
        (run,) = load(text.encode(encoding)).runs.values()
        assert run.settings.label == label


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text(st.characters(exclude_categories=["C"])))
@example("A\u2192B")
def test_utf_8_is_never_taken_for_another_encoding(label):
    for text in (f"studies: {{a: {{set: {{label: {label}}}}}}}\n", f"{label}: # coding: cp1252"):
        assert document.read_text(write(text.encode()), "the experiment") == text


@pytest.mark.parametrize(
    ("grid", "number"),
    [
        ("seq_len: [1,024, 2,048]", "1,024"),
        ("seq_len: [512,1,024]", "512,1,024"),
        ("seq_len: [16,384]", "16,384"),
        ("steps: [1,500, 2,500]", "1,500"),
        ("steps: [33,100, 101,102]", "33,100"),
        ("steps: [500, 1,200]", "1,200"),
        ("lr: [0,001]", "0,001"),
        ("lr: [1,5e-4, 3e-4]", "1,5e-4"),
        ("clip: [0,5, 1,0]", "0,5"),
        ("seq_len: 1,024", "1,024"),
    ],
)
def test_a_comma_inside_a_number_is_refused(grid, number):
    with pytest.raises(InputError, match=f"line 2 .*: {number} would be read as several values"):
        load(f"studies:\n  a: {{grid: {{{grid}}}}}")


@pytest.mark.parametrize(
    "values",
    ["64,128", "128,256,512", "0,1,2", "3,1,2", "64,128, 256", "1, 024", "01,02", "8,4, 2"],
)
def test_a_list_without_spaces_is_a_list(values):
    runs = load(f"studies: {{a: {{grid: {{seed: [{values}]}}}}}}").runs.values()
    assert [run.settings.seed for run in runs] == list(map(int, values.split(",")))


@given(st.lists(st.integers(999, 10**7), min_size=2, max_size=5, unique=True).map(sorted))
def test_a_sweep_with_thousands_separators_is_never_misread(numbers):
    text = f"[{', '.join(f'{number:,}' for number in numbers)}]"
    with pytest.raises(InputError, match="several values"):
        document.parse(text, "x.yaml")


@pytest.mark.parametrize(
    ("file", "line", "name"),
    [
        ("a.yaml", "name: cafe\u0301", "caf\u00e9"),
        ("sweep (2).yaml", "name:", "sweep-2"),
        ("परीक्षण.yaml", "name:", "परीक्षण"),
    ],
)
def test_names(file, line, name):
    assert plan.load(write(f"{line}\nstudies: {{a: }}", file)).name == name


@pytest.mark.parametrize("name", ["परीक्षण", "ทดสอบที่", "சோதனை", "می\u200cرود"])
def test_a_name_may_have_vowel_marks(name):
    planned = load(f"studies: {{{name}: }}\nfigures: {{{name}: {{y: mfu, study: {name}}}}}")
    assert (list(planned.studies), planned.figures[name].studies) == ([name], [name])


@pytest.mark.parametrize("name", ["../a", "a/b", "\u0940a", "a\u202e", "क" * 70])
def test_a_name_that_cannot_be_a_files_is_refused(name):
    with pytest.raises(InputError, match="becomes a file name"):
        load(f"studies: {{{name}: }}")


@pytest.mark.parametrize(
    "text",
    [
        "studies:\n  caf\u00e9:\n  cafe\u0301: {repeats: 2}",
        "figures:\n  caf\u00e9: {y: mfu}\n  cafe\u0301: {y: hfu}\nstudies: {a: }",
    ],
)
def test_two_names_that_differ_only_in_normalisation_are_refused(text):
    with pytest.raises(InputError, match=r"line 3 .* is also on line 2"):
        load(text)


def test_a_figure_finds_its_study_however_the_accent_was_typed():
    planned = load("studies: {cafe\u0301: }\nfigures: {f: {y: mfu, study: cafe\u0301}}")
    assert planned.figures["f"].studies == list(planned.studies) == ["caf\u00e9"]


def test_aliases_cannot_expand_without_bound(monkeypatch):
    monkeypatch.setattr(document, "MAX_NODES", 1000)
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    with pytest.raises(InputError, match="aliases expanded"):
        load("\n".join(["l0: &l0 x", *levels]))


@given(
    st.sampled_from([*AllSettings.model_fields, "model.layers", "deepspeed.aio.block_size"]),
    st.text("019.e-_ []{}:,'\"~&*!GiBnoe\n\t\0", max_size=12),
)
def test_any_text_gives_a_value_or_a_message(name, text):
    with contextlib.suppress(InputError):
        layer = read_overlay(document.parse(f"{name}: {text}", "x.yaml"))
        assert all(key.startswith(name) for key in layer)
