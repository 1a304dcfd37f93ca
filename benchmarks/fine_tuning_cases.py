"""What fine_tuning.py trains: the cases, their arms, their samples and their models.

As a program, it builds models with random weights.
"""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIBRARIES = ("trl", "liger", "unsloth", "ours")
FLAGS = {
    "keep": "no gradient checkpointing",
    "flat": "padding_free=True, which Unsloth chooses by itself",
    "padded": "padding_free=False",
    "rounded": "pad_to_multiple_of=128, so that there are fewer shapes",
    "nocudnn": "attention without cuDNN, which builds a plan for each new shape",
    "fp32": "fp32 weights under bf16 autocast, which is the precision of zero3 and fsdp2",
    "zero3": "DeepSpeed's ZeRO-3 on one rank",
    "fsdp2": "Trainer's FSDP2 on one rank",
    "cold": "empties the compiler's cache, and leaves it warm for the arm without this flag",
    "held": "may reserve only as much memory as the case's fastest Liger arm did",
}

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
    "tiny": {
        "model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 32,
        "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 16, "vocab_size": 50304,
    },
}
# fmt: on


@dataclass(frozen=True)
class Case:
    model: str
    """The name of a shape, or a folder."""
    arms: str
    """Each is a library with its flags. An arm comes after those whose results it needs."""
    target: float
    """For our rate over the best rival's."""
    method: str = "sft"
    batch: int = 8
    accumulation: int = 2
    longest: int = 1536


_FLAT_RIVALS = "trl liger-keep-flat liger-keep-flat-nocudnn unsloth-keep"
CASES = {
    "sft": Case(
        "qwen3-1.7b",
        f"{_FLAT_RIVALS} ours-cold ours ours-held ours-fp32 ours-zero3 ours-fsdp2",
        target=2,
    ),
    "lora": Case("qwen3-1.7b", f"{_FLAT_RIVALS} ours", target=2, method="lora"),
    "dpo": Case(
        "qwen3-1.7b",
        "trl liger-keep liger-keep-nocudnn unsloth-keep ours",
        target=1.8,
        method="dpo",
        batch=4,
    ),
    "llama": Case(
        "llama3.2-1b",
        "trl liger-keep-nocudnn unsloth-keep ours",
        target=1.5,
        batch=1,
        accumulation=4,
        longest=4096,
    ),
    "gemma": Case(
        "gemma3-1b", f"{_FLAT_RIVALS} liger-keep-nocudnn ours", target=1.5, batch=16, longest=768
    ),
}


def library_and_flags(arm: str) -> tuple[str, set[str]]:
    library, *flags = arm.split("-")
    if library not in LIBRARIES or not set(flags) <= FLAGS.keys():
        raise ValueError(f"{arm} is not one of {LIBRARIES} with flags from {tuple(FLAGS)}")
    return library, set(flags)


def samples(case: Case, text: list[int], steps: int) -> list[dict[str, list[int]]]:
    """Pieces of the text with log-normal lengths. The prompt is 10-60% of each, without labels."""
    draw = random.Random(0)

    def piece(length: int) -> list[int]:
        start = draw.randrange(len(text) - length)
        return text[start : start + length]

    rows = []
    for _ in range(steps * case.accumulation * case.batch):
        median = case.longest / 3.84  # one sample in 22 is cut to the longest length
        tokens = piece(min(max(int(median * draw.lognormvariate(0, 0.8)), 16), case.longest))
        cut = int(len(tokens) * draw.uniform(0.1, 0.6))
        prompt, answer = tokens[:cut], tokens[cut:]
        if case.method == "dpo":
            length = max(int(len(answer) * draw.lognormvariate(0, 0.4)), 4)
            rejected = piece(min(length, case.longest - cut))
            rows.append({"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": rejected})
        else:
            rows.append({"input_ids": tokens, "labels": [-100] * cut + answer})
    return rows


def real_tokens(row: dict[str, list[int]]) -> int:
    """A pair counts its prompt twice, as TRL does. The reference model's pass adds nothing."""
    if "input_ids" in row:
        return len(row["input_ids"])
    return 2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])


def build(model: str, layers: int | None, tokenizer_file: str, folder: str) -> None:
    """Saves random weights. With fewer `layers`, the last of them keep each kind of layer."""
    import torch
    import transformers

    if model in SHAPES:
        config = transformers.AutoConfig.for_model(**SHAPES[model], tie_word_embeddings=True)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)
        # GPT-2's end of text is its last token. Unsloth wants another one for padding.
        last_two = [len(tokenizer) - 2, len(tokenizer) - 1]
        tokenizer.pad_token, tokenizer.eos_token = tokenizer.convert_ids_to_tokens(last_two)
    else:
        config = transformers.AutoConfig.from_pretrained(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    if layers:
        if kinds := getattr(config, "layer_types", None):
            lost = sorted(set(kinds) - set(kinds[:layers]))
            config.layer_types = kinds[: layers - len(lost)] + lost
        config.num_hidden_layers = layers
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        weights = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    partial = Path(f"{folder}.partial")
    weights.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    partial.rename(folder)


if __name__ == "__main__":
    build(*json.loads(sys.argv[1]))
