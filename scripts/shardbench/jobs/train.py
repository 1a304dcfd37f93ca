"""The train job, and the training loop that the checkpoint and resume jobs use too."""

from collections.abc import Callable

import torch

from shardbench.engines.construction import create_engine
from shardbench.engines.protocol import Engine, Setup
from shardbench.jobs import attention, memory_meter
from shardbench.jobs.evaluate import evaluate
from shardbench.jobs.feed import Feed
from shardbench.jobs.lr_schedules import learning_rate
from shardbench.jobs.network_meter import NetworkMeter
from shardbench.jobs.passes import PassMeter
from shardbench.jobs.profiling import report_profile
from shardbench.jobs.rank import Rank
from shardbench.jobs.restart import Restarts
from shardbench.jobs.save_model import save_model
from shardbench.jobs.steplog import StepLog, report_overhead
from shardbench.models import fp8
from shardbench.models.factory import compiles
from shardbench.records.provenance import filesystem
from shardbench.system import disk, energy_meter
from shardbench.training.internals import private_compiler
from shardbench.training.step import Mark, Update
from shardbench.training.tuning.experts import routing


def main(rank: Rank) -> None:
    # Set up the model, the optimizer, the data and the log.
    trainer = TrainingLoop(rank)

    # Train. A run that can restart goes on from its last save, if it has one.
    if rank.run.can_restart:
        restarts = Restarts(rank, trainer.engine, trainer.log)
        trainer.done = restarts.resume()
        trainer.train(restarts.should_save, restarts.save)
    else:
        trainer.train()
    trainer.finish()

    # Evaluate.
    if rank.run.eval_corpus:
        trainer.log.rows += evaluate(rank, trainer.engine)
        trainer.log.write()

    if rank.settings.save_model:
        save_model(rank, trainer.engine)

    # These measurements take further steps, which change the weights, so they come last.
    if rank.settings.overhead_steps:
        report_overhead(rank, trainer.step, trainer.measured_step)
    if rank.settings.steps:
        report_profile(rank, trainer.step, trainer.last_step_seconds)
        with attention.kernel_reported(rank, trainer.engine):
            memory_meter.report_kinds(rank, trainer.engine, trainer.step)


class TrainingLoop:
    def __init__(self, rank: Rank, saves: bool = False) -> None:
        assert rank.run.corpus is not None
        self.rank = rank
        self.done = 0
        """Steps so far, which decide the next samples and learning rate."""
        self._feed = Feed(rank, rank.run.corpus)
        self.engine = start_engine(rank, self._feed, saves)
        self._pass_meter = PassMeter(rank, self.engine)
        self._loads = routing.Loads(rank.device)
        self.log = StepLog(rank)
        self._network_meter = NetworkMeter(rank)
        # In the other jobs, the power would include their saves.
        gpu = None
        if rank.run.job in ("train", "rehearsal") and rank.device.type == "cuda":
            gpu = energy_meter.handle_of(torch.cuda.get_device_properties(rank.device).uuid)
        self._energy_meter = energy_meter.EnergyMeter(gpu)
        self._compiled_in_first_step: int | None = None
        self._peaks_in_warmup: dict[str, int] | None = None
        if not rank.continues:  # otherwise the checkpoint brings the random state
            # Ranks that share their samples must drop the same of the hidden states.
            stream = rank.index // rank.layout.sharing
            torch.manual_seed(rank.settings.seed * rank.settings.ranks + stream)

    def train(
        self,
        should_save: Callable[[int], bool] = lambda _: False,
        save: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Runs the steps that are left. Both callbacks get the number of steps done.

        The clock runs from each `log.start()` to the next `log.pause()`.
        """
        log = self.log
        log.start()
        while self.done < self.rank.settings.steps:
            # Once warm-up is over, begin to count network traffic, off the clock.
            if self._network_meter.enabled and self.done == log.last_warmup_step:
                log.pause()
                self._network_meter.start(self.done)
                log.start()
            if self.done >= log.last_warmup_step:
                self._energy_meter.start()
                if self._peaks_in_warmup is None:
                    self._peaks_in_warmup = memory_meter.end_warmup(self.rank)
                    self._pass_meter.end_warmup()
                    self._loads.totals.zero_()

            # Fetch the data, run forward, backward and the optimizer, and log the step.
            self.measured_step(log)

            # Whatever is compiled after the first step counts as a recompilation.
            if self._compiled_in_first_step is None:
                self._compiled_in_first_step = private_compiler.compilations()

            # Save, off the clock.
            if should_save(self.done):
                log.pause()
                save(self.done)
                log.start()

    def measured_step(self, log: StepLog) -> None:
        """One step, with each of its phases timed, as a row of `log`."""
        saving = log.overlaps_a_save()
        update = self.step(log.mark)
        log.end_step(self.done, update, saving, self._feed.shuffled_tokens(self.done - 1))

    def step(self, mark: Mark) -> Update:
        """One optimizer update. `mark` is called at the end of each phase."""
        lr = learning_rate(self.rank.settings, self.done)
        step = self._feed.shuffled(self.done)
        self.done += 1
        mark("data")
        # The engine marks the forward, backward and optimizer phases.
        return self.engine.train_step(step, lr, mark)

    @property
    def last_step_seconds(self) -> float:
        """0 if a restart left no step for this process."""
        seconds = [row["seconds"] for row in self.log.rows if row["phase"] == "train"]
        return float(seconds[-1]) if seconds else 0.0

    def finish(self) -> None:
        """Writes the table of steps, and reports what was measured over all of training."""
        self.log.pause()  # waits for the last step
        self.rank.report(
            "energy", energy_meter.columns(self.rank.gather(self._energy_meter.stop()))
        )
        self._network_meter.report(self.done)
        self.log.write()
        memory_meter.report_peaks(self.rank, in_warmup=self._peaks_in_warmup)
        self._report_swap()
        self._report_tuning()
        if self._compiled_in_first_step is not None:  # this process has taken a step
            self._pass_meter.report()
        if self.done:
            self.rank.report("findings", self.engine.findings(self.rank.folder.path))

    def _report_swap(self) -> None:
        rank = self.rank
        if not rank.settings.uses_nvme:
            return
        folder = rank.folder.scratch(rank.settings.nvme_dir, "swap")
        own_bytes = sum(map(disk.size, folder.rglob(f"rank{rank.index}")))
        columns: dict[str, object] = {"nvme_bytes": sum(rank.gather(own_bytes))}
        if rank.run.job == "train":  # in the other jobs this column describes checkpoint_dir
            columns["filesystem"] = filesystem(folder)
        rank.report("swap", columns)

    def _report_tuning(self) -> None:
        rank = self.rank
        reasons: dict[str, str] = {}
        for reasons_of_rank in rank.gather(self.engine.fallbacks.reasons):
            reasons.update(reasons_of_rank)
        not_tuned = "; ".join(f"{part}: {why}" for part, why in reasons.items())
        columns: dict[str, object] = {"not_tuned": not_tuned or None}
        if compiles(rank.settings, rank.device) and self._compiled_in_first_step is not None:
            recompilations = private_compiler.compilations() - self._compiled_in_first_step
            columns["graph_breaks"] = max(rank.gather(private_compiler.graph_breaks()))
            columns["recompilations"] = max(rank.gather(recompilations))
        if_all_were_busiest, rows = map(
            sum, zip(*rank.gather(self._loads.totals.tolist()), strict=True)
        )
        columns["expert_imbalance"] = if_all_were_busiest / rows if rows else None
        rank.report("tuning", columns)


def start_engine(rank: Rank, feed: Feed, saves: bool = False) -> Engine:
    """Builds the engine, and fails the run unless it does what the settings say."""
    settings = rank.settings
    swap_folder = rank.folder.scratch(settings.nvme_dir, "swap")
    if settings.uses_nvme:
        disk.prepare(swap_folder, 0, "nvme_dir")
    why_not_packed = rank.folder.why_not_packed()
    packs = rank.run.packs_records and not why_not_packed
    engine = create_engine(Setup(settings, rank.device, swap_folder, feed.example(), packs, saves))
    if why_not_packed:
        engine.fallbacks.add("packing", f"each sample holds one record, since {why_not_packed}")
    in_force = engine.in_force()
    if fp8.is_used(engine.network) and in_force["precision"] == "bf16":
        in_force["precision"] = "fp8"
    if rank.is_rehearsed:  # these are sums over ranks, of which the others are stand-ins
        del in_force["parameters"], in_force["trained_parameters"]
    rank.require_in_force(in_force)
    if not rank.continues:
        rank.report("engine", in_force | {"compile": compiles(settings, rank.device)})
    return engine
