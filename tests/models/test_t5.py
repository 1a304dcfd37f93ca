"""An encoder and a decoder, for the jobs that time checkpoints."""

import pytest
import torch
import transformers

from support import data, plain
from support.experiments import one_run
from support.ranks import measure


@pytest.fixture
def t5(here):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=256, dropout_rate=0.0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained("t5")
    with data.described_here():
        yield model


def test_its_decoder_continues_what_its_encoder_reads(t5):
    settings = one_run("checkpoint", model="hf:t5").settings
    assert settings.model.hf.parameters == t5.num_parameters()
    text = torch.randint(256, (3, 17))
    labels = text[:, 9:].contiguous()
    theirs = t5(input_ids=text[:, :8], decoder_input_ids=text[:, 8:16], labels=labels).loss
    torch.testing.assert_close(plain.model(settings)(text[:, :-1], text[:, 1:]) / 24, theirs)


@pytest.mark.ranks
@pytest.mark.parametrize(
    "settings",
    [
        {"writer": "direct", "ranks_per_node": 2},
        {"writer": "torch", "tuned": False, "pretrained": False},
        {"writer": "dcp", "engine": "fsdp2", "ranks_per_node": 2},
    ],
    ids=str,
)
def test_it_trains_as_in_plain_pytorch_and_its_checkpoint_is_verified(t5, settings):
    result = measure("checkpoint", model="hf:t5", steps=3, **settings)
    assert result.losses[:3] == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert result.table("checkpoints")["verified"].tolist() == [True]
    assert (result.row["flops_per_token"], result.row["mfu"]) == (None, None)


def test_it_is_for_no_other_job_or_task(t5):
    assert "for checkpoint, resume and storage jobs" in one_run(model="hf:t5").unsupported
    assert "needs the task lm" in one_run("checkpoint", model="hf:t5", seq_len=1).unsupported
    piped = one_run("checkpoint", model="hf:t5", engine="pipeline", ranks_per_node=2)
    assert "it has an encoder and a decoder" in piped.unsupported
    assert one_run("storage", model="hf:t5").unsupported is None
