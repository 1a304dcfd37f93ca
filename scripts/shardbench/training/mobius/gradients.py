"""Takes each stage's gradients to their update, as early as an exact result allows.

Usually that is right after the stage's backward visit. The update waits for the end of the step if
it needs the norm of all gradients, to clip or to detect an fp16 overflow, or if another stage
shares the weights and so adds to their gradient.

Waiting for the norm leaves the host idle during the backward pass, and the device idle after it.
So the plan may leave a stage's moments for later. The host first makes only the new weights, which
moves a third fewer bytes, and stores the moments during the next backward pass.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardbench.training.checkpointing.peers import Peers
from shardbench.training.mobius.background import Background
from shardbench.training.mobius.link import Event, Link
from shardbench.training.mobius.planning import StageLayout
from shardbench.training.mobius.slabs import Slab
from shardbench.training.mobius.updates import SlabOperands, SlabOptimizer, UpdateStep
from shardbench.training.optim.clipping import (
    LossScale,
    global_norm,
    gradient_factor,
    squared_norms,
)


class Gradients:
    def __init__(
        self,
        layout: StageLayout,
        peers: Peers,
        optimizer: SlabOptimizer,
        link: Link,
        background: Background,
        scale: LossScale,
        clip: float,
    ) -> None:
        self.before_update: list[Callable[[], None]] = []
        """Called in each step before its first update."""
        self._background = background
        self._layout, self._optimizer, self._link = layout, optimizer, link
        self._scale, self._clip = scale, clip
        self._peers = peers
        self.begin_step(0.0)

    def begin_step(self, lr: float) -> None:
        self._lr = lr
        self.updates_started = False
        """Whether this step has changed any weight, or is about to."""
        # Each event is the end of a gradient's download, or None for a resident slab.
        self._downloading: list[tuple[Tensor, Event]] = []  # keeps the device's copies alive
        self._deferred: dict[Slab, tuple[Tensor, Event]] = {}
        self._tied: dict[Slab, Event] = {}
        self._squared_norm = torch.zeros((), dtype=torch.float64, device=self._link.device)

    def stage_done(self, stage: int, gradients: dict[Slab, Tensor]) -> None:
        """Downloads the stage's gradients, and starts the updates that need not wait."""
        self._free_downloaded()
        link, waits_for_norm = self._link, self._layout.problem.waits_for_norm
        for slab, gradient in gradients.items():
            tied = len(self._layout.stages_of(slab.group)) > 1
            if waits_for_norm and not tied:
                self._squared_norm += squared_norms([gradient]).sum()

            if slab.resident:
                for_update, downloaded = gradient, None
            else:
                slab.wait_for_moments()  # they still read the last gradient
                for_update = slab.host_gradients[stage]
                downloaded = link.copy("download", slab.name, for_update, gradient, [link.now()])
                link.record.bytes["download"] += gradient.nbytes
                self._downloading.append((gradient, downloaded))

            if tied:
                self._tied[slab] = downloaded
            elif waits_for_norm:
                self._deferred[slab] = for_update, downloaded
            else:
                self._update(slab, for_update, downloaded, factor=1.0)

    def end_step(self) -> bool:
        """Starts the updates that had to wait. Returns False if the gradients overflowed."""
        self._free_downloaded()
        # Ranks must add up the tied gradients that they share in the same order.
        for slab in sorted(self._tied, key=lambda slab: slab.group.layers):
            self._deferred[slab] = self._sum_of_tied(slab), self._tied[slab]

        factor = 1.0  # clips the gradients, and undoes the loss scale
        if self._layout.problem.waits_for_norm:
            norm = global_norm(self._squared_norm).cpu()
            found = gradient_factor(norm, self._clip, self._scale)
            if found is None:
                self._deferred = {}
                return False
            factor = float(found)

        # The host's go first. They take longest, and it works while Python queues the device's.
        for slab in sorted(self._deferred, key=lambda slab: (slab.resident, slab.group.layers)):
            self._update(slab, *self._deferred.pop(slab), factor)
        return True

    def _free_downloaded(self) -> None:
        """Frees the previous stage's gradients, for device work that follows their download."""
        for _, downloaded in self._downloading:
            self._link.stream_waits(downloaded)
        self._downloading = []

    def _sum_of_tied(self, slab: Slab) -> Tensor:
        """Adds up the gradients of all stages that share the weights, on the host."""
        self._link.host_waits(self._tied[slab])
        total, *others = slab.host_gradients.values()
        for other in others:
            total += other
        # Not through a gloo group of these ranks: beside NCCL, the ranks outside it would wait for
        # ever in its creation, for a split of NCCL's communicator that its members never join.
        holders = self._layout.ranks_of(slab.group)
        self._peers.all_reduce(total, holders)
        uses = torch.tensor(slab.has_gradient, dtype=torch.int32)
        self._peers.all_reduce(uses, holders)
        slab.has_gradient = uses.bool().tolist()
        if self._layout.problem.waits_for_norm:
            # Every holder adds this, and the all-reduce must count it once.
            self._squared_norm += squared_norms([total]).item() / len(holders)
        return total

    def _update(self, slab: Slab, gradient: Tensor, downloaded: Event, factor: float) -> None:
        if not self.updates_started:
            for function in self.before_update:
                function()
            self.updates_started = True
        # A cast slab has no weights between visits, so the new ones are written over the gradient.
        weights = gradient if slab.is_cast else slab.weights
        state = self._optimizer.state[slab.master].values()
        of_slab = SlabOperands(gradient, weights, [slab.master, *state])
        own = slab.group.overrides
        stage = self._layout.stages_of(slab.group)[0]
        is_late = not slab.group.is_tied and stage in self._layout.late_moments
        updates, moments = [], []
        # There is one run, unless a step has left some of the parameters unused.
        for start, stop, number in slab.count_step():
            operands = of_slab.part(start, stop)
            step = UpdateStep(number, self._lr * own.lr_scale, factor, own.weight_decay)
            if slab.resident:
                self._optimizer.apply(operands, step)
                continue
            first, *second = self._background.submit(
                slab.group.layers[0], slab.name, downloaded, operands, step, is_late
            )
            updates.append(first)
            moments += second
        slab.pending_updates, slab.pending_moments = updates, moments
