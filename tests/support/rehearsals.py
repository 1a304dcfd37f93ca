"""Compares a rehearsal with the real run, and looks at the values inside one."""

import json
from functools import wraps
from pathlib import Path

from shardbench.records.rehearsal import collectives
from support import data
from support.families import FAMILIES

KINDS = ("model_bytes", "gradient_bytes", "optimizer_bytes", "activation_bytes")
# A real group's methods: the argument that has the whole tensor, and how often a ring sends it.
_RING_METHODS = {
    "allreduce": (0, 2),
    "allreduce_coalesced": (0, 2),
    "allgather": (0, 1),
    "_allgather_base": (0, 1),
    "all_gather_single": (0, 1),
    "reduce_scatter": (1, 1),
    "_reduce_scatter_base": (1, 1),
    "reduce_scatter_single": (1, 1),
    "alltoall_base": (1, 1),
    "all_to_all_single": (1, 1),
}


def model_of(family, **sizes):
    config = FAMILIES[family] | {"num_hidden_layers": 16, "vocab_size": 257}
    return data.hf_folder(
        family, **config | {"num_attention_heads": 4, "num_key_value_heads": 2} | sizes
    )


def count_calls(_phase=None):
    """In a real rank: notes what it hands to its groups in each step, by no code of rehearsals."""
    import torch.distributed as dist

    from shardbench.jobs.train import TrainingLoop

    sent, step = [0], TrainingLoop.step

    def size(tensors):
        return tensors.nbytes if hasattr(tensors, "nbytes") else sum(map(size, tensors))

    def counting(name):
        method = getattr(dist.ProcessGroup, name)

        def counted(group, *args, **kwargs):
            position, rounds = _RING_METHODS.get(name, (0, None))
            share = rounds * (1 - 1 / group.size()) if rounds else group.size() > 1
            sent[0] += share * size(args[position])
            return method(group, *args, **kwargs)

        return counted

    for name in (*_RING_METHODS, "send", "broadcast", "reduce"):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, counting(name))

    @wraps(step)
    def counted_step(loop, mark):
        sent[0] = 0
        update = step(loop, mark)
        if loop.done == loop.rank.settings.steps:
            (loop.rank.folder.path / f"sent-{loop.rank.index}.txt").write_text(str(sent[0]))
        return update

    TrainingLoop.step = counted_step


def recorded_bytes(rehearsed):
    """By rehearsed rank."""
    by_rank = rehearsed.table("collectives").groupby("rank")
    return {
        rank: sum(own.sent for own in collectives(rows.to_dict("records")))
        for rank, rows in by_rank
    }


def errors(real, rehearsed):
    """The largest shares by which memory of any kind, and any rehearsed rank's bytes, are off."""
    for result in (real, rehearsed):
        assert result.row["status"] == "ok", result.row["reason"]
    memory = max(abs(rehearsed.row[kind] / real.row[kind] - 1) for kind in KINDS)
    traffic = []
    for rank, recorded in recorded_bytes(rehearsed).items():
        counted = float((real.folder.path / f"sent-{rank}.txt").read_text())
        traffic.append(abs(recorded / counted - 1))
    return memory, max(traffic)


def watch_values(_phase=None):
    """Notes, for the last step, the size of what passes each block, and the experts' loads."""
    import torch

    from shardbench.jobs.train import TrainingLoop
    from shardbench.models.network import Network

    step = TrainingLoop.step

    def watched_step(loop, mark):
        if loop.done + 1 != loop.rank.settings.steps:
            return step(loop, mark)
        seen = {"hidden": [], "gradient": [], "zeros": [], "busiest": []}

        def note(kind, tensor):
            seen[kind].append(tensor.double().square().mean().sqrt().item())
            seen["zeros"].append((tensor == 0).double().mean().item())

        def before_a_block(_block, args):
            note("hidden", args[0].detach())
            args[0].register_hook(lambda gradient: note("gradient", gradient))

        def before_experts(experts, args):
            loads = torch.bincount(args[1].flatten(), minlength=experts.num_experts)
            seen["busiest"].append((loads.max() / loads.double().mean()).item())

        network = next(own for own in loop.engine.network.modules() if isinstance(own, Network))
        hooks = [block.register_forward_pre_hook(before_a_block) for block in network.blocks]
        for name, module in network.named_modules():
            if name.endswith(".experts"):
                hooks.append(module.register_forward_pre_hook(before_experts))
        update = step(loop, mark)
        for hook in hooks:
            hook.remove()
        (loop.rank.folder.path / f"values-{loop.rank.index}.json").write_text(json.dumps(seen))
        return update

    TrainingLoop.step = watched_step


def values_seen(result):
    """Of all ranks that `watch_values` has watched."""
    assert result.row["status"] == "ok", result.row["reason"]
    ranks = [json.loads(path.read_text()) for path in Path(result.folder.path).glob("values-*")]
    return {kind: [value for own in ranks for value in own[kind]] for kind in ranks[0]}
