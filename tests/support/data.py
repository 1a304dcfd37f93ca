"""Small data files and Hugging Face models, in the working directory."""

import json
import random
from pathlib import Path
from unittest import mock

from shardbench.data import cache
from shardbench.data.sources import Options, Sources
from shardbench.experiment import describer

SIZES = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SPECIAL = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


def save(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def corpus(name, tokenizer="bytes", pair_length=None, **options):
    return Sources(Path()).corpus(str(name), tokenizer, 99, pair_length, None, Options(**options))


def tokenised(source):
    """A corpus's tokens, and what was read."""
    reading = cache.build(source, Path("c.tokens"))
    stored = cache.load(Path("c.tokens"), 0).tolist()
    return stored[: reading.tokens] if source.has_records else stored, reading


def text_of(name, **options):
    """What a file is trained on as, by way of its byte tokens."""
    return bytes(tokenised(corpus(name, **options))[0]).decode()


def chats(name, count):
    """Answers of very different lengths, and questions that fill whole windows."""
    draw = random.Random(name)
    records = []
    for _ in range(count):
        records.append(
            {"prompt": "why? " * draw.randint(1, 9), "completion": "so" * draw.randint(1, 9)}
        )
    return str(save(name, json_lines(records)))


def text(name, samples, seq_len=16):
    """So many windows of bytes, and a rest that is too short for another."""
    Path(name).write_text(("It was the best of times. " * samples)[: samples * seq_len + 5])
    return name


def pairs(name, count):
    """A pair is a duplicate if its second question has a `y`."""
    draw = random.Random(name)
    labels = [draw.random() < 0.4 for _ in range(count)]
    rows = [f"{'q' * draw.randint(1, 9)}\t{'ny'[y] * draw.randint(1, 4)}\t{y:d}\n" for y in labels]
    Path(name).write_text("question1\tquestion2\tlabel\n" + "".join(rows) + "a footer\n")
    return name


def hf_folder(kind, weights=False, **config):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(kind, **SIZES | SPECIAL | config)
    config.save_pretrained(kind)
    if weights:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(kind, max_shard_size="50kB")
    return f"hf:{kind}"


def described_here():
    """Saves starting a process for each configuration."""
    from shardbench.models.describe import answer

    return mock.patch.object(describer, "_ask", answer)
