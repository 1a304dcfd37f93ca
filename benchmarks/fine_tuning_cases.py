"""Writes the models and the samples of workflow/experiments/rivals.yaml to data/rivals/.

    python benchmarks/fine_tuning_cases.py data/wikitext-2/valid.txt

The models have random weights, and take 8 GB. One that is there is kept.
"""

import argparse
import json
import os
import random
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

FOLDER = Path("data/rivals")
# For each file, the number of samples and the most tokens in one. Each lasts for 32 steps.
SAMPLES = {"sft": (512, 1536), "dpo": (256, 1536), "llama": (128, 4096), "gemma": (1024, 768)}

# fmt: off
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-1.7b": {
        "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 2048,
        "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960,
    },
    "llama3.2-1b": {
        "model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048,
        "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8,
        "head_dim": 64, "vocab_size": 128256, "max_position_embeddings": 131072,
    },
    "gemma3-1b": {
        "model_type": "gemma3_text", "num_hidden_layers": 26, "hidden_size": 1152,
        "intermediate_size": 6912, "num_attention_heads": 4, "num_key_value_heads": 1,
        "head_dim": 256, "vocab_size": 262144, "max_position_embeddings": 32768,
        "sliding_window": 512,
    },
}
# fmt: on


def samples(
    text: list[int], tokenizer: Any, count: int, longest: int, as_pairs: bool
) -> list[dict[str, Any]]:
    """Pieces of the text with log-normal lengths. The prompt is 10-60% of each, without labels."""
    draw = random.Random(0)

    def piece(length: int) -> list[int]:
        start = draw.randrange(len(text) - length)
        return text[start : start + length]

    rows = []
    for _ in range(count):
        median = longest / 3.84  # one sample in 22 is cut to the longest length
        tokens = piece(min(max(int(median * draw.lognormvariate(0, 0.8)), 16), longest))
        cut = int(len(tokens) * draw.uniform(0.1, 0.6))
        prompt, answer = tokens[:cut], tokens[cut:]
        if as_pairs:  # TRL's DPO takes only text
            length = max(int(len(answer) * draw.lognormvariate(0, 0.4)), 4)
            rejected = piece(min(length, longest - cut))
            parts = {"prompt": prompt, "chosen": answer, "rejected": rejected}
            rows.append({name: tokenizer.decode(ids) for name, ids in parts.items()})
        else:
            rows.append({"input_ids": tokens, "labels": [-100] * cut + answer})
    return rows


def write(text: str, tokenizer_file: str) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)
    # GPT-2's end of text is its last token. Unsloth wants another one for padding.
    last_two = [len(tokenizer) - 2, len(tokenizer) - 1]
    tokens = tokenizer(text)["input_ids"]
    tokenizer.pad_token, tokenizer.eos_token = tokenizer.convert_ids_to_tokens(last_two)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, (count, longest) in SAMPLES.items():
        rows = samples(tokens, tokenizer, count, longest, as_pairs=name == "dpo")
        (FOLDER / f"{name}.json").write_text(json.dumps(rows))

    for name, shape in SHAPES.items():
        if (FOLDER / name).exists():
            continue
        config = transformers.AutoConfig.for_model(**shape, tie_word_embeddings=True)
        torch.manual_seed(0)
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        partial = FOLDER / f"{name}.partial"
        model.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        partial.rename(FOLDER / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", help="a tokenizer.json; by default GPT-2's, from the hub")
    args = parser.parse_args()
    write(
        args.text.read_text(encoding="utf-8"),
        args.tokenizer
        or huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json"),
    )
    os.sync()  # or the models would be written back during the timed steps
