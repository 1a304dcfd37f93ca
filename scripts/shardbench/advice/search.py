"""`shardbench search`: the configurations that fit a cluster, fastest first."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardbench.advice import search_space
from shardbench.advice.forecast import Forecast
from shardbench.advice.search_experiment import Question
from shardbench.analysis.labels import counted, number
from shardbench.experiment import describer
from shardbench.experiment.overlays import Overlay
from shardbench.experiment.plan import run_of
from shardbench.runs import footprint
from shardbench.runs.run import Run
from shardbench.settings.common import Settings
from shardbench.settings.layout import AXES
from shardbench.specs import costs
from shardbench.specs.architectures import model_label
from shardbench.specs.context import is_worth_trying
from shardbench.specs.engines import ENGINES
from shardbench.specs.layouts import why_it_does_not_divide
from shardbench.specs.memory import GIB
from shardbench.system.errors import InputError

# Predictions count tensors. These are allowances for the rest, and are not fitted.
_ALLOCATED_SHARE = 0.92  # the allocator leaves gaps
_CONTEXT_BYTES = GIB // 2  # CUDA's own
_COMMUNICATOR_BYTES = GIB // 2  # NCCL's buffers, for each axis that has a group
_HOST_SHARE = 0.9
USUAL_HOST_BYTES = 256 * GIB
"""For each GPU, where a node's memory is unknown."""

_USUAL_NODE = 8  # GPUs
_MOST_NODES = 512
_FEWEST_SHOWN = 3


class Candidate(NamedTuple):
    choices: Overlay
    """What the search has added to the given settings."""
    run: Run
    predicted: dict[str, Any]
    """As `Forecast.of` returns it."""

    @property
    def offloads(self) -> bool:
        settings = self.run.settings
        return settings.offloads != {"none"} or ENGINES[settings.engine].fits_itself


@dataclass
class Dropped:
    """What a search has left out."""

    unsupported: Counter[str] = field(default_factory=Counter)
    """By reason."""
    batch_units: set[int] = field(default_factory=set)
    """Of the layouts that do not divide the global batch, what it would have to divide by."""
    inexact: set[str] = field(default_factory=set)
    """Their ids."""
    too_large: list[tuple[float, str]] = field(default_factory=list)
    """For each, its need as a share of the room, and that in words."""


class Answer(NamedTuple):
    candidates: list[Candidate]
    """The fastest first."""
    dropped: Dropped
    notes: list[str]


def search(question: Question, forecast: Forecast, inexact: bool = False) -> Answer:
    """Raises an InputError that says what would fit, if nothing does."""
    try:
        return _Search(question, forecast, inexact).answer()
    finally:
        describer.stop()


def best_few(candidates: list[Candidate], count: int) -> list[Candidate]:
    """The fastest of each kind. Variants of one kind follow only where there are few kinds."""

    def kind(candidate: Candidate) -> object:
        engine = ENGINES[candidate.run.settings.engine]
        layout = engine.layout(candidate.run.settings)
        cuts = [layout.degree(axis) > 1 for axis in AXES if axis != "replica"]
        return engine.constructor, candidate.offloads, *cuts

    def variant(candidate: Candidate) -> object:
        choices = dict(candidate.choices, micro_batch=None)
        if choices.get("recompute") == "auto":  # which comes to the same as one of the others
            choices["recompute"] = True
        return tuple(choices.items())

    places: set[int] = set()
    for key, most in ((kind, count), (variant, min(count, _FEWEST_SHOWN))):
        first: dict[object, int] = {}
        for place, candidate in enumerate(candidates):
            first.setdefault(key(candidate), place)
        for place in first.values():
            if len(places) < most:
                places.add(place)
    return [candidates[place] for place in sorted(places)]


class _Search:
    def __init__(self, question: Question, forecast: Forecast, inexact: bool) -> None:
        self._question, self._given, self._forecast = question, question.given, forecast
        self._workload = question.workload()
        engine = ENGINES[self._workload.engine]
        self._inexact = inexact or not engine.is_exact(self._workload)  # as in fp8

    def answer(self) -> Answer:
        given, workload = self._given, self._workload
        machine = self._forecast.machine(workload)
        if not (machine.device_bytes if machine.device == "cuda" else machine.host_bytes):
            raise self._question.root.error(self._what_is_unknown())

        # Offload is for a model that needs it, or that fills a lone node unless it is recomputed.
        dropped, notes = Dropped(), []
        fitting = list(self._fitting(given, dropped, offloaded=False))
        needs_offload = not fitting
        is_tight = workload.nodes == 1 and all(run.settings.recompute for _, run in fitting)
        if needs_offload or is_tight:
            # Most offloads go only with some settings, which is never why nothing runs.
            fitting += self._fitting(given, replace(dropped, unsupported=Counter()), offloaded=True)
        if not fitting:
            raise InputError(self._why_nothing_fits(dropped))
        if needs_offload and (larger := self._smallest_cluster(may_offload=False)):
            notes.append(f"Here it fits only by offloading. Without that it needs {larger}.")
        if dropped.batch_units and given["global_batch"] > workload.ranks:
            nearest = _nearest_multiple(given["global_batch"], dropped.batch_units)
            notes.append(
                f"global_batch {given['global_batch']} rules out the layouts that do not divide "
                f"it. {nearest} suits them all."
            )

        if (model := workload.model.hf) and not model.trace:
            notes.append(
                "This model's blocks are not traced, so its activations are taken to be GPT-2's. "
                "The memory may be far off: rehearse a layout before you rely on it."
            )

        by_id: dict[str, Candidate] = {}
        for choices, run in fitting:
            if run.id not in by_id:
                by_id[run.id] = Candidate(choices, run, self._forecast.of(run))
        if not any(own.predicted["predicted_step_seconds"] for own in by_id.values()):
            if costs.flops_of(workload) is not None:
                raise self._question.root.error(self._what_is_unknown())
            notes.append("Without the model's FLOPs there are no times. The leanest comes first.")
        return Answer(sorted(by_id.values(), key=_rank), dropped, notes)

    def _fitting(
        self, given: Overlay, dropped: Dropped, offloaded: bool
    ) -> Iterator[tuple[Overlay, Run]]:
        """The choices that run and fit, each with its run. `dropped` learns of the others."""
        for engine, layout in search_space.layouts(given):
            is_open = "context_parallel" not in given
            if is_open and not is_worth_trying(layout, self._workload, given["global_batch"]):
                continue
            if reason := why_it_does_not_divide(layout, self._workload):
                dropped.unsupported[reason] += 1
                continue
            unit = search_space.batch_unit(given, layout)
            if given["global_batch"] % unit:
                dropped.batch_units.add(unit)
                continue
            for variant in search_space.variants(given, engine, layout, offloaded):
                for batch in search_space.micro_batches(given, layout):
                    choices = variant | batch
                    run = self._run(given, choices, dropped)
                    excess = run and self._excess(run.settings)
                    if excess:
                        dropped.too_large.append(excess)
                        break  # a larger micro-batch needs more still
                    if run:
                        yield choices, run

    def _run(self, given: Overlay, choices: Overlay, dropped: Dropped) -> Run | None:
        try:
            run = run_of(given | choices, "train", self._question.sources)
        except InputError as error:  # such as an offload that this ZeRO stage does not have
            dropped.unsupported[str(error)] += 1
            return None
        if reason := run.unsupported:
            dropped.unsupported[reason] += 1
            return None
        engine = ENGINES[run.settings.engine]
        if not self._inexact and not engine.is_exact(run.settings):
            dropped.inexact.add(run.id)
            return None
        # Some engines lay out the ranks themselves, and may cut what is given as uncut.
        degree = engine.layout(run.settings).degree
        is_as_given = all(given.get(name) in (None, degree(axis)) for axis, name in AXES.items())
        return run if is_as_given or "engine" in given else None

    def _excess(self, settings: Settings) -> tuple[float, str] | None:
        """An entry of `Dropped.too_large`, or None if the run fits."""
        machine = self._forecast.machine(settings)
        on_host = settings.ranks_per_node * footprint.host_bytes("train", settings, machine)
        node = machine.host_bytes or settings.ranks_per_node * USUAL_HOST_BYTES
        places = [(on_host / (_HOST_SHARE * node), on_host, "node", node)]
        if usable := machine.usable_device_bytes(settings):
            on_device = footprint.leanest_device_bytes(settings, machine)
            layout = ENGINES[settings.engine].layout(settings)
            groups = sum(ranks > 1 for ranks in (layout.shards, *layout.degrees.values()))
            free = (machine.device_bytes or math.inf) - _CONTEXT_BYTES
            room = _ALLOCATED_SHARE * min(usable, free - groups * _COMMUNICATOR_BYTES)
            places.append((on_device / max(1, room), on_device, "GPU", usable))
        share, needed, place, memory = max(places)
        if share <= 1:
            return None
        return share, f"{number(needed / GIB)} GiB on a {place} of {number(memory / GIB)} GiB"

    def _what_is_unknown(self) -> str:
        workload, cluster = self._workload, self._question.cluster
        probe = (
            f"a finished probe job on {counted(workload.nodes, 'node')} of "
            f"{counted(workload.ranks_per_node, 'rank')} in {workload.precision}"
        )
        if workload.device == "cpu":
            return f"a search on CPUs needs {probe}. For GPUs, write `device: cuda`"
        sheet = cluster.datasheet()
        if sheet and workload.precision not in sheet.peak_tflops:
            return (
                f"{sheet.name} has no {workload.precision}. Valid: {', '.join(sheet.peak_tflops)}"
            )
        if sheet and workload.nodes > 1 and not cluster.network_gbit:
            return "several nodes need `cluster.network_gbit`: a node's total, such as 3200"
        return (
            "a search needs the hardware. Describe it, as in `cluster: {gpu: H100, network_gbit: "
            f"3200}}`, or give {probe}"
        )

    def _why_nothing_fits(self, dropped: Dropped) -> str:
        workload, batch = self._workload, self._given["global_batch"]
        nearest = self._nearest_batch(dropped.batch_units, must_fit=bool(dropped.too_large))
        ranks = counted(workload.ranks, "rank")
        if not dropped.too_large:
            if nearest:
                for_all = _nearest_multiple(batch, dropped.batch_units)
                return (
                    f"no layout of {ranks} divides global_batch {batch}. Nearest valid: {nearest}"
                    + f", or {for_all} for all layouts" * (for_all != nearest)
                )
            for reason, _ in dropped.unsupported.most_common(1):
                return f"no layout of {ranks} can run this: {reason}"
            return "every layout that is left changes the mathematics. See --inexact"

        text = (
            f"{model_label(workload.model)} fits no layout of {ranks}: the nearest needs "
            f"{min(dropped.too_large)[1]}, and some must stay free. "
        )
        if nearest:
            text += f"With global_batch {nearest}, which more layouts divide, it does fit. "
        smallest = self._smallest_cluster(may_offload=True)
        if smallest is None:
            fixed = [name for name in search_space.CHOSEN if name in self._given]
            advice = f", or leave {', '.join(fixed)} to the search" if fixed else ""
            return f"{text}Nor does it fit on up to {_MOST_NODES} nodes. Lower seq_len{advice}"
        text += f"The smallest cluster on which it fits has {smallest}"
        on_devices = self._smallest_cluster(may_offload=False)
        if on_devices != smallest:
            text += ", by offloading" + (f". Without that it needs {on_devices}" * bool(on_devices))
        return text

    def _fits(self, changes: Overlay, dropped: Dropped, may_offload: bool) -> bool:
        """Whether any layout does, with these settings changed."""
        given = self._given | changes
        if not (self._workload.model.hf and not self._workload.model.hf.can_recompute):
            given = {"recompute": True} | given  # every engine and layout has it
        passes = (False, True) if may_offload else (False,)
        return any(next(self._fitting(given, dropped, offloaded), None) for offloaded in passes)

    def _nearest_batch(self, units: set[int], must_fit: bool) -> int | None:
        batch = self._given["global_batch"]
        near = {max(1, batch // unit + up) * unit for unit in units for up in (0, 1)}
        for other in sorted(near, key=lambda other: (abs(other - batch), -other)):
            dropped = Dropped()
            fits = self._fits({"global_batch": other}, dropped, may_offload=True)
            if fits or (dropped.too_large and not must_fit):
                return int(other)
        return None

    def _smallest_cluster(self, may_offload: bool) -> str | None:
        """In words. A lone node first gets more GPUs, and then there are more such nodes."""
        nodes, each = self._workload.nodes, self._workload.ranks_per_node
        sizes = []
        if nodes == 1 and each < _USUAL_NODE:
            sizes = [(1, gpus) for gpus in range(each + 1, _USUAL_NODE + 1)]
            each = _USUAL_NODE
        sizes += [(count, each) for count in range(nodes + 1, _MOST_NODES + 1)]
        for nodes, each in sizes:
            if self._fits({"nodes": nodes, "ranks_per_node": each}, Dropped(), may_offload):
                return f"{counted(nodes * each, 'GPU')} (nodes: {nodes}, ranks_per_node: {each})"
        return None


def _nearest_multiple(batch: int, units: set[int]) -> int:
    unit = math.lcm(*units)
    return max(1, round(batch / unit)) * unit


def _rank(candidate: Candidate) -> tuple[float, int]:
    predicted = candidate.predicted
    memory = predicted["predicted_device_bytes"] or predicted["predicted_host_bytes"]
    return predicted["predicted_step_seconds"] or math.inf, memory
