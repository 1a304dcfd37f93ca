"""Short samples that the tuning takes for long ones, and what a pass does with them."""

import copy
from unittest import mock

import torch
import torch.distributed as dist

from shardbench import tuned
from shardbench.training import unit_sizes
from shardbench.training.tuning import activation_sizes
from shardbench.training.tuning.recompute import AutoRecompute
from support.padded import batch, model_of

SHORTENED = {"LONG_TOKENS": 16, "VERY_LONG_TOKENS": 32}
ALL_STEPS = ("recomputed", "kept_attention", "offloaded", "tiled")


def counts_of(run):
    """What `run` returns, and what became of the blocks in its last pass."""
    with mock.patch.object(
        AutoRecompute, "_begin", autospec=True, side_effect=AutoRecompute._begin
    ) as begin:
        result = run()
    return result, dict(+begin.call_args.args[0].counts)


def _trained(model, engine, auto_recompute, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.gradient_checkpointing_enable()
    options = {"compile": False, "auto_recompute": auto_recompute}
    if engine == "zero3":
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
        zero = {"stage": 3, "stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True}
        config["zero_optimization"] = zero | {"stage3_param_persistence_threshold": 0}
        model = tuned.initialize(model=model, optimizer=optimizer, config=config, **options)[0]
        backward, step = model.backward, model.step
    else:
        model, optimizer = tuned.fully_shard(model, optimizer, **options)
        backward, step = torch.Tensor.backward, optimizer.step
    losses = []
    for arguments in batches:
        backward(loss := model(**arguments).loss)
        step()
        losses.append(loss.item())
    return losses


def sharded_losses():
    """By engine and `auto_recompute`. Under true, only the first rank is short of memory."""
    model, rank = model_of(num_hidden_layers=16), dist.get_rank()
    batches = [batch((64,), seed=10 * step + rank) for step in range(3)]
    with (
        mock.patch.multiple(unit_sizes, **SHORTENED),
        mock.patch.object(activation_sizes, "free_memory", return_value=rank << 40),
        mock.patch.object(activation_sizes, "free_host_memory", return_value=1 << 40),
        mock.patch.object(activation_sizes, "margin", return_value=0),
    ):
        found = {}
        for engine in ("fsdp2", "zero3"):
            found[engine, False] = _trained(copy.deepcopy(model), engine, False, batches)
            found[engine, True] = counts_of(
                lambda engine=engine: _trained(copy.deepcopy(model), engine, True, batches)
            )
    return found
