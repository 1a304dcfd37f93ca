"""Long samples keep their attention, offload and tile only as memory requires, for the same
gradients."""

import copy
import random
import statistics
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardbench import tuned
from shardbench.training import unit_sizes
from shardbench.training.internals import private_compiler
from shardbench.training.tuning import activation_sizes, offload, recompute_plan
from shardbench.training.tuning.recompute_plan import BlockBytes, Room
from support import long_context, ranks
from support.long_context import ALL_STEPS, counts_of
from support.padded import DEVICE, assert_same, batch, gradients, model_of, twins

LONG = batch((128,))


@pytest.fixture
def shortened(monkeypatch):
    for name, tokens in long_context.SHORTENED.items():
        monkeypatch.setattr(unit_sizes, name, tokens)
    monkeypatch.setattr(offload, "_PIECE_BYTES", 5000)


def checkpointed(model, **switches):
    pair = twins(model, **switches)
    for own in pair:
        own.gradient_checkpointing_enable()
    return pair


def with_room(monkeypatch, device, host):
    monkeypatch.setattr(activation_sizes, "free_memory", lambda _device: device)
    monkeypatch.setattr(activation_sizes, "free_host_memory", lambda *_: host)
    monkeypatch.setattr(activation_sizes, "margin", lambda _device: 0)


class Watch(TorchDispatchMode):
    """Counts attention's forward kernels, and notes the largest tensor that has memory."""

    attended = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.attended += "attention" in func.name() and "backward" not in func.name()
        output = func(*args, **(kwargs or {}))
        sizes = [own.numel() for own in tree_leaves(output) if type(own) is torch.Tensor]
        self.largest = max([self.largest, *sizes])
        return output


@pytest.mark.skipif(DEVICE == "cuda", reason="the sizes are those that a CPU measures")
def test_each_step_is_taken_only_where_the_one_before_does_not_fit(shortened, monkeypatch):
    stock, ours = checkpointed(model_of(num_hidden_layers=16))
    expected, seen = gradients(stock, LONG), []
    gradients(ours, LONG)
    for kib, host in [(1 << 20, 1), (3000, 1), (1200, 1), (1300, 0), (0, 0), (0, 1)]:
        with_room(monkeypatch, kib << 10, host << 30)
        found, counts = counts_of(lambda: gradients(ours, LONG))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
        seen.append([step for step in ALL_STEPS if step in counts])
    assert seen == [
        [],
        ["recomputed", "kept_attention"],
        ["recomputed", "kept_attention", "offloaded"],
        ["recomputed"],
        ["recomputed", "tiled"],
        list(ALL_STEPS),
    ]


def test_a_short_batch_is_only_recomputed_however_full_the_device_is(monkeypatch):
    with_room(monkeypatch, 0, 1 << 30)
    _, ours = checkpointed(model_of())
    for _ in range(2):
        assert counts_of(lambda: gradients(ours, LONG))[1] == {"recomputed": 2}


def twice(model, arguments):
    loss = model(**arguments).loss
    loss.backward(retain_graph=True)
    return loss


@pytest.mark.parametrize(
    ("family", "options", "why_whole"),
    [
        ("gemma2", {"lora": {}}, None),
        ("gpt2", {"resid_pdrop": 0.3}, "GPT2MLP has dropout, or mixes tokens"),
        ("mixtral", {}, None),
    ],
)
@pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
def test_offload_gives_other_families_their_gradients(shortened, family, options, why_whole):
    pair = checkpointed(model_of(family, **options), auto_recompute="offload")
    assert_same(pair, [batch((61, 50))])
    assert_same(pair, [batch((64,))], twice)
    assert tuned.not_tuned(pair[1]).get("tiles") == why_whole


@pytest.mark.filterwarnings("ignore::shardbench.tuned.TuningWarning")
def test_an_mlp_that_mixes_tokens_or_is_watched_stays_whole(shortened):
    model, widths = model_of(), []
    first, second = (layer.mlp for layer in model.model.layers)
    first.act_fn = nn.Softmax(dim=1)
    second.up_proj.register_forward_hook(lambda *call: widths.append(call[-1].shape[1]))
    pair = checkpointed(model, auto_recompute="offload")
    assert "tiled" not in counts_of(lambda: assert_same(pair, [LONG]))[1]
    assert set(widths) == {128}


def test_in_bf16_only_tiles_change_a_digit(shortened, monkeypatch):
    model = model_of(num_hidden_layers=16).bfloat16()
    plain, ours = (checkpointed(model, auto_recompute=own)[1] for own in (False, "offload"))
    expected, tiled = gradients(plain, LONG), gradients(ours, LONG)
    for name, own in expected.items():
        assert (tiled[name] - own).float().norm() < 0.03 * own.float().norm(), name
    monkeypatch.setattr(unit_sizes, "VERY_LONG_TOKENS", 1 << 20)
    if DEVICE == "cpu":  # a GPU's attention adds up its gradients in any order
        torch.testing.assert_close(gradients(ours, LONG), expected, rtol=0, atol=0)


def test_offloaded_inputs_leave_the_device_and_attention_runs_once(shortened):
    _, ours = checkpointed(model_of(num_hidden_layers=4), auto_recompute="offload")
    inputs = []
    for layer in ours.model.layers[1:]:
        layer.register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
    arguments = {name: LONG[name] for name in ("input_ids", "labels")}
    with Watch() as watch:
        loss = ours(**arguments).loss
        assert [own() for own in inputs] == [None] * 3
        loss.backward()
    assert watch.attended == 4 or DEVICE == "cuda"  # in fp32 a GPU has no fused kernel for GQA


def test_tiled_blocks_share_one_compilation_and_keep_their_attention(shortened, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda own, options, **k: real(own, backend="eager", **k))
    pair = checkpointed(model_of(), compile=True, auto_recompute="offload")
    whole, compilations = {name: LONG[name] for name in ("input_ids", "labels")}, []
    for _ in range(2):
        counts = counts_of(lambda: assert_same(pair, [whole]))[1]
        compilations.append(private_compiler.compilations())
    torch.compiler.reset()
    assert compilations[0] == compilations[1]
    assert counts["tiled"] == 2
    assert counts.get("kept_attention") == 2 or DEVICE == "cuda"


@pytest.mark.parametrize("kind", ["whole", "padded", "packed"])
def test_not_even_the_first_pass_makes_a_mask_or_all_logits(shortened, monkeypatch, kind):
    monkeypatch.setattr(unit_sizes, "FEWEST_LOGITS", 1)
    tokens, model = 1024, model_of(vocab_size=512, max_position_embeddings=1024).bfloat16()
    arguments = batch((tokens - 9 * (kind == "padded"),), width=tokens)
    if kind == "packed":
        del arguments["attention_mask"]
        arguments["position_ids"] = torch.arange(tokens, device=DEVICE)[None] % 700
    _, ours = checkpointed(model)
    with Watch() as watch:
        gradients(ours, arguments)
    assert watch.largest < tokens * 512 // 2


def test_a_plan_fits_if_any_does_and_less_room_never_takes_an_earlier_step():
    draw = random.Random(0)
    for _ in range(300):
        saved, layers = draw.uniform(8, 30), draw.randint(1, 20)
        blocks = [BlockBytes(saved, 1, draw.uniform(0, 2), saved * draw.uniform(0, 0.7))] * layers
        host, plans = draw.choice([0, draw.uniform(0, 30), 100]), []
        leanest = 2 * (saved - blocks[0].spared_by_tiles) + layers - min(layers, int(host))
        for free in sorted((draw.uniform(0, 120) for _ in range(5)), reverse=True):
            room = Room(free, head=0, reserve=0, host=host)
            plans.append(
                plan := recompute_plan.beyond_recomputing(blocks, range(layers), room, True)
            )
            kept = blocks[0].kept(not plan.repeats_attention)
            needed = 2 * (saved - plan.tiled * blocks[0].spared_by_tiles)
            assert needed + (layers - plan.offloaded) * kept <= max(free, leanest) + 1e-9
            assert plan.offloaded * kept <= host + 1e-9
        assert [plan.tiled for plan in plans] == sorted(plan.tiled for plan in plans)


def test_a_misspelt_policy_is_refused():
    with pytest.raises(tuned.TuningError, match="auto_recompute must be"):
        tuned.prepare(model_of(), None, auto_recompute="cpu")


@pytest.mark.ranks
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.needs("gpu"))])
def test_sharded_ranks_train_alike_though_only_one_is_short_of_memory(device):
    by_rank = ranks.call(long_context.sharded_losses, ranks=2, device=device)
    for engine in ("fsdp2", "zero3"):
        for found in by_rank:
            assert found[engine, True][0] == pytest.approx(found[engine, False], rel=1e-4)
        counts = by_rank[0][engine, True][1]
        assert [counts[step] for step in ("recomputed", "offloaded", "tiled")] == [16] * 3


@pytest.mark.needs("gpu")
def test_compiled_blocks_offload_tile_and_keep_attention_in_little_memory():
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
    sizes |= {"head_dim": 64, "num_hidden_layers": 16, "max_position_embeddings": 32768}
    stock = model_of(**sizes)
    stock.apply(lambda own: isinstance(own, nn.Linear) and nn.init.normal_(own.weight, std=0.02))
    stock.bfloat16().gradient_checkpointing_enable()
    ours = tuned.prepare(copy.deepcopy(stock), None, auto_recompute="offload")[0]
    whole, a_block_s_input = batch((32768,)), 32768 * 512 * 2
    del whole["attention_mask"]
    expected = gradients(stock, whole)
    for _ in range(2):
        ours.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found, counts = counts_of(lambda: gradients(ours, whole))
        peak = (torch.cuda.max_memory_allocated() - before) / a_block_s_input
        errors = {n: ((found[n] - own).norm() / own.norm()).item() for n, own in expected.items()}
        print(counts, peak, max(errors.items(), key=lambda item: item[1]), tuned.not_tuned(ours))
        assert statistics.median(errors.values()) < 0.05
        assert max(errors.values()) < 0.3  # queries and keys have tiny gradients at the start
        del found
    assert counts == dict.fromkeys(ALL_STEPS, 16)
    assert not tuned.not_tuned(ours)
    assert peak < 30  # with the gradients' 4. Recomputation alone takes over 45
