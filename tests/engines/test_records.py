"""Records that share a sample never see each other, under any engine."""

import random

import pytest
import torch
import torch.nn.functional as F

from support import data, hooks, plain
from support.experiments import ROOT
from support.families import FAMILIES
from support.layouts import CLIPPED, PIPELINE, TENSOR, saved_weights
from support.ranks import measure

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("here", "described")]
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "intermediate_size": 48}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}
CONFIGS = FAMILIES | {
    "llama": FAMILIES["llama"] | {"num_key_value_heads": 2},
    # With the usual epsilon, the norm of a state that is near 0 makes 1e-4 of loss of a rounding.
    "qwen3_5_text": LINEAR
    | {"num_hidden_layers": 4, "num_key_value_heads": 2, "rms_norm_eps": 0.01},
    "lfm2": {"layer_types": 8 * ["conv", "full_attention"], "num_hidden_layers": 16}
    | {"intermediate_size": 48, "num_key_value_heads": 2},
    "mamba": {"num_hidden_layers": 4},
    "bloom": {},
    "phi3": {
        "intermediate_size": 48,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 16,
    }
    | {
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": 8 * [1.0],
            "long_factor": 8 * [4.0],
        }
    },
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_ssm": 64, "mamba_d_state": 8, "mamba_chunk_size": 16}
    | {"intermediate_size": 48, "num_key_value_heads": 2},
}
OWN_MODEL = (ROOT / "examples/own_model.py").read_text()
PACKING_MODEL = (
    OWN_MODEL.replace("tokens: Tensor)", "tokens: Tensor, position_ids=None)")
    .replace("hidden: Tensor)", "hidden: Tensor, mask)")
    .replace("is_causal=True", "attn_mask=mask")
    .replace("block(hidden)", "block(hidden, (ids[:, None, :, None] == ids[:, None, None]).tril())")
    .replace(
        "        hidden = hidden + self.positions[: tokens.shape[1]]",
        """        if position_ids is None:
            position_ids = torch.arange(tokens.shape[1])[None]
        ids = (position_ids == 0).cumsum(1)
        hidden = hidden + self.positions[position_ids]""",
    )
)
SOURCES = {"py": OWN_MODEL, "py that packs": PACKING_MODEL}
SOURCES["py that leaks"] = PACKING_MODEL.replace(
    "(position_ids == 0).cumsum(1)", "0 * position_ids"
)


def model_of(kind):
    if kind in CONFIGS:
        return data.hf_folder(kind, True, initializer_range=0.2, **CONFIGS[kind])
    if kind in SOURCES:
        return f"py:{data.save('mine.py', SOURCES[kind])}:build"
    return {"arch": kind.removeprefix("own "), "layers": 2, "hidden": 32, "heads": 2}


def chats(name, order):
    draw = random.Random(0)
    records = [
        {"prompt": draw.randbytes(draw.randint(1, 9)).hex(), "completion": "yes"[: 1 + number % 3]}
        for number in range(13)
    ]
    random.Random(order).shuffle(records)
    return str(data.save(name, data.json_lines(records)))


def summed_loss_alone(network, batch):
    """Each record goes through the model by itself, without position_ids."""
    total = 0
    names = ("input_ids", "labels", "position_ids")
    for tokens, labels, positions in zip(*(batch[name] for name in names), strict=True):
        starts = (positions == 0).nonzero().flatten()[1:]
        for own in zip(tokens.tensor_split(starts), labels.tensor_split(starts), strict=True):
            logits = network.head.logits(network.head.norm(network(own[0][None])))[0]
            total = total + F.cross_entropy(logits, own[1], reduction="sum")
    return total


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("own gpt2", {"engine": "tensor"}),
        ("own llama", {"engine": "mobius"}),
        ("gpt2", {"engine": "pipeline"}),
        ("gemma2", {"engine": "fsdp2", "answers_only": True}),
        ("qwen3", {"engine": "deepspeed"}),
        ("mamba", {"engine": "deepspeed", "tuned": False}),
        ("lfm2", {"engine": "fsdp2", "recompute": True, "pipeline_schedule": "gpipe"} | PIPELINE),
        ("qwen3_5_text", {"engine": "mobius", "recompute": True}),
        ("qwen3_5_text", {"engine": "deepspeed", "recompute": True}),
        ("bloom", {"engine": "deepspeed"}),
        ("phi3", {"engine": "pipeline"}),
        ("falcon_h1", {"engine": "fsdp2"}),
        ("py", {"engine": "fsdp2"} | TENSOR),
        ("py that packs", {"engine": "pipeline"}),
        ("py that leaks", {"engine": "mobius"}),
    ],
    ids=str,
)
def test_training_and_evaluation_are_those_of_each_record_alone(kind, settings):
    is_packed = kind not in ("bloom", "py", "py that leaks")
    batch = {"micro_batch": 1, "global_batch": 4, "seq_len": 64}
    result = measured_and_compared(kind, batch | settings, is_packed)
    assert ("each sample holds one record" not in (result.row["not_tuned"] or "")) == is_packed
    is_unpadded = kind in ("gemma2", "qwen3", "falcon_h1")
    is_unpadded |= (kind, settings["engine"]) == ("qwen3_5_text", "deepspeed")
    assert result.row["unpadded"] == result.folder.read_run().settings.unpadded == is_unpadded
    assert (result.row["eval_samples"] < 13) == is_packed
    padding = 1 - result.row["eval_read_tokens"] / (64 * result.row["eval_samples"])
    assert result.row["eval_padding_share"] == pytest.approx(padding)


def measured_and_compared(kind, settings, is_packed):
    files = {"data": chats("train.jsonl", 1), "eval_data": chats("dev.jsonl", 2)}
    usual = {"ranks_per_node": 2, "steps": 3, "save_model": True}
    result = measure(model=model_of(kind), **files | usual | CLIPPED | settings)
    run = result.folder.read_run()
    size = run.settings.global_batch
    assert result.losses

    network = plain.model(run.settings)
    optimizer = torch.optim.SGD(network.parameters(), run.settings.lr)
    samples, losses = plain.samples(run, run.corpus, one_per_sample=not is_packed), []
    for step in range(3):
        batch = plain.tensors(samples.take(size * step, size))
        loss = summed_loss_alone(network, batch) / (batch["labels"] != -100).sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), run.settings.clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert result.losses == pytest.approx(losses, abs=1e-5)
    saved = saved_weights(result)
    for name, parameter in network.named_parameters():
        torch.testing.assert_close(saved[name], parameter, atol=2e-5, rtol=0)

    network.load_state_dict(saved, strict=False)  # so that training's rounding plays no part
    # The training file has the same records in another order.
    records = plain.samples(run, run.corpus, one_per_sample=True)
    alone = plain.tensors(records.in_order(range(records.per_epoch)))
    expected = summed_loss_alone(network.eval(), alone) / (alone["labels"] != -100).sum()
    assert result.row["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    return result


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("own llama", {"engine": "tensor"}),
        ("gpt2", {"engine": "pipeline"}),
        ("gemma2", {"engine": "fsdp2", "answers_only": True, "recompute": "selective"}),
        ("gpt2", {"engine": "deepspeed", "recompute": "selective"}),
        ("own gpt2", {"engine": "deepspeed", "tuned": False, "recompute": "selective"}),
        ("qwen3", {"engine": "fsdp2", "answers_only": True, "recompute": "auto"}),
        ("llama", {"engine": "fsdp2", "tensor_parallel": 2, "recompute": "selective"}),
        ("mamba", {"engine": "mobius"}),
        ("phi3", {"engine": "deepspeed", "tuned": False}),
        ("py", {"engine": "fsdp2"}),
    ],
    ids=str,
)
def test_padded_batches_train_and_evaluate_as_each_record_alone(kind, settings):
    batch = {"batching": "padded", "micro_batch": 2, "global_batch": 8, "seq_len": 38}
    if kind == "phi3":
        batch["seq_len"] = 28  # so that records lie on both sides of LongRoPE's limit
    result = measured_and_compared(kind, batch | settings, is_packed=False)
    row, planned = result.row, result.folder.read_run().settings
    is_tuned = settings.get("tuned", True)
    is_unpadded = (kind, settings["engine"]) in (("gpt2", "deepspeed"), ("qwen3", "fsdp2"))
    is_unpadded |= kind in ("llama", "gemma2")
    assert row["unpadded"] == planned.unpadded == is_unpadded
    assert row["fused_head"] == planned.fused_head == is_unpadded
    assert ("padding:" in (row["not_tuned"] or "")) == (is_tuned and not is_unpadded)
    policy = settings.get("recompute")
    assert (row["recompute"], row["recompute_policy"]) == (bool(policy), policy)
    assert policy != "auto" or row["recomputed_share"] == 0


@pytest.mark.parametrize("batching", ["padded", "packed"])
def test_the_balancing_loss_of_a_flat_row_is_that_of_the_batch(batching):
    sizes = {"num_key_value_heads": 2, "intermediate_size": 32, "num_local_experts": 4}
    model = data.hf_folder("mixtral", output_router_logits=True, router_aux_loss_coef=1.0, **sizes)
    settings = {"model": model, "data": chats("train.jsonl", 1), "seq_len": 64, "steps": 3}
    settings |= {"batching": batching, "engine": "fsdp2", "recompute": True} | CLIPPED
    tuned, stock = measure(**settings), measure(tuned=False, **settings)
    assert (tuned.row["unpadded"], tuned.row["fused_head"]) == (True, True)
    assert tuned.losses == pytest.approx(stock.losses, abs=1e-5)


@pytest.mark.parametrize("engine", ["deepspeed", "fsdp2"])
def test_ranks_recompute_alike_if_one_of_them_is_short_of_memory(engine):
    settings = {"engine": engine, "tuned": engine == "fsdp2", "ranks_per_node": 2, "steps": 3}
    result = measure(recompute="auto", before=hooks.fill_the_second_rank, **settings)
    assert result.row["recomputed_share"] == 1
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run()), abs=1e-5)


def test_bert_is_blind_to_its_padding():
    files = {"data": chats("train.jsonl", 1), "seq_len": 64, "steps": 3, "batching": "padded"}
    alone = measure(task="mlm", micro_batch=1, global_batch=4, **files)
    assert alone.row["padding_share"] == 0
    assert measure(task="mlm", **files).losses == pytest.approx(alone.losses, abs=1e-5)


def test_padded_pairs_are_classified_as_those_padded_in_full():
    files = {"task": "qqp", "data": data.pairs("pairs.tsv", 20), "seq_len": 32, "steps": 3}
    padded, full = measure(batching="padded", **files), measure(**files)
    assert padded.losses == pytest.approx(full.losses, abs=1e-5)
    assert padded.row["padding_share"] < 0.5 < full.row["padding_share"]


def test_a_padded_run_resumes_exactly():
    row = measure("resume", batching="padded", writer="direct", seq_len=128, steps=4).row
    assert (row["status"], row["resume_loss_error"], row["resume_state_error"]) == ("ok", 0, 0)


def test_bert_looks_both_ways_within_its_record_only():
    files = {"data": chats("train.jsonl", 1), "seq_len": 64, "steps": 3}
    result = measure(task="mlm", engine="pipeline", ranks_per_node=2, **files)
    losses, network = plain.train(result.folder.read_run())
    assert result.losses == pytest.approx(losses, abs=1e-5)
    tokens, positions = torch.arange(9)[None], torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    alone = torch.cat([network(own) for own in tokens.split([4, 5], 1)], 1)
    torch.testing.assert_close(network(tokens, position_ids=positions), alone)


def test_model_flops_count_attention_within_records_only():
    records = data.json_lines([{"prompt": "a" * 20, "completion": "b" * 9}] * 8)
    settings = {"data": str(data.save("equal.jsonl", records)), "steps": 3}
    row = measure(seq_len=256, **settings).row
    alone = measure(seq_len=row["read_tokens"] // 8, **settings).row
    assert alone["padding_share"] == 0
    assert row["flops_per_token"] == alone["flops_per_token"]
    tflops = row["flops_per_token"] * row["tokens_per_second"] / 1e12
    assert row["tflops_per_device"] == pytest.approx(tflops)


def test_an_epoch_covers_every_record_of_a_model_that_cannot_pack_them():
    files = {"data": chats("train.jsonl", 1), "seq_len": 256}
    row = measure(model=model_of("py"), epochs=1, micro_batch=1, **files).row
    assert (row["status"], row["steps"]) == ("ok", 13)
