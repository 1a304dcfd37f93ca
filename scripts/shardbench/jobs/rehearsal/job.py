"""One rank's steps, as in a train job, and then one more whose collectives are recorded."""

import torch

from shardbench.jobs import attention, memory_meter
from shardbench.jobs.profiling import report_profile
from shardbench.jobs.rank import Rank
from shardbench.jobs.rehearsal import private_c10d
from shardbench.jobs.rehearsal.peers import Peers
from shardbench.jobs.rehearsal.timeline import Timeline
from shardbench.jobs.train import TrainingLoop
from shardbench.system.errors import RunError
from shardbench.training.optim.master import local


def main(rank: Rank) -> None:
    peers = Peers(rank.device)
    private_c10d.answer_with(peers)
    trainer = TrainingLoop(rank)
    peers.meet(trainer.engine.network)
    trainer.train()

    # It follows the timed steps at once, so that the host is as far ahead of the GPU as in those.
    peers.timeline = timeline = Timeline(rank.device)
    with timeline.tracing():
        trainer.step(lambda _: None)
    peers.timeline = None
    trainer.finish()
    rank.synchronize()
    rank.write_table("collectives", [row | {"rank": rank.index} for row in timeline.rows()])

    # Only a last stage has a loss to show that values have overflowed.
    with torch.no_grad():
        for weights in map(local, trainer.engine.held_tensors().model):
            if weights.numel() and not torch.stack(weights.aminmax()).isfinite().all():
                raise RunError("diverged", f"rank {rank.index}'s weights are no longer finite")

    if rank.settings.profile_steps:
        report_profile(rank, trainer.step, trainer.last_step_seconds)
    with attention.kernel_reported(rank, trainer.engine):
        memory_meter.report_kinds(rank, trainer.engine, trainer.step)
