"""Each library's check of an untested version: it trains, saves or resumes a toy, and raises if the
result is wrong. A check is given the library's entry point, since the library imports this file.

Compiled code runs as Python here. The compiler would take minutes, and would remember the toy's
sizes when it compiles the real model.
"""

import copy
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardbench.system.files import local_path
from shardbench.system.patching import replaced
from shardbench.training.internals import private_deepspeed, private_transformers

_VOCABULARY, _WIDTH, _MICRO_BATCHES, _CLIP = 13, 8, 2, 1.0


class _Toy(nn.Module):
    """Its odd sizes give the shards padding, and its head is tied."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(_VOCABULARY, _WIDTH)
        self.blocks = nn.ModuleList()
        for _ in range(3):
            self.blocks.append(nn.Sequential(nn.Linear(_WIDTH, 7), nn.Tanh(), nn.Linear(7, _WIDTH)))
        self.head = nn.Linear(_WIDTH, _VOCABULARY)
        self.head.weight = self.table.weight

    def forward(self, input_ids: Tensor, labels: Tensor, **_options: Any) -> dict[str, Tensor]:
        hidden = self.table(input_ids)  # [batch, tokens, width]
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return {"loss": nn.functional.cross_entropy(self.head(hidden).mT.float(), labels)}


def _toy(of_transformers: bool, device: Any, seed: int = 0) -> tuple[Any, torch.optim.AdamW]:
    with torch.device("cpu"):
        if of_transformers:
            from transformers import LlamaConfig, LlamaForCausalLM

            sizes = {"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 7}
            config = LlamaConfig(**sizes, num_hidden_layers=3, num_attention_heads=2)
            model = LlamaForCausalLM(config).float()
        else:
            model = _Toy().float()
        generator = torch.Generator().manual_seed(seed)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)
    # With so large an eps, an update shows the size of its gradient.
    return model.to(device), torch.optim.AdamW(model.parameters(), lr=0.5, eps=1.0)


def _train(
    model: Any, device: Any, backward: Callable[[Tensor], Any], update: Callable[[], Any]
) -> None:
    for step, factor in enumerate((0.1, 10, 0.1)):  # the second step is clipped
        for index, options in enumerate(({}, {"num_items_in_batch": 7})):
            tokens = torch.arange(12, device=device).view(2, 6) * (2 + step + index) % _VOCABULARY
            mask = torch.arange(6, device=device) < torch.tensor([[6], [3 + step]], device=device)
            batch = {"attention_mask": mask, "labels": tokens.where(mask & (tokens != 1), -100)}
            backward(factor * model(input_ids=tokens, **batch, **options)["loss"])
        update()


def _train_plainly(model: nn.Module, optimizer: torch.optim.Optimizer, device: Any) -> list[Tensor]:
    def update() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        optimizer.step()
        optimizer.zero_grad()

    _train(model, device, lambda loss: (loss / _MICRO_BATCHES).backward(), update)
    return list(model.parameters())


def _share(ranks: Sequence[int]) -> float:
    """A factor for this rank's loss. Only the mean over all ranks gives the plain gradient."""
    return (1 + dist.get_rank()) / (1 + sum(ranks) / len(ranks))


def _require_equal(found: Sequence[Tensor], expected: Sequence[Tensor], what: str) -> None:
    for own, other in zip(found, expected, strict=True):
        if not torch.allclose(own.cpu().flatten(), other.cpu().flatten(), rtol=0, atol=1e-4):
            raise AssertionError(f"the weights of a toy model are wrong after {what}")


def unsharded(prepare: Callable[..., Any], of_transformers: bool, device: torch.device) -> None:
    expected = _train_plainly(*_toy(of_transformers, device), device)
    model, optimizer = prepare(*_toy(of_transformers, device), compile=False)
    _require_equal(_train_plainly(model, optimizer, device), expected, "training")


def fsdp2(
    fully_shard: Callable[..., Any], of_transformers: bool, mesh: DeviceMesh, compiled: bool
) -> None:
    device, share = mesh.device_type, _share(mesh.mesh.flatten().tolist()) / _MICRO_BATCHES
    expected = _train_plainly(*_toy(of_transformers, device), device)
    options = {"clip": _CLIP, "mesh": mesh, "compile": compiled, "cuda_graphs": False}
    with torch.compiler.set_stance("force_eager"):
        model, optimizer = fully_shard(*_toy(of_transformers, device), **options)
        _train(model, device, lambda loss: (share * loss).backward(), optimizer.step)
    _require_equal([p.full_tensor() for p in model.parameters()], expected, "training")


class ZeroKind(NamedTuple):
    """What a toy's engine takes over from the user's, since it decides which internals we use."""

    stage: int
    offloaded: tuple[str, ...]
    device_rank: int | None
    precision: str = "fp32"


@contextmanager
def _toy_engine(
    initialize: Callable[..., Any], kind: ZeroKind, of_transformers: bool, seed: int = 0
) -> Iterator[Any]:
    zero: dict[str, Any] = {
        "stage": kind.stage,
        "memory_efficient_linear": False,  # it would replace F.linear for the whole process
        "stage3_param_persistence_threshold": 20,
        "stage3_max_live_parameters": 300,
        "stage3_max_reuse_distance": 0,
        **dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size"), 400),
        **{key: {"device": "cpu"} for key in kind.offloaded},
    }
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": _MICRO_BATCHES,
        "gradient_clipping": _CLIP,
        "bf16": {"enabled": kind.precision == "bf16"},
        "fp16": {"enabled": kind.precision == "fp16", "initial_scale_power": 2},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    args = None if kind.device_rank is None else SimpleNamespace(device_rank=kind.device_rank)
    with private_deepspeed.globals_set_aside():
        model, optimizer = _toy(of_transformers, "cpu", seed)
        engine = initialize(args, model, optimizer, config=config)[0]
        try:
            yield engine
        finally:
            engine.destroy()


def _train_engine(engine: Any) -> dict[str, Tensor]:
    """Returns the fp32 weights, as DeepSpeed's public function gathers them."""
    from deepspeed.utils import safe_get_full_fp32_param

    share = _share(range(dist.get_world_size()))

    def backward(loss: Tensor) -> None:
        engine.backward(share * loss)
        engine.step()

    _train(engine, engine.device, backward, lambda: None)
    weights = {}
    for name, parameter in engine.module.named_parameters():
        master = safe_get_full_fp32_param(parameter)  # None at stage 0
        weights[name] = (parameter if master is None else master).detach().float().clone()
    return weights


def zero(
    initialize: Callable[..., Any], of_transformers: bool, kind: ZeroKind, compile: bool | None
) -> None:
    tune = partial(initialize, compile=compile, cuda_graphs=False)
    with torch.compiler.set_stance("force_eager"), _toy_engine(tune, kind, of_transformers) as toy:
        expected = _train_plainly(*_toy(of_transformers, toy.device), toy.device)
        _require_equal(list(_train_engine(toy).values()), expected, "training")


def attach(source_of: Callable[[Any], Any], kind: ZeroKind) -> None:
    """The state goes from one engine to another in memory, since the ranks may share no disk."""
    from deepspeed import initialize

    with (
        _toy_engine(initialize, kind, False) as first,
        _toy_engine(initialize, kind, False, seed=1) as second,
    ):
        saved, loaded = source_of(first), source_of(second)
        # A background save has until this call to copy the state.
        master = next(saved.units()).master.detach()
        seen = [master.clone()]
        private_deepspeed.call_before_update(first, lambda: seen.append(master.clone()))
        weights = _train_engine(first)
        _require_equal(seen[1:2], seen[:1], "the wait for a save")

        # Each piece must be what its name and its start say. Stage 0 shows only rounded weights.
        units, dtype = list(saved.units()), first.module.head.bias.dtype
        for unit in units:
            for name, _, start, length, offset in unit.spans:
                piece = unit.master.flatten()[offset : offset + length]
                named = weights[name].flatten()[start : start + length]
                _require_equal([piece.to(dtype)], [named.to(dtype)], "a save")

        for batch in loaded.units_to_fill():
            for unit in batch:
                old = units.pop(0)
                unit.master.data.copy_(old.master)
                unit.optimizer.state[unit.master] = copy.deepcopy(old.optimizer.state[old.master])
        loaded.restore(saved.header())
        found, expected = _train_engine(second), _train_engine(first)
    _require_equal(list(found.values()), list(expected.values()), "a resume")


@contextmanager
def _alone() -> Iterator[str]:
    """This rank takes itself for the only one, and gets a folder of its own."""
    with replaced(dist, "is_initialized", lambda: False), tempfile.TemporaryDirectory() as folder:
        yield folder


def saver(checkpointer: Callable[..., Any], device: torch.device) -> None:
    first, second = _toy(False, device), _toy(False, device, seed=1)
    create = partial(checkpointer, scheduler=None, keep=None, memory=None)
    with _alone() as folder, closing(create(*first)) as saving, closing(create(*second)) as loading:
        _train_plainly(*first, device)
        saving.save(local_path(folder), "toy", {})
        expected = _train_plainly(*first, device)  # beside the save
        saving.wait()
        loading.load(local_path(folder))
    _require_equal(_train_plainly(*second, device), expected, "a resume")


def trainer(kind: type) -> None:
    from transformers import TrainingArguments

    from shardbench.training.trainers import output_dir

    samples = torch.arange(48).view(8, 6) % _VOCABULARY
    data = [{"input_ids": tokens, "labels": tokens} for tokens in samples]
    options = {"max_steps": 4, "save_steps": 2, "save_total_limit": 1, "use_cpu": True}
    results = []
    with (
        _alone() as folder,
        private_transformers.globals_set_aside(),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        # So the first checkpoint is there to resume from, unless Trainer deletes it by itself.
        replaced(output_dir, "rotate", lambda *_: None),
    ):
        for seed, resume in enumerate((None, f"{folder}/checkpoint-2")):
            model, optimizer = _toy(True, "cpu", seed)
            arguments = TrainingArguments(folder, report_to="none", **options)
            kind(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train(resume)
            results.append(list(model.parameters()))
    _require_equal(results[1], results[0], "a resume")
