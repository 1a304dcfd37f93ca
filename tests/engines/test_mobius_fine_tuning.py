"""Mobius trains a transformers or PEFT model as plain PyTorch does, or says why it cannot."""

import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors import safe_open

from shardbench.mobius import Mobius
from shardbench.system import host
from shardbench.training.checkpointing import restoring
from shardbench.training.checkpointing.direct import manifest
from shardbench.training.export import export
from shardbench.training.mobius import planning
from support import data, mobius, ranks
from support import fine_tuning as tuning
from support.families import FAMILIES

pytestmark = pytest.mark.usefixtures("here", "without_gpu")


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_saved_logits_are_those_of_plain_pytorch(family, lora):
    losses, plan = tuning.train(family, lora)
    tuning.check(family, lora, losses)
    assert plan.cuts


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("family", "lora", "count"),
    [("qwen3", False, 3), ("gemma2", True, 3), ("mixtral", False, 2), ("gpt2", True, 2)],
)
def test_on_several_ranks_and_resumed_on_one(family, lora, count):
    results = ranks.call(partial(tuning.train, save_at=2), family, lora, ranks=count)
    for losses, _ in results:
        tuning.check(family, lora, losses)
    resumed, _ = tuning.train(family, lora)
    tuning.check(family, lora, [*losses[:2], *resumed])


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", False), ("qwen3", True)])
def test_a_saves_export_has_the_models_own_names(family, lora):
    losses, _ = tuning.train(family, lora, save_at=tuning.STEPS)
    export("safetensors", Path("saves"), Path("exported"))
    tuning.check(family, lora, losses, "exported")


def with_a_norm_of_two_names():
    model = tuning.model_of("llama")
    for block in model.model.layers:
        block.post_attention_layernorm = block.input_layernorm
    return model


def adapted(family, kind, **options):
    return peft.get_peft_model(tuning.model_of(family), kind(task_type="CAUSAL_LM", **options))


UNUSUAL = {
    "a module with two names": with_a_norm_of_two_names,
    "LoRA of experts": partial(adapted, "qwen3_moe", peft.LoraConfig, target_modules="all-linear"),
    "SHiRA, which is sparse": partial(adapted, "llama", peft.ShiraConfig, r=2, random_seed=0),
    "VeRA": partial(adapted, "llama", peft.VeraConfig, r=4),
    "VB-LoRA": partial(adapted, "llama", peft.VBLoRAConfig, r=2, num_vectors=8, vector_length=8),
}


@pytest.mark.parametrize("build", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_weights_train_and_resume_from_the_first_profile_on(here, monkeypatch, build):
    monkeypatch.setenv("XDG_CACHE_HOME", str(here))
    theirs, ours = build(), build()
    expected, losses = tuning.plain(theirs), []
    for step in range(tuning.STEPS):
        ours = build() if step == 2 else ours
        if step in (0, 2):
            engine = tuning.engine_of(ours, memory_limit=None)
            engine.load("saves")
        losses.append(engine.step(tuning.batches(step), tuning.LR).item())
        if step in (1, 3):
            engine.save("saves", step)
            engine.close()
    assert losses == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=0)


def test_loading_under_another_scaling_warns():
    def engine(alpha):
        return Mobius(adapted("llama", peft.LoraConfig, lora_alpha=alpha), tuning.batches(0))

    with closing(engine(8)) as saving:
        saving.save("saves", 0)
    with closing(engine(16)) as loading, pytest.warns(match="lora_alpha 8, and this model's is 16"):
        assert loading.load("saves") == {"step": 0}


def test_an_export_that_peft_cannot_load_says_so(capsys):
    model = adapted("llama", peft.PromptTuningConfig, num_virtual_tokens=2)
    with closing(Mobius(model, tuning.batches(0))) as engine:
        engine.save("saves", 0)
    export("safetensors", Path("saves"), Path("exported"))
    assert "PEFT cannot load this export" in capsys.readouterr().err


def test_frozen_weights_take_16_bits_and_stay_out_of_saves():
    model = tuning.model_of("llama", lora=True, dtype=torch.bfloat16)
    trained, total = model.get_nb_trainable_parameters()
    with closing(tuning.engine_of(model, dtype=torch.bfloat16, memory_limit=200_000)) as engine:
        engine.step(tuning.batches(0), 1e-3)
        engine.save("saves", 1)
        slabs = engine._trainer.slabs
        held = {tensor for slab in slabs for tensor in (slab.weights, slab.master)}
        held |= {gradient for slab in slabs for gradient in slab.host_gradients.values()}
        moments = engine._trainer.optimizer.state
        held |= {state["residual"] for state in moments.values()}
    assert sum(t.nbytes for t in held) == pytest.approx(2 * total + 4 * trained, rel=0.02)
    assert sum(map(len, moments)) == trained
    (checkpoint,) = Path("saves").glob("*.direct")
    saved = restoring.merge_catalogues(manifest.read(checkpoint))
    assert saved.keys() == {name for name, p in model.named_parameters() if p.requires_grad}


def test_closing_leaves_no_thread_that_could_free_a_tensor_while_python_exits():
    before = set(threading.enumerate())
    with closing(tuning.engine_of(tuning.model_of("qwen3"))) as engine:
        engine.step(tuning.batches(0), 1e-2)
        engine.save("checkpoints", 1)
        started = set(threading.enumerate()) - before
        with_tensors = [own for own in started if own.name in ("mobius-updates", "checkpoint")]
    assert [thread.is_alive() for thread in with_tensors] == [False] * 3


def test_a_model_in_16_bits_is_saved_in_them_and_is_not_widened_in_silence():
    model = tuning.model_of("qwen3", dtype=torch.bfloat16)
    Path("trained").mkdir()
    Path("trained/tokenizer.json").write_text("mine")
    with closing(tuning.engine_of(model, dtype=torch.bfloat16, memory_limit=None)) as engine:
        engine.step(tuning.batches(0), 1e-2)
        engine.save_pretrained("trained")
        engine.step(tuning.batches(1), 1e-2)
        tokens = tuning.batches(2)[0]["input_ids"]
        (logits,) = engine.evaluate([{"input_ids": tokens}])
        engine.save_pretrained("trained")
    with safe_open("trained/model.safetensors", "pt") as file:
        assert {file.get_slice(name).get_dtype() for name in file.keys()} == {"BF16"}  # noqa: SIM118
    assert Path("trained/tokenizer.json").read_text() == "mine"
    assert torch.equal(tuning.loaded("qwen3", False)(tokens).logits, logits)
    engine.save_pretrained("after closing")
    assert torch.equal(model(tokens).logits, logits)
    with pytest.warns(match="Pass dtype=torch.bfloat16"):
        Mobius(model, tuning.batches(0)).close()


def test_an_interrupted_backward_pass_leaves_the_weights_as_they_were():
    def interrupt(_gradient):
        raise KeyboardInterrupt

    model, before = (tuning.model_of("llama", dtype=torch.bfloat16) for _ in range(2))
    with closing(tuning.engine_of(model, dtype=torch.bfloat16, memory_limit=200_000)) as engine:
        model.get_input_embeddings().weight.register_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.step(tuning.batches(0), 1e-2)
        engine.save_pretrained("trained")
    saved = tuning.loaded("llama", False).state_dict()
    torch.testing.assert_close(saved, before.state_dict(), atol=0, rtol=0)


def test_dropout_before_the_blocks_leaves_the_random_stream_as_plain_pytorch_does():
    plain, model = (tuning.model_of("gpt2", embd_pdrop=0.5).train() for _ in range(2))
    batch = tuning.batches(1)[0]
    torch.manual_seed(0)
    expected = [plain(**batch).loss.item() for _ in range(2)]
    with closing(tuning.engine_of(model)) as engine:
        torch.manual_seed(0)
        assert [engine.step([batch], 0).item() for _ in range(2)] == pytest.approx(
            expected, abs=1e-5
        )


def test_evaluation_has_no_dropout_and_leaves_the_modes_as_they_were():
    model = tuning.model_of("gpt2", resid_pdrop=0.5, embd_pdrop=0.5)
    model.gradient_checkpointing_enable()
    expected = [model.eval()(**batch).loss.item() for batch in tuning.batches(1)]
    model.train().transformer.h[1].eval()
    with closing(tuning.engine_of(model)) as engine:
        losses = [loss.item() for loss in engine.evaluate(tuning.batches(1))]
        assert losses == pytest.approx(expected, abs=1e-5)
        assert abs(engine.step(tuning.batches(1), 0).item() - sum(expected) / 2) > 1e-4
    assert [block.training for block in model.transformer.h] == [True, False, True, True]


def test_frozen_first_layers_and_a_vision_tower_stay_as_they_are():
    def build():
        torch.manual_seed(0)
        text = data.SIZES | data.SPECIAL | FAMILIES["gemma3_text"]
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.model.language_model.layers[0].requires_grad_(False)
        return model

    def with_types(batches):
        return [batch | {"token_type_ids": 0 * batch["labels"]} for batch in batches]

    model, theirs = build(), build()
    with closing(Mobius(model, with_types(tuning.batches(0)), eps=1e-4)) as engine:
        engine.step(with_types(tuning.batches(0)), 1e-3)
        engine.save("saves", 1)
        with pytest.raises(ValueError, match="the first example has no pixel_values"):
            engine.step([tuning.batches(0)[0] | {"pixel_values": torch.ones(1, 3, 8, 8)}], 1e-3)
    tuning.trainers_loss(theirs, with_types(tuning.batches(0))).backward()
    torch.optim.AdamW(theirs.parameters(), 1e-3, eps=1e-4).step()
    export("safetensors", Path("saves"), Path("exported"))
    exported = tuning.loaded(None, False, "exported")
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


def test_the_manuals_script_fine_tunes_a_model():
    script = mobius.example_in_the_manual(0)
    assert len(script.splitlines()) < 25
    tuning.model_of("qwen3").save_pretrained("Qwen/Qwen3-8B")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 5, "b": 6, "c": 7}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("Qwen/Qwen3-8B")
    data.save("train.txt", "a b c " * 400)
    names = {}
    exec(script.replace("1024", "16").replace("1e-5", "1e-2"), names)
    before, after = (
        tuning.loaded("qwen3", False, folder)(**names["batches"][0]).loss
        for folder in ("Qwen/Qwen3-8B", "fine-tuned")
    )
    assert after < before - 1


def steered():
    model = tuning.model_of("llama")
    model.model.layers[1].register_forward_hook(lambda _block, _args, output: output + 1)
    return model


def with_prefixes():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(tuning.model_of("llama"), config)


def t5():
    config = transformers.T5Config(
        vocab_size=256, d_model=16, d_ff=16, d_kv=4, num_layers=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (steered, "at model.layers.2: its input is not the output of the block before it"),
        (with_prefixes, "at base_model.model.layers.0: it is given a key-value cache"),
        (t5, "at decoder.block.0: beside the hidden states, it gets a value from"),
        (partial(tuning.model_of, "mixtral", output_router_logits=True), "auxiliary loss"),
    ],
)
def test_what_cannot_be_split_is_named_and_stays_as_it_was(build, message):
    model = build()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        Mobius(model, tuning.batches(0))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model(**tuning.batches(0)[0]).loss.isfinite()


TOKENS = torch.arange(3, 11)[None]


@pytest.mark.parametrize(
    ("example", "groups", "message"),
    [
        ({"input_ids": TOKENS, "labels": TOKENS}, None, "a list of micro-batches"),
        ([(TOKENS, TOKENS + 1)], None, "shifts the labels itself"),
        ([{"input_ids": TOKENS}], None, "has no labels"),
        ([(TOKENS, TOKENS)], lambda own: [{"params": own, "lr": 1}], "cannot set lr. Valid"),
        ([(TOKENS, TOKENS)], lambda own: [{"params": own[:-1]}], "lm_head.weight is in no group"),
        ([(TOKENS, TOKENS)], lambda own: [{"params": own}] * 2, "is in two groups"),
    ],
)
def test_a_wrong_batch_or_group_is_named(example, groups, message):
    model = tuning.model_of("llama")
    with pytest.raises(ValueError, match=message):
        Mobius(model, example, param_groups=groups and groups(list(model.parameters())))


@pytest.mark.parametrize(
    "wrong", [{"clip": -1}, {"betas": (0.9, 1.5)}, {"dtype": "bfloat16"}, {"eps": "1e-8"}], ids=str
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} "):
        Mobius(tuning.model_of("llama"), tuning.batches(0), **wrong)


def test_what_would_not_train_or_not_resume_is_refused():
    model = tuning.model_of("llama")
    with closing(Mobius(model, tuning.batches(0))) as engine:
        for lr in ("1e-3", -0.1, None):
            with pytest.raises(ValueError, match=r"^lr is"):
                engine.step(tuning.batches(0), lr)
        engine.save("saves", 0)
        assert engine.load("saves") == {"step": 0}
        with pytest.raises(ValueError, match="is one checkpoint"):
            engine.load(next(Path("saves").glob("*.direct")))
    frozen = Mobius(model.requires_grad_(False), tuning.batches(0))
    with closing(frozen), pytest.raises(ValueError, match="is_trainable=True"):
        frozen.step(tuning.batches(0), 1e-3)


def test_weights_that_would_be_untied_or_are_missing_are_refused():
    targets = ["embed_tokens", "lm_head"]
    tied = adapted("qwen3", peft.LoraConfig, target_modules=targets, ensure_weight_tying=True)
    with pytest.raises(ValueError, match="two parameters in the same memory"):
        Mobius(tied, tuning.batches(0))
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is on the meta device"):
        Mobius(tuning.model_of("llama").to("meta"), tuning.batches(0))


def test_a_change_that_the_plan_would_ignore_is_refused():
    model = tuning.model_of("mixtral")
    with closing(Mobius(model, tuning.batches(0))) as engine:
        with pytest.raises(ValueError, match="leave out output_router_logits"):
            engine.step([tuning.batches(0)[0] | {"output_router_logits": True}], 1e-3)
        model.model.norm.requires_grad_(False)
        with pytest.raises(ValueError, match=r"requires_grad of model\.norm\.weight has changed"):
            engine.step(tuning.batches(0), 1e-3)


@pytest.mark.ranks
def test_ranks_with_batches_of_their_own_are_refused():
    messages = ranks.call(tuning.refusal_of_own_batches, ranks=2)
    assert ["the ranks got different batches" in message for message in messages] == [True, True]


def test_the_allocator_is_set_up_before_the_model_first_runs(monkeypatch):
    model, events = tuning.model_of("llama"), []
    monkeypatch.setattr(planning, "avoid_fragmentation", lambda _: events.append("allocator"))
    model.register_forward_pre_hook(lambda *_: events.append("pass"))
    Mobius(model, tuning.batches(0)).close()
    assert events[:2] == ["allocator", "pass"]


def test_a_model_too_large_for_the_host_is_refused_before_any_pass(monkeypatch):
    monkeypatch.setattr(host, "memory", lambda: 100_000)
    model, passes = tuning.model_of("llama"), []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    with pytest.raises(
        MemoryError, match=r"at least .* KiB of host memory, .* compact or more nodes"
    ):
        Mobius(model, tuning.batches(0))
    assert not passes
