"""An adapter whose base model got new tokens works only with their embeddings."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from shardbench.checkpointing.direct.export import export
from shardbench.direct import Saver
from support import own_trainer, ranks

pytestmark = pytest.mark.usefixtures("here")


def exported(source):
    export("safetensors", Path(source), Path("exported"))
    return load_file("exported/adapter_model.safetensors")


def check_logits(tokens, expected):
    base = own_trainer.resized(tokens, seed=1)  # so its new rows are others
    loaded = peft.PeftModel.from_pretrained(base, "exported")
    torch.testing.assert_close(own_trainer.logits(loaded), expected)


@pytest.mark.parametrize(
    ("family", "tokens", "embeddings"), [("llama", 260, 2), ("qwen3", 260, 1), ("llama", 256, 0)]
)
def test_it_has_the_embeddings_if_they_were_resized(family, tokens, embeddings, capsys):
    own_trainer.model(family).save_pretrained("base")
    model = own_trainer.with_lora(own_trainer.resized(tokens))
    saver = Saver(model, torch.optim.AdamW(model.parameters()))
    saver.save("saves", 0)
    saver.wait()
    assert sum("lora_" not in key for key in exported("saves")) == embeddings
    assert "note:" not in capsys.readouterr().err
    check_logits(tokens, own_trainer.logits(model))


@pytest.mark.ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_under_deepspeed_they_come_from_trainers_file_or_are_named(stage, capsys):
    own_trainer.model("llama").save_pretrained("base")
    (expected,) = ranks.call(own_trainer.train_with_new_tokens, stage, 260)
    tensors = exported("out")
    if stage == 2:
        check_logits(260, expected)
    else:  # Trainer has not gathered them
        assert all("lora_" in key for key in tensors)
        assert "lacks 2 frozen tensor(s)" in capsys.readouterr().err
