"""A probe's bandwidths: of each link by message size, and between each two nodes."""

from shardbench.analysis import health, samples
from shardbench.analysis.cells import Cell
from shardbench.analysis.labels import number, size
from shardbench.analysis.tables import Tables
from shardbench.report.charts.drawing import Chart
from shardbench.report.charts.lines import MAX_NAMED, Lines, Series
from shardbench.report.charts.matrix import Matrix, Verdict

_MOST_NODES = 12  # more have no room for their numbers
_MOST_MATRICES = 8


def links(cells: list[Cell], tables: Tables) -> dict[str, Chart]:
    """All links together. If that has too many lines to name, also each link by itself."""

    def chart(name: str, series: list[Series], note: str) -> Chart:
        x, y = "message or file size, bytes", "bandwidth, GB/s"
        title = f"{name} bandwidth"
        return Lines(title, cells, series, x, y, log=("x", "y"), x_text=size, note=note)

    curves = []  # each is a cell's label, a link, and GB/s by size
    for cell in cells:
        for link, by_size in samples.links(cell, tables).items():
            if link != "matmul":  # its rates are FLOP/s
                points = {x: samples.scaled(rates, 1e-9) for x, rates in by_size.items()}
                curves.append((cell.label, link, points))
    if not curves:
        return {}
    crowded = len(curves) > MAX_NAMED
    together = []
    for label, link, points in curves:
        name = f"{link}, {label}" if len(cells) > 1 else link
        together.append(Series(name, None, points, group=link if crowded else ""))
    if not crowded:
        return {"": chart("link", together, note="")}

    charts = {"": chart("link", together, note="Each link has a line for each probe")}
    with_several_sizes = [link for _, link, points in curves if len(points) > 1]
    for shown in dict.fromkeys(with_several_sizes):
        series = [Series(label, None, points) for label, link, points in curves if link == shown]
        charts[f"-{shown}"] = chart(shown, series, note=shown)
    return charts


def node_pairs(cells: list[Cell], tables: Tables) -> dict[str, Chart]:
    """One matrix for each probe, since repeats may run on other nodes."""
    charts: dict[str, Chart] = {}
    for cell in cells:
        for run in cell.ok:
            rates = health.pair_rates(run, tables)
            if rates and len(charts) < _MOST_MATRICES:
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
