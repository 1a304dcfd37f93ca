"""Lets the ranks agree on something from any thread, beside training's own collectives."""

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardbench.system.errors import CheckpointError, DamagedCheckpointError
from shardbench.training.checkpointing import json_values
from shardbench.training.internals import private_torch

T = TypeVar("T")
_group_numbers = itertools.count()


class Peers:
    """A gloo group of all ranks, for small values.

    Every rank must make its instances in the same order, and use each from one thread at a time.
    torch.distributed does not know the group, so a save can finish after `destroy_process_group`.
    """

    def __init__(self, timeout: float = 1800) -> None:
        self.rank, self.count = 0, 1
        if dist.is_initialized():
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._group: Any = None
        if self.count > 1:
            store = private_torch.default_store()
            self._group = dist.ProcessGroupGloo(
                dist.PrefixStore(f"shardbench-{next(_group_numbers)}", store),
                self.rank,
                self.count,
                timedelta(seconds=timeout),
            )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. The values travel as JSON."""
        if self._group is None:
            return [value]
        encoded = torch.frombuffer(bytearray(json_values.dumps(value)), dtype=torch.uint8)
        # An all-gather takes tensors of one size, so each is padded to the longest.
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(encoded)]))]
        padded = torch.nn.functional.pad(encoded, (0, max(sizes) - len(encoded)))
        values = []
        for received, size in zip(self._all_gather(padded), sizes, strict=True):
            values.append(json_values.loads(received[:size].numpy().tobytes()))
        return values

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.count)]
        try:
            self._group.allgather([gathered], [tensor]).wait()
        except RuntimeError as error:
            raise CheckpointError(f"a rank has died or does not answer: {error}") from None
        return gathered

    def all_reduce(self, tensor: torch.Tensor, ranks: Sequence[int]) -> None:
        """Replaces a tensor on the host by its sum over `ranks`. Only those call this."""
        first, *others = ranks
        if self.rank != first:
            self._group.send([tensor], first, 0).wait()
            self._group.recv([tensor], first, 0).wait()
            return
        for other in others:
            theirs = torch.empty_like(tensor)
            self._group.recv([theirs], other, 0).wait()
            tensor += theirs
        for other in others:
            self._group.send([tensor], other, 0).wait()

    def send_to_first(self, tensor: torch.Tensor, sender: int) -> None:
        """Copies a tensor on the host into rank 0's. Only those two call this."""
        if self.rank == sender:
            self._group.send([tensor], 0, 0).wait()
        else:
            self._group.recv([tensor], sender, 0).wait()

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Returns each rank's result. If `work` fails on one, all raise the same error."""
        result, failure, cause = None, None, None
        try:
            result = work()
        except BaseException as error:  # whatever it is, the others must not wait for this rank
            cause = error
            message = str(error) if isinstance(error, CheckpointError | OSError) else repr(error)
            if self.count > 1:
                message = f"rank {self.rank}: {message}"
            failure = [isinstance(error, DamagedCheckpointError), message]
        outcomes: list[Any] = self.gather([result, failure])
        if isinstance(cause, KeyboardInterrupt):
            raise cause
        if failures := [failure for _, failure in outcomes if failure]:
            # Damage goes before other failures, since a load can then try an older checkpoint.
            is_damage, message = max(failures, key=lambda failure: failure[0])
            raise (DamagedCheckpointError if is_damage else CheckpointError)(message) from cause
        return [result for result, _ in outcomes]

    def run_on_first(self, work: Callable[[], T]) -> T:
        """Only rank 0 does the work. Every rank gets its result, or its error."""
        results: list[Any] = self.run_on_all(work if self.rank == 0 else lambda: None)
        result: T = results[0]
        return result

    def report_failure(self, error: Exception) -> None:
        """Takes the place of this rank's next `run_on_all` or `run_on_first`, and fails it."""
        is_damage = False
        self.gather([None, [is_damage, str(error)]])
