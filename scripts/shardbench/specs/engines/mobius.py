"""Our Mobius: a pipeline whose stages stream from host memory. See docs/mobius.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from shardbench.settings.common import Settings
from shardbench.settings.declaration import Job, setting
from shardbench.settings.values import spelled
from shardbench.specs import costs, memory, timing
from shardbench.specs.communication import Collective
from shardbench.specs.constants import FITTED
from shardbench.specs.engines.interface import EngineSpec, Row
from shardbench.specs.memory import LeastBytes, Machine
from shardbench.specs.split import Split
from shardbench.specs.work import Rates, Traffic, Work
from shardbench.training.mobius.budget import (
    HALF_UPDATE,
    MOST_STAGING_BYTES,
    USABLE_SHARE,
    WORKSPACE_BYTES,
)

_HOST_SPEED = {"full": 1, "compact": 26 / 12}
"""Of its update, against torch's. That of compact state is by the bytes moved, and not measured."""


class MobiusSettings(Settings):
    partition: Annotated[Literal["profiled", "uniform"], spelled()] = setting(
        "profiled", "how the model is cut into stages: profiled or uniform"
    )
    mapping: Annotated[Literal["cross", "sequential"], spelled()] = setting(
        "cross", "how stages are assigned to ranks: cross or sequential"
    )
    optimizer_state: Annotated[Literal["full", "compact"], spelled()] = setting(
        "full",
        "full, or [compact](mobius.md#compact-state): less memory, and not exact",
        searched=("full", "compact"),
        label=lambda value: "compact state" if value == "compact" else "",
        always_labelled=True,
    )

    @property
    def optimizer_bytes(self) -> float:
        """For each trained weight, beside the weight and its gradient."""
        if self.optimizer_state == "full":
            return costs.optimizer_bytes(self)
        return 2 if self.precision == "fp32" else 3

    @property
    def has_master(self) -> bool:
        return self.optimizer_state == "full" and self.precision != "fp32"


class _Shares(NamedTuple):
    streamed: float
    """Of the state, what lives on the host."""
    recomputed: float
    """Of the blocks."""


class MobiusSpec(EngineSpec[MobiusSettings]):
    name = "mobius"
    constructor = "shardbench.engines.mobius:MobiusEngine"
    settings = MobiusSettings
    colour = "#d55e00"
    splits_batch = False
    fits_itself = True
    resumes_on_other_ranks = True
    offers = ("dropout", "lora_rank")

    def complete(self, settings: MobiusSettings, given: Mapping[str, Any]) -> MobiusSettings:
        """It offloads to the host and recomputes what does not fit by itself, so asking for that
        makes no other run."""
        if settings.recompute == "auto":
            settings = settings.model_copy(update={"recompute": False})
        for name in ("offload_param", "offload_optimizer"):
            if given.get(name) == "cpu":
                settings = settings.model_copy(update={name: "none"})
        return settings

    def why_unsupported(self, job: Job, settings: MobiusSettings) -> str | None:
        shape, ranks = settings.model, settings.ranks
        if job == "rehearsal":
            return "mobius plans from what all its ranks measure, so one cannot be rehearsed alone"
        if settings.uses_nvme:
            return "mobius offloads to host memory only"
        if settings.recompute in ("selective", "offload"):
            return f"mobius recomputes whole stages, so it has no recompute: {settings.recompute}"
        states = settings.optimizer_spec.under_mobius
        if not states:
            return f"mobius has its own updates on the host, and none for {settings.optimizer}"
        is_compact = settings.optimizer_state == "compact"
        if is_compact and ("compact" not in states or settings.precision == "fp16"):
            return "optimizer_state: compact needs the optimizer adamw, and bf16 or fp32"
        if shape.hf and shape.hf.has_encoder:
            return "the engine mobius cannot split a model with an encoder and a decoder"
        if ranks > shape.layers + 2:
            return (
                f"{shape.layers} layers, the embedding and the head are too few for {ranks} ranks"
            )
        return None

    def is_exact(self, settings: MobiusSettings) -> bool:
        return settings.optimizer_state == "full"

    def needs_one_shape(self, settings: MobiusSettings) -> bool:
        return False

    def reword(self, label: str) -> str:
        return label.replace("not recomputed", "recomputed as needed")

    def state_bytes(self, parameters: int, settings: MobiusSettings) -> int:
        spared = costs.optimizer_bytes(settings) - settings.optimizer_bytes
        spared *= min(parameters, costs.trained_parameters(settings))
        # If nothing had to stream.
        return memory.state_bytes(parameters, settings, stage=3) - int(spared) // settings.ranks

    def device_bytes(self, settings: MobiusSettings, machine: Machine) -> int:
        head = memory.pass_bytes(settings, machine) - memory.saved_by_blocks(settings, machine)
        wanted = _resident_bytes(settings) + _saved_bytes(settings, machine) + head
        available = _available_bytes(settings, machine)
        return int(wanted if available is None else min(wanted, available))

    def leanest_device_bytes(self, settings: MobiusSettings, machine: Machine) -> int:
        """The other micro-batches' inputs then wait on the host."""
        alone = settings.model_copy(update={"accumulation": 1, "nodes": 1, "ranks_per_node": 1})
        return int(_working_bytes(alone, machine) + WORKSPACE_BYTES + MOST_STAGING_BYTES)

    def host_bytes(self, settings: MobiusSettings, machine: Machine) -> float:
        """At most: its profile may show that activations are the better use of the device."""
        state = _host_state_bytes(settings)
        # In bf16 the weight is half of its master, which leaves two bytes for the gradient.
        if not (settings.has_master and settings.precision == "bf16"):
            gradients = costs.weight_bytes(settings) * costs.trained_parameters(settings)
            state += gradients / settings.ranks
        streamed = _uses_of_spare_memory(settings, machine)[-1].streamed
        if machine.device == "cuda" and _available_bytes(settings, machine) is None:
            streamed = 1  # a GPU of unknown size may hold none of it
        process = memory.process_bytes(machine, self.device_bytes(settings, machine))
        return process + state * streamed

    def least_bytes(self, settings: MobiusSettings, machine: Machine) -> LeastBytes:
        size = 0 if machine.device == "cpu" else machine.usable_device_bytes(settings)
        if size is None:  # the device may hold everything
            return LeastBytes(0, 0)
        on_host = max(0, 1 - size / _resident_bytes(settings))
        return LeastBytes(0, int(settings.ranks_per_node * on_host * _host_state_bytes(settings)))

    def traffic(self, settings: MobiusSettings, machine: Machine) -> Traffic:
        return _traffic(settings, _uses_of_spare_memory(settings, machine)[0].streamed)

    def step_seconds(self, settings: MobiusSettings, rates: Rates) -> float | None:
        """The engine spends spare device memory on resident layers or on saved activations."""
        uses = _uses_of_spare_memory(settings, rates.machine)
        times = [_step_seconds(settings, rates, *shares) for shares in uses]
        return min((seconds for seconds in times if seconds), default=None)

    def remedies(self, row: Row) -> dict[str, str]:
        more = "a larger `global_batch`, or a higher `device_memory_limit`"
        update = more
        if row["optimizer_state"] != "compact":
            update += ", or `optimizer_state: compact`, which is not exact"
        return {"host optimizer": update, "copies": more, "network": "a larger `global_batch`"}

    def own_training(self, row: Row, ds_config: Path) -> list[str]:
        lines = ["from shardbench.mobius import Mobius  # docs/mobius.md shows the loop"]
        if row["optimizer_state"] == "compact":
            lines.append('# Give it optimizer_state="compact".')
        return lines


def _traffic(settings: MobiusSettings, streamed_share: float) -> Traffic:
    # At most, with a stage for each layer.
    sends = 2 * settings.micro_batches * settings.model.layers / settings.ranks
    hidden = Collective("send", memory.usual_hidden_bytes(settings), settings.ranks, 1, sends)
    weights = costs.parameters_of(settings) * costs.weight_bytes(settings) / settings.ranks
    streamed = weights * streamed_share
    # The weights come for each of the two passes, and their gradients leave once.
    gradients = streamed * (costs.trained_parameters(settings) / costs.parameters_of(settings))
    return Traffic(within=[hidden], to_device=2 * streamed, to_host=gradients)


def _uses_of_spare_memory(settings: MobiusSettings, machine: Machine) -> list[_Shares]:
    """With the state first, and with the activations first."""
    available = _available_bytes(settings, machine)
    if available is None:
        return [_Shares(0, 0)]
    spare = max(0, available - _working_bytes(settings, machine))
    saved, resident = _saved_bytes(settings, machine), _resident_bytes(settings)

    def left_over(size: float, room: float) -> float:
        return 1 - max(0.0, min(1.0, room / size))

    return [
        _Shares(left_over(resident, spare), left_over(saved, spare - resident)),
        _Shares(left_over(resident, spare - saved), left_over(saved, spare)),
    ]


def _step_seconds(
    settings: MobiusSettings, rates: Rates, streamed: float, recomputed: float
) -> float | None:
    share = 1 / settings.ranks
    work = Work(
        traffic=_traffic(settings, streamed),
        passes=settings.micro_batches,
        updated_share=share,
        host_update_rate=FITTED.mobius_adam_rate * _HOST_SPEED[settings.optimizer_state],
        splits=[Split(stages=settings.ranks, blocks=share, table=share, head=share)],
        recomputed_share=recomputed,
        bubble=(settings.ranks - 1) / settings.micro_batches,
    )
    if rates.machine.device == "cpu":
        return timing.step_seconds(settings, rates, work)
    on_device = timing.pass_seconds(settings, rates, work)
    link = timing.link_seconds(rates, work.traffic)
    if on_device is None or link is None:
        return None
    on_device += timing.device_update_seconds(settings, rates, work) * (1 - streamed)
    on_host = timing.host_update_seconds(settings, rates, work) * streamed
    if settings.clip:
        # The host's updates must then wait for the norm of the gradients.
        backward = on_device * 3 / 4  # with the recomputation
        if settings.optimizer_state == "full" and settings.optimizer_spec.is_adam:
            with_late_moments = min(on_host, backward / HALF_UPDATE)
            on_host -= (1 - HALF_UPDATE) * with_late_moments
        on_host += backward
    return max(on_device, link, on_host)  # all three work at once


def _available_bytes(settings: MobiusSettings, machine: Machine) -> float | None:
    size = machine.usable_device_bytes(settings)
    if size is None:
        return None
    return USABLE_SHARE * size - WORKSPACE_BYTES - MOST_STAGING_BYTES


def _host_state_bytes(settings: MobiusSettings) -> float:
    """A rank's weights and optimizer state, if they all live on the host."""
    weights = costs.weight_bytes(settings) * costs.parameters_of(settings)
    state = settings.optimizer_bytes * costs.trained_parameters(settings)
    return (weights + state) / settings.ranks


def _resident_bytes(settings: MobiusSettings) -> float:
    """A rank's state, if it all stays on the device. Weights with a master take no more."""
    cast = costs.weight_bytes(settings) * costs.trained_parameters(settings) * settings.has_master
    return _host_state_bytes(settings) - cast / settings.ranks


def _working_bytes(settings: MobiusSettings, machine: Machine) -> float:
    """With every block recomputed: one pass, the other micro-batches' inputs, and the weights and
    gradients of two layers."""
    lean = settings.model_copy(update={"recompute": True})
    inputs = (settings.micro_batches - 1) * memory.saved_by_blocks(lean, machine) / settings.ranks
    weights = 4 * costs.weight_bytes(settings) * costs.largest_parameter(settings.model)
    return memory.pass_bytes(lean, machine) + inputs + weights


def _saved_bytes(settings: MobiusSettings, machine: Machine) -> float:
    """The activations and gradients that would spare it all recomputation.

    A lone rank would then have one stage, which ends a micro-batch before it starts the next.
    """
    in_flight = settings.micro_batches if settings.ranks > 1 else 1
    gradients = costs.weight_bytes(settings) * costs.trained_parameters(settings)
    return (in_flight * memory.saved_by_blocks(settings, machine) + gradients) / settings.ranks


SPEC = MobiusSpec()
