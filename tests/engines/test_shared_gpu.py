"""Every engine on two and three NCCL ranks, which share the one GPU."""

import pytest

from support import hooks, plain, ranks
from support.layouts import PAIRS

pytestmark = [pytest.mark.ranks, pytest.mark.needs("gpu"), pytest.mark.usefixtures("here")]
# Activations and weights exceed 4 MiB. A smaller send needs no receiver, and so hides a deadlock.
WIDE = {
    "model": {"layers": 7, "hidden": 768, "heads": 6},
    "seq_len": 512,
    "micro_batch": 3,
    "accumulation": 3,
    "steps": 3,
    "lr": 1e-5,
    "device": "cuda",
    "compile": False,
    "hang_seconds": 60,
}
MOBIUS = {"engine": "mobius", "partition": "uniform", "device_memory_limit": "2GiB"}


def measure(job="train", **settings):
    return ranks.measure(job, before=hooks.share_the_gpu, **WIDE | settings)


def name(settings):
    return "-".join(map(str, settings.values()))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    "settings",
    [{"engine": engine} for engine in ("deepspeed", "fsdp2", "pipeline", "tensor")] + [MOBIUS],
    ids=name,
)
def test_losses_are_those_of_plain_pytorch_and_no_speed_is_recorded(settings, count):
    result = measure(ranks_per_node=count, clip=0.5, **settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=1e-5)
    assert (result.row["backend"], result.row["shared_device"]) == ("nccl", True)
    assert result.row["step_seconds"] is result.row["tokens_per_second"] is None


@pytest.mark.parametrize("settings", [{"compile": True}, {"accumulation": 7}], ids=str)
def test_mobius_recomputed_does_not_deadlock(settings):
    """With more micro-batches than ranks, each has sends to make while its neighbour has too."""
    result = measure(ranks_per_node=3, recompute=True, **MOBIUS | settings)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"writer": "direct", "ranks_per_node": 3},
        {"writer": "torch", "ranks_per_node": 2},
        {"writer": "dcp", "engine": "fsdp2", "ranks_per_node": 3},
        {"writer": "direct", "ranks_per_node": 2, **MOBIUS},
    ],
    ids=name,
)
def test_a_resume_is_bit_exact(settings):
    row = measure("resume", precision="bf16", steps=4, **settings).row
    assert (row["status"], row["resume_loss_error"]) == ("ok", 0), row["reason"]


@pytest.mark.parametrize("pair", PAIRS)
def test_every_pair_of_kinds_of_parallelism_trains_as_one_rank_does(pair):
    options = {"engine": "fsdp2", "ranks_per_node": 4, "accumulation": 2} | PAIRS[pair]
    result = measure(clip=0.5, **options)
    assert result.losses == pytest.approx(plain.losses(result.folder.read_run(), "cuda"), abs=1e-5)


def test_zero_plus_plus_follows_zero():
    keys = {"zero_quantized_weights": True, "zero_quantized_gradients": True}
    options = {"ranks_per_node": 2, "precision": "bf16"}
    result = measure(deepspeed={"zero_optimization": keys}, **options)
    assert result.losses == pytest.approx(measure(**options).losses, rel=0.02)
    assert result.row["exact"] is False
