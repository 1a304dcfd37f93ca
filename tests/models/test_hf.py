"""Models that transformers builds, from a folder or the hub."""

import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from huggingface_hub import errors as hub_errors
from torch.utils.flop_counter import FlopCounterMode

from shardbench.experiment import describer
from shardbench.specs import costs
from shardbench.system.errors import InputError
from support import data, plain
from support.experiments import one_run
from support.ranks import launch, measure

pytestmark = pytest.mark.usefixtures("here", "described")
ASK = describer._ask  # in a process of its own
NARROW = {"intermediate_size": 48, "num_key_value_heads": 1}
KINDS = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "llama": NARROW,
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "gemma2": NARROW | {"head_dim": 8},
    "mixtral": NARROW | {"num_local_experts": 4, "experts_implementation": "eager"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_sizes_flops_and_logits_are_those_of_transformers(kind):
    settings = one_run(model=data.hf_folder(kind, True, **KINDS[kind]), seq_len=16).settings
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        kind, attn_implementation="eager", experts_implementation="eager"
    )
    tokens = torch.randint(256, (3, 16))
    with FlopCounterMode(display=False) as counter:
        logits = theirs(tokens).logits
    assert costs.parameters(settings.model) == theirs.num_parameters()
    flops = costs.flops_per_token(settings.model, 16) * 16
    assert counter.get_total_flops() == pytest.approx(flops, rel=1e-3)
    ours = plain.model(settings)
    torch.testing.assert_close(ours(tokens), logits, atol=1e-4, rtol=1e-2)
    drawn = plain.model(one_run(model=f"hf:{kind}", pretrained=False).settings)
    for own, other in zip(drawn.parameters(), theirs.parameters(), strict=True):
        assert own.mean().item() == pytest.approx(other.mean().item(), abs=0.01)
        assert own.std().item() == pytest.approx(other.std().item(), rel=0.3)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "weights", "settings"),
    [
        ("gpt2", True, {"recompute": True}),
        ("gpt2", False, {"tuned": False, "task": "qqp"}),
        ("llama", False, {"zero_stage": 2}),
        ("llama", True, {"engine": "fsdp2", "recompute": True}),
        ("gptj", False, {"engine": "fsdp2", "task": "qqp"}),
    ],
    ids=str,
)
def test_fp32_losses_are_those_of_plain_pytorch(kind, weights, settings):
    model = data.hf_folder(kind, weights, **KINDS[kind])
    file = data.pairs("a.tsv", 50) if "task" in settings else data.text("a.txt", 50)
    result = measure(model=model, data=file, eval_data=file, ranks_per_node=2, **settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)
    assert (result.row["model"], result.row["pretrained"]) == (model, weights)
    assert result.row["eval_samples"] == 50


def test_the_id_follows_the_files_not_their_place():
    first = one_run(model=data.hf_folder("gpt2", True))
    shutil.copytree("gpt2", "moved")
    assert one_run(model="HF:moved").id == first.id != one_run(model="hf:gpt2", pretrained=False).id
    with max(Path("moved").glob("*.safetensors")).open("ab") as file:
        file.write(b" ")
    assert one_run(model="hf:moved").id != first.id


@pytest.mark.ranks
def test_weights_that_are_missing_are_never_drawn_in_silence():
    model, config = data.hf_folder("gpt2", True), Path("gpt2/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 3}))
    row = measure(model=model).row
    assert row["status"] == "failed"
    assert "lack transformer.h.2" in row["reason"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrained": True}, "there is no model.safetensors"),
        ({"model.layers": 3}, "model.layers cannot change hf:gpt2"),
        ({"seq_len": 2000}, "exceeds model.positions 1024"),
        ({"model": "hf:."}, "has no config.json"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        one_run(**{"model": data.hf_folder("gpt2")} | settings)


@pytest.mark.ranks
@pytest.mark.needs("data")
@pytest.mark.needs("hub")
def test_gpt2s_perplexity_on_wikitext_is_that_of_transformers(real_data):
    name, text = "openai-community/gpt2", (real_data / "wikitext-2/test.txt").read_text()[:3000]
    Path("test.txt").write_text(text)
    row = launch(model=f"hf:{name}", eval_data="test.txt", steps=0, seq_len=128, micro_batch=2).row
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text)["input_ids"])
    windows = tokens.unfold(0, 129, 128)
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(name)(windows, labels=windows).loss
    assert row["eval_samples"] == len(windows), row["reason"]
    assert row["eval_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert row["step_seconds"] is None


def test_code_beside_a_model_is_refused_by_name():
    Path("config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}')
    with pytest.raises(InputError, match="has no model_type 'mine'"):
        ASK(Path("config.json"), None)


@pytest.mark.parametrize(
    ("refusal", "refused", "message"),
    [
        (hub_errors.GatedRepoError, "config.json", "Accept its licence .* HF_TOKEN"),
        (hub_errors.RemoteEntryNotFoundError, "tokenizer.json", "no tokenizer.json.*`tokenizer:"),
    ],
)
def test_a_file_that_the_hub_refuses_names_the_cure(monkeypatch, refusal, refused, message):
    data.hf_folder("gpt2")

    def download(_repository, name, **_):
        if name in (refused, "vocab.txt"):
            raise refusal("refused", response=mock.MagicMock(headers={}))
        return f"gpt2/{name}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    with pytest.raises(InputError, match=message):
        one_run(model="hf:nobody/nothing", pretrained=False)


@pytest.mark.usefixtures("described")
def test_an_outage_never_swaps_the_weights_for_another_format(monkeypatch):
    data.hf_folder("gpt2")
    Path("gpt2/pytorch_model.bin").write_text("weights")
    settings = {"model": "hf:nobody/nothing", "tokenizer": "bytes"}
    failure = ConnectionError("reset")

    def download(_repository, name, **_):
        if "safetensors" in name:
            raise failure
        return f"gpt2/{name}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match="the hub cannot be reached"):
        one_run(**settings)

    failure = hub_errors.RemoteEntryNotFoundError("absent", response=mock.MagicMock(headers={}))
    assert one_run(**settings).settings.model.hf.weights.name == "gpt2"
