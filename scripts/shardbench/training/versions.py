"""Decides whether a library may run on the versions that are installed.

We rely on internals of torch, DeepSpeed and transformers, which any release may change. On a
version that is not listed here, a library first runs its check from self_checks.py.
"""

import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache

import torch
import torch.distributed as dist

from shardbench.training.checkpointing import randomness
from shardbench.training.internals import private_torch

TESTED = {
    "torch": ("2.11.0", "2.13.0", "2.16.0"),
    "deepspeed": ("0.20.3", "0.20.4"),
    "transformers": ("5.17.0", "5.27.1"),
}
_BUILD = re.compile(r"\+(cpu|cu\d+)$")  # any other suffix marks a changed source

_exchanges: Counter[tuple[int, ...]] = Counter()
_checks: list[str | None] = []
"""While a check runs, this has the answer for the library that it calls."""


def is_checking() -> bool:
    """A script job asks, so that it does not take a check's training for the script's."""
    return bool(_checks)


def why_fall_back(
    packages: Sequence[str],
    check: Callable[..., None],
    *arguments: Hashable,
    ranks: Sequence[int] | None = None,
    refusal: type[Exception] | None = None,
) -> str | None:
    """Why a library that relies on `packages` must take its stock path, or None.

    All of `ranks`, by default all there are, must call it, and they get the same answer.
    If some of our code is in the stock path too, pass `refusal`: it is raised if that fails also.
    """
    if _checks:
        return _checks[-1]
    if ranks is None:
        ranks = range(dist.get_world_size()) if dist.is_initialized() else [0]
    group = tuple(ranks)
    untested = []
    for package in packages:
        version = _BUILD.sub("", sys.modules[package].__version__)
        if version not in TESTED[package]:
            untested.append(f"{package} {version}")
    by_rank = _exchange(" and ".join(untested), group)
    versions = max(by_rank)
    if not versions:
        return None
    if len(set(by_rank)) > 1:  # one could fail in the check while the others wait for it
        return f"only some of the ranks have the untested {versions}"

    def first_failure(answer: str | None) -> str:
        failures = _exchange(_failure(versions, answer, check, *arguments), group)
        return next(filter(None, failures), "")

    failure = first_failure(None)
    if not failure:
        return None
    reason = f"a self-check failed on the untested {versions}: {failure}"
    if refusal and first_failure(reason):
        raise refusal(f"{reason}. It fails on the stock path too. Install a tested version")
    return reason


@cache
def _failure(
    _versions: str, answer: str | None, check: Callable[..., None], *arguments: Hashable
) -> str:
    """Empty if the check passes. The program's random numbers stay as they would have been."""
    cpu = torch.device("cpu")
    random_state = randomness.capture(cpu)
    _checks.append(answer)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            check(*arguments)
    except Exception as error:  # a changed library may raise anything
        return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    finally:
        _checks.pop()
        randomness.restore([random_state], 0, cpu)
    return ""


def _exchange(text: str, ranks: tuple[int, ...]) -> list[str]:
    """Through the store, since the program may not have chosen its GPU yet, as NCCL would need."""
    if len(ranks) == 1:
        return [text]
    _exchanges[ranks] += 1
    store, name = private_torch.default_store(), f"shardbench-{hash(ranks)}-{_exchanges[ranks]}"
    store.set(f"{name}/{dist.get_rank()}", json.dumps(text))
    return [json.loads(value) for value in store.multi_get([f"{name}/{rank}" for rank in ranks])]
