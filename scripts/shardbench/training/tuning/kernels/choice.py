"""Checks kernels against a reference on the device, and ranks those that pass by their speed.

Every process checks for itself. Only the ranking is cached, and shared between ranks.
"""

import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardbench.system.files import cached_json, digest_value
from shardbench.training.internals import private_torch

REFERENCE = "reference"
# Of each result's norm. Rounding to bf16 costs up to 1%, and a window that is off by one 10%.
_TOLERANCE = 0.04
# A later candidate must be this much faster, so that noise does not decide between two runs.
_MARGIN = 1.1
_REPEATS = 5

_log = logging.getLogger(__name__)


class Problem(NamedTuple):
    device: torch.device
    key: object
    """As JSON: all that the speeds depend on, besides the device and torch."""
    run: Callable[[str, Sequence[Tensor]], Sequence[Tensor]]
    """The output and the gradients of the kernel of that name, or of `REFERENCE`."""
    to_check: Callable[[], Sequence[Tensor]]
    to_time: Callable[[], Sequence[Tensor]]


class Ranking(NamedTuple):
    names: list[str]
    """Those that gave the reference's results, the fastest first."""
    rejected: dict[str, str]
    """Why each other one is not among them."""


def rank(problem: Problem, names: Sequence[str]) -> Ranking:
    """It holds no collective, so ranks may come here at different times, or not at all."""
    if problem.device.type == "cuda":
        torch.cuda.synchronize(problem.device)
    # The caller is deep in a pass. A new thread has none of its autocast, dispatch modes,
    # checkpointing hooks or CUDA graph's memory pool.
    with ThreadPoolExecutor(1) as thread:
        ranking = thread.submit(_rank, problem, names).result()
    _log.info("kernels for %s: %s", problem.key, ranking)
    return ranking


def _rank(problem: Problem, names: Sequence[str]) -> Ranking:
    device = problem.device
    on_gpu = device.type == "cuda"
    # Autograd's own thread for the device may be the one that waits for this.
    with (
        torch.cuda.device(device) if on_gpu else nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
        torch.no_grad(),
    ):
        inputs = problem.to_check()
        with sdpa_kernel(SDPBackend.MATH):  # the program may allow only kernels without fp32
            expected = problem.run(REFERENCE, [own.float() for own in inputs])
        faults = {name: _fault(partial(problem.run, name, inputs), expected) for name in names}
        passed = [name for name in names if not faults[name]]
        # A run that is to repeat bit for bit cannot let a clock decide.
        if len(passed) > 1 and not torch.are_deterministic_algorithms_enabled():
            machine = (
                [torch.cuda.get_device_name(device), torch.backends.cudnn.version()]
                if on_gpu
                else []
            )
            key = [problem.key, passed, torch.__version__, machine]
            order = cached_json("kernels", key, partial(_by_speed, problem, passed))
            order = _first_ranks(key, order)
            if isinstance(order, list) and sorted(map(str, order)) == sorted(passed):
                passed = order
    return Ranking(passed, {name: fault for name, fault in faults.items() if fault})


def _fault(run: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> str | None:
    try:
        pairs = list(zip(run(), expected, strict=True))
        if any(found.shape != right.shape for found, right in pairs):
            return "gives other shapes than the reference"
        errors = torch.stack([(found - right).norm() / right.norm() for found, right in pairs])
        worst = errors.max().item()  # NaN, if any is
    except torch.OutOfMemoryError:  # no fault of the kernel's, and the next run may have room
        raise
    except Exception as error:  # a kernel, or its compiler, may raise anything
        first_line = str(error).strip().partition("\n")[0][:200]
        return f"fails ({type(error).__name__}: {first_line})"
    return None if worst <= _TOLERANCE else f"is {worst:.0%} off the reference"


def _by_speed(problem: Problem, names: Sequence[str]) -> list[str]:
    inputs, seconds = problem.to_time(), {}
    wait = torch.cuda.synchronize if problem.device.type == "cuda" else torch.cpu.synchronize
    for place, name in enumerate(names):
        samples = []
        try:
            for _ in range(1 + _REPEATS):  # the first may build a plan
                wait()
                start = time.perf_counter()
                problem.run(name, inputs)
                wait()
                samples.append(time.perf_counter() - start)
        except Exception:  # an unfused one may not fit at this size
            samples = [float("inf")]
        seconds[name] = min(samples) * _MARGIN**place
    return sorted(names, key=seconds.__getitem__)


def _first_ranks(key: object, order: object) -> object:
    """The order of whichever rank had one first. Nodes may not share their caches."""
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return order
    store, name = private_torch.default_store(), f"shardbench/kernels/{digest_value(key)}"
    return json.loads(store.compare_set(name, "", json.dumps(order)))
