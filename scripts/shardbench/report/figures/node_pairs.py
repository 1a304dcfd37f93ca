"""The bandwidth between each two nodes of a probe."""

from shardbench.analysis import health
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number
from shardbench.analysis.tables import Tables
from shardbench.report.charts.drawing import Chart
from shardbench.report.charts.matrix import Matrix, Verdict

_MOST_NODES = 12  # more have no room for their numbers
_MOST_CHARTS = 8


def matrices(cells: list[Cell], tables: Tables) -> dict[str, Chart]:
    """One for each probe, since repeats may run on other nodes."""
    charts: dict[str, Chart] = {}
    for cell in cells:
        for run in cell.ok:
            rates = health.pair_rates(run, tables)
            if rates and len(charts) < _MOST_CHARTS:
                charts[f"-{len(charts) + 1}"] = _matrix(cell, rates)
    return charts


def _matrix(cell: Cell, rates: dict[health.Pair, float]) -> Matrix:
    slow = health.slow_pairs(rates)
    slowest_first = sorted(rates, key=rates.__getitem__)
    nodes = list(dict.fromkeys(node for pair in slowest_first for node in pair))
    shown = sorted(nodes[:_MOST_NODES])
    rows: dict[str, dict[str, Verdict]] = {}
    for row in shown:
        rows[row] = {}
        for column in shown:
            pair = min(row, column), max(row, column)
            verdict = Verdict(None, "", "", {"gb_per_second": None})  # they did not meet
            if pair in rates:
                rate = rates[pair] / 1e9
                text = number(rate) + "*" * (pair in slow)
                verdict = Verdict(pair not in slow, text, text, {"gb_per_second": rate})
            rows[row][column] = verdict

    note = f"{cell.label}. GB/s in each direction. * marks a slow pair"
    if len(nodes) > len(shown):
        note += f". The {len(shown)} of {len(nodes):,} nodes with the slowest links"
    title = "bandwidth between nodes"
    return Matrix(title=title, cells=[cell], rows=rows, across="node", note=note)
