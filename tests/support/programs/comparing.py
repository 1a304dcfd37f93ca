"""Plays programs on the stock engine and on ours, and looks for a difference."""

import contextlib
import gc
import logging
import pprint
import traceback
import warnings
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers

from support.own_loop import device
from support.programs.drawing import draw
from support.programs.fsdp2 import Fsdp2Player
from support.programs.unsharded import UnshardedPlayer
from support.programs.zero3 import Zero3Player

PLAYERS = {"zero3": Zero3Player, "fsdp2": Fsdp2Player, "prepare": UnshardedPlayer}
SAME, STOCK_FAILS = "the same", "the stock engine fails"
# Of a tensor's norm. In bf16 one flipped rounding spreads through 16 layers.
_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1}


def _seen(program, is_tuned):
    player = PLAYERS[program.engine](program, is_tuned)
    try:
        return player.play()
    finally:
        with contextlib.suppress(Exception):
            player.close()


def first_difference(program, expected, found):
    if [label for label, *_ in expected] != [label for label, *_ in found]:
        return "they see other things"
    tolerance = _TOLERANCES[program.precision]
    losses = 0
    for (what, wanted, rounding), (_, got, _) in zip(expected, found, strict=True):
        losses += what == "a loss"
        label = f"after {losses} forward passes, {what}"
        if wanted.shape != got.shape:
            return f"{label} has the shape {tuple(got.shape)}, not {tuple(wanted.shape)}"
        allowed = tolerance * (wanted.norm() + 1e-3) + rounding
        if what == "a loss":
            allowed /= 10
        if not (wanted - got).norm() <= allowed:
            return f"{label} is {(wanted - got).norm():.3g} away, at a norm of {wanted.norm():.3g}"
    return None


def play(program):
    """`SAME`, `STOCK_FAILS` with its error, or what differs."""
    try:
        expected = _seen(program, is_tuned=False)
    except Exception as error:
        return f"{STOCK_FAILS}: {type(error).__name__}: {str(error)[:80]!r}"
    try:
        difference = first_difference(program, expected, _seen(program, is_tuned=True))
    except Exception:
        difference = traceback.format_exc()
    return f"{difference}\n{pprint.pformat(program, width=160)}" if difference else SAME


def play_seeds(engine, seeds, uneven=False):
    return play_all([draw(engine, seed, uneven) for seed in seeds])


def play_all(programs):
    """On every rank. By its seed, each program's outcome, which is the worst that any rank saw."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if device().type == "cpu":  # it takes the paths of compiled code, without the time to compile
        torch.compiler.set_stance("force_eager")
    outcomes = {}
    for program in programs:
        by_rank = [None] * dist.get_world_size()
        # DeepSpeed collects all garbage many times, to report the memory.
        with mock.patch.object(gc, "collect"):
            dist.all_gather_object(by_rank, play(program))
        outcomes[program.seed] = max(by_rank, key=len)
    return outcomes
