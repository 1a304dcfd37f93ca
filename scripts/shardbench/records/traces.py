"""Splits the steps in a trace of torch's profiler into parts. docs/diagnosis.md has the method.

Each moment of a step goes to exactly one part: the first in `_PRECEDENCE` that is going on. So a
copy or a collective counts only where no computation hides it, and the parts add up to the step.
"""

import gzip
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from shardbench.system.files import atomic
from shardbench.training.mobius.budget import WAIT_FOR_HOST_UPDATE
from shardbench.watch.notes import BOUNDARY

MOST_TRACE_BYTES = 256 << 20
"""Before compression. Reading a trace takes several times its size in memory."""

# The names of our own annotations.
STEP = "shardbench: step"
END_OF = "shardbench: end of "
"""A phase's name follows."""

PARTS = {
    "matmul_seconds": "matrix products",
    "attention_seconds": "attention",
    "other_kernel_seconds": "other kernels",
    "exposed_communication_seconds": "exposed communication",
    "exposed_copy_seconds": "exposed copies",
    "host_optimizer_seconds": "the host's optimizer",
    "data_wait_seconds": "waiting for data",
    "python_seconds": "idle while Python works",
}
"""Each part's column, and its name in words."""

# What may be going on, and the part that it counts for.
_PRECEDENCE = {
    "fetching on a CPU": "data_wait_seconds",
    "attention": "attention_seconds",
    "matmul": "matmul_seconds",
    "kernel": "other_kernel_seconds",
    "fetching": "data_wait_seconds",
    "collective": "exposed_communication_seconds",
    "waiting for an update": "host_optimizer_seconds",
    "copy": "exposed_copy_seconds",
    "offloaded update": "host_optimizer_seconds",
    "step": "python_seconds",
}

# A GPU's kernels. The first pattern that occurs in a name counts. The compiler names its
# elementwise kernels after the operators around them, such as `triton_poi_fused_addmm_0`.
_KERNELS = {
    "kernel": re.compile(r"^triton_(poi|red|per|for)_"),
    "collective": re.compile(r"nccl|rccl"),
    "attention": re.compile(r"flash|fmha|sdpa|attention|attn", re.IGNORECASE),
    "matmul": re.compile(r"gemm|gemv|nvjet|xmma|cublas|Cijk_|^triton_tem_", re.IGNORECASE),
}
_CPU_MATMUL = re.compile(r"aten::(mm|addmm|bmm|baddbmm|_grouped_mm|_scaled_mm)_?")

Event = Mapping[str, Any]


class _Span(NamedTuple):
    """In the trace's microseconds."""

    start: float
    end: float
    activity: str


def read(path: Path, keep_as: Path | None) -> list[Event]:
    """The events in the profiler's file, of which a compressed copy may be kept."""
    size = path.stat().st_size
    if size > MOST_TRACE_BYTES:
        limit = f"{MOST_TRACE_BYTES >> 20} MiB"
        raise ValueError(f"the trace has {size >> 20} MiB, and the limit is {limit}")
    content = path.read_bytes()
    if keep_as:
        with atomic(keep_as) as temporary:
            temporary.write_bytes(gzip.compress(content, compresslevel=3))
    # The names of operators are written as they are, with any line breaks in them.
    return list(json.loads(content.decode(errors="replace"), strict=False)["traceEvents"])


def with_steps_marked(events: Sequence[Event]) -> list[Event]:
    """A script's trace with the annotations of our own loop. It has only a mark between two steps,
    and the annotations of torch's DataLoader."""
    annotations = [event for event in events if event.get("cat") == "user_annotation"]
    marks = sorted((e for e in annotations if e["name"] == BOUNDARY), key=itemgetter("ts"))
    added = [{**a, "name": STEP, "dur": b["ts"] - a["ts"]} for a, b in pairwise(marks)]
    for event in annotations:
        if marks and event["tid"] == marks[0]["tid"] and "(DataLoader)" in event["name"]:
            added.append({**event, "name": END_OF + "the rest"})
            added.append({**event, "name": END_OF + "data", "ts": event["ts"] + event["dur"]})
    return [*events, *added]


def parts_of_steps(
    events: Sequence[Event], on_gpu: bool, offloads_optimizer: bool
) -> list[dict[str, float]]:
    """For each step, the seconds of each part. Empty if a GPU's kernels were not recorded."""
    events = [event for event in events if event.get("ph") == "X"]  # those with a duration
    annotations = [event for event in events if event.get("cat") == "user_annotation"]
    annotations.sort(key=itemgetter("ts"))
    steps = [event for event in annotations if event["name"] == STEP]
    if not steps:
        return []
    if on_gpu:
        spans = list(_on_a_gpu(events))
        if not spans:  # the profiler had no permission to trace it
            return []
    else:
        spans = list(_on_a_cpu(events, steps[0]["tid"]))
    for event in annotations:
        if event["name"] == WAIT_FOR_HOST_UPDATE:
            spans.append(_span(event, "waiting for an update"))

    activity_of_phase = {"data": "fetching" if on_gpu else "fetching on a CPU"}
    if offloads_optimizer:
        activity_of_phase["optimizer"] = "offloaded update"
    # A phase lasts from the start of its step, or the end of the phase before, to its own end.
    marks = [event for event in annotations if event["name"].startswith((STEP, END_OF))]
    for before, mark in pairwise(marks):
        if activity := activity_of_phase.get(mark["name"].removeprefix(END_OF)):
            spans.append(_Span(before["ts"], mark["ts"], activity))
    return [_split(_span(step, "step"), spans) for step in steps]


def _span(event: Event, activity: str) -> _Span:
    return _Span(event["ts"], event["ts"] + event["dur"], activity)


def _on_a_gpu(events: Iterable[Event]) -> Iterator[_Span]:
    activities: dict[str, str] = {}  # few names come many times
    for event in events:
        category, name = event.get("cat"), event["name"]
        if category == "kernel":
            if name not in activities:
                matches = [kind for kind, pattern in _KERNELS.items() if pattern.search(name)]
                activities[name] = matches[0] if matches else "kernel"
            yield _span(event, activities[name])
        elif category == "gpu_memcpy" and "DtoD" not in name:
            yield _span(event, "copy")
        elif category in ("gpu_memcpy", "gpu_memset"):
            yield _span(event, "kernel")


def _on_a_cpu(events: Iterable[Event], thread: object) -> Iterator[_Span]:
    """A CPU rank's device is its training thread, and torch's operators are its kernels."""
    for event in events:
        name = event["name"]
        if name.startswith("gloo:"):
            yield _span(event, "collective")
        elif event["tid"] != thread:
            continue
        elif name.startswith("aten::_scaled_dot_product"):
            yield _span(event, "attention")
        elif _CPU_MATMUL.fullmatch(name):
            yield _span(event, "matmul")
        elif name.startswith(("aten::", "CompiledFunction")):
            yield _span(event, "kernel")


def _split(step: _Span, spans: Iterable[_Span]) -> dict[str, float]:
    changes = []
    for span in (step, *spans):
        start, end = max(span.start, step.start), min(span.end, step.end)
        if start < end:
            changes += [(start, span.activity, 1), (end, span.activity, -1)]
    changes.sort()

    seconds = dict.fromkeys(PARTS, 0.0)
    going_on: Counter[str] = Counter()
    for (time, activity, change), (next_time, _, _) in pairwise(changes):
        going_on[activity] += change
        if next_time > time:
            first = next(name for name in _PRECEDENCE if going_on[name])
            seconds[_PRECEDENCE[first]] += (next_time - time) / 1e6
    return seconds


def fitted(parts: Mapping[str, float], step_seconds: float, on_gpu: bool) -> dict[str, float]:
    """A profiled step's parts, made to add up to the timed step.

    The profiler slows Python down and leaves a GPU's kernels alone, so there what it has added
    comes off the idle time first. Any difference that is left is spread over all parts.
    """
    fit = {name: parts[name] for name in PARTS}
    if on_gpu:
        added = max(0.0, sum(fit.values()) - step_seconds)
        fit["python_seconds"] -= min(added, fit["python_seconds"])
    factor = step_seconds / sum(fit.values())
    return {name: seconds * factor for name, seconds in fit.items()}
