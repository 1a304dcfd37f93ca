"""A tokenizer with a chat template, in the working directory."""

import json

import numpy as np
import tokenizers

from shardbench.data.tokenizers import PROMPT, load
from support.data import save, tokenised

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'robot' %}{{ raise_exception('no robots') }}{% endif %}"
    "<{{ m.role }}>THOUGHT{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(thought="", file="tokenizer_config.json"):
    """It has a token for each byte, and two special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    save("chat/tokenizer.json", made.to_str())
    config = {"bos_token": {"content": "<s>"}}
    template = TEMPLATE.replace("THOUGHT", thought)
    if file.endswith(".jinja"):
        save(f"chat/{file}", template)
    else:
        config["chat_template"] = template
    save("chat/tokenizer_config.json", json.dumps(config))
    return "hf:chat"


def decoded(source):
    """All its text, and that on which the loss is taken."""
    tokens = np.array(tokenised(source)[0], np.uint32)
    decode = load(source.tokenizer.file).decode
    return [decode(ids.tolist(), False) for ids in (tokens % PROMPT, tokens[tokens < PROMPT])]
