"""A job's checkpoint of a Hugging Face model, exported for `from_pretrained`."""

from pathlib import Path

import pytest
import torch
import transformers

from shardbench.training import export
from support import data, hooks, plain, ranks


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "engine"), [("qwen3", "deepspeed"), ("gpt2", "fsdp2"), ("llama", "mobius")]
)
def test_transformers_loads_the_trained_weights(here, family, engine):
    sizes = {} if family == "gpt2" else {"intermediate_size": 48, "num_key_value_heads": 2}
    settings = {"engine": engine, "writer": "direct", "ranks_per_node": 2}
    with data.described_here():
        model = data.hf_folder(family, weights=True, **sizes)
        result = ranks.measure(
            "checkpoint", model=model, before=hooks.keep_the_checkpoint, **settings
        )
    export.export("safetensors", Path("kept"), Path("exported"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained("exported")
    expected = plain.train(result.folder.read_run())[1].inner
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)
