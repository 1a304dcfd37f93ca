"""The page and the figures of a history."""

from pathlib import Path

import jinja2

from shardbench.analysis import nights
from shardbench.report import own_files
from shardbench.report.build import draft_folder
from shardbench.report.charts import output, timeline
from shardbench.report.page import Picture
from shardbench.system.files import write_text


def build(history: Path) -> Path:
    """Returns the page's path."""
    studies = nights.read(history)
    marks = timeline.marks([points for series in studies.values() for points in series.values()])
    with draft_folder(history) as draft:
        pictures = []
        for study, series in studies.items():
            labels, most = list(series), len(timeline.COLOURS)
            for part, start in enumerate(range(0, len(labels), most), 1):
                shown = {label: series[label] for label in labels[start : start + most]}
                changed = {own.night for points in shown.values() for own in points if own.changes}
                own_marks = [mark for mark in marks if mark.night in changed]
                chart = timeline.Timeline(f"{study} over time", [], shown, own_marks)
                name = f"{study}-history" + (f"-{part}" if part > 1 else "")
                stem = draft / own_files.FIGURES / name
                output.save(chart, chart.data(), stem)
                pictures.append(Picture(study, name, chart.title, Path(f"{stem}.png")))
        template = Path(__file__).with_name("history.html").read_text(encoding="utf-8")
        page = jinja2.Template(template, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        text = page.render(name=history.resolve().name, pictures=pictures, marks=marks)
        write_text(draft / own_files.PAGE, text)
        return own_files.replace(history, draft)
