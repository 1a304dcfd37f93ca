"""Mobius' training step, and the planning and allocation that come before it.

As in ZeRO-Offload, the master weights and the optimizer's state live on the host, which
updates them. Here the weights live there too, and ranks form a pipeline instead of splitting the
batch. The layers are cut into stages, usually more than there are ranks, and stage n belongs to the
n-th rank, round-robin. In a step:

1. Forward (passes.py). Each stage is uploaded, runs all micro-batches and is freed, while the
   weights of later stages are prefetched. One such stay on the device is called a visit.
2. Backward (passes.py). Each stage comes again, recomputes its activations and backpropagates.
3. Update (gradients.py). A stage's gradients go to the host as soon as its backward visit ends.
   Threads there (background.py) update it while the backward pass and the next forward pass go on.

Weights move as slabs, each a layer's parameters in one flat vector (slabs.py), over the link
between host and device (link.py). If device memory is left over, the first layers are resident:
they stay on the device with their optimizer state. The last layers may keep their activations.
"""

import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardbench.system.errors import RunError
from shardbench.system.files import write_text
from shardbench.training.checkpointing import state
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.contract import replay
from shardbench.training.contract.chain import Buffer, Chain, MicroBatch, move_buffers
from shardbench.training.internals.private_torch import tree_leaves
from shardbench.training.mobius import planning, schedule, slabs
from shardbench.training.mobius.background import Background
from shardbench.training.mobius.gradients import Gradients
from shardbench.training.mobius.link import Link
from shardbench.training.mobius.passes import Passes
from shardbench.training.mobius.profile import Profiler
from shardbench.training.mobius.slabs import Slab, Values
from shardbench.training.mobius.updates import Overrides, SlabOptimizer
from shardbench.training.optim.clipping import LossScale
from shardbench.training.step import Mark, Update


class StreamingTrainer:
    def __init__(
        self,
        chain: Chain,
        example: Sequence[Any],
        *,
        values: Values,
        optimizer: SlabOptimizer,
        dtype: torch.dtype,
        device: torch.device,
        clip: float,
        memory_limit: int | None,
        uniform: bool = False,
        cross: bool = True,
        may_keep: bool = True,
        variant: str = "",
        overrides: Mapping[Tensor, Overrides] | None = None,
        value_taken: Callable[[nn.Parameter], None] = lambda _: None,
    ) -> None:
        """`example` is a step's micro-batches. `values` gives a parameter's starting value, until
        `value_taken` is called for it.

        `planning.make` explains `uniform`, `cross` and `may_keep`.
        `variant` goes into the key under which profiles are cached.
        """
        self.optimizer, self.peers, self.link = optimizer, Peers(), Link(device)
        self.scale = LossScale(dtype)
        self.chain, layers = chain, chain.layers
        # They stay on the device through the planning, which so leaves room for their masks.
        micro_batches = [chain.prepare(batch) for batch in example]
        largest = max(micro_batches, key=lambda batch: batch.size)
        # One with images, say, may have fewer tokens and yet need more before the blocks.
        fullest = max(
            [largest, *micro_batches], key=lambda batch: sum(map(math.prod, _shapes(batch)))
        )
        self._example_shapes = _shapes(largest)
        if len(layers) < self.peers.count:
            raise RunError(
                "unsupported", f"{len(layers)} layers are too few for {self.peers.count} ranks"
            )
        self.groups = groups = slabs.groups(layers, overrides or {})
        to_profile = [largest] if fullest is largest else [largest, fullest]
        profiler = Profiler(values, dtype, device, optimizer)
        self.layout = layout = planning.make(
            groups,
            dtype,
            device,
            self.peers,
            optimizer,
            lambda: profiler.profile(chain, groups, to_profile, variant, self.peers),
            micro_batches=len(example),
            memory_limit=memory_limit,
            waits_for_norm=bool(clip) or self.scale.dynamic,
            uniform=uniform,
            cross=cross,
            may_keep=may_keep,
        )

        own_stages = set()
        self.own_buffers: list[Buffer] = []
        """Those that this rank's layers may update."""
        for stage, numbers in enumerate(layout.stages):
            if layout.rank_of(stage) == self.peers.rank:
                own_stages.add(stage)
                for number in numbers:
                    move_buffers(layers[number], device)
                    self.own_buffers += chain.buffers(number)

        # A slab for each group that this rank's stages use, if the host can hold them.
        held = []
        needed = sum(map(layout.offloaded_input_bytes, own_stages))
        for group in groups:
            stages = sorted(own_stages.intersection(layout.stages_of(group)))
            if not stages:
                continue
            resident = not group.is_tied and group.layers[0] < layout.plan.resident
            held.append((group, stages, resident))
            per_weight = dtype.itemsize
            if group.trained:  # the state, and a gradient for each stage
                per_weight += optimizer.state_bytes(dtype) + dtype.itemsize * len(stages)
            if not resident or device.type == "cpu":
                needed += group.size * per_weight
        planning.require_host_memory(needed, self.peers, groups, optimizer.is_compact)
        self.slabs: list[Slab] = []
        for group, stages, resident in held:
            slab = Slab(group, values, dtype, self.link, resident, optimizer)
            for parameter in group.parameters:
                value_taken(parameter)
            if group.trained and not resident:
                slab.host_gradients = {stage: slab.zeros_like(slab.weights) for stage in stages}
            self.slabs.append(slab)
        if self.peers.count > 1:  # NCCL needs all ranks in a communicator's first call
            dist.all_reduce(torch.zeros((), device=device))

        self.failure: str | None = None
        """Why the weights are no longer those of any step, after an error in one."""
        self._passes = Passes(chain, layout, self.slabs, self.link, self.peers.rank)
        self._background = Background(self.link, optimizer, dtype, layout.share, layout.staging)
        self.gradients = Gradients(
            layout, self.peers, optimizer, self.link, self._background, self.scale, clip
        )

    def step(
        self, batches: Sequence[Any], lr: float, mark: Mark, weights: Sequence[float] | None = None
    ) -> Update:
        """One optimizer step. The host's updates may still be running when it returns.

        The loss is the sum of the micro-batches' losses times their `weights`, or else their mean.
        """
        self.require_intact_weights()
        batches = self._prepare(batches)
        loss_scale = self.scale.value
        if weights is None:
            scaled = [loss_scale / len(batches)] * len(batches)
        else:
            scaled = [loss_scale * weight for weight in weights]
        self.link.begin_record(remember=True)
        self.gradients.begin_step(lr)
        for slab in self.slabs:
            slab.has_gradient = [False] * len(slab.has_gradient)

        try:
            # Autograd's own thread would have to be woken, and waited for, in every visit.
            with torch.autograd.set_multithreading_enabled(False), torch.enable_grad():
                losses = self._passes.train(batches, scaled, self.gradients.stage_done, mark)
            applied = self.gradients.end_step()
        except BaseException as error:
            # Another rank may have gone on, and updated its own layers.
            if self.gradients.updates_started or self.peers.count > 1:
                self.failure = f"a step raised {error!r} after its updates could begin"
            for slab in self.slabs:
                slab.clear_gradients()
            if self.peers.count == 1:  # otherwise the device may be waiting for another rank
                self.synchronize()
            raise

        # Only the rank with the last layer has losses. The sum gives the step's to all.
        loss = torch.zeros((), device=self.link.device)
        if losses and weights is None:
            loss = torch.stack(losses).float().mean()
        elif losses and weights:
            for own, weight in zip(losses, weights, strict=True):
                if weight:  # otherwise it may be a mean over no tokens
                    loss += weight * own.float().mean()
        if self.peers.count > 1:
            dist.all_reduce(loss)
        mark("optimizer")
        return Update(loss=loss, lr=lr, skipped=not applied, loss_scale=loss_scale)

    def require_intact_weights(self) -> None:
        if self.failure:
            remedy = "Load a checkpoint" if self.peers.count == 1 else "Start all ranks again"
            raise RuntimeError(f"the weights may be partly changed: {self.failure}. {remedy}")

    def evaluate(self, batches: Sequence[Any]) -> list[Tensor]:
        """Returns the last layer's output for each micro-batch, on every rank."""
        self.link.begin_record(remember=False)
        with replay.in_mode(self.chain.model, training=False):
            results = self._passes.evaluate(self._prepare(batches))
        if self.peers.count > 1:
            owner = self.layout.rank_of(len(self.layout.stages) - 1)
            results = [result.to(self.link.device) for result in self.peers.gather(results)[owner]]
        return results

    def tensors_outside_layers(self) -> dict[str, Tensor]:
        """The model's weights that no layer uses, such as a vision tower's, and its own buffers."""
        model, layers = self.chain.model, nn.ModuleList(self.chain.layers)
        inside: set[Tensor] = set(layers.parameters())
        for number in range(len(layers)):
            inside.update(buffer.tensor for buffer in self.chain.buffers(number))
        tensors = dict(model.named_parameters()) | state.persistent_buffers(model)
        return {name: tensor for name, tensor in tensors.items() if tensor not in inside}

    def own_persistent_buffers(self) -> dict[str, Tensor]:
        """Only the rank that runs a layer updates its buffers."""
        own = {buffer.tensor for buffer in self.own_buffers}
        buffers = state.persistent_buffers(self.chain.model)
        return {name: buffer for name, buffer in buffers.items() if buffer in own}

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Every rank calls this, and gets the values of the others' buffers."""
        if self.peers.count == 1:
            return
        buffers = state.persistent_buffers(self.chain.model)
        own = {name: buffer.cpu() for name, buffer in self.own_persistent_buffers().items()}
        for of_rank in self.peers.gather(own):
            for name, value in of_rank.items():
                buffers[name].copy_(value)

    def synchronize(self) -> None:
        """Waits for all updates, and drops the prefetched weights, which a load would outdate."""
        for slab in self.slabs:
            slab.wait_for_update()
            slab.release()
        self.link.host_waits(self.link.now())

    def traffic(self, last: int) -> dict[str, Any]:
        """Medians of the `last` steps at most: all ranks' bytes, and the longest stall."""
        self.synchronize()
        link, steps = self.link, list(self.link.steps)[-last:]
        stalls = []
        for record in steps:
            spans = [span for span in record.spans if span.lane == "stall"]
            stalls.append(sum(link.seconds(span.end) - link.seconds(span.start) for span in spans))
        medians = [
            statistics.median(record.bytes["upload"] for record in steps),
            statistics.median(record.bytes["download"] for record in steps),
            statistics.median(stalls),
        ]
        uploaded, downloaded, stalled = zip(*self.peers.gather(medians), strict=True)
        return {
            "bytes_to_device": round(sum(uploaded)),
            "bytes_to_host": round(sum(downloaded)),
            "stalled_seconds": max(stalled),
            "predicted_step_seconds": schedule.step_seconds(self.layout.problem, self.layout.plan),
        }

    def write_timeline(self, path: Path) -> None:
        self.synchronize()
        events = []
        for rank_events in self.peers.gather(self.link.trace(self.peers.rank)):
            events += rank_events
        if self.peers.rank == 0:
            write_text(path, json.dumps({"traceEvents": events}))

    def close(self) -> None:
        self.synchronize()
        self._background.close()
        for slab in self.slabs:
            slab.close()

    def _prepare(self, batches: Sequence[Any]) -> list[MicroBatch]:
        prepared = [self.chain.prepare(batch) for batch in batches]
        expected = self._example_shapes
        for batch in prepared:
            # Without a hidden shape, ranks size the tensors that they receive from the example's.
            if self.peers.count > 1 and not batch.hidden_shape and _shapes(batch) != expected:
                raise ValueError(
                    f"on several ranks every micro-batch must have the shapes {expected}"
                )
        return prepared


def _shapes(batch: MicroBatch) -> list[torch.Size]:
    values = tree_leaves([batch.inputs, batch.arguments[-1]])
    return [value.shape for value in values if isinstance(value, Tensor)]
