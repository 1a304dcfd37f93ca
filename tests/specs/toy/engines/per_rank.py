"""A toy writer: each rank saves all that it holds in a file of its own."""

import torch
import torch.distributed as dist

from shardbench.training.checkpointing import randomness
from shardbench.writers.writer import Writer


class PerRankWriter(Writer):
    def __init__(self, engine, _settings):
        self._source = engine.source()

    def save(self, folder, extra):
        source = self._source
        units = [(unit.master, unit.optimizer.state[unit.master]) for unit in source.units()]
        saved = units, source.header(), randomness.capture(source.device), extra
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(saved, folder / f"{dist.get_rank()}.pt")

    @torch.no_grad()
    def load(self, folder):
        source = self._source
        path = folder / f"{dist.get_rank()}.pt"
        saved, header, random, extra = torch.load(path, weights_only=False)
        for units in source.units_to_fill():
            for unit, (master, state) in zip(units, saved, strict=True):
                unit.master.copy_(master)
                unit.optimizer.state[unit.master] = state
        source.restore(header)
        randomness.restore([random], 0, source.device)
        return extra

    def in_force(self):
        return {"writer": "per_rank", "writer_io": "buffered"}
