"""The training loop."""

import statistics
from collections.abc import Callable, Mapping

from shardbench.checkpointing import disk
from shardbench.engines import registry
from shardbench.engines.protocol import Engine, Mark, Setup, Update
from shardbench.errors import RunError
from shardbench.experiment import costs
from shardbench.experiment.schedules import learning_rate
from shardbench.jobs import memory
from shardbench.jobs.evaluate import evaluate
from shardbench.jobs.feed import Feed
from shardbench.jobs.rank import Rank
from shardbench.jobs.steplog import StepLog
from shardbench.models.factory import compiles
from shardbench.records.provenance import filesystem

_OVERHEAD_ROUNDS = 4


def main(rank: Rank) -> None:
    trainer = Trainer(rank)
    trainer.train()
    if rank.run.eval_corpus:
        trainer.log.rows += evaluate(rank, trainer.engine)
        trainer.log.write()
    # These train on, so they come after the evaluation.
    if rank.settings.overhead_steps:
        trainer.measure_overhead()
    if rank.settings.steps:
        memory.report_kinds(rank, trainer.engine, trainer.step)


def start_engine(rank: Rank) -> Engine:
    """The engine, once it is known to do what the settings say."""
    settings = rank.settings
    swap_folder = rank.folder.scratch(settings.nvme_dir, "swap")
    if settings.uses_nvme:
        disk.prepare(swap_folder, 0, "nvme_dir")
    engine = registry.create(Setup(settings=settings, device=rank.device, swap_folder=swap_folder))
    asked = settings.columns(rank.run.job)
    asked["parameters"] = costs.parameters(settings.model, settings.task)
    in_force = engine.in_force()
    for name, actual in in_force.items():
        if name in asked and actual != asked[name]:
            raise RunError("failed", f"{name} should be {asked[name]}, but {actual} is in force")
    rank.report("engine", in_force | {"compile": compiles(settings, rank.device)})
    return engine


class Trainer:
    def __init__(self, rank: Rank) -> None:
        assert rank.run.corpus is not None
        self._rank = rank
        self._done = 0
        self.engine = start_engine(rank)
        self._feed = Feed(rank, rank.run.corpus, self.engine.splits_batch)
        self.log = StepLog(rank)

    def train(self, pauses: Mapping[int, Callable[[], None]] | None = None) -> None:
        """Runs every step. After a step in `pauses` its function runs, with the clock stopped."""
        log = self.log
        log.start()
        for step in range(1, self._rank.settings.steps + 1):
            self._measured_step(log)
            if pauses and step in pauses:
                log.pause()
                pauses[step]()
                log.start()
        log.write()
        memory.report_peaks(self._rank)
        self._report_swap()

    def _measured_step(self, log: StepLog) -> None:
        update = self.step(log.mark)
        log.end_step(self._done, update)

    def step(self, mark: Mark) -> Update:
        lr = learning_rate(self._rank.settings, self._done)
        batches = self._feed.shuffled(self._done)
        self._done += 1
        mark("data")
        return self.engine.train_step(batches, lr, mark)

    def measure_overhead(self) -> None:
        """Times blocks of further steps by the wall clock, with and without our instruments.

        The order is bare, measured, measured, bare and so on, so that drift favours neither.
        """
        rank, count = self._rank, self._rank.settings.overhead_steps

        def bare() -> None:
            for _ in range(count):
                self.step(lambda _: None)

        def measured() -> None:
            for _ in range(count):
                self._measured_step(log)
            log.pause()

        log = StepLog(rank)
        seconds: dict[object, list[float]] = {bare: [], measured: []}
        for loop in (bare, measured, measured, bare) * (_OVERHEAD_ROUNDS // 2):
            log.start()
            seconds[loop].append(rank.time(loop) / count)
        without, with_instruments = map(statistics.median, seconds.values())
        columns = {
            "bare_step_seconds": without,
            "measuring_overhead": with_instruments / without - 1,
        }
        rank.report("overhead", columns)

    def _report_swap(self) -> None:
        rank = self._rank
        if rank.settings.uses_nvme:
            folder = rank.folder.scratch(rank.settings.nvme_dir, "swap")
            own = sum(map(disk.size, folder.rglob(f"rank{rank.index}")))
            columns = {"nvme_bytes": sum(rank.gather(own))}
            where = {"filesystem": filesystem(folder)} if rank.run.job == "train" else {}
            rank.report("swap", {**columns, **where})
