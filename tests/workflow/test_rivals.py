"""workflow/experiments/rivals.yaml, on a CPU and a tiny shape."""

import importlib.util
import json
import runpy
from pathlib import Path

import pandas as pd
import pytest
import tokenizers
import yaml

from support.experiments import ROOT, load, write
from support.workflow import SHARDBENCH, call, table

SHIPPED = (ROOT / "workflow/experiments/rivals.yaml").read_text()
STEPS = 3
pytestmark = pytest.mark.usefixtures("here")


def write_inputs():
    vocabulary = {f"w{number}": number for number in range(256)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save("tokenizer.json")
    cases = runpy.run_path(str(ROOT / "benchmarks/fine_tuning_cases.py"))
    sizes = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 4, "vocab_size": 256}
    # The text has the padding's id, so a padding-free row must not be counted by that.
    tiny = cases["SHAPES"]["qwen3-1.7b"] | sizes | {"num_hidden_layers": 2, "pad_token_id": 4}
    cases["SHAPES"].clear()
    cases["SHAPES"]["qwen3-1.7b"] = tiny
    cases["SAMPLES"].update(sft=(64, 64), dpo=(32, 64), llama=(1, 64), gemma=(1, 64))
    cases["write"](" ".join(f"w{number**2 % 251}" for number in range(1000)), "tokenizer.json")


def real_tokens(case):
    """Of each step. A pair counts its prompt twice, and TRL ends each answer with a token."""
    if case == "DPO":
        pairs = json.loads(Path("data/rivals/dpo.json").read_text())
        texts = ["{prompt}{chosen} . {prompt}{rejected} .".format(**pair) for pair in pairs]
        lengths, size = [len(text.split()) for text in texts], 8
    else:
        samples = json.loads(Path("data/rivals/sft.json").read_text())
        lengths, size = [len(sample["input_ids"]) for sample in samples], 16
    return [sum(lengths[step * size : (step + 1) * size]) for step in range(STEPS)]


def test_each_row_has_a_label_of_its_own_and_a_study_can_be_selected():
    Path("examples").symlink_to(ROOT / "examples")
    plan = load(SHIPPED)
    assert len({run.settings.label for run in plan.runs.values()}) == len(plan.runs)
    assert list(plan.with_only(["cache"]).runs) == plan.studies["cache"]
    refusal = call(SHARDBENCH, "run", write(SHIPPED), "--study", "headlin", expect=2)
    assert "headline" in refusal


@pytest.mark.ranks
def test_the_arms_of_a_case_train_on_the_same_tokens_and_a_missing_one_says_so():
    Path("examples").symlink_to(ROOT / "examples")
    write_inputs()
    experiment = yaml.safe_load(SHIPPED)
    experiment["defaults"] |= {"device": "cpu", "steps": STEPS, "warmup_steps": 1}
    headline, stock = (experiment["studies"][name]["include"] for name in ("headline", "trl"))
    stock[1]["arguments.--library"] = ["trl", "--keep", "--flat"]
    rows = [*headline[:9:3], *stock[:3]]
    if not importlib.util.find_spec("unsloth"):
        rows.insert(1, headline[2])
    experiment["studies"]["headline"]["include"] = rows
    del experiment["figures"]
    file = write(json.dumps(experiment))
    call(SHARDBENCH, "run", file, "--study", "headline", expect=int(len(rows) > 6))

    runs, steps = table("runs", "rivals").set_index("label"), table("steps", "rivals")
    assert list(runs.sort_values("started_at", kind="stable").index) == [r["label"] for r in rows]
    if len(rows) > 6:
        assert runs["reason"]["SFT, Unsloth"].endswith("unsloth is not installed")
    for case in ("SFT", "LoRA", "DPO"):
        ours, theirs = (runs.loc[f"{case}, {arm}"] for arm in ("shardbench", "TRL"))
        own, other = (steps[steps["run_id"] == run["run_id"]] for run in (ours, theirs))
        assert list(own["tokens"]) == list(other["tokens"]) == real_tokens(case)
        assert list(own["loss"]) == pytest.approx(list(other["loss"]), abs=1e-4)
        assert (ours["backend"], ours["final_loss"]) == ("none", own["loss"].iloc[-1])
        overall = own["tokens"][1:].sum() / own["seconds"][1:].sum()
        assert ours["sustained_tokens_per_second"] == pytest.approx(overall)
        assert own["seconds"].iloc[0] < ours["startup_seconds"] < ours["wall_seconds"]
    drawn = pd.read_csv("results/reports/rivals/figures/headline-throughput.csv")
    assert list(drawn["configuration"]) == [row["label"] for row in rows]
