"""A person's own loops under layouts, each beside plain PyTorch on one process. For four ranks."""

import copy
import re
import runpy
import traceback
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint import state_dict as dcp_state
from torch.utils.data import DataLoader, DistributedSampler

from shardbench import direct, tuned
from shardbench.system.errors import CheckpointError
from shardbench.training import export
from support import families
from support.experiments import ROOT

VOCAB = 257  # which no number of ranks shares evenly
TENSOR, PIPELINE = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
CASES = {}
close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)


def case(function):
    CASES[function.__name__] = function
    return function


def run(names, cases=CASES):
    """Each case's failure, or None."""
    warnings.simplefilter("ignore", tuned.TuningWarning)
    transformers.logging.disable_progress_bar()
    failures = {}
    for name in names:
        try:
            failures[name] = cases[name]()
        except BaseException:
            return failures | {name: traceback.format_exc()}  # the ranks may be out of step now
    return failures


def device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def model_of(family, layers=2, seed=0, **changes):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": 4, "vocab_size": VOCAB}
    if family != "gpt2":
        sizes["num_key_value_heads"] = 4
    torch.manual_seed(seed)
    config = families.config(family, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).to(device()).train()


def batch_of(*seed, width=12, padded=False):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    tokens = torch.randint(VOCAB, (2, width), generator=generator).to(device())
    if not padded:
        return {"input_ids": tokens, "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[1, width // 2 :] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask > 0, -100)}


def sgd(model):
    """Adam would hide a wrong norm, and a gradient that is wrong by a factor."""
    return torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def own_loss(model, batch):
    return model(**batch).loss


def laid_out(model, optimizer, layout, **options):
    options = layout | {"compile": False} | options
    if "pipeline_parallel" in layout:
        return tuned.pipeline(model, optimizer, **{"example": batch_of(0)} | options)
    return tuned.fully_shard(model, optimizer, **options)


def step_of(model, optimizer, batches, loss_of=own_loss):
    if isinstance(model, tuned.Pipeline):  # twice, so that gradients accumulate
        loss = (model.forward_backward(batches) + model.forward_backward(batches)) / 2
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= 2
    else:
        losses = []
        for batch in batches:
            losses.append(loss_of(model, batch) / len(batches))
            optimizer.scale(losses[-1]).backward()
        loss = sum(losses)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def weights_of(model):
    return {name: own.detach().full_tensor() for name, own in model.named_parameters()}


def compare(plain, layout, make=sgd, batch=batch_of, loss_of=own_loss, steps=2, **options):
    """Trains both, and returns the model under the layout, and its optimizer."""
    tolerance, of_weights = (0.03, 0.003) if options.get("dtype") else (1e-5, 1e-5)
    prepare = options.pop("prepare", lambda _model: None)
    model, reference = copy.deepcopy(plain), make(plain)
    prepare(model)
    example = {"example": batch(0)} if "pipeline_parallel" in layout else {}
    model, optimizer = laid_out(model, make(model), layout, clip=0.5, **example, **options)
    assert "sequence parallelism" not in tuned.not_tuned(model)
    shares, share = tuned.data_share(model)
    for step in range(steps):
        by_share = [[batch(step, own, index) for index in range(2)] for own in range(shares)]
        expected = [sum(loss_of(plain, own) for own in batches) / 2 for batches in by_share]
        (sum(expected) / shares).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        reference.step()
        reference.zero_grad()
        loss = step_of(model, optimizer, by_share[share], loss_of)
        assert loss == pytest.approx(expected[share].item(), abs=tolerance)
        assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=tolerance)
    for name, weight in weights_of(model).items():
        close(weight, plain.get_parameter(name).detach(), atol=of_weights)
    return model, optimizer


@contextmanager
def refused(model, message):
    before = [(type(own), set(vars(own))) for own in model.modules()], list(model.parameters())
    with pytest.raises(tuned.TuningError, match=message):
        yield
    assert before[0] == [(type(own), set(vars(own))) for own in model.modules()]
    assert all(old is new for old, new in zip(before[1], model.parameters(), strict=True))


@case
def a_deep_tied_model_with_padding_and_frozen_weights():
    plain = model_of("qwen3", layers=16)
    plain.model.layers[1].requires_grad_(False)
    recompute = transformers.PreTrainedModel.gradient_checkpointing_enable
    batch = partial(batch_of, width=13, padded=True)
    model, _ = compare(plain, TENSOR, batch=batch, prepare=recompute)
    assert tuned.not_tuned(model) == {}
    tuned.save_pretrained(model, "tied")
    saved = transformers.AutoModelForCausalLM.from_pretrained("tied").to(device())
    close(saved.state_dict(), plain.state_dict())


@case
def capped_logits_on_four_tensor_ranks_and_in_bf16():
    compare(model_of("gemma2"), {"tensor_parallel": 4}, adam)
    compare(model_of("llama"), TENSOR | {"replicas": 2}, dtype=torch.bfloat16)


@case
def a_loop_gets_all_the_logits_also_on_one_rank():
    def with_a_penalty(model, batch):
        output = model(**batch)
        return output.loss + output.logits.logsumexp(-1).square().mean() / 100

    plain = model_of("llama", attention_bias=True, mlp_bias=True)
    model, _ = compare(plain, TENSOR, loss_of=with_a_penalty)
    model = laid_out(fresh := copy.deepcopy(plain), sgd(fresh), TENSOR)[0]
    for step in range(4):
        batch = batch_of(step, padded=True)
        output = model(**batch)
        if dist.get_rank() == 0:
            close(output.logits[0], plain(**batch).logits[0])
        output.loss.backward()
        plain(**batch).loss.backward()
    norms = [torch.nn.utils.clip_grad_norm_(own.parameters(), 1) for own in (model, plain)]
    close(norms[0].full_tensor(), norms[1], rtol=1e-5)
    options = {"inputs": batch["input_ids"], "max_new_tokens": 3, "min_new_tokens": 3}
    assert model.eval().generate(**options).equal(plain.eval().generate(**options))
    assert model.lm_head.weight.shape == (VOCAB, 32)


@case
def models_without_a_plan_or_with_fused_matrices():
    model, _ = compare(model_of("gpt2", max_position_embeddings=4 * VOCAB), TENSOR)
    assert "gathers its outputs" in tuned.not_tuned(model)["tensor parallelism"]

    def of_logits(model, batch):
        logits = model(batch["input_ids"])
        return torch.nn.functional.cross_entropy(logits.mT, batch["labels"])

    source = (ROOT / "examples/own_model.py").read_text()
    plan = {"blocks.*.qkv": ("colwise", (64, 64, 64)), "blocks.*.mix": "rowwise"}
    for heads in ("self.heads, -1", "-1, 16"):
        file = Path(f"own_{dist.get_rank()}.py")
        file.write_text(source.replace("self.heads, -1", heads))
        torch.manual_seed(0)
        own = runpy.run_path(str(file))["Model"](VOCAB, 64, 2, 32).to(device())
        own.tp_plan = plan
        if heads == "-1, 16":
            compare(own, TENSOR, loss_of=of_logits, sequence_parallel="always")
        else:
            with refused(own, "computes other values"):
                laid_out(own, sgd(own), TENSOR)


def saved_bytes(model, batch):
    """What the blocks' pass saves for its backward pass, beside the weights."""
    sizes = {}

    def note(tensor):
        if tensor.dim() > 2 or len(tensor) == batch["input_ids"].numel():
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model.model(batch["input_ids"], use_cache=False).last_hidden_state
    output.sum().backward()
    return sum(sizes.values())


@case
def compiled_blocks_get_their_gradients_through_the_collectives():
    with torch.compiler.set_stance(force_backend="aot_eager"):
        for split in (False, True):
            compare(model_of("llama"), TENSOR, steps=1, compile=True, sequence_parallel=split)


@case
def sequence_parallelism_saves_less_and_hides_from_the_program():
    sizes = []
    for wanted in (False, True):
        model = model_of("llama", layers=16)
        model.gradient_checkpointing_enable()
        model, _ = laid_out(model, sgd(model), {"tensor_parallel": 4}, sequence_parallel=wanted)
        sizes.append(saved_bytes(model, batch_of(0)))
    # Of each block's input. transformers 5.17 saves the first one's before it is split.
    assert (sizes[0] - sizes[1]) / (2 * 12 * 32 * 4 * 3 / 4) in (15, 16)

    def of_inner_values(model, batch):
        """Two passes of different lengths, neither of which the ranks share evenly."""
        first = model(**batch, output_hidden_states=True)
        second = model(batch["input_ids"][:, :7], labels=batch["labels"][:, :7].contiguous())
        seen = []
        with model.model.layers[0].register_forward_hook(
            lambda _, args, out: seen.append(args[0] * out)
        ):
            model(batch["input_ids"][:, :1]).logits.mul_(2)
        inner = sum(own.square().mean() for own in (*first.hidden_states, *seen))
        return first.loss + second.loss + inner

    for prepare in (
        lambda model: model.gradient_checkpointing_enable({"use_reentrant": False}),
        lambda model: tuned.recompute_selectively(model.model.layers),
    ):
        options = {"batch": partial(batch_of, width=10), "prepare": prepare, "steps": 1}
        model, _ = compare(
            model_of("qwen3", 3), {"tensor_parallel": 4}, loss_of=of_inner_values, **options
        )
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(tuned.TuningError, match="sequence_parallel=False"):
        model(**batch_of(0))

    hooked, dropping = model_of("llama"), model_of("llama")
    hooked.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    dropping.model.layers[1].input_layernorm = torch.nn.Dropout(0.1)
    for model, reason in ((hooked, "your hooks"), (dropping, "drop values or mix tokens")):
        laid_out(model, sgd(model), TENSOR)
        assert reason in tuned.not_tuned(model)["sequence parallelism"]


@case
def pipelines_with_the_other_axes_and_changing_shapes():
    def batch(*seed):
        return batch_of(*seed, width=9 + 2 * sum(seed), padded=True)

    plain = model_of("qwen3", layers=16)
    model, _ = compare(plain, PIPELINE | TENSOR | {"pipeline_schedule": "interleaved"}, batch=batch)
    batches = [batch(0), batch(1)]
    close(model.eval().evaluate(batches), sum(own_loss(plain, own) for own in batches).detach() / 2)
    compare(model_of("gemma2", 4), PIPELINE | {"replicas": 2}, adam, batch)
    compare(model_of("gpt2", 4), PIPELINE, dtype=torch.bfloat16)
    balanced = model_of("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    compare(balanced, PIPELINE, batch=batch, steps=1)


@case
def dropout_agrees_though_ranks_are_seeded_apart():
    model = model_of("gpt2", resid_pdrop=0.3, attn_pdrop=0.3)
    model, optimizer = laid_out(model, sgd(model), {"tensor_parallel": 4})
    torch.manual_seed(dist.get_rank())
    losses = [None] * 4
    dist.all_gather_object(losses, [step_of(model, optimizer, [batch_of(0)]) for _ in range(2)])
    assert losses == losses[:1] * 4


@case
def mistakes_are_errors():
    model = model_of("llama", seed=dist.get_rank())
    for layout in (TENSOR, PIPELINE, {"replicas": 2}):
        with refused(model, "ranks 0 and 1 start from different values of model.embed_tokens"):
            laid_out(model, sgd(model), layout)
    model = model_of("llama", num_key_value_heads=2)
    for layout, message in [
        ({"tensor_parallel": 3}, "tensor_parallel=3 does not divide the 4 rank"),
        ({"replicas": 0}, "replicas must be a whole number"),
        ({"tensor_parallel": 4}, "divide into 2 equal part"),
        (TENSOR | {"mesh": object()}, "Pass them, or `mesh`"),
        ({"pipeline_parallel": 4}, r"2 block\(s\) are too few"),
        (PIPELINE | {"example": {"input_ids": batch_of(0)["labels"]}}, "returns no loss"),
    ]:
        with refused(model, message):
            laid_out(model, sgd(model), layout)
    for layout in (TENSOR, PIPELINE):
        model = model_of("llama")
        model, optimizer = laid_out(model, sgd(model), layout)
        flipped = {name: own.flip(0) for name, own in batch_of(0).items()}
        differs = dist.get_rank() in (1, 2)
        for other in (batch_of(1), batch_of(0, width=7), flipped):
            with pytest.raises(tuned.TuningError, match="data_share"):
                step_of(model, optimizer, [other if differs else batch_of(0)] * 2)
    with pytest.raises(tuned.TuningError, match="at least 2 micro-batches"):
        model.forward_backward([batch_of(0)])
    close(model.evaluate([batch_of(0)]), model.evaluate([batch_of(0)] * 3))

    model = model_of("llama")
    model, _ = laid_out(model, sgd(model), TENSOR)
    with pytest.raises(tuned.TuningError, match="only this rank's heads"):
        model(**batch_of(0), output_attentions=True)


class PenalisedBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16)

    def forward(self, hidden):
        inner = self.up(hidden).relu()
        self.penalty = inner.square().mean()
        return hidden + self.down(inner)


class Penalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(VOCAB, 16), torch.nn.Linear(16, VOCAB)
        self.blocks = torch.nn.Sequential(*(PenalisedBlock() for _ in range(4)))
        self.tp_plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}

    def forward(self, input_ids, labels=None):
        logits = self.head(self.blocks(self.table(input_ids)))
        if labels is None:
            return logits
        loss = torch.nn.functional.cross_entropy(logits.mT, labels)
        return loss + sum(block.penalty for block in self.blocks) / 10


@case
def a_loss_that_the_blocks_put_aside_is_refused():
    torch.manual_seed(0)
    model = Penalised().to(device())
    for layout, message in ((PIPELINE, "something inside blocks"), (TENSOR, "other values")):
        with pytest.raises(tuned.TuningError, match=message):
            laid_out(model, sgd(model), layout)


@case
def a_model_on_the_meta_device_gets_its_values():
    plain = model_of("qwen3")
    for layout, is_alike in ((TENSOR | PIPELINE, True), (TENSOR, False)):
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(plain.config)
        given = {own: plain.get_parameter(name) for name, own in model.named_parameters()}
        if is_alike:
            model, _ = laid_out(model, sgd(model), layout, values=given.__getitem__)
            close(model.evaluate([batch_of(0)] * 2), own_loss(plain, batch_of(0)).detach())
        else:
            with pytest.raises(tuned.TuningError, match="start from different values"):
                laid_out(model, sgd(model), layout, values=lambda own: given[own] + dist.get_rank())  # noqa: B023


@case
def checkpoints_resume_and_change_their_layout():
    def fresh(layout, seed=1):
        model = model_of("qwen3", seed=seed)
        return laid_out(model, adam(model), layout)

    def goes_on(model, optimizer):
        return [step_of(model, optimizer, [batch_of(9)] * 2) for _ in range(2)]

    model, optimizer = fresh(TENSOR, seed=0)
    goes_on(model, optimizer)
    weights, own_file = weights_of(model), f"state-{dist.get_rank()}.pt"
    with direct.Saver(model, optimizer) as saver:
        saver.save("direct", 1)
    names = ("model", "optimizer")
    state = dict(zip(names, dcp_state.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id="dcp")
    torch.save(optimizer.state_dict(), own_file)
    expected = goes_on(model, optimizer)

    model, optimizer = fresh(TENSOR)
    optimizer.load_state_dict(torch.load(own_file, weights_only=False))
    assert goes_on(model, optimizer) == expected

    model, optimizer = fresh({"tensor_parallel": 4})
    refusal = pytest.raises(CheckpointError, match="saved with tensor_parallel 2, and this is 4")
    with direct.Saver(model, optimizer) as saver, refusal:
        saver.load("direct")
    state = dict(zip(names, dcp_state.get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id="dcp")
    dcp_state.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert goes_on(model, optimizer) == pytest.approx(expected, abs=1e-5)

    model, optimizer = fresh(TENSOR | PIPELINE)
    dcp.load(state := {"model": model.state_dict()}, checkpoint_id="dcp")
    model.load_state_dict(state["model"])
    close(own := weights_of(model), {name: weights[name] for name in own}, atol=0)
    with direct.Saver(model, optimizer) as saver:
        saver.load("direct")
        saver.save("of stages", 1)
    assert goes_on(model, optimizer) == pytest.approx(expected, abs=1e-5)
    if dist.get_rank() == 0:
        export.export("safetensors", Path("of stages"), Path("exported"))
        close(load_file("exported/model.safetensors", device()), weights, atol=0)


@case
def the_documented_loops_train_and_resume():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tuned.md").read_text(), re.DOTALL)
    with_tensors, with_stages = (block for block in blocks if "data_share" in block)
    rows = torch.cat([batch_of(seed)["labels"] for seed in range(24)])
    dataset = [{"input_ids": row, "labels": row} for row in rows]

    def follow(lines, samples, **names):
        model = model_of("qwen3")
        names |= {"model": model, "optimizer": adam(model), "dataset": dataset[:samples]}
        names |= {"tuned": tuned, "direct": direct, "example": batch_of(0)}
        exec(lines, names | {"DataLoader": DataLoader, "DistributedSampler": DistributedSampler})
        return model

    def plain_weights(samples, steps, passes):
        plain = model_of("qwen3")
        optimizer, own = adam(plain), dataset[:samples]
        shares = [iter(DataLoader(own, 2, sampler=DistributedSampler(own, 2, n))) for n in (0, 1)]
        for _ in range(steps):
            for share in shares * passes:
                (plain(**next(share)).loss / (2 * passes)).backward()
            torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return dict(plain.named_parameters())

    close(weights_of(follow(with_tensors, 8)), plain_weights(8, 2, 1))
    follow(with_stages, 48, steps=1)
    follow(with_stages, 48, steps=3)
    saved = transformers.AutoModelForCausalLM.from_pretrained("trained").to(device())
    close(dict(saved.named_parameters()), plain_weights(48, 3, 4))
