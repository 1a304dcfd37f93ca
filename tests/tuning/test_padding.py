"""A padded or packed batch gives the stock loss and gradients, and its padding costs nothing."""

import copy
import io

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbench import tuned
from shardbench.training.internals import private_compiler
from shardbench.training.tuning.padding import Tokens
from support import families
from support.padded import DEVICE, LORA, assert_same, batch, gradients, model_of, twins, work
from support.padded import small_tiles as small_tiles

pytestmark = pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
BATCHES = [batch(), batch((3, 21), seed=1), batch((9, 9), seed=2), batch((0, 8, 5), width=16)]
LEFT = [batch(left=True, seed=seed) for seed in range(2)]
MUCH_PADDING = batch((40, 3, 3, 3), seed=3)


def flattened(*lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)
    ids = batch((sum(lengths),))["input_ids"]
    labels = ids.where(positions > 0, -100)
    return {"input_ids": ids, "labels": labels, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_family_computes_only_its_real_tokens(family):
    stock, ours = pair = twins(model_of(family))
    assert_same(pair, [*BATCHES, *LEFT, flattened(9, 1, 14)])
    assert not tuned.not_tuned(ours)
    assert work(ours, MUCH_PADDING) < 0.35 * work(stock, MUCH_PADDING)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt2", {"attn_pdrop": 0.1}, "attention has dropout"),
        ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}, "other random numbers"),
        ("mamba", {"use_cache": False}, "carry"),
        ("bloom", {}, "needs a mask"),
        ("phimoe", {"num_key_value_heads": 1, "intermediate_size": 48}, "other random numbers"),
    ],
)
def test_a_family_that_would_change_keeps_its_padding_and_says_so(family, changes, cause):
    pair = twins(model_of(family, **changes))
    assert_same(pair, BATCHES[:2])
    assert cause in tuned.not_tuned(pair[1])["padding"]


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
def test_dropout_draws_the_stock_numbers(checkpointing):
    stock = model_of("qwen3", {"lora_dropout": 0.3}, num_hidden_layers=16)
    pair = twins(stock, auto_recompute=False)
    for model in pair if checkpointing else ():
        model.gradient_checkpointing_enable(checkpointing)
    assert_same(pair, BATCHES[:3])
    assert work(pair[1], MUCH_PADDING) < 0.35 * work(stock, MUCH_PADDING)


def with_holes():
    arguments = batch()
    arguments["attention_mask"][0, 4:6] = 0
    return arguments


def with_4d_mask():
    arguments = batch()
    sees = arguments["attention_mask"].bool()[:, None, None, :].expand(-1, 1, 19, -1).tril()
    return arguments | {"attention_mask": sees}


def labelled_throughout(arguments):
    return arguments | {"labels": arguments["input_ids"]}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (with_holes(), "holes"),
        (with_4d_mask(), "not one value for each token"),
        (labelled_throughout(batch()), "predicted from a padded position"),
        (labelled_throughout(batch(left=True)), "predicted from a padded position"),
        (batch() | {"is_causal": False}, "is given is_causal"),
        (batch((0, 0), width=8), None),
        (batch((1,)), None),
    ],
)
def test_an_unusual_batch_gives_the_stock_result(arguments, cause):
    pair = twins(model_of("mistral"))
    assert_same(pair, [*BATCHES[:2], *LEFT, arguments, BATCHES[0]])
    assert cause in tuned.not_tuned(pair[1]).get("padding", [None])


def unmasked(model, arguments):
    output = model(**arguments)
    return output.loss + output.logits.square().mean()


def masked(model, arguments):
    mask = arguments["attention_mask"]
    output = model(arguments["input_ids"], mask, output_hidden_states=True)
    by_token = output.logits.logsumexp(-1) + output.hidden_states[1].square().mean(-1)
    return (by_token * mask).mean()


def detached(model, arguments):
    """No gradient shows that it reads the padding."""
    output = model(**arguments)
    return output.loss * output.logits.detach().std()


@pytest.mark.parametrize("loss_of", [masked, unmasked, detached])
def test_a_program_that_reads_the_outputs_keeps_its_padding(loss_of):
    pair = twins(model_of())
    assert_same(pair, BATCHES, loss_of)
    assert (
        "padded positions" in (reason := tuned.not_tuned(pair[1])["padding"]) or "always" in reason
    )


def test_always_drops_the_padding_of_a_loss_that_masks_it():
    stock, ours = pair = twins(model_of(), unpad="always")
    assert_same(pair, BATCHES, masked)
    assert work(ours, MUCH_PADDING, masked) < 0.8 * work(stock, MUCH_PADDING, masked)
    assert not tuned.not_tuned(ours)
    assert_same(pair, BATCHES, unmasked)
    assert "depends on outputs at padded positions" in tuned.not_tuned(ours)["padding"]


def test_a_loss_that_begins_to_read_the_padding_is_an_error_and_then_right():
    pair = twins(model_of())
    assert_same(pair, BATCHES[:1])
    with pytest.raises(tuned.TuningError, match="unpad=False"):
        gradients(pair[1], BATCHES[0], unmasked)
    assert_same(pair, BATCHES[:1], unmasked)


@pytest.mark.parametrize(("pad_token_id", "is_flat"), [(0, True), (255, False)])
def test_a_classifier_keeps_the_padding_only_if_it_pools_there(pad_token_id, is_flat):
    config = families.config("llama", pad_token_id=pad_token_id)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    stock, ours = pair = twins(model.to(DEVICE).train())
    arguments = MUCH_PADDING | {"labels": torch.tensor([0, 1, 1, 0], device=DEVICE)}
    assert_same(pair, [arguments] * 2)
    assert (work(ours, arguments) < work(stock, arguments)) == is_flat


def test_eager_attention_keeps_its_second_derivative():
    def penalty(model, arguments):
        weight = model.model.embed_tokens.weight
        (gradient,) = torch.autograd.grad(model(**arguments).loss, weight, create_graph=True)
        return gradient.square().sum()

    assert_same(twins(model_of(attn_implementation="eager")), BATCHES[:2], penalty)


def test_dropout_may_begin_in_mid_run():
    pair = twins(model_of())
    assert_same(pair, BATCHES[:2])
    for model in pair:
        model.model.layers[0].self_attn.attention_dropout = 0.2
    assert_same(pair, BATCHES[:2])


class Gated(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        self.penalty = hidden.square().mean()
        return self.inner(hidden)


def test_modules_that_are_added_in_mid_run_are_noticed():
    pair = twins(model_of(lora={}))
    assert_same(pair, BATCHES[:2])
    for model in pair:
        torch.manual_seed(0)
        model.add_adapter("noisy", peft.LoraConfig(**LORA, lora_dropout=0.3))
        model.set_adapter("noisy")
    assert_same(pair, BATCHES[:2])
    assert not tuned.not_tuned(pair[1])
    _, ours = pair = [model.merge_and_unload().requires_grad_() for model in pair]
    tuned.prepare(ours, None, compile=False)
    assert_same(pair, BATCHES[:2])
    assert not tuned.not_tuned(ours)
    for model in pair:
        model.model.layers[0].mlp = Gated(model.model.layers[0].mlp)
    assert_same(pair, BATCHES[:2], lambda m, own: m(**own).loss + m.model.layers[0].mlp.penalty)
    assert "Gated" in tuned.not_tuned(ours)["padding"]


@pytest.mark.parametrize("earlier", [0, 2], ids=["at first", "in mid-run"])
def test_a_forward_that_is_put_on_a_librarys_class_is_the_programs_code(monkeypatch, earlier):
    stock, _ = pair = twins(model_of("llama"))
    assert_same(pair, BATCHES[:earlier])
    kind = type(stock.model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda mlp, hidden: 2 * forward(mlp, hidden))
    assert_same(pair, BATCHES[:2])
    assert "LlamaMLP runs your own code" in tuned.not_tuned(pair[1])["padding"]


def test_so_is_a_function_that_is_put_into_a_librarys_module(monkeypatch):
    home = transformers.models.llama.modeling_llama
    rotate = home.apply_rotary_pos_emb
    monkeypatch.setattr(home, "apply_rotary_pos_emb", lambda *given: rotate(*given[:4]))
    pair = twins(model_of("llama"))
    assert_same(pair, BATCHES[:2])
    assert "LlamaAttention runs your own code" in tuned.not_tuned(pair[1])["padding"]


def test_a_cache_that_was_not_filled_cannot_be_used():
    stock, ours = twins(model_of())
    first, rest = BATCHES[2]["input_ids"].split(5, 1)
    cache = ours(first, return_dict=False)[1]
    with pytest.raises(tuned.TuningError, match="use_cache=True"):
        ours(rest, past_key_values=cache)
    logits = [
        own(rest, past_key_values=own(first, use_cache=True)[1]).logits for own in (stock, ours)
    ]
    torch.testing.assert_close(*logits)


def test_hooks_and_passes_without_gradient_see_the_stock_values():
    pair = twins(model_of())
    assert_same(pair, BATCHES[:2])
    with torch.no_grad():
        torch.testing.assert_close(*(model(**BATCHES[0], use_cache=False).logits for model in pair))
    seen = []
    for model in pair:
        model.model.layers[1].mlp.register_forward_hook(lambda *call: seen.append(call[-1]))
    assert_same(pair, BATCHES[:1])
    torch.testing.assert_close(*seen)


def test_the_balancing_loss_counts_only_real_tokens():
    stock, ours = pair = twins(
        model_of("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    )
    assert_same(pair, BATCHES)
    assert work(ours, MUCH_PADDING) < 0.35 * work(stock, MUCH_PADDING)


def test_flat_and_padded_passes_share_a_backward_pass_under_checkpointing():
    pair = twins(model_of(), auto_recompute=False)
    for model in pair:
        model.gradient_checkpointing_enable()
    assert_same(pair, BATCHES[:1])
    mixed = [BATCHES[1], with_holes(), BATCHES[0]]
    assert_same(pair, [mixed], lambda model, batches: sum(model(**own).loss for own in batches))


def test_a_copy_or_a_pickle_of_a_tuned_model_is_a_stock_model():
    stock, ours = twins(model_of("gpt2", resid_pdrop=0.1))
    assert_same((stock, ours), BATCHES[:2])
    torch.save(ours, file := io.BytesIO())
    assert b"shardbench.training" not in file.getvalue()
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.nn.init.zeros_(ours.lm_head.weight)
    for other in copies:
        assert_same((stock, other), BATCHES[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora", [None, {"lora_dropout": 0.1}], ids=["full", "lora"])
def test_compiled_blocks_serve_every_length(dtype, lora, monkeypatch):
    if DEVICE == "cuda":
        monkeypatch.undo()  # its kernels are compiled for rows of whole tiles
    if DEVICE == "cpu" and (dtype == torch.float32) == bool(lora):
        pytest.skip("a CPU compiles slowly, so it takes two of the four")
    stock = model_of("gemma3_text", lora, head_dim=32).to(dtype)
    stock, ours = twins(stock, compile=True)
    ours.gradient_checkpointing_enable()
    gradients(ours, BATCHES[0])
    gradients(ours, BATCHES[0])
    compiled = private_compiler.compilations()
    for arguments in (*BATCHES, batch((300, 211, 2, 95), seed=4), batch((5,))):
        expected, found = (gradients(model, arguments) for model in (stock, ours))
        loss_error = (found.pop("loss") - expected.pop("loss")).abs()
        expected, found = (
            torch.cat([g.flatten() for g in own.values()]) for own in (expected, found)
        )
        error = (found - expected).float().norm() / expected.float().norm()
        # Two runs in bf16 are 3-6% apart. Other dropout masks would make that 100%.
        assert max(error, 5 * loss_error) < (1e-4 if dtype == torch.float32 else 0.1)
    assert private_compiler.compilations() == compiled
    assert not tuned.not_tuned(ours)


@settings(max_examples=40)
@given(st.lists(st.lists(st.booleans(), min_size=5, max_size=5), min_size=1, max_size=4))
def test_the_records_are_the_runs_of_the_mask(rows):
    mask = torch.tensor(rows)
    tokens = Tokens(mask.shape, mask, None)
    runs = [["".join(" x"[on] for on in row).split()] for row in rows]
    assert tokens.lengths.tolist() == [len(run) for (row,) in runs for run in row]
    assert tokens.has_holes == any(len(row) > 1 for (row,) in runs)
    assert tokens.positions.tolist() == mask.nonzero()[:, 1].tolist()
