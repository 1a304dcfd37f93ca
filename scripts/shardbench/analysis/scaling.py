"""Lines up the cells of a study that do the same work on more and more ranks."""

from dataclasses import replace
from operator import attrgetter
from typing import Literal

from shardbench.analysis import samples
from shardbench.analysis.cells import Cell, along, varying
from shardbench.analysis.tables import Tables

Kind = Literal["strong", "weak"]
Curve = dict[float, Cell]
"""By the number of ranks, from the fewest."""

KINDS: dict[Kind, tuple[str, ...]] = {
    "strong": ("accumulation", "micro_batch"),
    "weak": ("global_batch",),
}
"""For each, the sizes of the batch that may change with the ranks."""
_PLACEMENT = ("threads_per_rank", "nodes", "ranks_per_node")  # on one machine, ranks share cores
_GROUP = "ranks_per_replica"


def curves(cells: list[Cell], kind: Kind) -> dict[str, Curve]:
    """By their labels. Along a curve either `replicas` stays, or, as hybrid sharding grows, the
    number of ranks in a replica. A cell can be on one curve of each sort."""
    by_group: dict[int, list[Cell]] = {}
    for cell in cells:
        if cell.key["replicas"]:
            by_group.setdefault(cell.ranks // cell.key["replicas"], []).append(cell)
    points = []
    for cell in cells:
        is_one_replica = cell.key["replicas"] == 1
        points.append(replace(cell, key=cell.key | {_GROUP: "all" if is_one_replica else None}))
    for group, members in by_group.items():
        if len({cell.key["replicas"] for cell in members}) > 1:
            points += [replace(c, key=c.key | {"replicas": 1, _GROUP: group}) for c in members]
    found = along(points, attrgetter("ranks"), [*KINDS[kind], *_PLACEMENT])
    return {label: curve for label, curve in found.items() if len(curve) > 1}


def ideal(curve: Curve, tables: Tables) -> dict[float, float]:
    """The tokens/s of linear scaling, from the fewest ranks that have a speed."""
    for fewest, cell in curve.items():
        if rate := samples.median(samples.tokens_per_second(cell, tables)):
            return {ranks: rate * ranks / fewest for ranks in curve}
    return {}


def obstacles(cells: list[Cell]) -> list[str]:
    """The fewest settings that keep the first cell and one with other ranks off one curve."""
    found = []
    for other in cells:
        if other.ranks != cells[0].ranks:
            differing = [n for n in varying([cells[0].key, other.key]) if n not in _PLACEMENT]
            found += [[name for name in differing if name not in free] for free in KINDS.values()]
    return min(found, key=len, default=[])
