"""Which weights a rank holds during each visit: its own, and as many of later visits as fit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardbench.engines.mobius.schedule import Visit
from shardbench.engines.mobius.slabs import Slab


class Turn(NamedTuple):
    visit: Visit
    own: list[Slab]
    ahead: list[Slab]
    """Those to fetch meanwhile, or to keep, in the order in which they are needed."""


def turns(
    visits: Sequence[Visit], slabs: Mapping[int, list[Slab]], into_next_step: bool
) -> list[Turn]:
    """`visits` are from `with_lookahead`, and `slabs` by stage."""
    next_step = [visit for visit in visits if into_next_step and not visit.backward]
    found = []
    for index, visit in enumerate(visits):
        own, later = slabs[visit.stage], visits[index + 1 :]
        ahead = [slab for slab in own if later and slab in slabs[later[0].stage]]
        wanted = [(slab, True) for other in later if other.upload for slab in slabs[other.stage]]
        for other in next_step:  # of these, only the ones whose update has been started
            started = visit.backward and other.stage > visit.stage
            wanted += [(s, started and len(s.group.layers) == 1) for s in slabs[other.stage]]
        room = visit.room
        for slab, may_come in wanted:
            if (room := room - slab.streamed_bytes) < 0:
                break
            if may_come and not slab.resident and slab not in ahead:
                ahead.append(slab)
        found.append(Turn(visit, own, ahead))
    return found
