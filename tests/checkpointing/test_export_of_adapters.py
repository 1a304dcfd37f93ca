"""An adapter whose base model got new tokens works only with their embeddings."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from shardbench.direct import Saver
from shardbench.training.export import export
from support import own_trainer, ranks

pytestmark = pytest.mark.usefixtures("here")


def exported(source):
    export("safetensors", Path(source), Path("exported"))
    return load_file("exported/adapter_model.safetensors")


def check_logits(tokens, expected):
    base = own_trainer.resized(tokens, seed=1)  # so its new rows are others
    loaded = peft.PeftModel.from_pretrained(base, "exported")
    torch.testing.assert_close(own_trainer.logits(loaded), expected)


def saved_after_a_step(family, tokens, **options):
    own_trainer.model(family).save_pretrained("base")
    model = own_trainer.with_lora(own_trainer.resized(tokens), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    every_token = torch.arange(tokens).view(-1, 4)
    model(input_ids=every_token, labels=every_token).loss.backward()
    optimizer.step()
    saver = Saver(model, optimizer)
    saver.save("saves", 1)
    saver.wait()
    return model


@pytest.mark.parametrize(
    ("family", "tokens", "embeddings"), [("llama", 260, 2), ("qwen3", 260, 1), ("llama", 256, 0)]
)
def test_it_has_the_embeddings_if_they_were_resized(family, tokens, embeddings, capsys):
    model = saved_after_a_step(family, tokens)
    assert sum("lora_" not in key for key in exported("saves")) == embeddings
    assert "note:" not in capsys.readouterr().err
    check_logits(tokens, own_trainer.logits(model))


@pytest.mark.parametrize("tokens", [256, 260])
@pytest.mark.parametrize("family", ["llama", "qwen3"])  # qwen3's head is tied
@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"trainable_token_indices": [254, 255]},
    ],
    ids=["copies", "tied copies", "a copy of the head", "low-rank", "some rows"],
)
def test_every_way_to_train_embeddings_gives_the_same_logits(options, family, tokens, capsys):
    model = saved_after_a_step(family, tokens, **options)
    exported("saves")
    assert "note:" not in capsys.readouterr().err
    check_logits(tokens, own_trainer.logits(model))


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("stage", "trained"), [(2, None), (3, None), (3, ["embed_tokens", "lm_head"])]
)
def test_under_deepspeed_they_are_exported_too(stage, trained, capsys):
    own_trainer.model("llama").save_pretrained("base")
    (expected,) = ranks.call(own_trainer.train_with_new_tokens, stage, 260, trained)
    exported("out")  # though under ZeRO-3 transformers asks for no frozen weights
    assert "note:" not in capsys.readouterr().err
    check_logits(260, expected)
