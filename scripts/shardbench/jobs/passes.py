"""Sets up `recompute: auto` and `offload`, and reads back what the timed passes really did."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist

from shardbench.engines.protocol import Engine
from shardbench.jobs.rank import Rank
from shardbench.models.network import Network
from shardbench.runs.tuned_passes import why_padding_stays
from shardbench.training.tuning import passes, patches
from shardbench.training.tuning.recompute import AutoRecompute


class PassMeter:
    def __init__(self, rank: Rank, engine: Engine) -> None:
        self._rank = rank
        self._recompute: AutoRecompute | None = None
        self._counts: list[Counter[str]] = []
        self._was_flat = False
        self._network = network = next(
            m for m in engine.network.modules() if isinstance(m, Network)
        )
        if rank.settings.recompute in ("auto", "offload"):
            self._recompute = AutoRecompute(network, list(network.blocks), all_blocks=True)
            self._recompute.token_ranks = rank.layout.context
            if rank.settings.recompute == "offload":
                self._recompute.keeps = "offload"
            if rank.settings.ranks > 1:  # a block that runs again may gather or all-reduce again
                self._recompute.groups = [dist.group.WORLD]
            patches.of(network).wrap_forward(network, self._pass)
        if not why_padding_stays(rank.settings):
            patches.of(network).wrap_forward(network.blocks[0], self._block)

    def _pass(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if self._recompute and torch.is_grad_enabled():
            self._counts.append(self._recompute.counts)
        return output

    def _block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The trial of a flat row runs without gradient.
        self._was_flat |= passes.current.row is not None and torch.is_grad_enabled()
        return forward(*args, **kwargs)

    def end_warmup(self) -> None:
        """The first pass recomputes all, to measure."""
        self._counts.clear()

    def report(self) -> None:
        rank = self._rank
        columns: dict[str, object] = {
            "unpadded": any(rank.gather(self._was_flat)),
            "fused_head": all(rank.gather(self._network.has_fused_its_head)),
        }
        if self._counts:
            for name in ("recomputed", "offloaded", "tiled", "kept_attention"):
                blocks = fmean(counts[name] for counts in self._counts)
                columns[f"{name}_share"] = blocks / len(self._network.blocks)
        rank.report("passes", columns)
