"""benchmarks/fine_tuning.py, on a CPU and a tiny shape."""

import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tokenizers

from support import data

SCRIPT = Path(__file__).parents[2] / "benchmarks/fine_tuning.py"


@pytest.mark.ranks
def test_arms_train_on_the_same_tokens_and_a_failed_one_is_a_row(here):
    import transformers

    vocabulary = {str(number): number for number in range(256)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model = data.hf_folder("llama", weights=True, intermediate_size=48).removeprefix("hf:")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    tokenizer.save_pretrained(model)
    Path("text").write_text(" ".join(str(number**2 % 251) for number in range(1000)))
    options = "--cases sft --arms ours-held trl ours --steps 3 --longest 64 --profile ours"
    command = [sys.executable, SCRIPT, "text", "out", "--model", model, *options.split()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    held, stock, ours = pd.read_parquet("out/runs.parquet").itertuples()
    assert held.error == "no Liger arm of this case has run"
    assert pd.isna([stock.error, ours.error]).all(), Path("out/log.txt").read_text()
    assert list(ours.losses) == pytest.approx(list(stock.losses), abs=1e-4)
    steps = pd.read_parquet("out/steps.parquet").query("arm == 'ours'")
    assert steps["tokens"].sum() == stock.tokens_by_trl == ours.tokens_by_trl
    timed = steps[1:]
    assert ours.overall_rate == pytest.approx(timed["tokens"].sum() / timed["seconds"].sum())
    assert f"ours is {ours.median_rate / stock.median_rate:.2f}x trl" in printed
    assert "A profiled step" in Path("out/profiles.txt").read_text()
