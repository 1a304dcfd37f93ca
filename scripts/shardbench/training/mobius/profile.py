"""Measures each kind of layer, the link and the host's optimizer."""

import platform
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardbench.system import fingerprint, host
from shardbench.system.files import cached_json
from shardbench.training import saved_activations
from shardbench.training.checkpointing import pinned
from shardbench.training.checkpointing.peers import Peers
from shardbench.training.contract import replay
from shardbench.training.contract.chain import (
    Chain,
    MicroBatch,
    buffers_of,
    owned_buffers,
    owned_parameters,
)
from shardbench.training.internals import private_torch
from shardbench.training.mobius.link import Link
from shardbench.training.mobius.schedule import Layer
from shardbench.training.mobius.slabs import Group, Values
from shardbench.training.mobius.updates import SlabOptimizer, UpdateStep

_SAMPLE = {"cpu": 1 << 22, "cuda": 1 << 26}  # parameters; far more than a cache holds
_COPY_BYTES = 1 << 24


Outputs = list[tuple[list[int], str]]
"""The shape and type of each layer's output."""
Profile = tuple[list[Layer], Outputs, float]
"""The last is the link's bandwidth."""


class Profiler:
    def __init__(
        self, values: Values, dtype: torch.dtype, device: torch.device, optimizer: SlabOptimizer
    ) -> None:
        self._values, self._dtype, self._device, self._optimizer = values, dtype, device, optimizer
        self._on_gpu = device.type == "cuda"
        gpu = torch.cuda.get_device_name(device) if self._on_gpu else None
        cpu = [host.cpu_info("model name") or platform.machine(), torch.get_num_threads()]
        self._machine = [gpu, *cpu, torch.__version__, str(dtype), fingerprint.of_code("training")]

    def _cached(self, key: object, measure: Callable[[], object]) -> Any:
        """Cached on disk: timings vary, and a run that resumes must come to the same plan."""
        return cached_json("profiles", [self._machine, key], measure)

    def profile(
        self, chain: Chain, groups: list[Group], batches: list[MicroBatch], key: str, peers: Peers
    ) -> Profile:
        """Every rank calls this, and gets rank 0's, so that all find the same plan.

        A layer gets the larger of its figures for one or two `batches`. `key` names whatever else
        changes how the layers run, such as compilation.
        """
        hosts, optimizer = peers.gather(host.name()), self._optimizer
        profile: Any = None
        if peers.rank > 0:
            while peers.gather(False)[0]:  # only rank 0 looks into the cache
                self._measure_rates(peers)
        else:
            kind = [optimizer.algorithm, optimizer.is_compact, optimizer.has_kernel(self._dtype)]
            kind.append(max(map(hosts.count, hosts)))
            update_rate, bandwidth = self._cached(kind, partial(self._measure_rates, peers))
            peers.gather(False)
            # Only this rank profiles the layers, so it must not use up training's random numbers.
            with (
                replay.drawing_from(replay.random_state(self._device)),
                replay.keeping(buffers_of(chain.model)),
                torch.enable_grad(),
            ):
                found = [self._layers(chain, groups, own, update_rate, key) for own in batches]
            (first, outputs), (last, _) = found[0], found[-1]
            larger = [list(map(max, *pair)) for pair in zip(first, last, strict=True)]
            profile = larger, outputs, bandwidth
        layers, outputs, bandwidth = peers.gather(profile)[0]
        return [Layer(*layer) for layer in layers], outputs, bandwidth

    def _layers(
        self, chain: Chain, groups: list[Group], batch: MicroBatch, update_rate: float, variant: str
    ) -> tuple[list[Layer], Outputs]:
        """Layers that look alike are measured once."""
        optimizer, itemsize = self._optimizer, self._dtype.itemsize
        hidden = batch.inputs
        profiles, outputs = [], []
        for number, layer in enumerate(chain.layers):
            is_first = number == 0
            arguments = (hidden, *batch.arguments[number])
            tensors = [t for t in private_torch.tree_leaves(arguments) if isinstance(t, Tensor)]
            key = [
                variant,
                repr(layer),
                [[name, list(p.shape), p.requires_grad] for name, p in layer.named_parameters()],
                [[list(tensor.shape), str(tensor.dtype)] for tensor in tensors],
                is_first,
            ]
            measured = self._cached(key, partial(self._measure_layer, layer, arguments, is_first))
            # The cache has only the output's shape and type, so the next layer gets random values.
            shape, dtype = measured.pop("output")
            hidden = torch.randn(shape, device=self._device).to(getattr(torch, dtype))

            own = [group for group in groups if number in group.layers]
            trained_untied = sum(g.size for g in own if g.trained and not g.is_tied)
            updated = sum(g.size for g in own if g.trained and g.layers[0] == number)
            profiles.append(
                Layer(
                    weights=itemsize * sum(group.size for group in own),
                    shared=itemsize * sum(group.size for group in own if group.is_tied),
                    state=trained_untied * optimizer.state_bytes(self._dtype),
                    update=updated / update_rate,
                    output=hidden.nbytes,
                    cast=itemsize * trained_untied if optimizer.has_master(self._dtype) else 0,
                    frozen=itemsize * sum(group.size for group in own if not group.trained),
                    **measured,
                )
            )
            outputs.append((shape, dtype))
        return profiles, outputs

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _time(self, work: Callable[[], object]) -> float:
        """The mean of a few calls back to back, so that Python runs ahead as it does in a step."""
        times = 6 if self._on_gpu else 2
        self._synchronize()
        start = time.perf_counter()
        for _ in range(times):
            work()
        self._synchronize()
        return (time.perf_counter() - start) / times

    def _measure_layer(
        self, layer: nn.Module, arguments: Sequence[Any], is_first: bool
    ) -> dict[str, Any]:
        """Times both passes of the layer, and counts the memory that they take."""
        device = self._device
        # The layer's own parameters may be on the meta device, so it is called with these.
        stand_ins: dict[Tensor, Tensor] = {
            p: nn.Parameter(self._values(p).detach().to(device, self._dtype), p.requires_grad)
            for p in layer.parameters()
        }
        stand_ins |= {buffer: buffer.to(device, copy=True) for buffer in layer.buffers()}
        owned: dict[str, Tensor] = {**owned_parameters(layer), **owned_buffers(layer)}
        tensors = {name: stand_ins[tensor] for name, tensor in owned.items()}
        weight_addresses = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
        saved_bytes: dict[int, int] = {}  # by address, so that views of one storage count once
        output, changes_input = arguments[0], True

        def count_saved(tensor: Tensor) -> None:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weight_addresses:
                saved_bytes[storage.data_ptr()] = storage.nbytes()

        def forward() -> None:
            nonlocal output, changes_input
            output = arguments[0]  # which frees the last pass' activations
            inputs = arguments[0].detach().requires_grad_(not is_first)
            if changes_input:  # or may do so, in the first pass
                inputs = inputs.clone()
            writes = private_torch.writes_to(inputs)
            output = torch.func.functional_call(
                layer, tensors, (inputs, *arguments[1:]), tie_weights=False
            )
            changes_input = private_torch.writes_to(inputs) > writes
            if not isinstance(output, Tensor):
                raise TypeError(
                    f"a layer must return one tensor, and {type(layer).__name__} does not"
                )

        def both_passes() -> None:
            forward()
            if output.requires_grad:
                output.backward(torch.ones_like(output))

        both_passes()  # a warm-up, which compiles and allocates the gradients
        baseline = 0
        if self._on_gpu:
            baseline = torch.cuda.memory_allocated(device) - output.nbytes
            torch.cuda.reset_peak_memory_stats(device)
        with saved_activations.watched(count_saved):
            both_passes()
        activations = sum(saved_bytes.values())
        if self._on_gpu:
            temporaries = max(0, torch.cuda.max_memory_allocated(device) - baseline - activations)
        else:  # a CPU has no count of its peak, so take twice the largest saved tensor
            temporaries = 2 * max(saved_bytes.values(), default=0)

        forward_seconds = self._time(forward)
        both_seconds = self._time(both_passes)
        return {
            "forward": forward_seconds,
            "backward": max(0, both_seconds - forward_seconds),
            "activations": activations,
            "temporaries": temporaries,
            "changes_input": changes_input,
            "output": [list(output.shape), str(output.dtype).removeprefix("torch.")],
        }

    def _measure_rates(self, peers: Peers) -> list[float]:
        """The weights that the host updates in a second, and the link's bytes in each direction.

        All three run at once: they share the host's memory, and alone each is up to twice as fast.
        So do all ranks, since a node's GPUs share its memory and links, and the slowest counts.
        """
        if peers.rank == 0:
            peers.gather(True)  # which asks the others to join in
        optimizer, device, link = self._optimizer, self._device, Link(self._device)
        size, zeros = _SAMPLE[device.type], partial(pinned.zeros, device=device)
        operands = optimizer.blank(size, self._dtype, zeros)
        on_host = zeros(16 * size, torch.uint8)
        parts = on_host.split(_COPY_BYTES) * 2  # every byte crosses twice
        on_device = torch.empty(_COPY_BYTES, dtype=torch.uint8, device=device)
        update_seconds, upload_seconds = [], []
        for _ in range(3):
            peers.gather(None)  # so that all ranks start together
            with link.on_stream("download"):
                for part in reversed(parts):
                    part.copy_(on_device, non_blocking=True)
            with link.on_stream("upload"):
                start = link.now()
                for part in parts:
                    on_device.copy_(part, non_blocking=True)
                end = link.now()
            while True:  # at least once, and for as long as the uploads last
                began = time.perf_counter()
                optimizer.apply(operands, UpdateStep(number=1, lr=0.0, factor=1.0))
                update_seconds.append(time.perf_counter() - began)
                if link.has_passed(end):
                    break
            self._synchronize()
            upload_seconds.append(link.seconds(end) - link.seconds(start))
        for tensor in (on_host, *operands.inputs):
            pinned.release(tensor, device)
        update_rate = size / statistics.median(update_seconds)
        bandwidth = 2 * len(on_host) / statistics.median(upload_seconds)
        return [min(rates) for rates in zip(*peers.gather([update_rate, bandwidth]), strict=True)]
