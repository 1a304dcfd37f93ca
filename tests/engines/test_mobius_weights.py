"""What becomes of a model's weights under Mobius: between steps, in files and after closing."""

import copy
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardbench.direct import CheckpointError
from shardbench.mobius import Mobius
from shardbench.training.mobius.updates import SlabOptimizer
from support import mobius_models as models
from support.programs import mobius as programs

pytestmark = pytest.mark.usefixtures("here", "without_gpu")
STEP = models.example("llama")


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(10))
def test_a_drawn_program_gives_what_plain_pytorch_does(seed):
    assert programs.play(seed) is None


def test_a_read_waits_for_the_update_and_a_description_does_not(monkeypatch):
    model, apply = models.build("llama"), SlabOptimizer.apply
    with closing(models.streaming(model, STEP, clip=1)) as engine:
        monkeypatch.setattr(SlabOptimizer, "apply", lambda *own: time.sleep(0.02) or apply(*own))
        engine.step(STEP, 0.1)
        assert (model.dtype, model.device.type) == (torch.float32, "cpu")
        assert not all(own.done() for own in engine._trainer.slabs[-1].pending_updates)
        read = copy.deepcopy(model)
    assert_equal(read.state_dict(), model.state_dict())
    assert {type(p) for own in (read, model) for p in own.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_state_dict_follows_the_model_for_as_long_as_it_is_kept(has_adapter):
    model = models.build("llama", dtype=torch.bfloat16)
    model = models.with_lora(model) if has_adapter else model
    name = [name for name, p in model.named_parameters() if p.requires_grad][-1]
    with closing(models.streaming(model, STEP, dtype=torch.bfloat16)) as engine:
        kept = model.state_dict()
        before = kept[name].clone()
        engine.step(STEP, 0.1)
        assert not kept[name].equal(before)
        kept[name].zero_()
        engine.step(STEP, 0)
        assert not model.get_parameter(name).any()
        del kept
        engine.step(STEP, 0.1)
        assert not engine._access._in_use


@pytest.mark.parametrize("spare", [1, 100], ids=["streamed", "resident"])
@pytest.mark.parametrize(
    ("dtype", "state"),
    [(torch.bfloat16, "full"), (torch.bfloat16, "compact"), (torch.float16, "full")],
    ids=str,
)
def test_an_edit_lasts_and_the_other_masters_keep_their_bits(dtype, state, spare):
    def train(edits):
        model = models.build("list", dtype=dtype)
        step = models.example("list")
        options = {"dtype": dtype, "optimizer_state": state}
        with closing(models.streaming(model, step, spare, **options)) as engine:
            engine.step(step, 0.01)
            weight = model[8][0].weight
            if edits:
                weight.data[0] = 0
            engine.step(step, 0)
            return engine._access._master(weight)

    edited, untouched = train(True), train(False)
    assert not edited[0].any()
    assert_equal(edited[1:], untouched[1:])
    assert not untouched.equal(untouched.to(dtype).float())


@pytest.mark.parametrize("base", [torch.bfloat16, torch.float32], ids=str)
def test_an_adapter_in_fp32_stays_in_it(base):
    model = models.with_lora(models.build("llama", dtype=base), saves_head=base == torch.float32)
    model.save_pretrained("before")
    with closing(models.streaming(model, STEP, dtype=torch.bfloat16)) as engine:
        engine.save_pretrained("untrained")
        engine.step(STEP, 1e-3)
        engine.save_pretrained("trained")
    before, untrained, trained = (
        load_file(f"{name}/adapter_model.safetensors")
        for name in ("before", "untrained", "trained")
    )
    assert_equal(untrained, before)
    for name, value in trained.items():
        assert (value.dtype, value.equal(before[name])) == (torch.float32, False)
        assert not value.equal(value.bfloat16().float())
        if "lora" in name:
            assert_equal(
                model.get_parameter(name.replace(".weight", ".default.weight")).data, value
            )
    assert model(**STEP[0]).loss.isfinite()


def test_weights_that_a_model_holds_in_fp32_stay_in_it():
    model = models.build("gpt2", 2, torch.bfloat16)
    frozen, trained = (block.ln_1.float().weight for block in model.transformer.h)
    frozen.requires_grad_(False).add_(1e-4)
    with closing(Mobius(model, STEP, dtype=torch.bfloat16)) as engine:
        engine.step(STEP, 1e-5)
        engine.save_pretrained("trained")
    saved = load_file("trained/model.safetensors")
    assert_equal(saved, {name: model.state_dict()[name] for name in saved})
    assert_equal(frozen.data, torch.full((16,), 1.0) + 1e-4)
    assert 0 < (trained - 1).abs().max() < 1e-4


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
def test_qlora_is_refused_before_anything_changes(storage):
    pytest.importorskip("bitsandbytes")
    models.build("llama", 2, torch.bfloat16).save_pretrained("base")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        "base", quantization_config=config, device_map="cpu"
    )
    model, loss_function = models.with_lora(base), base.loss_function
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    with pytest.raises(ValueError, match=r"q_proj\.base_layer\.weight is quantised"):
        Mobius(model, STEP, dtype=torch.bfloat16)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert base.loss_function is loss_function


def test_a_closed_engine_gives_back_a_plain_model_and_refuses_steps():
    model = models.build("llama", 2)
    model.model.layers[0].gradient_checkpointing = True
    model.model.layers[0]._gradient_checkpointing_func = lambda run, *arguments: run(*arguments)
    with closing(Mobius(model, STEP)) as engine:
        engine.step(STEP, 0.1)
    assert model.model.layers[0].gradient_checkpointing
    with pytest.raises(ValueError, match="is closed"):
        engine.step(STEP, 0.1)


@pytest.mark.parametrize(("keep", "left"), [(None, 5), (2, 2)])
def test_checkpoints_are_deleted_only_on_request(keep, left):
    with closing(Mobius(models.build("llama", 2), STEP, keep=keep)) as engine:
        for step in range(5):
            engine.save("saves", step)
    assert len(list(Path("saves").glob("*.direct"))) == left


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: models.build("llama", 3, seed=1), "another model"),
        (lambda: models.with_lora(models.build("llama", 3)), "another model"),
        (lambda: models.with_lora(models.build("llama", 2, seed=1)), "another base"),
    ],
    ids=["no adapter", "deeper", "another base"],
)
def test_a_refused_load_changes_nothing(saved, message):
    with closing(Mobius(saved(), STEP)) as engine:
        engine.step(STEP, 0.1)
        engine.save("saves", 1)
    theirs, ours = (models.with_lora(models.build("llama", 2)) for _ in range(2))
    plain = models.Plain(theirs)
    with closing(Mobius(ours, STEP, eps=models.EPS)) as engine:
        for _ in range(2):
            plain.step(STEP, 0.01)
            engine.step(STEP, 0.01)
            with pytest.raises(CheckpointError, match=message):
                engine.load("saves")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_a_checkpoint_holds_the_parts_of_an_adapter_that_are_frozen_or_unused():
    def build(seed):
        base = models.build("llava", 2)
        torch.manual_seed(seed)
        model = models.with_lora(base)
        model.get_decoder().layers[0].requires_grad_(False)
        return model

    saved, loaded = build(0), build(1)
    with closing(Mobius(saved, STEP)) as engine:
        engine.save("saves", 0)
    with closing(Mobius(loaded, STEP)) as engine:
        engine.load("saves")
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_a_url_or_a_file_is_no_folder():
    Path("file").touch()
    with closing(Mobius(models.build("llama", 2), STEP)) as engine:
        for attempt in (engine.save_pretrained, engine.load, lambda url: engine.save(url, 1)):
            with pytest.raises(CheckpointError, match="is a URL"):
                attempt("s3://bucket/run")
        with pytest.raises(NotADirectoryError):
            engine.save_pretrained("file")
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_a_failed_save_pretrained_leaves_the_earlier_model(monkeypatch):
    model = models.build("llama", 2)
    model.save_pretrained("trained", max_shard_size="8KB")
    before = {path: path.read_bytes() for path in Path("trained").iterdir()}
    save = model.save_pretrained

    def save_and_fail(folder, **options):
        save(folder, **options)
        raise OSError("the disk is full")

    with closing(Mobius(model, STEP)) as engine:
        engine.step(STEP, 0.1)
        monkeypatch.setattr(model, "save_pretrained", save_and_fail)
        with pytest.raises(CheckpointError, match="disk is full"):
            engine.save_pretrained("trained")
        monkeypatch.setattr(model, "save_pretrained", save)
        assert {path: path.read_bytes() for path in Path("trained").iterdir()} == before
        engine.save_pretrained("trained")
    assert [path.name for path in Path("trained").glob("model*")] == ["model.safetensors"]
