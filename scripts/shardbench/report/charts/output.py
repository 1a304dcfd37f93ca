"""A chart as pictures, CSV and LaTeX, the same bytes each time."""

import io
import re
import warnings
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import pandas as pd
from fontTools import subset
from matplotlib.figure import Figure

from shardbench.analysis.tables import Row
from shardbench.report.charts import drawing
from shardbench.system.patching import replaced

_FORMULA_STARTS = ("=", "+", "-", "@")
# pandas' own escaping covers only the first ten of these characters.
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these two would be read as options of the line break before it.
    "[": "{[}",
    "*": "{*}",
    **dict.fromkeys(map(chr, range(32)), " "),  # control characters
    "\N{EN DASH}": "--",
    **dict.fromkeys(f"{drawing.CROSS}\N{CHECK MARK}\N{ALMOST EQUAL TO}", ""),
}
_LATEX_TRANSLATION = str.maketrans(_LATEX_ESCAPES)


def save(chart: drawing.Chart, data: Iterable[Row], stem: Path) -> None:
    """Writes the chart's files, whose names are `stem` and an ending. `data` is for the CSV."""
    with chart.style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # it is drawn as a box
        _save_pdf(chart.draw(drawing.ONE_COLUMN), chart.title, f"{stem}-1col.pdf")
        wide = chart.draw(chart.look.width or drawing.TWO_COLUMNS)
        _save_pdf(wide, chart.title, f"{stem}.pdf")
        wide.set_layout_engine("none")  # the others keep the PDF's layout
        wide.savefig(f"{stem}.svg", metadata={"Date": None, "Title": chart.title})
        wide.savefig(f"{stem}.png", dpi=180)
    Path(f"{stem}.csv").write_text(as_csv(data), encoding="utf-8", newline="")
    Path(f"{stem}.tex").write_text(as_latex(chart), encoding="utf-8")


def _save_pdf(figure: Figure, title: str, path: str) -> None:
    """Draws in memory, since matplotlib turns a full disk into an error about something else."""
    metadata = {"CreationDate": None, "Title": title}  # a date would change the bytes
    content = io.BytesIO()
    # A PDF says where each glyph goes, so it needs none of the font's layout tables. They are the
    # slowest to subset.
    unused = [*subset.Options().drop_tables, "GDEF", "GPOS", "GSUB", "MATH", "kern"]
    with replaced(subset, "Options", partial(subset.Options, drop_tables=unused)):
        figure.savefig(content, format="pdf", metadata=metadata)
    Path(path).write_bytes(content.getvalue())


def as_csv(rows: Iterable[Row]) -> str:
    # Without `object`, pandas would turn a column of integers with a gap into floats.
    frame = pd.DataFrame(list(rows), dtype=object).map(_csv_field).rename(columns=_csv_field)
    return frame.to_csv(index=False, lineterminator="\r\n")


def _csv_field(value: object) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    if value is None:
        return ""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return str(value)


def escape(text: str) -> str:
    """Makes LaTeX print the text as it is."""
    # LaTeX joins two hyphens into a dash, unless a group stands between them.
    pieces = re.split("-(?=-)", text)
    return "-{}".join(piece.translate(_LATEX_TRANSLATION) for piece in pieces)


def as_latex(chart: drawing.Chart) -> str:
    """A `tabular`, after comments with its caption and the packages that it needs."""
    headings, *rows = chart.table()
    styler = pd.DataFrame(rows, columns=headings).map(escape).rename(columns=escape).style
    alignment = "l" + "r" * (len(headings) - 1)
    tabular = styler.hide(axis="index").to_latex(column_format=alignment, hrules=True)
    caption = drawing.join_sentences([chart.title, *chart.remarks()])
    packages = r"Needs \usepackage{booktabs} and \usepackage[T1]{fontenc}."
    return f"% {escape(caption)}\n% {packages}\n{tabular}"
