"""Where each bar of a chart goes. If two things vary, one gives the rows and the other colours."""

from collections.abc import Sequence
from typing import NamedTuple

from shardbench.analysis import labels
from shardbench.analysis.cells import Cell

_MOST_COLOURS = 4
_LEAST_FILLED = 0.75  # of the combinations of a row and a colour


class Rows(NamedTuple):
    labels: list[str]
    row_of: list[int]
    """For each cell."""
    colour_of: list[str] | None
    """For each cell, its entry in the legend. None if each row has one bar."""

    @property
    def colours(self) -> list[str]:
        return list(dict.fromkeys(self.colour_of or []))

    @property
    def stride(self) -> int:
        """The slots from one row to the next. With colours an empty one follows a row's bars."""
        return len(self.colours) + 1

    def slot(self, position: int) -> int:
        within = self.colours.index(self.colour_of[position]) if self.colour_of else 0
        return self.row_of[position] * self.stride + within

    @property
    def slots(self) -> int:
        return len(self.labels) * self.stride - bool(self.colour_of)

    @property
    def centres(self) -> list[float]:
        middle = max(0, len(self.colours) - 1) / 2
        return [row * self.stride + middle for row in range(len(self.labels))]


def one_for_each(cells: Sequence[Cell]) -> Rows:
    return Rows([cell.label for cell in cells], list(range(len(cells))), None)


def arranged(cells: Sequence[Cell]) -> Rows:
    """With colours if the cells fill most of a grid, of one setting against all the others.

    A `label` such as "LoRA, Liger" is a row and a colour by itself.
    """
    for axis in labels.worth_naming([cell.key for cell in cells]):
        is_typed = axis == "label" and all(cell.label == cell.key[axis] for cell in cells)
        parts = [_split(cell, axis) for cell in cells]
        if is_typed:
            parts = [cell.label.partition(", ")[::2] for cell in cells]
        if not all(own and rest for own, rest in parts) or len(set(parts)) < len(cells):
            continue
        own, rest = ([part[side] for part in parts] for side in (0, 1))
        if len(cells) < _LEAST_FILLED * len(set(own)) * len(set(rest)):
            continue
        ways = sorted([(own, rest), (rest, own)], key=lambda pair: len(set(pair[0])))
        for colours, rows in [(rest, own)] if is_typed else ways:
            names = list(dict.fromkeys(rows))
            # An engine has one colour everywhere, so no entry of the legend may stand for two.
            engines = {
                (name, cell.key["engine"]) for name, cell in zip(colours, cells, strict=True)
            }
            if len(names) > 1 and 1 < len(engines) == len(set(colours)) <= _MOST_COLOURS:
                return Rows(names, [names.index(row) for row in rows], colours)
    return one_for_each(cells)


def _split(cell: Cell, axis: str) -> tuple[str, str]:
    """What the cell's label says of that setting, and the rest of it."""
    phrases, marks = labels.phrases(cell.label)
    own = labels.label({axis: cell.key[axis]})
    if own not in phrases:
        return "", cell.label
    phrases.remove(own)
    return own, (", ".join(phrases) or "default") + marks  # a default value may have no words
