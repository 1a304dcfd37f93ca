"""Which weights a rank holds during each visit: its own, and as many of later visits as fit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardbench.training.mobius.schedule import Visit
from shardbench.training.mobius.slabs import Slab


class VisitWeights(NamedTuple):
    """A visit, with the slabs that are on the device while it runs."""

    visit: Visit
    needed: list[Slab]
    """The slabs of its own stage."""
    prefetch: list[Slab]
    """Those to fetch or to keep for later visits, in the order in which they are needed."""


def plan_prefetches(
    visits: Sequence[Visit], slabs: Mapping[int, list[Slab]], into_next_step: bool
) -> list[VisitWeights]:
    """`visits` are one rank's, from `limit_prefetch`, and `slabs` are by stage.

    With `into_next_step`, the last visits also fetch for the next step's forward pass.
    """
    next_step = []
    if into_next_step:
        next_step = [visit for visit in visits if not visit.backward]
    planned = []
    for index, visit in enumerate(visits):
        needed, later = slabs[visit.stage], visits[index + 1 :]
        prefetch = []
        if later:  # what the next visit uses too stays on the device
            prefetch = [slab for slab in needed if slab in slabs[later[0].stage]]
        free_bytes = visit.free_bytes
        for slab, may_fetch in _upcoming(visit, later, next_step, slabs):
            # One that may not come yet still takes its bytes, as it is needed before the rest.
            free_bytes -= slab.streamed_bytes
            if free_bytes < 0:
                break
            if may_fetch and not slab.resident and slab not in prefetch:
                prefetch.append(slab)
        planned.append(VisitWeights(visit, needed, prefetch))
    return planned


def _upcoming(
    visit: Visit,
    later: Sequence[Visit],
    next_step: Sequence[Visit],
    slabs: Mapping[int, list[Slab]],
) -> Iterator[tuple[Slab, bool]]:
    """The slabs that are needed after `visit`, in order, and whether it may fetch each."""
    for other in later:
        if other.upload:
            for slab in slabs[other.stage]:
                yield slab, True
    for other in next_step:
        # Weights whose update has not started would be stale in the next step. An update starts
        # after its stage's backward visit, but that of tied weights only at the end of the step.
        backward_done = visit.backward and other.stage > visit.stage
        for slab in slabs[other.stage]:
            yield slab, backward_done and not slab.group.is_tied
