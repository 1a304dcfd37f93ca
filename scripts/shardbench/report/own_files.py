"""Puts a new page and its figures in place of our old ones, and of nobody else's files.

A report can be drawn in a user's folder. Our page is known by its title, and links to our figures.
"""

import filecmp
import re
from pathlib import Path
from urllib.parse import unquote

from shardbench.records.layout import PLAN_FILE
from shardbench.system.errors import InputError

PAGE = "index.html"
FIGURES = "figures"
_PAGE_BESIDE_ANOTHER = "shardbench.html"
_TITLE_END = b" - shardbench</title>"
_FIGURE_LINK = re.compile(rb'href="figures/([^"/]+)"')


def replace(report: Path, draft: Path) -> Path:
    """Moves the page and the figures from `draft` to `report`. Returns the page's path."""
    # The workflow's own folder holds nothing else under our names, even if its page is damaged.
    is_workflows = report.resolve().parent.name == "reports" and (report / PLAN_FILE).exists()
    page = report / PAGE
    if not is_workflows and _is_someone_elses(page):
        page = report / _PAGE_BESIDE_ANOTHER
        if _is_someone_elses(page):
            raise _in_the_way(page)

    folder = report / FIGURES
    old = _figures_of(page)
    new = {path.name for path in (draft / FIGURES).iterdir()}
    for name in sorted(new - old):
        if is_workflows or not (folder / name).exists():
            continue
        if not filecmp.cmp(folder / name, draft / FIGURES / name, shallow=False):
            raise _in_the_way(folder / name)

    folder.mkdir(exist_ok=True)
    for name in new:
        (draft / FIGURES / name).replace(folder / name)
    for path in list(folder.iterdir()):
        if path.name in old and path.name not in new:
            path.unlink()
    (draft / PAGE).replace(page)
    return page


def has_figures(report: Path) -> bool:
    """Whether the folder has figures that a page of ours was drawn with."""
    pages = [report / name for name in (PAGE, _PAGE_BESIDE_ANOTHER)]
    ours = [page for page in pages if not _is_someone_elses(page)]
    return any((report / FIGURES / name).exists() for page in ours for name in _figures_of(page))


def _is_someone_elses(page: Path) -> bool:
    return page.exists() and _TITLE_END not in page.read_bytes()


def _figures_of(page: Path) -> set[str]:
    """The names of the files that were drawn with this page."""
    names = set()
    if page.exists():
        # The files that it links to, and beside each CSV the PNG that it shows.
        names = {unquote(name) for name in _FIGURE_LINK.findall(page.read_bytes())}
        names |= {name.removesuffix("csv") + "png" for name in names if name.endswith(".csv")}
    return names


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} is in the way, and no report of shardbench's lists it as its own. Move it, or "
        "copy the tables to another folder. Nothing was changed"
    )
